"""Arrays as the bare memory that kernels take."""

import math

import numpy as np

_ALIGNMENT = 64


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def new_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialized array. A large one is aligned so that JAX and TensorFlow can adopt it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 14:
        return np.empty(shape, dtype)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -address(raw) % _ALIGNMENT)


def words(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, in the array's own byte order."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))
