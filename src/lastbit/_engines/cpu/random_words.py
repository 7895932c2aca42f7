"""Rows of the random stream's 32-bit words. A word is the first digits of two adjacent elements."""

from collections.abc import Callable

import numpy as np

from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .llvm_ops import U32, U64, LlvmOps, traced
from .memory import address, new_array
from .noise import SLACK, draw_digits

_LANES, _CHUNK = 16, 1024


@kernel
def _drawer() -> Callable[..., int]:
    @traced
    def run(ops: LlvmOps, key0: Value, key1: Value, starts: Value, rows: Value, length: Value, out: Value) -> None:
        buffer = ops.scratch(4 * _CHUNK + SLACK)

        def one_row(row: Value) -> None:
            start = ops.load(starts + row * 8, U64)

            def chunk(done: Value) -> None:
                count, target = ops.minimum(length - done, _CHUNK), out + (row * length + done) * 4
                words = draw_digits(ops, "philox", (key0, key1), (start + done) * 2, count * 2, buffer)

                def copy(i: Value) -> None:
                    ops.store_some(target + i * 4, ops.load(words + i * 4, U32, _LANES), count - i)

                ops.loop(0, count, _LANES, copy)

            ops.loop(0, length, _CHUNK, chunk)

        ops.count(0, rows, one_row)

    return lambda key0, key1, starts, rows, length, out: run(key0, key1, starts, rows, length, out)


def draw_words(key: int, starts: np.ndarray, length: int) -> np.ndarray:
    starts, out = np.ascontiguousarray(starts, np.int64), new_array((len(starts), length), np.dtype(np.int32))
    _drawer()(key & 0xFFFFFFFF, key >> 32, address(starts), len(starts), length, address(out))
    return out
