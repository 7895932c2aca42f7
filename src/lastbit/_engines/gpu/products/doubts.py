"""The passes that redo marked results, from the operands where they lie. Each returns at once if it has nothing to do.

A tile with many doubts gets a deeper pass, and what is left is redone one result at a time.
"""

from collections.abc import Callable, Sequence

from ...._arithmetic.formats import FLOAT32, FLOAT64, Format, storage_bits
from ...._arithmetic.products import offset_sum, plain_sum
from ...._arithmetic.products.offset_sum import WINDOW, Expansion
from ...._arithmetic.summation.addends import Addend
from ...._arithmetic.summation.certificate import certify
from ...._arithmetic.summation.compensated_sum import Cascade, Term
from ...._arithmetic.summation.long_accumulator import round_limbs
from ...._arithmetic.summation.statistics import NOT_NEGATIVE_ZERO, STATISTICS
from ...._arithmetic.symbolic import Value
from ..balls import fold_lanes
from ..compiler import kernel, with_records
from ..triton_ops import F64, U32, U64, TritonOps
from .blocks import Access, Block, Lines, Results
from .route import count_tiles
from .schedule import Schedule
from .tiles import DOUBTFUL, X_SIGN, Y_SIGN, Corner, Reader, Tile, turns

DEEP_TILE = (32, 32)
_DEEP_STEPS = 256
# A deeper pass over a tile pays if one of its rows has this many doubts.
MANY = 4
_LANES = 512


def redo_tiles(schedule: Schedule, block: Block) -> None:
    kernel = deep_sums(block.x.format, block.y.format, block.target)
    schedule.launch(kernel, count_tiles(block.size, DEEP_TILE), *words_of(block))


def redo_singles(schedule: Schedule, block: Block, columns: int = _LANES) -> None:
    """A program takes so many columns of a row, one after another."""
    kernel = single_sums(block.x.format, block.y.format, block.target, columns)
    schedule.launch(kernel, count_tiles(block.size, (1, columns)), *words_of(block))


def words_of(block: Block) -> tuple[int, ...]:
    return *block.x.lines, *block.y.lines, *block.out, block.size.length


def finite_size(ops: TritonOps, x: Value) -> Value:
    """The code of |x|, or zero if that is not finite."""
    return ops.select(ops.abs(x) < float("inf"), ops.bits_of(ops.abs(x)), 0)


class Pair:
    """Reads an item's rows and columns. Their padding has products of −0."""

    def __init__(self, ops: TritonOps, accesses: Sequence[Access], x: Lines, y: Lines, item: Value, length: Value):
        self.x = Reader(ops, accesses[0], x, item, X_SIGN)
        self.y = Reader(ops, accesses[1], y, item, Y_SIGN)
        self.length = length

    def read(self, rows: Value, columns: Value, steps: Value) -> tuple[Value, Value]:
        return self.x.read(rows, steps, self.length), self.y.read(columns, steps, self.length)


def expansions(tile: Tile, pair: Pair, depth: int) -> Expansion:
    """Sums that keep their own errors, as in `offset_sum`. Each block of steps has its own units."""
    ops = tile.ops
    zero = ops.constant(0, F64, DEEP_TILE)

    def add_block(number: Value, *total: Value) -> Sequence[Value]:
        first = number * _DEEP_STEPS
        stop = ops.minimum(first + _DEEP_STEPS, pair.length)

        def measure(step: Value, sizes: Value, x_key: Value, y_key: Value) -> list[Value]:
            a, b = pair.read(tile.rows, tile.columns, step)
            keys = ops.maximum(x_key, plain_sum.unit_key(ops, a)), ops.maximum(y_key, plain_sum.unit_key(ops, b))
            return [ops.fma(ops.abs(a), ops.abs(b), sizes), *keys]

        def add(step: Value, *sums: Value) -> list[Value]:
            return offset_sum.step(ops, sums, *pair.read(tile.rows, tile.columns, step))

        no_keys = [ops.constant(0, U64, lines.raw.shape) for lines in (tile.rows, tile.columns)]
        sizes, *keys = ops.count(first, stop, measure, zero, *no_keys)
        x_unit, y_unit = (plain_sum.unit_of(ops, key) for key in keys)
        raised = (x_unit <= 2.0**WINDOW.floor) | (y_unit <= 2.0**WINDOW.floor)
        count = ops.to_float(stop - first, F64)
        sums = ops.count(first, stop, add, *offset_sum.start(ops, depth, sizes, count))
        return offset_sum.add_block(ops, Expansion(*total), sums, sizes, count, x_unit * y_unit, raised)

    empty = ops.constant(-0.0, F64, DEEP_TILE), zero, zero, zero
    return Expansion(*ops.count(0, turns(pair.length, _DEEP_STEPS), add_block, *empty))


def are_many(ops: TritonOps, doubtful: Value) -> Value:
    return ops.largest(ops.row_sums(ops.resize(doubtful, 32))) >= MANY


def redo_if_many(tile: Tile, target: Format, redo: Callable[[], tuple[Value, Value]]) -> None:
    """`redo` gives each result's code, and whether it is certain."""
    ops = tile.ops
    doubtful = tile.marks() == DOUBTFUL

    def settle() -> None:
        codes, certain = redo()
        tile.write_codes(target, codes, doubtful)
        ops.barrier()  # another thread may hold the same result, and have yet to load its mark
        tile.write_marks(~certain, doubtful)

    ops.branch(are_many(ops, doubtful), settle)


@kernel
def deep_sums(x_format: Format, y_format: Format, target: Format) -> Callable[..., None]:
    @with_records
    def body(ops: TritonOps, x: Lines, y: Lines, out: Results, length: Value) -> None:
        tile = Tile.of(ops, out, DEEP_TILE)
        pair = Pair(ops, (Access(x_format), Access(y_format)), x, y, tile.item, length)
        redo_if_many(tile, target, lambda: expansions(tile, pair, 1).round(ops, target))

    return body


class _Result:
    """One row and one column, whose elements are finite."""

    def __init__(self, ops: TritonOps, pair: Pair, row: Value, column: Value) -> None:
        self._ops, self._pair = ops, pair
        self._row, self._column = row, column
        self._turns = turns(pair.length, _LANES)

    def _scan(self, count: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        lanes = self._ops.iota(1, _LANES)[1]

        def turn(number: Value, *carried: Value) -> Sequence[Value]:
            return step(*self._pair.read(self._row, self._column, number * _LANES + lanes), *carried)

        return self._ops.count(0, count, turn, *state)

    def compensated(self, target: Format) -> tuple[Value, Value]:
        """The code, and whether it is certain, if the products are exact."""
        ops = self._ops

        def step(a: Value, b: Value, *state: Value) -> list[Value]:
            added = Cascade(state[:2], state[2]).add(ops, Term(a * b))
            return [*added.sums, added.magnitude]

        *sums, magnitude = self._scan(self._turns, step, *(ops.constant(z, F64, (1, _LANES)) for z in (-0.0, -0.0, 0)))
        return certify(ops, fold_lanes(ops, Cascade(tuple(sums), magnitude), self._turns), target)

    def exact(self, target: Format, source: Format) -> Value:
        """The code, unless every product is −0. It reads the elements once for each limb that they touch."""
        ops = self._ops

        def widen(a: Value, b: Value, depth: Value, reach: Value) -> list[Value]:
            term, counts = Addend.of_product(ops, a, b, source), (a != 0) & (b != 0)
            ends = 2**16 - term.lowest, term.lowest + term.bits
            return [ops.maximum(old, ops.select(counts, new, 0)) for old, new in zip((depth, reach), ends, strict=True)]

        def limb(number: Value) -> Value:
            def add(a: Value, b: Value, total: Value) -> list[Value]:
                return [total + Addend.of_product(ops, a, b, source).limb(ops, number)]

            turns = ops.select(number < stop, self._turns, 0)
            return ops.row_sums(self._scan(turns, add, ops.constant(0, U64, (1, _LANES)))[0])

        ends = self._scan(self._turns, widen, *[ops.constant(0, U32, (1, _LANES))] * 2)
        depth, reach = (ops.resize(ops.largest(end), 64) for end in ends)
        first, stop, flags = (2**16 - depth) >> 5, (reach + 31) >> 5, ops.constant(NOT_NEGATIVE_ZERO, U64, (1, 1))
        return round_limbs(ops, STATISTICS["vecdot"], target, self._turns, flags, (first, stop + 2), limb)


@kernel
def single_sums(x_format: Format, y_format: Format, target: Format, columns: int) -> Callable[..., None]:
    @with_records
    def body(ops: TritonOps, x: Lines, y: Lines, out: Results, length: Value) -> None:
        item, row, left = Corner.of(ops, out.rows, out.columns, (1, columns))
        first, lanes = ops.iota(1, columns)
        doubtful = Tile(ops, out, item, row, left + lanes).marks() == DOUBTFUL
        numbers = ops.select(doubtful, ops.resize(lanes, 32) + 1, 0)
        pair = Pair(ops, (Access(x_format), Access(y_format)), x, y, item, length)

        def settle(_: Value, number: Value) -> list[Value]:
            column = left + ops.resize(number - 1, 64)
            result = _Result(ops, pair, row, column)
            if FLOAT64 in (x_format, y_format, target):
                code = result.exact(target, FLOAT64)
            else:
                likely, certain = result.compensated(target)
                [code] = ops.branch(
                    ops.any(~certain),
                    lambda: [ops.resize(result.exact(target, FLOAT32), storage_bits(target))],
                    lambda: [likely],
                )
            own = Tile(ops, out, item, row + first, column + first)
            own.write_codes(target, code, own.inside)
            return [ops.largest(ops.select(numbers < number, numbers, 0))]

        count = ops.largest(ops.row_sums(ops.resize(doubtful, 32)))
        ops.count(0, ops.resize(count, 64), settle, ops.largest(numbers))

    return body
