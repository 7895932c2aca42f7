"""What the kernels that pack an operand share. Each segment of each line is packed alone, and has its own header."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._arithmetic.ops import Word
from ...._arithmetic.products import plain_sum
from ...._arithmetic.symbolic import Value
from ..compiler import Kernel, ceiling
from ..triton_ops import F64, U64, TritonOps
from .blocks import PADDING, Access, Block, Lines, Segments
from .schedule import Schedule
from .tiles import X_SIGN, Y_SIGN, Reader, Segment, Tile, multiple, turns

# By whether a line's elements are adjacent. A thread takes eight.
_SHAPES = {True: (4, 256), False: (16, 128)}
# A header's words. The first has the sign bits of the first PADDING elements, and a route defines the others.
HEADER_WORDS = 5


class Packed(NamedTuple):
    """An operand's copy, and its headers, which have shape (items, segments, lines, HEADER_WORDS)."""

    address: Word
    headers: Word

    @classmethod
    def allocate(cls, schedule: Schedule, lines: int, line_bytes: int) -> "Packed":
        return cls(schedule.scratch(lines * line_bytes), schedule.scratch(lines * 8 * HEADER_WORDS))


def pack_both(
    schedule: Schedule,
    packer: Callable[[Access], Kernel],
    block: Block,
    segments: Segments,
    copies: Sequence[Packed],
    *words: int,
) -> None:
    """Launch kernels whose arguments are Lines, Segments, Packed, the padding's sign, and any other words."""
    for operand, copy, sign in zip((block.x, block.y), copies, (X_SIGN, Y_SIGN), strict=True):
        programs = block.size.items * segments.number * ceiling(operand.lines.number, _SHAPES[operand.along][0])
        kernel = packer(operand.access(segments.length))
        schedule.launch(kernel, programs, *operand.lines, *segments, *copy, sign, *words)


class Strip:
    """One program's lines, within one segment."""

    def __init__(self, ops: TritonOps, access: Access, lines: Lines, segments: Segments, sign: Value) -> None:
        self.ops = ops
        self.shape = _SHAPES[bool(access.along)]
        ops.warps = self.shape[0] * self.shape[1] // (8 * 32)
        strips = turns(lines.number, self.shape[0])
        self.number = ops.program() / strips
        self.lines = (ops.program() - self.number * strips) * self.shape[0] + ops.iota(*self.shape)[0]
        self.span = multiple(segments.span, PADDING)
        self._inside = self.lines < lines.number
        self._headers = (self.number * lines.number + self.lines) * HEADER_WORDS
        self._segment = Segment.numbered(ops, segments, self.number)
        self._reader = Reader(ops, access, lines, self._segment.item, sign)

    def _read(self, steps: Value) -> Value:
        return self._reader.read(self.lines, self._segment.start + steps, self._segment.stop)

    def scan(self, visit: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """Do `state = visit(values, steps, present, *state)` for each tile. Padding is present."""
        lanes = self.ops.iota(*self.shape)[1]

        def turn(number: Value, *carried: Value) -> Sequence[Value]:
            steps = number * self.shape[1] + lanes
            return visit(self._read(steps), steps, self._inside & (steps < self.span), *carried)

        return self.ops.count(0, turns(self.span, self.shape[1]), turn, *state)

    def measure(self, visit: Callable[[Value, Value, Value], None] = lambda *_: None) -> tuple[Value, Value]:
        """Each line's norm and unit. `visit` is as for `scan`, with no state."""
        ops = self.ops

        def add(x: Value, steps: Value, present: Value, squares: Value, key: Value) -> list[Value]:
            visit(x, steps, present)
            return [ops.fma(x, x, squares), ops.maximum(key, plain_sum.unit_key(ops, x))]

        squares, key = self.scan(add, ops.constant(0, F64, self.shape), ops.constant(0, U64, self.shape))
        return ops.sqrt(ops.row_sums(squares)), plain_sum.unit_of(ops, ops.row_maxima(key))

    def write_headers(self, copy: Packed, fields: Sequence[Value]) -> None:
        """The fields are float64."""
        ops = self.ops
        first = ops.iota(1, PADDING)[1]
        signs = ops.row_sums(ops.bits_of(self._read(first)) >> 63 << first)
        for place, word in enumerate([signs, *map(ops.bits_of, fields)]):
            ops.store(ops.array(copy.headers, U64), self._headers + place, word, self._inside)


class Headers(NamedTuple):
    """Those of a tile's rows and columns, in one segment. Lines past the last repeat it."""

    rows: list[Value]
    columns: list[Value]
    some_positive: Value  # whether one of the first products has no minus sign

    @classmethod
    def read(cls, tile: Tile, x: Packed, y: Packed, segment: Value, fields: int) -> "Headers":
        ops = tile.ops

        def words(copy: Packed, lines: Value, number: Value) -> list[Value]:
            starts = (segment * number + ops.minimum(lines, number - 1)) * HEADER_WORDS
            return [ops.load(ops.array(copy.headers, U64), starts + place) for place in range(1 + fields)]

        row_signs, *rows = words(x, tile.rows, tile.out.rows)
        column_signs, *columns = words(y, tile.columns, tile.out.columns)
        some_positive = ops.resize(row_signs, 32) ^ ops.resize(column_signs, 32) != (1 << PADDING) - 1
        return cls([*map(ops.from_bits, rows)], [*map(ops.from_bits, columns)], some_positive)
