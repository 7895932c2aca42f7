"""The gradient of maximum pooling: each value goes to the position that it names, and those that meet are summed.

The sums are plain float64 ones, whose every addition is checked. So few values meet that nearly all are exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...._arithmetic.casts.sixteen_bits import round_float64
from ...._arithmetic.formats import FLOATS
from ...._arithmetic.formulas.steps import from_code
from ...._arithmetic.ops import Word
from ...._arithmetic.summation.error_bounds import two_sum
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F64, U8, U64, LlvmOps, word_type
from ..memory import address, new_array
from ..records import taking
from ..threads import split, thread_count
from .tiles import LANES, Task


class Scatter(NamedTuple):
    """The addresses of contiguous values, of their int64 positions and of the result, all of shape (groups, positions,
    channels); and how many positions the first two have, and the last."""

    values: Word
    places: Word
    out: Word
    channels: Word
    old_length: Word
    new_length: Word


class _Doubts(NamedTuple):
    """The address of a byte for each group."""

    address: Word


@kernel
def _scattering(dtype: str) -> Callable[..., int]:
    code = word_type(FLOATS[dtype].bits)
    itemsize = FLOATS[dtype].bits // 8

    @taking(Task, Scatter, _Doubts)
    def run(ops: LlvmOps, task: Task, job: Scatter, doubts: _Doubts) -> None:
        old_size = job.old_length * job.channels
        new_size = job.new_length * job.channels

        def one_group(group: Value) -> None:
            def each_value(body: Callable[[Value, Value], Value]) -> Value:
                """`body(index, address of its sum)` says whether it went wrong, and this whether any did."""

                def one(index: Value, channel: Value, wrong: Value) -> list[Value]:
                    place = ops.load(job.places + index * 8, U64)
                    total = task.scratch + (ops.minimum(place, job.new_length - 1) * job.channels + channel) * 8
                    wrong = wrong | (place >= job.new_length) | body(index, total)
                    return [ops.select(channel + 1 == job.channels, 0, channel + 1), wrong]

                first = group * old_size
                return ops.count(first, first + old_size, one, ops.constant(0, U64), no)[1]

            def start(_: Value, total: Value) -> Value:
                """A sum of no terms is +0, but one of nothing but −0 is −0."""
                ops.store(total, ops.constant(-0.0, F64))
                return no

            def add(index: Value, total: Value) -> Value:
                value = ops.to_float64(from_code(ops, dtype, ops.load(job.values + index * itemsize, code)))
                new, error = two_sum(ops.load(total, F64), value)
                ops.store(total, new)
                return ops.abs(error) > 0  # it is NaN beside a sum that is not finite, and so is right

            def write(first: Value) -> None:
                totals = ops.load(task.scratch + first * 8, F64, LANES)
                clear(first)
                if dtype == "float32":
                    codes = ops.to_float32(totals)
                else:
                    codes = ops.select(totals != totals, FLOATS[dtype]._nan_code, round_float64(ops, dtype, totals))
                    codes = ops.resize(codes, 16)
                ops.store_some(job.out + (group * new_size + first) * itemsize, codes, new_size - first)

            each_value(start)
            ops.store(doubts.address + group, ops.resize(each_value(add), U8.width))
            ops.loop(0, new_size, LANES, write)

        def clear(first: Value) -> None:
            ops.store(task.scratch + first * 8, ops.constant(0, F64, LANES))

        no = ops.constant(0, word_type(1))
        ops.loop(0, new_size, LANES, clear)
        ops.count(task.start, task.stop, one_group)

    return run


def scatter_sums(dtype: str, groups: int, job: Scatter) -> list[int]:
    """Returns the groups that it got wrong, since an addition was not exact or a position was out of range."""
    doubts = np.empty(groups, np.uint8)
    size = job.new_length * job.channels
    run = _scattering(dtype)

    def some(start: int, stop: int) -> None:
        sums = new_array((size + LANES,), np.dtype(np.float64))
        run((address(sums), start, stop, *job, address(doubts)))

    split(some, groups, thread_count(groups * size))
    return doubts.nonzero()[0].tolist()
