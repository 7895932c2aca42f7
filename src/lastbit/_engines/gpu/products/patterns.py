"""Settles the results that follow from which elements are zero, infinite or NaN, and from their signs.

Those are the infinities and NaN, and the zeros of sparse or triangular operands. Each finite element is replaced by
its sign, so that float16 tensor cores can do the work. However they round, a sum of ones does not become zero, and no
finite sum overflows.
"""

from collections.abc import Callable

from ...._arithmetic.formats import Format, storage_bits
from ...._arithmetic.summation.certificate import with_special_values
from ...._arithmetic.symbolic import Value
from ..compiler import kernel, with_records
from ..triton_ops import F32, TritonOps
from .blocks import Access, Block, Lines, Results
from .doubts import Pair, are_many, words_of
from .route import count_tiles
from .schedule import Schedule
from .tiles import DOUBTFUL, SPECIAL, Tile, turns

_TILE = (32, 64)
_STEPS = 16
# Codes of float16.
_ONE, _INFINITY, _NAN = 0x3C00, 0x7C00, 0x7E00


def redo_patterns(schedule: Schedule, block: Block) -> None:
    x, y = (Access(operand.format, operand.along) for operand in (block.x, block.y))
    schedule.launch(pattern_sums(x, y, block.target), count_tiles(block.size, _TILE), *words_of(block))


class _StandIns:
    """float16 values in place of some codes."""

    def __init__(self, ops: TritonOps, codes: Value, source: Format) -> None:
        self._ops = ops
        codes = ops.resize(codes, 32)
        size = codes & ((1 << (source.bits - 1)) - 1)
        infinity = source._max_code + 1
        finite = ops.select(size == 0, size, _ONE)
        self._size = ops.select(size > infinity, _NAN, ops.select(size == infinity, _INFINITY, finite))
        self._sign = codes >> (source.bits - 1) << 15

    def _half(self, codes: Value) -> Value:
        return self._ops.from_bits(self._ops.resize(codes, 16))

    def values(self) -> Value:
        return self._half(self._sign | self._size)

    def sizes(self) -> Value:
        return self._half(self._size)

    def signs(self) -> Value:
        return self._half(self._sign | _ONE)


@kernel
def pattern_sums(x_access: Access, y_access: Access, target: Format) -> Callable[..., None]:
    @with_records
    def body(ops: TritonOps, x: Lines, y: Lines, out: Results, length: Value) -> None:
        ops.warps = 8
        tile = Tile.of(ops, out, _TILE)
        marks = tile.marks()
        special = marks == SPECIAL
        doubtful = marks == DOUBTFUL

        def settle() -> None:
            pair = Pair(ops, (x_access, y_access), x, y, tile.item, length)
            down, across = ops.iota(_STEPS, _STEPS)
            zeros = ops.constant(0, F32, _TILE)

            def read(first: Value | int) -> tuple[_StandIns, _StandIns]:
                a = _StandIns(ops, pair.x.codes(tile.rows, first + across, length), x_access.format)
                b = _StandIns(ops, pair.y.codes(tile.columns, first + down, length), y_access.format)
                return a, b

            def add(turn: Value, totals: Value, sizes: Value) -> list[Value]:
                a, b = read(turn * _STEPS)
                return [ops.dot(a.values(), b.values(), totals), ops.dot(a.sizes(), b.sizes(), sizes)]

            totals, sizes = ops.count(0, turns(length, _STEPS), add, zeros, zeros)
            a, b = read(0)
            some_positive = ops.dot(a.signs(), b.signs(), zeros) > 1 - _STEPS
            is_zero = doubtful & (sizes == 0) & some_positive & target.zero
            zero_code = ops.constant(0, f"uint{storage_bits(target)}", _TILE)
            tile.write_codes(target, with_special_values(ops, zero_code, totals, target)[0], special | is_zero)
            ops.barrier()  # another thread may hold the same result, and have yet to load its mark
            tile.write_marks(zero_code, is_zero)

        ops.branch(ops.any(special) | are_many(ops, doubtful), settle)

    return body
