"""Other libraries' optimizers: which module can drive one, and what it gives."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arithmetic.optimizers.dialects import optimizer_names
from . import part
from .protocols import Optimizers

_DRIVERS = {
    "torch": ("torch", "optimizers"),
    "optax": ("jax", "optimizers"),
    "keras": ("tensorflow", "keras_optimizers"),
    "tf_keras": ("tensorflow", "keras_optimizers"),
    "tensorflow": ("tensorflow", "optimizers"),
}
Steps = Iterator[tuple[np.ndarray, float | None]]
"""For each step, a copy of the values after it, and its learning rate, if it has one."""
OTHER = "other:"
"""The start of a trace's name for an optimizer that lastbit has no rules for."""


def driver_of(optimizer: Any) -> Optimizers:
    """The module that can describe and run an optimizer."""
    for kind in type(optimizer).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in _DRIVERS and kind.__name__.endswith(("Optimizer", "OptimizerV2", "GradientTransformation")):
            return part(*_DRIVERS[package])
    raise TypeError(
        f"cannot record a {type(optimizer).__name__}; pass an instance of a lastbit.optim, torch, Keras, "
        "tf.compat.v1 or optax optimizer, or run it yourself and build a Trace"
    )


def known_name(optimizer: Any) -> str | None:
    """Which of lastbit's optimizers this is, if any, going by the names of its class and that class's bases."""
    for kind in type(optimizer).__mro__:
        name = kind.__name__.lower().removesuffix("optimizer")
        name = "sgd" if name in ("gradientdescent", "momentum") else name
        if name in optimizer_names():
            return name
    return None


def name_of(optimizer: Any) -> str:
    if name := known_name(optimizer):
        return name
    raise ValueError(f"lastbit has no rules for {type(optimizer).__name__}; it knows {', '.join(optimizer_names())}")


def shortest_decimal(value: Any) -> float:
    """A hyper-parameter that a library keeps in float32, as the short decimal that it was most likely given as."""
    return float(str(np.float32(value)))
