"""Optimizers that match other libraries bit for bit, and tools that tell two runs apart."""

from ._classes import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, GradientDescentOptimizer, Nadam, RMSprop
from ._explain import explain
from ._explanation import Explanation
from ._record import record
from ._trace import Trace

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
