"""Correctly rounded prefix sums.

A tile is cut into parts that add exactly in any order, and their running sums go into a ball for each element. A long
row is cut into segments, which start from the partial sums of those before them. A prefix that is left in doubt is
marked in the result, and a last kernel replaces the marks, from running sums of limbs.
"""

from collections.abc import Callable

from ..._arithmetic.formats import FLOAT32, FLOAT64, FLOATS, Format
from ..._arithmetic.summation import error_bounds
from ..._arithmetic.summation.addends import Addend
from ..._arithmetic.summation.certificate import certify, certify_float32, with_special_values
from ..._arithmetic.summation.compensated_sum import exact_depth
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.exact_ratios import Limbs
from ..._arithmetic.summation.statistics import STATISTICS
from ..._arithmetic.symbolic import Value
from .balls import Grid, nothing, upper_parts
from .compiler import Device, Tensor, kernel
from .limbs import Cells, touched, widen
from .passes import Result, round_sums
from .reading import Elements, Segments, Walk, reads_input
from .reduce import queue_partial_sums
from .segment_limbs import for_segments_in_doubt, gather_totals, queue_totals
from .tiling import Part, map_rows
from .triton_ops import F64, U32, TritonOps

# No zero, infinity or NaN has this code. A prefix that truly rounds to it is only worked out again.
_MARK = 1


def _add_tile(ops: TritonOps, x: Value, carry: Ball, witness: Value) -> list[Value]:
    """The balls of a tile's prefixes and of its end, and the witnesses of each."""

    def add_part(rest: Value, *balls: Value) -> list[Value]:
        upper = upper_parts(ops, rest)
        prefixes = error_bounds.add(ops, Ball(*balls[:3]), ops.running_sums(upper))
        # Written so, a rest of zero is −0, which changes no sum.
        return [-(upper - rest), *prefixes, *error_bounds.add(ops, Ball(*balls[3:]), ops.row_sums(upper))]

    def again(_: Value, __: Value, *state: Value) -> tuple[Value, ...]:
        rest, *balls = add_part(*state)
        return ops.abs(rest) > 0, rest, *balls

    def in_full() -> list[Value]:
        special = ops.select(finite, 0, x)
        witnesses = witness + ops.running_sums(special), witness + ops.row_sums(special)
        return [*ops.repeat(again, 0, ops.abs(rest) > 0, rest, *balls)[2:], *witnesses]

    finite = ops.abs(x) < float("inf")
    rest, *balls = add_part(ops.select(finite, x, 0), *carry, *carry)
    usual = [*balls, ops.spread(witness, x.raw.shape), witness]
    return ops.branch(ops.any((rest != 0) | ~finite), in_full, lambda: usual)


def _round(ops: TritonOps, ball: Ball, witness: Value, target: Format) -> list[Value]:
    def in_full() -> list[Value]:
        code, certain = certify(ops, ball, target)
        code, special = with_special_values(ops, code, witness, target)
        return [code, certain | special]

    if target != FLOAT32:
        return in_full()
    code, certain = certify_float32(ops, ball)
    return ops.branch(ops.any(~(certain & (ops.abs(witness) < float("inf")))), in_full, lambda: [code, certain])


@kernel
def _scan(walk: Walk, target: Format, several: bool) -> Callable[..., None]:
    def body(ops: TritonOps, out: Value, partials: Value, doubts: Value, all_rows: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        grid, results = Grid.of(segments, all_rows), segments.array(out, target.bits)
        start, witness = nothing(ops, (walk.rows, 1)), ops.constant(0, F64, (walk.rows, 1))
        if several:
            [start], witness, _ = grid.merge(partials, segments.number, "sum")

        def step(elements: Elements, doubt: Value, witness: Value, *carry: Value) -> list[Value]:
            *balls, witnesses, witness = _add_tile(ops, elements.x, Ball(*carry), witness)
            code, certain = _round(ops, Ball(*balls[:3]), witnesses, target)
            ops.store(results, elements.place, ops.select(certain, code, _MARK), elements.counted)
            return [doubt | ops.resize(elements.counted & ~certain, 32), witness, *balls[3:]]

        doubt = segments.each_tile(segments.inside, step, ops.constant(0, U32, walk.shape), witness, *start)[0]
        ops.store(ops.array(doubts, "uint8"), grid.place(segments.number), ops.row_maxima(doubt), segments.inside)

    return reads_input(body)


@kernel
def _exact_scan(walk: Walk, target: Format, several: bool) -> Callable[..., None]:
    def settle(segments: Segments, grid: Grid, cells: Cells, out: Value, totals: Value) -> None:
        ops, results = segments.ops, segments.array(out, target.bits)
        if several:
            gather_totals(cells, grid, walk, totals, segments.number)

        def step(elements: Elements) -> None:
            x = ops.select(ops.abs(elements.x) < float("inf"), elements.x, 0)  # nothing is marked from there on
            addend = Addend.of(ops, x, walk.source, False)
            first, stop = touched(ops, *widen(ops, addend, x != 0, 0, 0))
            marked = ops.load(results, elements.place, elements.counted) == _MARK

            def replace() -> None:
                before = cells.read()
                span = ops.minimum(first, before.first), ops.maximum(stop, before.stop)
                sums = Limbs(*span, lambda number: before.at(number) + ops.running_sums(addend.limb(ops, number)))
                code = round_sums(ops, Result(STATISTICS["sum"], target), sums, segments.length, walk.shape)
                ops.barrier()
                ops.store(results, elements.place, code, marked)

            ops.branch(ops.any(marked), replace)
            cells.add(Limbs(first, stop, lambda number: ops.row_sums(addend.limb(ops, number))))
            ops.barrier()

        segments.each_tile(grid.inside, step)

    return for_segments_in_doubt(walk, settle, 2)


def prefix_sums(device: Device, x: Tensor, axis: int, dtype: str) -> Tensor | None:
    """Along an axis that counts from the end; or None if there is no kernel for them."""

    def fill(part: Part, rows: int, out: int) -> None:
        (walk, programs, segments, words), target = part, FLOATS[dtype]
        # Ties are common among so many results, and only a start that is exact can settle them.
        partials = queue_partial_sums(device, part, rows, exact_depth(FLOAT64 in (walk.source, target)))
        doubts = device.scratch(segments * rows)
        device.launch(_scan(walk, target, segments > 1), programs, out, partials, doubts, rows, *words)
        totals, cells = queue_totals(device, part, rows, doubts, True), part.own_cells(device)
        device.launch(_exact_scan(walk, target, segments > 1), cells[2], out, totals, doubts, rows, *cells, *words)

    return map_rows(device, x, axis, dtype, fill)
