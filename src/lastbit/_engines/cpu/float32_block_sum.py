"""Exact sums of short stretches of float32, at the speed of plain addition.

A lane adds at most 2**7 numbers in float64. If their exponents run from e to E, every partial sum is a multiple of
2**(e - 23) below 2**(E + 8). So none is rounded as long as E - e is at most 22.
"""

from collections.abc import Callable

import numpy as np

from ..._arithmetic.summation import error_bounds
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .llvm_ops import F64, U32, U64, LlvmOps, lanes_of, traced
from .memory import address

LANES = 16
LONGEST = LANES << 7
_SPREAD = 22


@kernel
def _summer() -> Callable[..., int]:
    @traced
    def add(ops: LlvmOps, starts: Value, count: Value, length: Value, out: Value) -> None:
        def stretch(row: Value) -> None:
            x = ops.load(starts + row * 8, U64)

            def step(i: Value, total: Value, most: Value, least: Value) -> list[Value]:
                ops.prefetch(x + (i + 512) * 4)
                code = ops.load(x + i * 4, U32, LANES)
                size = code << 1  # less one, a zero wraps round and is never the least
                total = total + ops.to_float(ops.from_bits(code), F64)
                return [total, ops.maximum(most, size), ops.minimum(least, size - 1)]

            empty = ops.constant(-0.0, F64, LANES), ops.constant(0, U32, LANES), ops.constant(-1, U32, LANES)
            total, most, least = ops.loop(0, length, LANES, step, *empty)
            zero = ops.constant(0, F64, LANES)
            ball = Ball(total, zero, ops.select(most >> 24 > (least >> 24) + _SPREAD, float("inf"), zero))
            while (half := lanes_of(ball.high) // 2) > 0:
                halves = (Ball(*(ops.shuffle(part, range(at, at + half)) for part in ball)) for at in (0, half))
                ball = error_bounds.merge(ops, *halves)
            for plane, part in enumerate(ball):
                ops.store(out + (count * plane + row) * 8, ops.lane(part, 0))

        ops.loop(0, count, 1, stretch)

    return lambda starts, count, length, out: add(starts, count, length, out)


def stretch_sums(x: np.ndarray) -> np.ndarray:
    """Planes of balls, one for each stretch. The last axis is adjacent, and a multiple of LANES up to LONGEST."""
    starts = np.array(address(x), np.int64)
    for length, stride in zip(x.shape[:-1], x.strides, strict=False):
        starts = np.add.outer(starts, np.arange(length) * stride)
    planes = np.empty((3, starts.size))
    _summer()(address(starts), starts.size, x.shape[-1], address(planes))
    return planes
