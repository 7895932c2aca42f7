"""The kernels of a reduction: a fast pass that certifies its results, and an exact one for the rows left in doubt.

A program takes one segment of each row of a tile. If rows have one segment, it writes their results. Otherwise it
writes partial sums, and a second kernel merges them. Exact kernels always run, and return at once if none of their
rows is in doubt, so the host never has to ask.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._arithmetic.formats import BFLOAT16, FLOAT64, Format
from ..._arithmetic.summation import compensated_sum
from ..._arithmetic.summation.addends import Addend
from ..._arithmetic.summation.certificate import certify, with_special_values
from ..._arithmetic.summation.compensated_sum import Cascade, Term
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.long_accumulator import LOW_HALF, carry_of, round_limbs
from ..._arithmetic.summation.statistics import NOT_NEGATIVE_ZERO, Statistic, enclose
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .tables import look_up
from .triton_ops import F64, U32, U64, TritonOps

# With aligned rows, a thread loads this many adjacent elements at once.
GROUP = 8
# A partial sum is a ball and a witness, which is a plain sum that is finite if and only if all the elements are.
PARTIAL_FIELDS = 4
_UNROLL = 2


class Result(NamedTuple):
    statistic: Statistic
    target: Format


class Walk(NamedTuple):
    """How programs read their elements."""

    source: Format
    squared: bool
    # A row's elements are adjacent ("along"), or rows are ("across"), or arrays in a "table" make one row, or a row is
    # one column of some "listed" lines of a matrix.
    layout: str
    aligned: bool
    rows: int  # of a tile
    lanes: int

    @property
    def stride(self) -> int:
        """How many elements of each row one turn of the loop reads."""
        return self.lanes * _UNROLL


class _Segments:
    """The elements of one program. The input has shape (outer, height, length), or (outer, length, height) if read
    across, and a segment is `turns` turns of the loop. With a table, `x` and `height` are its address and length.

    If listed, `length` is the longest row's, and `x` is the address of four words: the addresses of a matrix, of a list
    of its lines, and of where each group starts in that list; and the number of its columns.
    """

    def __init__(self, ops: TritonOps, walk: Walk, x: Value, height: Value, length: Value, turns: Value) -> None:
        self.ops, self.walk = ops, walk
        rows, self._lanes = ops.iota(walk.rows, walk.lanes)
        outer, self.number = ops.constant(0, U64), ops.program()
        if walk.layout == "table":
            segment, field = look_up(ops, x, height, 2)
            x, length, height = field(0), field(1), outer + 1
        else:
            tiles = (height + (walk.rows - 1)) / walk.rows
            segments = (length + turns * walk.stride - 1) / (turns * walk.stride)
            rest = self.number / tiles
            rows, outer = (self.number - rest * tiles) * walk.rows + rows, rest / segments
            segment = self.number = rest - outer * segments
        across = walk.layout == "across"
        if walk.aligned:  # tell the compiler what the host knows
            height, length = (height / GROUP * GROUP, length) if across else (height, length / GROUP * GROUP)
        self.rows, self.inside = outer * height + rows, rows < height
        self._first = segment * turns
        self._index: Callable[[Value, Value], Value]
        if walk.layout == "listed":
            x, length, all_turns = self._follow_list(ops.array(x, U64), rows)
        else:
            starts = outer * height * length + rows if across else rows * length
            self._index = lambda columns, mask: starts + columns * (height if across else 1)
            all_turns = (length + (walk.stride - 1)) / walk.stride
        self._array, self._length = ops.array(x, f"uint{walk.source.bits}", walk.aligned), length
        self.turns = ops.minimum(turns, all_turns - self._first)

    def _follow_list(self, words: Value, rows: Value) -> tuple[Value, Value, Value]:
        """The matrix's address, the length of each row, and the turn at which this tile can stop."""
        ops, stride = self.ops, self.walk.stride
        matrix, lines, starts, width = (ops.load(words, field) for field in range(4))
        group, listed = rows / width, ops.array(lines, U64)
        start, stop = (ops.load(ops.array(starts, U64), group + end, self.inside) for end in (0, 1))
        self._index = lambda columns, mask: ops.load(listed, start + columns, mask) * width + (rows - group * width)
        longest = ops.resize(ops.largest(ops.resize((stop - start + (stride - 1)) / stride, 32)), 64)
        return matrix, stop - start, ops.maximum(longest, self._first)

    def scan(self, turns: Value, wanted: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """Do `state = step(x, *state)` for each tile of float64 elements. Rows that are not wanted read as −0."""
        ops, source = self.ops, self.walk.source

        def read(tile: Value) -> Value:
            columns = tile * self.walk.lanes + self._lanes
            mask = wanted & (columns < self._length)
            index, negative_zero = self._index(columns, mask), 1 << (source.bits - 1)
            if source.bits > 16:
                return ops.load(self._array, index, mask, negative_zero)
            # Triton 3.6 turns every other copy of this padding into a NaN when it packs 16-bit words.
            codes = ops.load(self._array, index, mask)
            codes = codes if self.walk.squared else ops.select(mask, codes, negative_zero)
            return ops.resize(codes, 32) << 16 if source == BFLOAT16 else codes

        def turn(number: Value, *carried: Value) -> Sequence[Value]:
            for codes in [read((self._first + number) * _UNROLL + part) for part in range(_UNROLL)]:
                carried = tuple(step(ops.to_float(ops.from_bits(codes), F64), *carried))
            return carried

        return ops.count(0, turns, turn, *state)


def _empty(ops: TritonOps, depth: int, shape: tuple[int, int]) -> list[Value]:
    """A cascade's sums, its magnitude, and a witness."""
    return [ops.constant(-0.0, F64, shape)] * (depth + 1) + [ops.constant(0, F64, shape)] * 2


def fold_lanes(ops: TritonOps, lanes: Cascade, steps: Value) -> Ball:
    """Add up the lanes of each row, after up to `steps` numbers have entered the last sum of each.

    The order of `row_sums` is unknown. So each sum but the last is first split at a power of two, over twice the
    row's magnitudes together (Rump, Ogita and Oishi, 2008). The upper parts then add exactly in any order, and the
    lower ones go down the cascade. In the last sum, a number passes through at most one addition for each lane.
    """
    totals = []
    for level, _ in enumerate(lanes.sums[:-1]):
        x = lanes.sums[level]
        binade = ops.bits_of(ops.row_sums(ops.abs(x))) & (0x7FF << 52)
        splitter = ops.from_bits(ops.maximum(binade, 1 << 52)) * 8
        upper = ops.select(x == 0, x, (splitter + x) - splitter)
        totals.append(ops.row_sums(upper))
        lanes = lanes._enter(ops, x - upper, level + 1)
    row = Cascade((*totals, ops.row_sums(lanes.sums[-1])), ops.row_sums(lanes.magnitude))
    shape = row.magnitude.raw.shape
    start = Ball(*(ops.constant(part, F64, shape) for part in (-0.0, 0, 0)))
    return row.add_to(ops, start, ops.to_float(steps + lanes.magnitude.raw.shape[1], F64), 1)


def _write_results(
    ops: Any, result: Result, ball: Ball, witness: Value, count: Value, rows: Value, inside: Value, *places: Value
) -> Value:
    """Write each row's likely result, and whether it is in doubt, which is also returned."""
    statistic, target = result
    zero = ops.constant(0, F64)
    exact_count = Ball(ops.to_float(count, F64), zero, zero)
    code, certain = certify(ops, enclose(ops, statistic, [ball], exact_count, None), target)
    code, special = with_special_values(ops, code, witness, target)
    doubtful = inside & ~special & ~certain
    ops.store(ops.array(places[0], f"uint{target.bits}"), rows, code, inside)
    ops.store(ops.array(places[1], "uint8"), rows, doubtful, inside)
    return doubtful


def _finite(ops: TritonOps, rows: int) -> Value:
    """The flags of rows in doubt. The fast pass has settled those of special values, and those that are all −0."""
    return ops.constant(NOT_NEGATIVE_ZERO, U64, (rows, 1))


def _in_doubt(ops: TritonOps, doubts: Value, rows: Value, inside: Value) -> Value:
    return ops.load(ops.array(doubts, "uint8"), rows, inside) != 0


@kernel
def fast(walk: Walk, depth: int, result: Result | None) -> Callable[..., None]:
    """With no `result`, write partial sums to `out`, in shape (segments, all_rows)."""
    wide = walk.source == FLOAT64

    def body(
        ops: TritonOps, x: Value, height: Value, length: Value, turns: Value, out: Value, doubts: Value, all_rows: Value
    ) -> None:
        segments = _Segments(ops, walk, x, height, length, turns)

        def step(x: Value, *state: Value) -> list[Value]:
            *sums, magnitude, witness = state
            [term] = compensated_sum.terms(ops, "square" if walk.squared else "sum", x, None, depth, wide)
            added = Cascade(tuple(sums), magnitude).add(ops, term)
            if wide:  # narrower elements cannot overflow the first sum, which is then a witness as it is
                witness = ops.fma(ops.abs(x) if walk.squared else x, 2.0**-100, witness)
            return [*added.sums, added.magnitude, witness]

        empty = _empty(ops, depth, (walk.rows, walk.lanes))
        *sums, magnitude, witness = segments.scan(segments.turns, segments.inside, step, *empty)
        witness = ops.row_sums(witness if wide else sums[0])
        ball = fold_lanes(
            ops, Cascade(tuple(sums), magnitude), segments.turns * (_UNROLL * (1 + (wide and walk.squared)))
        )
        if result is not None:
            _write_results(ops, result, ball, witness, length, segments.rows, segments.inside, out, doubts)
            return
        first = (segments.number * all_rows + segments.rows) * PARTIAL_FIELDS
        for index, field in enumerate((*ball, witness)):
            ops.store(ops.array(out, F64), first + index, field, segments.inside)

    return body


@kernel
def merge(result: Result, tile: tuple[int, int], span: range) -> Callable[..., None]:
    """Merge partial sums into results, and clear the limbs of the rows in doubt."""

    def body(
        ops: TritonOps,
        partials: Value,
        segments: Value,
        all_rows: Value,
        count: Value,
        out: Value,
        doubts: Value,
        cells: Value,
    ) -> None:
        rows, lanes = ops.iota(*tile)
        rows = ops.program() * tile[0] + rows
        inside, array = rows < all_rows, ops.array(partials, F64, True)

        def step(turn: Value, *state: Value) -> list[Value]:
            *sums, magnitude, witness, radius = state
            segment = turn * tile[1] + lanes
            first, mask = (segment * all_rows + rows) * PARTIAL_FIELDS, inside & (segment < segments)
            part = [ops.load(array, first + index, mask, -0.0) for index in range(PARTIAL_FIELDS)]
            added = Cascade(tuple(sums), magnitude).add(ops, Term(part[0], [part[1]]))
            return [*added.sums, added.magnitude, witness + part[3], radius + part[2]]

        turns = (segments + (tile[1] - 1)) / tile[1]
        *sums, magnitude, witness, radius = ops.count(0, turns, step, *_empty(ops, 2, tile), ops.constant(0, F64, tile))
        ball = fold_lanes(ops, Cascade(tuple(sums), magnitude), turns * 2)
        ball = ball._replace(radius=ball.radius + ops.row_sums(radius))
        doubtful = _write_results(ops, result, ball, ops.row_sums(witness), count, rows, inside, out, doubts)

        def clear(turn: Value) -> None:
            limb = turn * tile[1] + lanes
            ops.store(ops.array(cells, U64), rows * len(span) + limb, limb & 0, doubtful & (limb < len(span)))

        ops.count(0, -(-len(span) // tile[1]), clear)

    return body


@kernel
def exact(walk: Walk, span: range, result: Result | None) -> Callable[..., None]:
    """Read the elements once for each limb that they touch. With no `result`, add to the limbs at `out`."""
    shape = walk.rows, walk.lanes

    def body(ops: TritonOps, x: Value, height: Value, length: Value, turns: Value, out: Value, doubts: Value) -> None:
        segments = _Segments(ops, walk, x, height, length, turns)
        doubtful = _in_doubt(ops, doubts, segments.rows, segments.inside)

        def addend(x: Value) -> Addend:
            return Addend.of(ops, x, walk.source, walk.squared)

        def widen(x: Value, depth: Value, reach: Value) -> list[Value]:
            term = addend(x)
            ends = 2**16 - term.lowest, term.lowest + term.bits
            return [ops.maximum(old, ops.select(x != 0, new, 0)) for old, new in zip((depth, reach), ends, strict=True)]

        def settle() -> None:
            ends = segments.scan(segments.turns, doubtful, widen, *[ops.constant(0, U32, shape)] * 2)
            depth, reach = (ops.resize(ops.largest(end), 64) for end in ends)
            first, stop = (2**16 - depth) >> 5, (reach + 31) >> 5

            def limb(number: Value) -> Value:
                def add(x: Value, total: Value) -> list[Value]:
                    return [total + addend(x).limb(ops, number)]

                needed = ops.select(number < stop, segments.turns, 0)
                return ops.row_sums(segments.scan(needed, doubtful, add, ops.constant(0, U64, shape))[0])

            def publish(number: Value) -> None:
                total, cell = limb(number), segments.rows * len(span) + (number - span.start)
                ops.add_atomically(ops.array(out, U64), cell, total & LOW_HALF, doubtful)
                ops.add_atomically(ops.array(out, U64), cell + 1, carry_of(total), doubtful)

            if result is None:
                ops.count(first, stop, publish)
            else:
                code = round_limbs(ops, *result, length, _finite(ops, walk.rows), (first, stop + 2), limb)
                ops.store(ops.array(out, f"uint{result.target.bits}"), segments.rows, code, doubtful)

        ops.branch(ops.any(doubtful), settle)

    return body


@kernel
def finish(result: Result, height: int, span: range) -> Callable[..., None]:
    """Turn the limbs of the rows in doubt into results."""

    def body(ops: TritonOps, cells: Value, all_rows: Value, count: Value, out: Value, doubts: Value) -> None:
        rows = ops.program() * height + ops.iota(height, 1)[0]
        doubtful = _in_doubt(ops, doubts, rows, rows < all_rows)

        def limb(number: Value) -> Value:
            return ops.load(ops.array(cells, U64), rows * len(span) + (number - span.start), doubtful)

        def settle() -> None:
            code = round_limbs(ops, *result, count, _finite(ops, height), (span.start, span.stop), limb)
            ops.store(ops.array(out, f"uint{result.target.bits}"), rows, code, doubtful)

        ops.branch(ops.any(doubtful), settle)

    return body
