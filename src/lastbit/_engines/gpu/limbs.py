"""The exact way to sum a segment: in integer limbs, which come straight from the elements or wait in memory."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ..._arithmetic.formats import Format
from ..._arithmetic.summation.addends import Addend, limb_range
from ..._arithmetic.summation.exact_ratios import UNIT_LIMB, Limbs
from ..._arithmetic.summation.long_accumulator import LOW_HALF, carry_of
from ..._arithmetic.summation.statistics import Statistic
from ..._arithmetic.symbolic import Value
from .reading import Elements, Segments, Walk
from .triton_ops import U32, U64, TritonOps

# Positions and limbs are under this. The least of some is found as the largest of their distances from it.
_CEILING = 2**16


class Layout(NamedTuple):
    """A row's cells: a word for each limb of each of its sums, and then one for its count if there is a mask."""

    spans: tuple[range, ...]
    masked: bool = False

    @staticmethod
    @cache
    def of(term: str, *sources: Format, masked: bool = False) -> "Layout":
        spans = []
        for summed in Statistic(term).exact_terms:
            own = [limb_range(source, summed != "sum") for source in sources]
            spans.append(range(min(span.start for span in own), max(span.stop for span in own)))
        return Layout(tuple(spans), masked)

    @staticmethod
    def of_walk(walk: Walk) -> "Layout":
        return Layout.of(walk.term, walk.widest, masked=walk.masked)

    @property
    def size(self) -> int:
        return sum(map(len, self.spans)) + self.masked


def addend_of(ops: TritonOps, walk: Walk, term: str, elements: Elements) -> Addend:
    if term == "product":
        return Addend.of_product(ops, elements.x, elements.y, walk.widest)
    return Addend.of(ops, elements.x, walk.source, term == "square")


def widen(ops: TritonOps, addend: Addend, present: Value, *ends: Value | int) -> list[Value]:
    """Two words, which start as zeros, and say which limbs some terms touch."""
    own = _CEILING - addend.lowest, addend.lowest + addend.bits
    return [ops.maximum(old, ops.select(present, new, 0)) for old, new in zip(ends, own, strict=True)]


def touched(ops: TritonOps, *ends: Value) -> tuple[Value, Value]:
    """The first of the limbs that any row touches, and their end. With none, the first is past the end."""
    depth, reach = (ops.resize(ops.largest(end), 64) for end in ends)
    return (_CEILING - depth) >> 5, (reach + 31) >> 5


def scanned(segments: Segments, term: str, wanted: Value) -> Limbs:
    """The sums of the wanted rows, which must be finite. Each limb reads the elements once more."""
    ops, walk = segments.ops, segments.walk

    def measure(elements: Elements, *ends: Value) -> list[Value]:
        present = elements.x != 0 if elements.y is None else (elements.x != 0) & (elements.y != 0)
        return widen(ops, addend_of(ops, walk, term, elements), present, *ends)

    first, stop = touched(ops, *segments.scan(segments.turns, wanted, measure, *[ops.constant(0, U32, walk.shape)] * 2))

    def limb(number: Value) -> Value:
        def add(elements: Elements, total: Value) -> list[Value]:
            return [total + addend_of(ops, walk, term, elements).limb(ops, number)]

        needed = ops.select(number < stop, segments.turns, 0)
        return ops.row_sums(segments.scan(needed, wanted, add, ops.constant(0, U64, walk.shape))[0])

    return Limbs(first, stop, limb)


def counted(segments: Segments, wanted: Value) -> Value:
    """How many elements a mask leaves in each row."""
    ops, zeros = segments.ops, segments.ops.constant(0, U64, segments.walk.shape)
    [count] = segments.scan(segments.turns, wanted, lambda some, count: [count + ops.resize(some.counted, 64)], zeros)
    return ops.row_sums(count)


class Cells:
    """The cells of the wanted rows of a tile. A barrier or a launch must part their clearing, adding and reading."""

    def __init__(
        self, ops: TritonOps, layout: Layout, shape: tuple[int, int], address: Value, rows: Value, wanted: Value
    ) -> None:
        self._ops, self._layout, self._shape, self._wanted = ops, layout, shape, wanted
        self._array, self._starts, self._lanes = ops.array(address, U64), rows * layout.size, ops.iota(*shape)[1]

    @classmethod
    def own(cls, segments: Segments, address: Value, wanted: Value) -> "Cells":
        """Cleared cells that belong to this program, which may have used them for another tile."""
        ops, shape = segments.ops, segments.walk.shape
        cells = cls(
            ops, Layout.of_walk(segments.walk), shape, address, ops.program() * shape[0] + ops.iota(*shape)[0], wanted
        )
        ops.barrier()
        cells.clear()
        ops.barrier()
        return cells

    def _sweep(
        self, first: Value | int, length: Value | int, step: Callable[..., object], *state: Value
    ) -> list[Value]:
        lanes = self._shape[1]
        turns = (self._ops.constant(lanes - 1, U64) + length) / lanes
        return self._ops.count(0, turns, lambda turn, *rest: step(first + turn * lanes + self._lanes, *rest), *state)

    def _index(self, which: int, number: Value) -> Value:
        spans = self._layout.spans
        return self._starts + (number + (sum(map(len, spans[:which])) - spans[which].start))

    def clear(self) -> None:
        size = self._layout.size
        self._sweep(0, size, lambda k: self._ops.store(self._array, self._starts + k, k & 0, self._wanted & (k < size)))

    def set(self, number: Value, limb: Value) -> None:
        self._ops.store(self._array, self._index(0, number), limb, self._wanted)

    def add(self, sums: Limbs, which: int = 0) -> None:
        """Each addition is under 2**32 in size, so no cell overflows."""

        def publish(number: Value) -> None:
            total, cell = sums.at(number), self._index(which, number)
            self._ops.add_atomically(self._array, cell, total & LOW_HALF, self._wanted)
            self._ops.add_atomically(self._array, cell + 1, carry_of(total), self._wanted)

        self._ops.count(sums.first, sums.stop, publish)

    def add_segment(self, segments: Segments) -> None:
        for which, term in enumerate(Statistic(segments.walk.term).exact_terms):
            self.add(scanned(segments, term, self._wanted), which)
        if self._layout.masked:
            count = counted(segments, self._wanted)
            self._ops.add_atomically(self._array, self._starts + (self._layout.size - 1), count, self._wanted)

    def count(self) -> Value:
        return self._ops.load(self._array, self._starts + (self._layout.size - 1), self._wanted)

    def read(self, which: int = 0) -> Limbs:
        ops, span = self._ops, self._layout.spans[which]
        lowest = self._index(which, ops.constant(span.start, U64))

        def limb(number: Value) -> Value:
            index = self._index(which, number)
            return ops.load(self._array, index, self._wanted & (index - lowest < len(span)))

        def measure(number: Value, *ends: Value) -> list[Value]:
            return widen(ops, Addend(None, [], ops.resize(number, 32) * 32, 32), limb(number) != 0, *ends)

        first, stop = touched(
            ops, *self._sweep(span.start, len(span), measure, *[ops.constant(0, U32, self._shape)] * 2)
        )
        return Limbs(ops.select(stop == 0, UNIT_LIMB, first), ops.select(stop == 0, UNIT_LIMB, stop), limb)

    def add_up(self, first: Value, stop: Value, term: Callable[[Value], Value]) -> Value:
        """As `exact_ratios.spread` needs."""
        zeros = self._ops.constant(0, U64, self._shape)
        return self._ops.row_sums(self._sweep(first, stop - first, lambda k, total: [total + term(k)], zeros)[0])
