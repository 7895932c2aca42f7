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
