import numpy as np
import pytest


@pytest.fixture(scope="session")
def stalling():
    """A 16-32-4 tanh network that starts near its teacher, so that steps of 5e-5 are far below bfloat16's spacing.

    Returns its first weights, the inputs, the targets, and a function that gives any weights' loss in float64.
    """
    random = np.random.default_rng(0)
    teacher = [random.normal(size=shape) * 0.3 for shape in ((16, 32), (32, 4))]
    start = [(w + random.normal(size=w.shape) * 0.02).astype("bfloat16").astype("float32") for w in teacher]
    x = random.normal(size=(1024, 16)).astype("bfloat16").astype("float32")
    y = (np.tanh(x @ teacher[0]) @ teacher[1] + random.normal(size=(1024, 4)) * 0.03).astype("float32")

    def loss(weights):
        first, second = (np.asarray(w).astype("float64") for w in weights)
        return np.mean((np.tanh(x @ first) @ second - y) ** 2)

    return start, x, y, loss
