"""Optimizers that match other libraries bit for bit, and tools that tell two runs apart."""

from ._classes import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, GradientDescentOptimizer, Nadam, RMSprop

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "GradientDescentOptimizer",
    "Nadam",
    "RMSprop",
]
