"""Optimizers that match other libraries bit for bit, and tools that tell two runs apart."""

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
