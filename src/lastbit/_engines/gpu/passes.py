"""The kernels of a reduction: a fast pass that certifies its results, and an exact one for the rows left in doubt.

If rows have one segment, a program writes their results. Otherwise it writes partial sums, and a second kernel merges
them. Exact kernels always run, and return at once if none of their rows is in doubt, so the host never has to ask.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..._arithmetic.casts import rounding
from ..._arithmetic.formats import Format
from ..._arithmetic.summation.certificate import certify, with_special_values
from ..._arithmetic.summation.error_bounds import Ball, two_sum
from ..._arithmetic.summation.exact_ratios import Limbs, spread
from ..._arithmetic.summation.long_accumulator import round_limbs
from ..._arithmetic.summation.statistics import NOT_NEGATIVE_ZERO, Statistic, enclose
from ..._arithmetic.symbolic import Value
from .balls import Grid, Partial, add_up
from .compiler import kernel
from .limbs import Cells, Layout, counted, scanned
from .reading import Segments, Walk, each_program, reads_input
from .triton_ops import F64, U64, TritonOps


class Result(NamedTuple):
    statistic: Statistic
    target: Format

    def store(self, ops: TritonOps, out: Value, rows: Value, code: Value, mask: Value) -> None:
        ops.store(ops.array(out, f"uint{self.target.bits}"), rows, code, mask)


def _likely(ops: TritonOps, result: Result, partial: Partial, length: Value, correction: Value) -> tuple[Value, Value]:
    """Each row's likely code, and whether it is in doubt. The correction is the code of a float64."""
    (statistic, target), (sums, witness, count) = result, partial
    count, freedom, nan = ops.to_float(length, F64) if count is None else count, None, float("nan")
    zero = ops.constant(0, F64, count.raw.shape)
    if partial.length is not None:  # the sum of nothing is +0, and its mean is NaN
        sums = [ball._replace(high=ops.select(count == 0, 0, ball.high)) for ball in sums]
        witness = ops.select(count == 0, nan, witness) if statistic.averaged else witness
    if statistic.term == "moments":
        freedom, error = two_sum(count, -ops.from_bits(correction))
        witness = ops.select(freedom > 0, witness, nan)
        freedom = ops.select((error == 0) & (freedom > 2.0**-100) & (freedom < 2.0**100), freedom, nan)
    code, certain = certify(ops, enclose(ops, statistic, sums, Ball(count, zero, zero), freedom), target)
    code, special = with_special_values(ops, code, witness, target)
    return ops.resize(code, 64), ~special & ~certain


def round_sums(ops: TritonOps, result: Result, sums: Limbs, count: Value, shape: tuple[int, int]) -> Value:
    """The fast pass has settled the sums of special values, and those that are all −0."""
    flags = ops.constant(NOT_NEGATIVE_ZERO, U64, shape)
    return round_limbs(ops, *result, count, flags, (sums.first, sums.stop + 2), sums.at)


def _round_cells(ops: TritonOps, result: Result, cells: Cells, count: Value, correction: Value, height: int) -> Value:
    if result.statistic.term != "moments":
        return round_sums(ops, result, cells.read(), count, (height, 1))
    count, rooted = ops.spread(count, (height, 1)), result.statistic.rooted
    parts = spread(ops, cells.read(0), cells.read(1), count, ops.from_bits(correction), rooted, cells.add_up)
    return rounding.round_parts(ops, parts, rounding.format_constants(result.target, "nearest_even", False, 64))


def _exactly(segments: Segments, result: Result, doubtful: Value, correction: Value, scratch: Value) -> Value:
    """The codes of whole rows. Only moments need the scratch memory."""
    ops, walk = segments.ops, segments.walk
    if walk.term != "moments":
        count = counted(segments, doubtful) if walk.masked and result.statistic.averaged else segments.length
        return round_sums(ops, result, scanned(segments, walk.term, doubtful), count, (walk.rows, 1))
    cells = Cells.own(segments, scratch, doubtful)
    cells.add_segment(segments)
    ops.barrier()
    return _round_cells(ops, result, cells, cells.count() if walk.masked else segments.length, correction, walk.rows)


def in_doubt(ops: TritonOps, doubts: Value, rows: Value, inside: Value) -> Value:
    return ops.load(ops.array(doubts, "uint8"), rows, inside) != 0


# Rows of one segment


@kernel
def fast(walk: Walk, depth: int, result: Result) -> Callable[..., None]:
    def body(ops: TritonOps, out: Value, correction: Value, doubts: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        code, doubtful = _likely(ops, result, add_up(segments, depth), segments.length, correction)
        result.store(ops, out, segments.rows, code, segments.inside)
        ops.store(ops.array(doubts, "uint8"), segments.rows, doubtful, segments.inside)

    return reads_input(body)


@kernel
def exact(walk: Walk, result: Result) -> Callable[..., None]:
    def body(
        ops: TritonOps,
        out: Value,
        correction: Value,
        doubts: Value,
        scratch: Value,
        programs: Value,
        launched: Value,
        *words: Value,
    ) -> None:
        def work(program: Value) -> None:
            segments = Segments(ops, walk, words, program)
            doubtful = in_doubt(ops, doubts, segments.rows, segments.inside)

            def settle() -> None:
                result.store(
                    ops, out, segments.rows, _exactly(segments, result, doubtful, correction, scratch), doubtful
                )

            ops.branch(ops.any(doubtful), settle)

        each_program(ops, programs, launched, work)

    return reads_input(body)


@kernel
def both(walk: Walk, depth: int, result: Result) -> Callable[..., None]:
    """`fast` and `exact` in one launch. It takes more registers, which costs nothing if there are few programs."""

    def body(ops: TritonOps, out: Value, correction: Value, scratch: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        likely, doubtful = _likely(ops, result, add_up(segments, depth), segments.length, correction)
        doubtful = doubtful & segments.inside

        def settle() -> list[Value]:
            return [ops.select(doubtful, _exactly(segments, result, doubtful, correction, scratch), likely)]

        result.store(
            ops, out, segments.rows, ops.branch(ops.any(doubtful), settle, lambda: [likely])[0], segments.inside
        )

    return reads_input(body)


# Rows of several segments


@kernel
def partial_sums(walk: Walk, depth: int, centred: bool) -> Callable[..., None]:
    def body(ops: TritonOps, partials: Value, all_rows: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        place = Grid.of(segments, all_rows).place(segments.number)
        add_up(segments, depth, centred).store(ops, partials, place, segments.inside)

    return reads_input(body)


def _grid(ops: TritonOps, shape: tuple[int, int], all_rows: Value) -> Grid:
    rows = ops.program() * shape[0] + ops.iota(*shape)[0]
    return Grid(ops, shape, rows, rows < all_rows, all_rows)


@kernel
def condense(term: str, masked: bool, shape: tuple[int, int]) -> Callable[..., None]:
    """Merge partial sums into one for each row."""

    def body(ops: TritonOps, partials: Value, segments: Value, all_rows: Value, out: Value) -> None:
        grid = _grid(ops, shape, all_rows)
        grid.merge(partials, segments, term, masked).store(ops, out, grid.rows, grid.inside)

    return body


@kernel
def merge(result: Result, layout: Layout, shape: tuple[int, int]) -> Callable[..., None]:
    """Merge partial sums into results, and clear the cells."""

    def body(
        ops: TritonOps,
        partials: Value,
        segments: Value,
        all_rows: Value,
        count: Value,
        correction: Value,
        out: Value,
        doubts: Value,
        cells: Value,
    ) -> None:
        grid = _grid(ops, shape, all_rows)
        partial = grid.merge(partials, segments, result.statistic.term, layout.masked)
        code, doubtful = _likely(ops, result, partial, count, correction)
        result.store(ops, out, grid.rows, code, grid.inside)
        ops.store(ops.array(doubts, "uint8"), grid.rows, doubtful, grid.inside)
        Cells(ops, layout, shape, cells, grid.rows, grid.inside).clear()

    return body


@kernel
def exact_sums(walk: Walk, layout: Layout) -> Callable[..., None]:
    """Add to the cells of the rows in doubt."""

    def body(ops: TritonOps, cells: Value, doubts: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        doubtful = in_doubt(ops, doubts, segments.rows, segments.inside)
        own = Cells(ops, layout, walk.shape, cells, segments.rows, doubtful)
        ops.branch(ops.any(doubtful), lambda: own.add_segment(segments))

    return reads_input(body)


@kernel
def finish(result: Result, layout: Layout, shape: tuple[int, int]) -> Callable[..., None]:
    """Turn the cells of the rows in doubt into results."""

    def body(
        ops: TritonOps, all_rows: Value, count: Value, correction: Value, out: Value, doubts: Value, cells: Value
    ) -> None:
        grid = _grid(ops, shape, all_rows)
        doubtful = in_doubt(ops, doubts, grid.rows, grid.inside)

        def settle() -> None:
            own = Cells(ops, layout, shape, cells, grid.rows, doubtful)
            code = _round_cells(ops, result, own, own.count() if layout.masked else count, correction, shape[0])
            result.store(ops, out, grid.rows, code, doubtful)

        ops.branch(ops.any(doubtful), settle)

    return body
