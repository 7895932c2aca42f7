"""Runs optax's optimizers, and lends XLA's primitives. See ../recording.py."""

import inspect
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ..recording import Steps
from .optax_compat import RENAMED, describe, rate_schedule

__all__ = ["build", "describe", "power", "rsqrt", "run"]


def rsqrt(x: np.ndarray) -> np.ndarray:
    with jax.enable_x64(x.dtype == np.float64), jax.default_device("cpu"):
        return np.asarray(jax.lax.rsqrt(x))


def power(x: float, y: float, double: bool) -> float:
    kind = np.float64 if double else np.float32
    with jax.enable_x64(double), jax.default_device("cpu"):
        return float(jax.lax.pow(kind(x), kind(y)))


def run(optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> Steps:
    import optax

    if jax.dtypes.canonicalize_dtype(start.dtype) != start.dtype:
        raise ValueError("JAX would take float64 down to float32; pass float32, or switch on jax_enable_x64")
    rate_at = rate_schedule(optimizer)

    def apply(values: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(gradient, state, values)
        return optax.apply_updates(values, updates), state

    step = jax.jit(apply) if compile else apply
    values = jax.numpy.array(start)
    state = optimizer.init(values)
    for count, gradient in enumerate(gradients):
        values, state = step(values, state, jax.numpy.array(gradient))
        yield np.array(values), rate_at(jax.numpy.int32(count))


def build(name: str, **settings: Any) -> Any:
    """optax's optimizer of this name, from hyper-parameters in lastbit's names."""
    import optax

    factory = getattr(optax, name)
    names = {ours: theirs for theirs, ours in RENAMED.items() if theirs in inspect.signature(factory).parameters}
    return factory(**{names.get(key, key): value for key, value in settings.items()})
