"""Arrays as the bare memory that kernels take."""

import ctypes
import math
from collections.abc import Callable

import numpy as np

_ALIGNMENT = 64
_pointer_at = ctypes.c_void_p.from_address


def address(array: np.ndarray) -> int:
    """As `array.ctypes.data`, which takes as long as a small sum. The pointer is the first field of NumPy's struct."""
    return _pointer_at(id(array) + object.__basicsize__).value or 0


# That is NumPy's one private matter that lastbit relies on, and kernels would write anywhere if it changed.
if address(_PROBE := np.empty(2)[1:]) != _PROBE.ctypes.data:
    raise ImportError(f"NumPy {np.__version__} lays out its arrays in a new way; upgrade lastbit, or use NumPy 2.4")


def new_array(shape: tuple[int, ...], dtype: np.dtype, make: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    """An uninitialized array, or one of zeros. A large one is aligned so that JAX and TensorFlow can adopt it."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 14:
        return make(shape, dtype)
    raw = make(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -address(raw) % _ALIGNMENT)


def vector_at(start: int, count: int, dtype: np.dtype) -> np.ndarray:
    """The reverse of `address`. The caller keeps the memory alive."""
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(start)
    return np.ndarray(count, dtype, memoryview(memory))


def words(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, in the array's own byte order."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))
