"""The kernels of a matrix product. Each always runs, and returns at once if it has no doubts to settle.

Both operands are first copied as float64 lines, each after a header. Tensor cores then add up plain sums, of which
nearly all are certified. A tile with many doubts gets a deeper pass, and what is left is redone one result at a time.
A `wide` product, whose terms may be inexact or whose result is float64, starts with the deeper pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._arithmetic.formats import FLOAT32, FLOAT64, Format
from ..._arithmetic.ops import Word
from ..._arithmetic.products import offset_sum, plain_sum
from ..._arithmetic.products.offset_sum import WINDOW, Expansion
from ..._arithmetic.summation import scaling
from ..._arithmetic.summation.addends import Addend
from ..._arithmetic.summation.certificate import certify
from ..._arithmetic.summation.compensated_sum import Cascade, Term
from ..._arithmetic.summation.long_accumulator import round_limbs
from ..._arithmetic.summation.statistics import NOT_NEGATIVE_ZERO, STATISTICS
from ..._arithmetic.symbolic import Value
from .balls import fold_lanes
from .compiler import kernel
from .triton_ops import F64, U32, U64, TritonOps

# Lines are padded to a multiple of this many steps, with products of −0. A header takes as much room.
STEPS = 16
# A header's fields. SIGNS has the sign bits of the first STEPS elements. A wide line is followed by a copy that is
# scaled by 2**SHIFT, whose UNIT it gives.
NORM, UNIT, SIGNS, SHIFT = range(4)
PACK_TILES = {True: (4, 256), False: (16, 64)}  # by whether a line's elements are adjacent
SIDE, SINGLES = 32, 512
_PLAIN_STEPS, _DEEP_STEPS = 512, 256
# A deeper pass over a tile pays if one of its rows has this many doubts.
_MANY = 4


def line_size(length: Word, wide: bool) -> Word:
    """In words, for a padded length."""
    return length * (1 + wide) + STEPS


@kernel
def pack(source: Format, along: bool, wide: bool) -> Callable[..., None]:
    """Copy and measure an array of shape (items, lines, length) if `along`, else (items, length, lines)."""
    shape = PACK_TILES[along]

    def body(
        ops: TritonOps, x: Value, packed: Value, all_lines: Value, lines: Value, length: Value, sign: Value
    ) -> None:
        numbers, lanes = ops.iota(*shape)
        numbers, padded = ops.program() * shape[0] + numbers, (length + (STEPS - 1)) / STEPS * STEPS
        inside, item, heads = numbers < all_lines, numbers / lines, numbers * line_size(padded, wide)
        starts = numbers * length if along else item * lines * (length - 1) + numbers
        elements, words = ops.array(x, f"uint{source.bits}"), ops.array(packed, U64, True)

        def read(steps: Value) -> Value:
            mask = inside & (steps < length)
            codes = ops.load(elements, starts + (steps if along else steps * lines), mask)
            codes = ops.resize(codes, 32) << 16 if source.name == "bfloat16" else codes
            return ops.select(mask, ops.to_float(ops.from_bits(codes), F64), ops.from_bits(sign << 63))

        def copy(place: Value | int, change: Callable[[Value], Value]) -> list[Value]:
            """The sum of each line's squares, or the code of its largest finite size if wide; and its unit."""

            def turn(number: Value, size: Value, key: Value) -> list[Value]:
                steps = number * shape[1] + lanes
                x = change(read(steps))
                ops.store(words, heads + place + steps, ops.bits_of(x), inside & (steps < padded))
                size = ops.maximum(size, _finite_size(ops, x)) if wide else ops.fma(x, x, size)
                return [size, ops.maximum(key, plain_sum.unit_key(ops, x))]

            empty = ops.constant(0, U64 if wide else F64, shape), ops.constant(0, U64, shape)
            size, key = ops.count(0, (padded + (shape[1] - 1)) / shape[1], turn, *empty)
            return [(ops.row_maxima if wide else ops.row_sums)(size), plain_sum.unit_of(ops, ops.row_maxima(key))]

        size, unit = copy(STEPS, lambda x: x)
        if wide:
            shift = WINDOW.top + 1023 - (size >> 52)
            unit = copy(padded + STEPS, lambda x: scaling.scale(ops, x, shift, WINDOW.floor))[1]
            fields = {SHIFT: shift}
        else:
            first = ops.iota(1, STEPS)[1]
            fields = {NORM: ops.bits_of(ops.sqrt(size)), SIGNS: ops.row_sums(ops.bits_of(read(first)) >> 63 << first)}
        for field, word in {**fields, UNIT: ops.bits_of(unit)}.items():
            ops.store(words, heads + field, word, inside)

    return body


def _finite_size(ops: TritonOps, x: Value) -> Value:
    """The code of |x|, or zero if that is not finite."""
    return ops.select(ops.abs(x) < float("inf"), ops.bits_of(ops.abs(x)), 0)


class Job(NamedTuple):
    """The arguments of every other kernel. `sums` and `doubts` have the shape of `out`, (items, rows, columns)."""

    x: Value
    y: Value
    out: Value
    sums: Value
    drifts: Value  # for each row, and each of its tiles of plain sums
    doubts: Value
    rows: Value
    columns: Value
    length: Value  # padded


def _for_job(work: Callable[[TritonOps, Job], None]) -> Callable[..., None]:
    return lambda ops, x, y, out, sums, drifts, doubts, rows, columns, length: work(
        ops, Job(x, y, out, sums, drifts, doubts, rows, columns, length / STEPS * STEPS)
    )


class _Tile:
    """One program's results. Rows and columns past the end repeat the last."""

    def __init__(self, ops: TritonOps, job: Job, shape: tuple[int, int], wide: bool) -> None:
        self.ops, self.job, self.shape = ops, job, shape
        down, across = (job.rows + (shape[0] - 1)) / shape[0], (job.columns + (shape[1] - 1)) / shape[1]
        band, (rows, columns) = ops.program() / across, ops.iota(*shape)
        self.item, self.left = band / down, (ops.program() - band * across) * shape[1]
        self.top = (band - self.item * down) * shape[0]
        rows, columns, self.size = self.top + rows, self.left + columns, line_size(job.length, wide)
        self.rows_inside, self.lines = rows < job.rows, self.item * job.rows + ops.minimum(rows, job.rows - 1)
        self.inside, self.places = self.rows_inside & (columns < job.columns), self.lines * job.columns + columns
        column_lines = self.item * job.columns + ops.minimum(columns, job.columns - 1)
        self.arrays = ops.array(job.x, F64, True), ops.array(job.y, F64, True)
        self.heads = self.lines * self.size, column_lines * self.size

    def read(self, offset: Value | int) -> list[Value]:
        """A word of each row, and one of each column."""
        return [self.ops.load(array, heads + offset) for array, heads in zip(self.arrays, self.heads, strict=True)]

    def drift_places(self, side: int) -> Value:
        return self.lines * ((self.job.columns + (side - 1)) / side) + self.left / side

    def in_doubt(self) -> Value:
        return self.ops.load(self.ops.array(self.job.doubts, "uint8"), self.places, self.inside) != 0

    def write(self, target: Format, codes: Value, certain: Value, wanted: Value) -> None:
        ops = self.ops
        ops.store(ops.array(self.job.out, f"uint{target.bits}"), self.places, codes, wanted)
        ops.store(ops.array(self.job.doubts, "uint8"), self.places, ~certain, wanted)


@kernel
def plain(side: int) -> Callable[..., None]:
    """Write plain sums, and what `plain_sum` calls their drifts."""

    def work(ops: TritonOps, job: Job) -> None:
        ops.warps = 8 if side > 64 else 4
        tile, (down, across) = _Tile(ops, job, (side, side), False), ops.iota(STEPS, STEPS)

        def block(number: Value, sums: Value, drifts: Value) -> list[Value]:
            def step(turn: Value, sums: Value) -> list[Value]:
                offset = first + turn * STEPS + STEPS
                x = ops.load(tile.arrays[0], tile.heads[0] + (across + offset))
                return [ops.dot(x, ops.load(tile.arrays[1], tile.heads[1] + (down + offset)), sums)]

            first, scales = number * _PLAIN_STEPS, 1 / ops.load(tile.arrays[1], tile.heads[1] + NORM)
            drifts = drifts + ops.from_bits(ops.row_maxima(_finite_size(ops, sums * scales)))
            return [*ops.pipeline(ops.minimum(job.length - first, _PLAIN_STEPS) / STEPS, step, sums), drifts]

        empty = ops.constant(0, F64, tile.shape), ops.constant(0, F64, (side, 1))
        sums, drifts = ops.count(0, (job.length + (_PLAIN_STEPS - 1)) / _PLAIN_STEPS, block, *empty)
        ops.store(ops.array(job.sums, F64), tile.places, sums, tile.inside)
        ops.store(ops.array(job.drifts, F64), tile.drift_places(side), drifts, tile.rows_inside)

    return _for_job(work)


@kernel
def finish(target: Format, side: int) -> Callable[..., None]:
    """Round the plain sums, which came in tiles of this side. They start at +0, so one that may be −0 is in doubt."""

    def work(ops: TritonOps, job: Job) -> None:
        tile = _Tile(ops, job, (SIDE // 2, SIDE), False)
        total = ops.load(ops.array(job.sums, F64), tile.places, tile.inside) + 0.0
        norms, units, signs = map(tile.read, (NORM, UNIT, SIGNS))
        bound = plain_sum.relative_bound(ops.to_float(ops.minimum(job.length, _PLAIN_STEPS), F64))
        radius = (norms[0] + ops.load(ops.array(job.drifts, F64), tile.drift_places(side))) * bound * norms[1]
        exact = plain_sum.is_exact(norms[0] * norms[1], units[0] * units[1])
        codes, certain = plain_sum.round_with_care(ops, total, ops.select(exact, 0, radius), target)
        some_positive = ops.bits_of(signs[0]) ^ ops.bits_of(signs[1]) != (1 << STEPS) - 1
        tile.write(target, codes, certain & (some_positive | (total != 0)), tile.inside)

    return _for_job(work)


@kernel
def deep(target: Format, depth: int, wide: bool) -> Callable[..., None]:
    """Sums that keep their own errors, over every tile if no pass came before, else over those with many doubts."""

    def work(ops: TritonOps, job: Job) -> None:
        tile = _Tile(ops, job, (SIDE, SIDE), wide)
        zero = ops.constant(0, F64, tile.shape)

        def settle(wanted: Value) -> None:
            x_unit, y_unit = tile.read(UNIT)
            raised = (x_unit <= 2.0**WINDOW.floor) | (y_unit <= 2.0**WINDOW.floor)

            def block(number: Value, *total: Value) -> Sequence[Value]:
                first = number * _DEEP_STEPS
                start, steps = first + job.length * wide + STEPS, ops.minimum(job.length - first, _DEEP_STEPS)

                def add_size(i: Value, sizes: Value) -> list[Value]:
                    a, b = tile.read(start + i)
                    return [ops.fma(ops.abs(a), ops.abs(b), sizes)]

                def add(i: Value, *sums: Value) -> list[Value]:
                    return offset_sum.step(ops, sums, *tile.read(start + i))

                count, [sizes] = ops.to_float(steps, F64), ops.count(0, steps, add_size, zero)
                sums = ops.count(0, steps, add, *offset_sum.start(ops, depth, sizes, count))
                return offset_sum.add_block(ops, Expansion(*total), sums, sizes, count, x_unit * y_unit, raised)

            empty = ops.constant(-0.0, F64, tile.shape), zero, zero, zero
            total = Expansion(*ops.count(0, (job.length + (_DEEP_STEPS - 1)) / _DEEP_STEPS, block, *empty))
            x_shift, y_shift = map(ops.bits_of, tile.read(SHIFT))
            tile.write(target, *total.round(ops, target, 0 - x_shift - y_shift if wide else None), wanted)

        if wide and depth == 1:
            settle(tile.inside)
        else:
            doubtful = tile.in_doubt()
            ops.branch(ops.largest(ops.row_sums(ops.resize(doubtful, 32))) >= _MANY, lambda: settle(doubtful))

    return _for_job(work)


class _Result:
    """One row and one column, whose elements are finite."""

    def __init__(self, tile: _Tile, column: Value) -> None:
        job = tile.job
        self._tile, self._lanes = tile, tile.ops.iota(1, SINGLES)[1]
        self._heads = (tile.item * job.rows + tile.top) * tile.size, (tile.item * job.columns + column) * tile.size
        self._turns = (job.length + (SINGLES - 1)) / SINGLES

    def _scan(self, turns: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        ops, tile = self._tile.ops, self._tile

        def turn(number: Value, *carried: Value) -> Sequence[Value]:
            steps = number * SINGLES + self._lanes
            places = zip(tile.arrays, self._heads, (-0.0, 0.0), strict=True)
            return step(*(ops.load(a, at + STEPS + steps, steps < tile.job.length, z) for a, at, z in places), *carried)

        return ops.count(0, turns, turn, *state)

    def compensated(self, target: Format) -> tuple[Value, Value]:
        """The code, and whether it is certain, if the products are exact."""
        ops = self._tile.ops

        def step(a: Value, b: Value, *state: Value) -> list[Value]:
            added = Cascade(state[:2], state[2]).add(ops, Term(a * b))
            return [*added.sums, added.magnitude]

        *sums, magnitude = self._scan(self._turns, step, *(ops.constant(z, F64, (1, SINGLES)) for z in (-0.0, -0.0, 0)))
        return certify(ops, fold_lanes(ops, Cascade(tuple(sums), magnitude), self._turns), target)

    def exact(self, target: Format, source: Format) -> Value:
        """The code, unless every product is −0. It reads the elements once for each limb that they touch."""
        ops = self._tile.ops

        def widen(a: Value, b: Value, depth: Value, reach: Value) -> list[Value]:
            term, counts = Addend.of_product(ops, a, b, source), (a != 0) & (b != 0)
            ends = 2**16 - term.lowest, term.lowest + term.bits
            return [ops.maximum(old, ops.select(counts, new, 0)) for old, new in zip((depth, reach), ends, strict=True)]

        def limb(number: Value) -> Value:
            def add(a: Value, b: Value, total: Value) -> list[Value]:
                return [total + Addend.of_product(ops, a, b, source).limb(ops, number)]

            turns = ops.select(number < stop, self._turns, 0)
            return ops.row_sums(self._scan(turns, add, ops.constant(0, U64, (1, SINGLES)))[0])

        ends = self._scan(self._turns, widen, *[ops.constant(0, U32, (1, SINGLES))] * 2)
        depth, reach = (ops.resize(ops.largest(end), 64) for end in ends)
        first, stop, flags = (2**16 - depth) >> 5, (reach + 31) >> 5, ops.constant(NOT_NEGATIVE_ZERO, U64, (1, 1))
        return round_limbs(ops, STATISTICS["vecdot"], target, self._turns, flags, (first, stop + 2), limb)


@kernel
def singles(target: Format, wide: bool) -> Callable[..., None]:
    """Redo each result that is still in doubt in a part of a row."""

    def work(ops: TritonOps, job: Job) -> None:
        tile = _Tile(ops, job, (1, SINGLES), wide)
        numbers = ops.select(tile.in_doubt(), ops.resize(ops.iota(1, SINGLES)[1], 32) + 1, 0)

        def settle(_: Value, number: Value) -> list[Value]:
            column = tile.left + ops.resize(number - 1, 64)
            result = _Result(tile, column)
            if wide:
                code = result.exact(target, FLOAT64)
            else:
                likely, certain = result.compensated(target)
                [code] = ops.branch(
                    ops.any(~certain),
                    lambda: [ops.resize(result.exact(target, FLOAT32), target.bits)],
                    lambda: [likely],
                )
            ops.store(
                ops.array(job.out, f"uint{target.bits}"), tile.lines * job.columns + column, code, tile.rows_inside
            )
            return [ops.largest(ops.select(numbers < number, numbers, 0))]

        count = ops.largest(ops.row_sums(ops.resize(numbers != 0, 32)))
        ops.count(0, ops.resize(count, 64), settle, ops.largest(numbers))

    return _for_job(work)
