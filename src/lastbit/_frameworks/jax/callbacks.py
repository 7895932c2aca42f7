"""Runs an operation on the host from inside compiled code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .lowering import JaxOps

Compute = Callable[..., Sequence[np.ndarray]]


def _byte_dtype(dtype: np.dtype) -> np.dtype:
    """XLA packs values of under a byte, and a NumPy view of its buffer would not know."""
    return np.dtype(JaxOps().carrier(dtype.name)) if dtype.kind == "V" else dtype


def in_place(compute: Compute, results: Sequence[Any], *arrays: Any) -> Sequence[Any]:
    """On the CPU, read XLA's own buffers. `pure_callback` would copy them on the pool that is running the callback,
    which never ends if the pool has one thread."""

    def fill(context: Any, outs: Sequence[Any], *buffers: Any) -> None:
        for out, values in zip(outs, compute(*buffers), strict=True):
            np.asarray(out)[...] = values

    call = buffer_callback(fill, [jax.ShapeDtypeStruct(y.shape, _byte_dtype(y.dtype)) for y in results])
    outs = call(*(x.astype(_byte_dtype(x.dtype)) for x in arrays))
    return [out.astype(y.dtype) for out, y in zip(outs, results, strict=True)]


def by_copy(compute: Compute, results: Sequence[Any], *arrays: Any) -> Sequence[Any]:
    """From any other device."""
    dtypes = [x.dtype for x in arrays]

    def call(*copies: Any) -> list[np.ndarray]:
        if [x.dtype for x in copies] != dtypes:
            raise TypeError("JAX narrowed 64-bit values on their way to the host; set jax_enable_x64 for all threads")
        return list(compute(*copies))

    return list(jax.pure_callback(call, results, *arrays))
