"""Settles single results of a product, as `vecdot` would: by a compensated sum, or else by an exact one."""

from collections.abc import Callable

import numpy as np

from ...._arithmetic.formats import Format
from ...._arithmetic.summation.certificate import certify
from ...._arithmetic.summation.compensated_sum import Cascade, Term
from ...._arithmetic.summation.error_bounds import Ball
from ...._arithmetic.summation.statistics import STATISTICS
from ...._arithmetic.symbolic import Value
from .. import long_accumulator
from ..compiler import kernel
from ..elements import Source, load_codes, reals_of
from ..geometry import integers_at, locate
from ..llvm_ops import F64, U64, LlvmOps, lanes_of, traced
from ..memory import address
from ..rows import BATCH
from .plan import Plan
from .results import size_of
from .vectors import LANES, VECTOR, filled, first_lanes, gather, load, when


@kernel
def compensator(sources: tuple[Source, Source], target: Format) -> Callable[..., int]:
    """Write the listed results that a compensated sum settles. Returns how many are left, now first in the list.

    The products must be exact in float64. Since the first pass left these results in doubt, their elements are finite
    and their products are not all −0. So a strided column is read only where the row is not zero.
    That is not so for 8-bit results, where a NaN can look like a doubt.
    """
    size = size_of(target)

    def read(ops: LlvmOps, source: Source, at: Value, stride: Value, count: Value) -> Value:
        [codes] = ops.branch(
            (stride != source.size) | (count < LANES),
            lambda: [load_codes(ops, source, at, LANES, stride=stride, count=count)],
            lambda: [load_codes(ops, source, at, LANES)],
        )
        return reals_of(ops, source.format, codes)

    @traced
    def add_run(
        ops: LlvmOps, state: Value, x: Value, y: Value, length: Value, x_stride: Value, y_stride: Value, fresh: Value
    ) -> None:
        def step(i: Value, *old: Value) -> list[Value]:
            inside, short, at = first_lanes(ops, length - i), length - i < LANES, y + i * y_stride
            row = ops.select(inside, read(ops, sources[0], x + i * x_stride, x_stride, length - i), 0)
            wanted = row != 0 if size > 1 else inside

            def add(codes: Value) -> list[Value]:
                new = Cascade(old[:2], old[2]).add(ops, Term(row * reals_of(ops, sources[1].format, codes)))
                return [*new.sums, new.magnitude]

            def strided() -> list[Value]:
                places = ops.select(wanted, at + ops.iota(U64, LANES) * y_stride, y)
                return ops.branch(~ops.any(wanted), lambda: old, lambda: add(gather(ops, sources[1], places)))

            return ops.branch(
                (y_stride != sources[1].size) | short, strided, lambda: add(load_codes(ops, sources[1], at, LANES))
            )

        places = [state + part * VECTOR for part in range(3)]
        start = (ops.select(fresh != 0, filled(ops, 0), load(ops, at)) for at in places)
        for at, part in zip(places, ops.loop(0, length, LANES, step, *start), strict=True):
            ops.store(at, part)

    @traced
    def write(ops: LlvmOps, state: Value, length: Value, place: Value) -> Value:
        parts = [load(ops, state + part * VECTOR) for part in range(3)]
        while half := lanes_of(parts[0]) // 2:
            low, high = ([ops.shuffle(part, range(at, at + half)) for part in parts] for at in (0, half))
            merged = Cascade(tuple(low[:2]), low[2]).merge(ops, Cascade(tuple(high[:2]), high[2]))
            parts = [*merged.sums, merged.magnitude]
        *sums, magnitude = (ops.lane(part, 0) for part in parts)
        zero = ops.constant(0, F64)
        ball = Cascade(tuple(sums), magnitude).add_to(ops, Ball(zero, zero, zero), ops.to_float(length, F64, True), 1)
        code, certain = certify(ops, ball, target)
        when(ops, certain, lambda: ops.store(place, code))
        return certain

    def run(x: int, y: int, out: int, table: int, length: int, addresses: int, count: int, state: int) -> int:
        listed, left = integers_at(addresses, count), 0
        for n in range(count):
            x_at, y_at, _, _, _ = locate(table, False, (listed[n] - out) // size)
            done = 0
            while done < length:
                x_in, y_in, run_length, x_stride, y_stride = locate(table, True, done)
                add_run(state, x + x_at + x_in, y + y_at + y_in, run_length, x_stride, y_stride, done == 0)
                done += run_length
            if not write(state, length, listed[n]):
                listed[left] = listed[n]
                left += 1
        return left

    return run


def settle_exactly(plan: Plan, x: int, y: int, out: np.ndarray, indices: np.ndarray) -> None:
    """Write the results at some indices of the flat array `out`."""
    finish = long_accumulator.finisher(STATISTICS["vecdot"], plan.target)
    for start in range(0, len(indices), BATCH):
        batch = indices[start : start + BATCH]
        results, lengths = np.empty(len(batch), out.dtype), np.ones(len(batch), np.int64)
        cells = exact_cells(plan, x, y, batch, False)
        finish(address(cells), len(batch), address(lengths), address(results))
        out[batch] = results


def exact_cells(plan: Plan, x: int, y: int, indices: np.ndarray, carried: bool) -> np.ndarray:
    """The long accumulators of some results."""
    cells, add_up = long_accumulator.new_cells(len(indices)), long_accumulator.summer("product", plan.sources)
    add_up(x, y, address(plan.table), address(indices), len(indices), 0, plan.length, address(cells), 0, carried)
    return cells
