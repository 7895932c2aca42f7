"""A call of an inner loop, and its bare memory as arrays."""

import ctypes
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .compat import LoopFunction, take_errors

# An operand's steps may be negative, so the buffer behind a view of it is all of memory, from address 1.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))


class Call(NamedTuple):
    """The addresses with which NumPy calls a loop."""

    pointers: int
    lengths: int
    steps: int
    data: int | None


def run_at(address: int, call: Call) -> int:
    """Call a loop, and return its floating-point errors."""
    take_errors()
    LoopFunction(address)(*call)
    return int(take_errors())


def words_at(address: int, count: int) -> list[int]:
    return (ctypes.c_ssize_t * count).from_address(address)[:]


def view_at(address: int, shape: Sequence[int], steps: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, _MEMORY, max(address - 1, 0), steps)


def real_dtype(dtype: np.dtype) -> np.dtype:
    """That of a complex dtype's parts, or else itself."""
    return np.dtype(dtype.char.lower())
