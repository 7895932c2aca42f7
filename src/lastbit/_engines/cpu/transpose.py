"""Copies that swap two axes, several times as fast as NumPy's."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .llvm_ops import LlvmOps, traced, word_type
from .memory import address, new_array
from .threads import split, thread_count

_SIDE, _STRIP = 8, 64


@kernel
def _transposer(size: int) -> Callable[..., int]:
    """Transpose the matrices `start` to `stop`, in squares. Those at the far edges overlap the ones before them."""

    @traced
    def copy(ops: LlvmOps, x: Value, out: Value, height: Value, width: Value, start: Value, stop: Value) -> None:
        def matrix(number: Value) -> None:
            offset = number * height * width * size

            def square(row: Value, column: Value) -> None:
                row, column = ops.minimum(row, height - _SIDE), ops.minimum(column, width - _SIDE)
                places = [x + offset + ((row + i) * width + column) * size for i in range(_SIDE)]
                for place in places:
                    ops.prefetch(place + 128)
                for i, codes in enumerate(ops.transpose([ops.load(at, word_type(8 * size), _SIDE) for at in places])):
                    ops.store(out + offset + ((column + i) * height + row) * size, codes)

            def strip(top: Value) -> None:
                bottom = ops.minimum(top + _STRIP, height)
                ops.loop(0, width, _SIDE, lambda column: ops.loop(top, bottom, _SIDE, lambda row: square(row, column)))

            ops.loop(0, height, _STRIP, strip)

        ops.loop(start, stop, 1, matrix)

    return lambda x, out, height, width, start, stop: copy(x, out, height, width, start, stop)


def transposed_copy(x: np.ndarray) -> np.ndarray:
    """A contiguous copy of a stack of matrices, with its last two axes swapped."""
    count, height, width = x.shape
    if not x.flags.c_contiguous or min(height, width) < _SIDE:
        return np.ascontiguousarray(x.swapaxes(1, 2))
    copy_into(out := new_array((count, width, height), x.dtype), x.swapaxes(1, 2))
    return out


def copy_into(out: np.ndarray, x: np.ndarray) -> None:
    """As `np.copyto` into a contiguous array of the same shape, but faster if `x` is stored transposed."""
    if x.ndim < 2 or x.dtype != out.dtype or min(x.shape[-2:]) < _SIDE or not x.swapaxes(-1, -2).flags.c_contiguous:
        np.copyto(out, x)
        return
    *stack, width, height = x.shape
    copy = partial(_transposer(x.itemsize), address(x), address(out), height, width)
    split(copy, math.prod(stack), thread_count(x.size))
