"""Runs an operation on the host from inside compiled code."""

from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ..._operations.base import Operation
from .lowering import JaxOps


def _unpacked(dtype: np.dtype) -> np.dtype:
    """XLA packs values of under a byte, and a NumPy view of its buffer would not know."""
    return np.dtype(JaxOps().carrier(dtype.name)) if dtype.kind == "V" else dtype


def in_place(operation: Operation, *arrays: Any) -> Any:
    """On the CPU, read XLA's own buffers. `pure_callback` would copy them on the pool that is running the callback,
    which never ends if the pool has one thread."""

    def fill(context: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = operation(*map(np.asarray, buffers))

    dtype = np.dtype(operation.dtype)
    result = jax.ShapeDtypeStruct(operation.shape(*(x.shape for x in arrays)), _unpacked(dtype))
    return buffer_callback(fill, result)(*(x.astype(_unpacked(x.dtype)) for x in arrays)).astype(dtype)


def by_copy(operation: Operation, *arrays: Any) -> Any:
    """From any other device."""
    dtypes = [x.dtype for x in arrays]

    def compute(*copies: Any) -> np.ndarray:
        if [x.dtype for x in copies] != dtypes:
            raise TypeError("JAX narrowed 64-bit values on their way to the host; set jax_enable_x64 for all threads")
        return operation(*map(np.asarray, copies))

    result = jax.ShapeDtypeStruct(operation.shape(*(x.shape for x in arrays)), np.dtype(operation.dtype))
    return jax.pure_callback(compute, result, *arrays)
