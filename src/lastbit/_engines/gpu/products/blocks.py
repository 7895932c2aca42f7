"""Where a product's operands and results lie. The host fills these records with integers, and a kernel receives them.

A line is a row of the first operand or a column of the second. Its elements are steps of the sum.
"""

from typing import NamedTuple

from ...._arithmetic.formats import Format, storage_bits
from ...._arithmetic.ops import Word
from ..triton_ops import ALIGNMENT


class Lines(NamedTuple):
    """An array of shape (items, count, length). Strides count elements, and one of the last two is 1."""

    address: Word
    number: Word  # of lines in an item
    item_stride: Word
    line_stride: Word
    step_stride: Word


class Access(NamedTuple):
    """What a kernel is compiled to assume about some lines."""

    format: Format
    along: bool | None = None  # whether a line's elements are adjacent, or else those of one step. None allows both
    aligned: bool = False  # whether each run of adjacent elements starts and ends at a multiple of ALIGNMENT


class Operand(NamedTuple):
    format: Format
    lines: Lines

    @property
    def along(self) -> bool:
        return bool(self.lines.step_stride == 1)

    def access(self, length: int) -> Access:
        """For reading so many steps."""
        lines, size = self.lines, self.format.bits // 8
        run, pitch = (length, lines.line_stride) if self.along else (lines.number, lines.step_stride)
        aligned = not (lines.address | run * size | pitch * size | lines.item_stride * size) % ALIGNMENT
        return Access(self.format, self.along, aligned)

    def part(self, item: int, line: int, number: int) -> "Operand":
        offset = item * self.lines.item_stride + line * self.lines.line_stride
        return self._moved(offset, number)

    def from_step(self, step: int) -> "Operand":
        return self._moved(step * self.lines.step_stride, self.lines.number)

    def _moved(self, offset: int, number: int) -> "Operand":
        address = self.lines.address + offset * (self.format.bits // 8)
        return Operand(self.format, self.lines._replace(address=address, number=number))


class Results(NamedTuple):
    """An array of shape (items, rows, columns), whose columns are adjacent; and a dense one with a mark for each."""

    address: Word
    marks: Word
    rows: Word
    columns: Word
    item_stride: Word
    row_stride: Word


class Size(NamedTuple):
    items: int
    rows: int
    columns: int
    length: int

    @property
    def results(self) -> int:
        return self.items * self.rows * self.columns


class Block(NamedTuple):
    """A batch of matrix products, or a part of one."""

    x: Operand
    y: Operand
    out: Results
    target: Format
    size: Size

    def part(self, item: int, row: int, column: int, largest: Size) -> "Block":
        """The block that starts at a result, and has all of its sum."""
        size = Size(
            min(largest.items, self.size.items - item),
            min(largest.rows, self.size.rows - row),
            min(largest.columns, self.size.columns - column),
            self.size.length,
        )
        offset = item * self.out.item_stride + row * self.out.row_stride + column
        address = self.out.address + offset * storage_bits(self.target) // 8
        out = self.out._replace(address=address, rows=size.rows, columns=size.columns)
        return Block(self.x.part(item, row, size.rows), self.y.part(item, column, size.columns), out, self.target, size)

    def steps(self, first: int, most: int) -> "Block":
        """The same results, with only a part of their sum."""
        size = self.size._replace(length=min(most, self.size.length - first))
        return self._replace(x=self.x.from_step(first), y=self.y.from_step(first), size=size)


class Segments(NamedTuple):
    """How a sum is shared among programs. The last segment may be short, but is not empty."""

    number: Word
    span: Word  # a multiple of PADDING
    length: Word


class Carry(NamedTuple):
    """A sum that is too long to pack at once takes several rounds. The estimates wait in memory between them."""

    address: Word
    earlier: Word  # whether a round came before
    later: Word


# A packed segment is padded to a multiple of this many steps, or more.
PADDING = 16
