"""Why Swift for TensorFlow's optimizers seemed not to match Python's (TF-759).

The vectors are those published in tensorflow/swift-apis at commit b7a9e56 (Apache 2.0). Each side claimed 1000 steps
from zero with a constant gradient.
"""

from lastbit.optim import Trace, explain

GRADIENTS = {"swift": [-0.5, 0.1, 3], "python": [-5, 0.1, 0.2]}
PUBLISHED = {
    "sgd": {"swift": [0.49999535, -0.10000112, -3.000017], "python": [0.49999967, -0.00999999, -0.01999998]},
    "adagrad": {"swift": [0.061354622, -0.057095252, -0.061786927], "python": [0.06179592, -0.05709525, -0.05987222]},
    "adamax": {"swift": [0.9999907, -0.99999064, -0.9999907], "python": [0.99999076, -0.99999064, -0.99999064]},
    "adam": {"swift": [0.9999906, -0.9999898, -0.99999064], "python": [0.9999907, -0.9999898, -0.9999904]},
}
# Swift's Adam on Python's gradient, from pull request 804 of the same repository.
SWIFT_ADAM_ON_PYTHON_GRADIENT = [0.99999064, -0.9999898, -0.9999905]


def trace(optimizer, side, values):
    hyperparameters = {"learning_rate": 1e-3} if optimizer == "sgd" else {"learning_rate": 1e-3, "epsilon": 1e-7}
    return Trace(optimizer, hyperparameters, [0, 0, 0], GRADIENTS[side], values, steps=1000, dtype="float32")


for name, sides in PUBLISHED.items():
    print(f"{name}, as published (A is Swift, B is Python)")
    print(explain(*(trace(name, side, values) for side, values in sides.items())), end="\n\n")

print("adam, on equal gradients")
print(
    explain(
        trace("adam", "python", SWIFT_ADAM_ON_PYTHON_GRADIENT), trace("adam", "python", PUBLISHED["adam"]["python"])
    )
)
