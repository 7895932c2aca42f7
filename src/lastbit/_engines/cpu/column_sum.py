"""Sums and means down a stack of a few long rows, as an all-reduce has. float64 nearly always holds such sums."""

from collections.abc import Callable

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.summation.certificate import nearest_code
from ..._arithmetic.summation.elementwise_sums import narrow_code, quotient_to_odd
from ..._arithmetic.summation.error_bounds import two_sum
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .elements import Source, load_reals
from .float_mode import ieee_mode
from .llvm_ops import F64, LlvmOps, traced
from .memory import address, new_array
from .reduce import reduce_rows
from .threads import split, thread_count

_LANES = 16


@kernel
def _adder(dtype: str, averaged: bool) -> Callable[..., int]:
    format = FLOATS[dtype]
    source = Source(format)

    @traced
    def add(ops: LlvmOps, x: Value, rows: Value, stride: Value, count: Value, out: Value, doubts: Value) -> None:
        divisor = ops.to_float(rows, F64)

        def step(i: Value) -> None:
            def read(row: Value | int) -> Value:
                return load_reals(ops, source, x + i * source.size + stride * row, _LANES, count=count - i)

            def one_more(row: Value, total: Value, lost: Value) -> list[Value]:
                total, error = two_sum(total, read(row))
                return [total, lost + ops.abs(error)]

            first = read(0)
            total, lost = ops.loop(1, rows, 1, one_more, first, first - first)
            zero = ops.constant(0, F64, _LANES)
            if averaged:
                total = quotient_to_odd(ops, total, zero, divisor)
            if dtype in ("float32", "bfloat16", "float16"):
                code = ops.resize(narrow_code(ops, dtype, total), format.bits)
            else:
                code = nearest_code(ops, total, zero, format)
            ops.store(out + i * source.size, code, count=count - i)
            ops.store(doubts + i, ops.resize(lost != 0, 8), count=count - i)

        ops.loop(0, count, _LANES, step)

    return lambda x, rows, stride, count, out, doubts: add(x, rows, stride, count, out, doubts)


def reduce_stack(name: str, x: np.ndarray) -> np.ndarray:
    """The "sum" or "mean" of each column of a contiguous matrix of floats of up to 32 bits, in its own dtype."""
    out, doubts = new_array(x.shape[1:], x.dtype), np.empty(x.shape[1], bool)
    run = _adder(x.dtype.name, name == "mean")

    def piece(start: int, stop: int) -> None:
        skip = start * x.itemsize
        run(address(x) + skip, len(x), x.strides[0], stop - start, address(out) + skip, address(doubts) + start)

    with ieee_mode():
        split(piece, len(out), thread_count(x.size))
        if (doubtful := np.flatnonzero(doubts)).size:
            out[doubtful] = reduce_rows(name, [x[:, doubtful]], (-2,), x.dtype)
    return out
