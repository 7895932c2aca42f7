"""The second step: a plain float64 sum for each result in doubt, while its row and column are still in the cache."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from ....._arithmetic.casts.sixteen_bits import round_float64
from ....._arithmetic.formats import BFLOAT16
from ....._arithmetic.products import plain_sum, short_chains
from ....._arithmetic.summation.certificate import with_special_values
from ....._arithmetic.symbolic import Value
from ...llvm_ops import F32, F64, U16, U32, U64, LlvmOps
from ..vectors import LANES, VECTOR, filled, fold_each, load, multiply_add
from .instructions import WORDS, Instructions, load_words
from .job import CODE, Group, Job
from .packing import CACHE_LINE, STEP, Packed

# A doubt is listed as its row in the group, shifted by this, and its column.
ROW_SHIFT = 8
DOUBT_SIZE = 2
_ACCUMULATORS = 8  # enough to hide the time that an addition takes
_AHEAD = 6 * STEP
_IN_DOUBT = 0xFFFF
_SMALLEST, _LARGEST = 2.0**-126, 2.0**127


class _Batch:
    """Up to LANES doubts, each in a lane. The lanes after them repeat the last."""

    def __init__(
        self, ops: LlvmOps, instructions: Instructions, x: Packed, y: Packed, group: Group, doubts: Value, count: Value
    ) -> None:
        self._ops, self._instructions = ops, instructions
        self._x, self._y = x, y
        self._group, self._doubts, self._count = group, doubts, count
        places = ops.resize(ops.load(doubts, U16, LANES, count=count), 64)
        rows = places >> ROW_SHIFT
        self.terms = group.terms + rows * 4
        y_lines = group.y_line + (places & (1 << ROW_SHIFT) - 1)

        sides = (x, group.x_line + rows), (y, y_lines)
        squares = [ops.to_float64(ops.gather(packed.squares + lines * 4, F32)) for packed, lines in sides]
        keys = [ops.resize(ops.gather(packed.keys + lines * 4, U32), 64) for packed, lines in sides]
        self._size = ops.sqrt(squares[0] * squares[1])  # a row's weights are at least 2, which covers all roundings
        self._units = short_chains.unit_of(ops, keys[0]) * short_chains.unit_of(ops, keys[1])

    def place(self, lane: Value) -> tuple[Value, Value]:
        """A doubt's row and column in the group."""
        place = self._ops.resize(self._ops.load(self._doubts + lane * DOUBT_SIZE, U16), 64)
        return place >> ROW_SHIFT, place & (1 << ROW_SHIFT) - 1

    def sums(self, start: Value | int, stop: Value) -> Value:
        """Over some words."""
        ops = self._ops
        vectors = ops.scratch(LANES * VECTOR)
        each = 2 * self._instructions.per_word  # the vectors of float64s that one of words makes
        together = _ACCUMULATORS // each

        # Conversions keep the adders busy, so FMAs do the sums. LLVM must not know that this is one.
        one = ops.from_bits(ops.opaque(ops.bits_of(ops.constant(1, F64))))

        def widen(singles: Sequence[Value]) -> list[Value]:
            return [ops.to_float64(ops.shuffle(x, range(at, at + LANES))) for x in singles for at in (0, LANES)]

        def in_float32(row: list[Value], column: list[Value], sums: Sequence[Value]) -> list[Value]:
            products = widen([a * b for a, b in zip(row, column, strict=True)])
            return [multiply_add(ops, product, one, total) for total, product in zip(sums, products, strict=True)]

        def in_float64(row: list[Value], column: list[Value], sums: Sequence[Value]) -> list[Value]:
            return [multiply_add(ops, *terms) for terms in zip(widen(row), widen(column), sums, strict=True)]

        def some_sums(add_products: Callable[..., list[Value]], first: Value) -> None:
            places = [self.place(ops.minimum(first + lane, self._count - 1)) for lane in range(together)]
            rows = [self._x.line(self._group.x_line + row, 0) for row, _ in places]
            columns = [self._y.line(self._group.y_line + column, 0) for _, column in places]

            def elements(address: Value) -> list[Value]:
                return self._instructions.elements(ops, load_words(ops, address))

            def step(word: Value, *flat: Value) -> list[Value]:
                sums = by_doubt(flat)
                for line in (*rows, *columns):
                    ops.prefetch(line + (word + _AHEAD) * VECTOR)
                for offset in range(0, CACHE_LINE, VECTOR):
                    at = word * VECTOR + offset
                    lines = zip(rows, columns, sums, strict=True)
                    sums = [add_products(elements(row + at), elements(column + at), own) for row, column, own in lines]
                return [total for own in sums for total in own]

            zeros = [filled(ops, -0.0)] * _ACCUMULATORS
            for lane, sums in enumerate(by_doubt(ops.loop(start, stop, STEP, step, *zeros))):
                ops.store(vectors + (first + lane) * VECTOR, reduce(operator.add, sums))

        def by_doubt(sums: Sequence[Value]) -> list[Sequence[Value]]:
            return [sums[lane * each :][:each] for lane in range(together)]

        # Multiplying first halves the conversions. It is exact if every product is a normal float32 or zero.
        in_range = (self._size < _LARGEST) & (self._units >= _SMALLEST)
        ops.branch(
            ops.any(~in_range),
            lambda: ops.loop(0, self._count, together, partial(some_sums, in_float64)),
            lambda: ops.loop(0, self._count, together, partial(some_sums, in_float32)),
        )
        places = [vectors + ops.minimum(self._count - 1, lane) * VECTOR for lane in range(LANES)]
        return fold_each(ops, [load(ops, place) for place in places], operator.add)

    def radius(self) -> Value:
        """Of any sum. It is zero for one that is exact."""
        additions = self._ops.to_float(self._x.words, F64, signed=True) * (1 / WORDS) + WORDS
        exact = plain_sum.is_exact(self._size, self._units)
        return self._ops.select(exact, 0, self._size * plain_sum.relative_bound(additions))


def _round_once(ops: LlvmOps, batch: _Batch, words: Value) -> tuple[Value, Value]:
    """A sum that is −0, infinite or NaN is right as it is."""
    total = batch.sums(0, words)
    radius = ops.select(ops.bits_of(total) == 1 << 63, 0, batch.radius())
    code, other = (ops.resize(round_float64(ops, "bfloat16", end), 16) for end in (total - radius, -(-total - radius)))
    code_if_special, special = with_special_values(ops, code, total, BFLOAT16)
    return code_if_special, special | ((code == other) & (radius < float("inf")))


def _round_by_float32(ops: LlvmOps, batch: _Batch, words: Value, job: Job) -> tuple[Value, Value]:
    """Round each segment's sum to float32, add those in order, and then the row's term. No step can lower its result
    for a higher input, so the two ends bound it."""
    radius = batch.radius()

    def one_segment(start: Value, *ends: Value) -> Sequence[Value]:
        total = batch.sums(start, start + job.segment)
        return [end + ops.to_float32(total + side) for end, side in zip(ends, (-radius, radius), strict=True)]

    zero = ops.constant(0, F32, LANES)
    term = ops.gather(batch.terms, F32)
    ends = [end + term for end in ops.loop(0, words, job.segment, one_segment, zero, zero)]
    codes, certain = short_chains.round_ends(ops, *ends)
    return ops.resize(codes, 16), certain & (radius < float("inf"))


def redo(
    ops: LlvmOps,
    instructions: Instructions,
    by_float32: bool,
    job: Job,
    x: Packed,
    y: Packed,
    group: Group,
    doubts: Value,
    count: Value,
) -> Value:
    """Write the results of `count` doubts. Returns how many are left, which go on the workspace's list."""
    results = ops.scratch(LANES * CODE)
    before = ops.load(job.listed, U64)

    def one_batch(first: Value) -> None:
        lanes = ops.minimum(count - first, LANES)
        batch = _Batch(ops, instructions, x, y, group, doubts + first * DOUBT_SIZE, lanes)
        codes, certain = _round_by_float32(ops, batch, x.words, job) if by_float32 else _round_once(ops, batch, x.words)
        ops.store(results, ops.select(certain, codes, _IN_DOUBT))

        def write(lane: Value) -> None:
            row, column = batch.place(lane)
            address = group.out + row * job.row_stride + column * CODE
            code = ops.load(results + lane * CODE, U16)
            ops.store(address, code)
            ops.branch(code == _IN_DOUBT, lambda: leave(address), lambda: None)

        ops.count(0, lanes, write)

    def leave(address: Value) -> None:
        listed = ops.load(job.listed, U64) + 1
        ops.store(job.listed + listed * 8, address)
        ops.store(job.listed, listed)

    ops.loop(0, count, LANES, one_batch)
    return ops.load(job.listed, U64) - before
