"""Optimizers that match other libraries bit for bit, and tools that tell two runs apart.

Each class takes `(learning_rate, *, dialect="torch", native=False, ...)`. The learning rate is a number, a tensor that
is read at each step, or a function of the number of steps taken so far. What is left out takes the dialect's default,
which `hyperparameters` shows. A class or a setting that the dialect's library lacks is refused.

| Class | Hyper-parameters | Missing from |
|---|---|---|
| `SGD` | `momentum`, `nesterov` | |
| `Adagrad` | `epsilon`, `initial_accumulator` | |
| `RMSprop` | `rho`, `momentum`, `centered`, `epsilon`, `initial_accumulator` | swift |
| `Adadelta` | `rho`, `epsilon` | swift |
| `Adam` | `beta1`, `beta2`, `epsilon`, `amsgrad` | |
| `AdamW` | Adam's | tf1, keras2, swift |
| `Adamax` | `beta1`, `beta2`, `epsilon` | tf1 |
| `Nadam` | `beta1`, `beta2`, `epsilon` | tf1, swift |

Weight decay is either added to the gradient, or decoupled: taken from the weights directly. Every class takes
`weight_decay` in torch, where only AdamW's is decoupled, and in keras3, where all are. In optax, AdamW, Nadam and
Adadelta take it.
"""

from .._tools.explain.record import record
from .._tools.explain.report import Explanation
from .._tools.explain.trace import Trace
from .._tools.explain.verdict import explain
from ._classes import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, GradientDescentOptimizer, Nadam, RMSprop

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Explanation",
    "GradientDescentOptimizer",
    "Nadam",
    "RMSprop",
    "Trace",
    "explain",
    "record",
]

# Pickles name the public path, so that they outlive any move of the private modules.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
