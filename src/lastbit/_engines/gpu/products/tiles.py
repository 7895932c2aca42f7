"""What the kernels of every route share: reading an operand where it lies, and rounding a tile of results."""

from collections.abc import Callable
from typing import NamedTuple

from ...._arithmetic.formats import BFLOAT16, Format, storage_bits
from ...._arithmetic.products.estimates import Estimate
from ...._arithmetic.symbolic import Value
from ..triton_ops import ALIGNMENT, F64, TritonOps
from .blocks import PADDING, Access, Carry, Lines, Results, Segments

# A result's mark says that it is in doubt, or that it is an infinity or NaN but not which. It is zero once settled.
DOUBTFUL, SPECIAL = 1, 2
# Padding has this sign bit in each operand, so that its products are −0, which changes no sum.
X_SIGN, Y_SIGN = 1, 0


def turns(length: Value, each: int) -> Value:
    return (length + (each - 1)) / each


def multiple(word: Value, factor: int) -> Value:
    """The same word, in a form that tells the compiler of its factor."""
    return word / factor * factor


class Reader:
    """Reads the lines of one item."""

    def __init__(self, ops: TritonOps, access: Access, lines: Lines, item: Value, sign: Value | int) -> None:
        self._ops, self._access = ops, access
        self._run = ALIGNMENT * 8 // access.format.bits if access.aligned else 1
        self._array = ops.array(lines.address, f"uint{access.format.bits}", access.aligned)
        self._start = item * multiple(lines.item_stride, self._run)
        self._line_stride = 1 if access.along is False else multiple(lines.line_stride, self._run)
        self._step_stride = 1 if access.along else multiple(lines.step_stride, self._run)
        self._number = lines.number if access.along else multiple(lines.number, self._run)
        self._padding = sign << (access.format.bits - 1)

    def codes(self, lines: Value, steps: Value, stop: Value) -> Value:
        """Lines past the last, and steps from `stop` on, are padding."""
        ops = self._ops
        real = (lines < self._number) & (steps < (multiple(stop, self._run) if self._access.along else stop))
        codes = ops.load(self._array, self._start + lines * self._line_stride + steps * self._step_stride, real)
        if isinstance(self._padding, Value):
            return ops.select(real, codes, ops.resize(self._padding, self._access.format.bits))
        return ops.select(real, codes, self._padding) if self._padding else codes

    def values(self, codes: Value) -> Value:
        """In float64."""
        ops = self._ops
        codes = ops.resize(codes, 32) << 16 if self._access.format == BFLOAT16 else codes
        return ops.to_float(ops.from_bits(codes), F64)

    def read(self, lines: Value, steps: Value, stop: Value) -> Value:
        return self.values(self.codes(lines, steps, stop))


class Segment(NamedTuple):
    item: Value
    start: Value
    stop: Value

    @classmethod
    def numbered(cls, ops: TritonOps, segments: Segments, number: Value) -> "Segment":
        """They are numbered through all the items."""
        span = multiple(segments.span, PADDING)
        item = number / segments.number
        start = (number - item * segments.number) * span
        return cls(item, start, ops.minimum(start + span, segments.length))


class Corner(NamedTuple):
    """Where a program's tile starts, in one of many matrices."""

    matrix: Value
    top: Value
    left: Value

    @classmethod
    def of(cls, ops: TritonOps, rows: Value, columns: Value, shape: tuple[int, int], together: int = 1) -> "Corner":
        """Programs run about in order. Those for `together` bands of rows take turns, and share what they read."""
        down, across = turns(rows, shape[0]), turns(columns, shape[1])
        matrix = ops.program() / (down * across)
        tile = ops.program() - matrix * (down * across)
        first = tile / (across * together) * together
        height = ops.minimum(down - first, together) if together > 1 else 1
        rest = tile - first * across
        column = rest / height
        return cls(matrix, (first + rest - column * height) * shape[0], column * shape[1])


class Tile:
    """Some of an item's results, whose row and column numbers broadcast together."""

    def __init__(self, ops: TritonOps, out: Results, item: Value, rows: Value, columns: Value) -> None:
        self.ops, self.out = ops, out
        self.item, self.rows, self.columns = item, rows, columns
        self.inside = (rows < out.rows) & (columns < out.columns)

    @classmethod
    def of(cls, ops: TritonOps, out: Results, shape: tuple[int, int]) -> "Tile":
        """This program's."""
        corner = Corner.of(ops, out.rows, out.columns, shape)
        rows, columns = ops.iota(*shape)
        return cls(ops, out, corner.matrix, corner.top + rows, corner.left + columns)

    def places(self, matrix: Value) -> Value:
        """In one of many dense matrices."""
        return (matrix * self.out.rows + self.rows) * self.out.columns + self.columns

    def marks(self) -> Value:
        return self.ops.load(self.ops.array(self.out.marks, "uint8"), self.places(self.item), self.inside)

    def write_codes(self, target: Format, codes: Value, wanted: Value) -> None:
        places = self.item * self.out.item_stride + self.rows * self.out.row_stride + self.columns
        self.ops.store(self.ops.array(self.out.address, f"uint{storage_bits(target)}"), places, codes, wanted)

    def write_marks(self, marks: Value, wanted: Value) -> None:
        self.ops.store(self.ops.array(self.out.marks, "uint8"), self.places(self.item), marks, wanted)

    def round(self, target: Format, estimate: Estimate) -> None:
        """Write every result, and mark those that are not certain."""
        ops = self.ops
        codes, certain = estimate.round(ops, target, self.inside)
        self.write_codes(target, codes, self.inside)
        self.write_marks(ops.select(estimate.is_unknown_special(ops), SPECIAL, ops.resize(~certain, 32)), self.inside)

    def load(self, address: Value, matrix: Value) -> Estimate:
        """Estimates in memory are a matrix of totals and then one of radii."""
        array = self.ops.array(address, F64)
        return Estimate(*(self.ops.load(array, self.places(matrix * 2 + field), self.inside) for field in range(2)))

    def store(self, address: Value, matrix: Value, estimate: Estimate) -> None:
        for field, value in enumerate(estimate):
            self.ops.store(self.ops.array(address, F64), self.places(matrix * 2 + field), value, self.inside)

    def finish(self, target: Format, segments: Segments, carry: Carry, estimate: Callable[[Value], Estimate]) -> None:
        """Add up the segments, and round if this is the last round. `estimate` takes a segment's number."""
        ops, first = self.ops, self.item * segments.number

        def add(number: Value, *before: Value) -> list[Value]:
            own = estimate(number)
            begun = (number != first) | (carry.earlier != 0)
            return ops.branch(begun, lambda: own.plus(ops, Estimate(*before)), lambda: own)

        nothing = [ops.constant(0, F64, self.inside.raw.shape)] * 2
        before = ops.branch(carry.earlier != 0, lambda: self.load(carry.address, self.item), lambda: nothing)
        total = Estimate(*ops.count(first, first + segments.number, add, *before))

        def keep() -> None:
            ops.barrier()  # another thread may have loaded what this one overwrites
            self.store(carry.address, self.item, total)

        ops.branch(carry.later != 0, keep)
        ops.branch(carry.later == 0, lambda: self.round(target, total))
