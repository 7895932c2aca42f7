"""Copies lines into a kernel's buffer, and out of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...._arithmetic.fourier.plans import Lines
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F32, F64, U64, LlvmOps
from ..products.vectors import LANES, either, when


class Tile(NamedTuple):
    """Up to LANES lines, in two planes of float64s: the real parts, and the imaginary ones `plane` bytes on. A plane
    has the first element of each line, then the second of each, and so on."""

    address: Value
    plane: Value
    lines: Value

    def place(self, element: Any, part: int) -> Value:
        return self.address + self.plane * part + self.lines * element * 8


class Copier:
    """Between a tile and some lines of one type of float, whose addresses are listed at `starts`."""

    def __init__(self, ops: LlvmOps, tile: Tile, lines: Lines, starts: Value, element: Any) -> None:
        self._ops = ops
        self._tile = tile
        self._lines = lines
        self._starts = starts
        self._element = element
        self._size = 4 if element == F32 else 8

    def _start(self, line: Any) -> Value:
        return self._ops.load(self._starts + line * 8, U64)

    def _converted(self, x: Value, element: Any) -> Value:
        return x if self._element == F64 else self._ops.to_float(x, element)

    def _cover(
        self,
        square: Callable[[list[Value], list[Value]], None],
        row: Callable[[Value, Value], None],
        one: Callable[[Value, Value, Value], None],
    ) -> None:
        """Visit every element, by the quickest of these that the layout allows.

        Args:
            square: Takes the addresses of a vector of each line, and those of the tile's vectors for the same parts.
            row: Takes the address of one element of all the lines, which adjoin, and its number.
            one: Takes an element's address, its number, and its line's.
        """
        ops, tile, lines = self._ops, self._tile, self._lines
        in_pairs = (lines.parts == 2) & (lines.gap == self._size)
        whole = in_pairs & (tile.lines == LANES)
        starts = ops.load(self._starts, U64, LANES)
        adjoining = ~ops.any(starts != self._start(0) + ops.iota(U64, LANES) * (2 * self._size))

        def by_squares(element: Value) -> None:
            element = ops.minimum(element, lines.count - LANES // 2)  # the last overlaps the one before
            places = [tile.place(element + k // 2, k % 2) for k in range(LANES)]
            square([self._start(line) + element * lines.step for line in range(LANES)], places)

        def by_rows(element: Value) -> None:
            row(self._start(0) + element * lines.step, element)

        def singly(line: Value) -> None:
            start = self._start(line)
            ops.count(0, lines.count, lambda element: one(start + element * lines.step, element, line))

        def otherwise() -> None:
            either(
                ops,
                whole & adjoining,
                lambda: ops.count(0, lines.count, by_rows),
                lambda: ops.count(0, tile.lines, singly),
            )

        contiguous = (lines.step == 2 * self._size) & (lines.count >= LANES // 2)
        either(ops, whole & contiguous, lambda: ops.loop(0, lines.count, LANES // 2, by_squares), otherwise)

    def read(self, sign: Value) -> None:
        """The imaginary parts are multiplied by the sign."""
        ops, tile, lines = self._ops, self._tile, self._lines

        def put(place: Value, x: Value, part: int) -> None:
            x = self._converted(x, F64)
            ops.store(place, x * sign if part else x)

        def square(addresses: list[Value], places: list[Value]) -> None:
            columns = ops.transpose([ops.load(address, self._element, LANES) for address in addresses])
            for k, place in enumerate(places):
                put(place, columns[k], k % 2)

        def row(address: Value, element: Value) -> None:
            pairs = ops.load(address, self._element, 2 * LANES)
            for part in (0, 1):
                put(tile.place(element, part), ops.shuffle(pairs, range(part, 2 * LANES, 2)), part)

        def one(address: Value, element: Value, line: Value) -> None:
            imag = ops.select(lines.parts == 2, ops.load(address + lines.gap, self._element), 0.0)
            for part, x in enumerate([ops.load(address, self._element), imag]):
                put(tile.place(element, part) + line * 8, x, part)

        self._cover(square, row, one)

    def write(self, scales: tuple[Value, Value]) -> None:
        """Each part is multiplied by its scale. A zero becomes +0, unless it comes of the rounding to float32."""
        ops, tile, lines = self._ops, self._tile, self._lines

        def result(place: Value, part: int, lanes: int = 0) -> Value:
            return self._converted(ops.load(place, F64, lanes) * scales[part] + 0.0, self._element)

        def square(addresses: list[Value], places: list[Value]) -> None:
            rows = ops.transpose([result(place, k % 2, LANES) for k, place in enumerate(places)])
            for address, x in zip(addresses, rows, strict=True):
                ops.store(address, x)

        def row(address: Value, element: Value) -> None:
            real, imag = (result(tile.place(element, part), part, LANES) for part in (0, 1))
            ops.store(address, ops.shuffle(real, [k // 2 + k % 2 * LANES for k in range(2 * LANES)], imag))

        def one(address: Value, element: Value, line: Value) -> None:
            real, imag = (result(tile.place(element, part) + line * 8, part) for part in (0, 1))
            ops.store(address, real)
            when(ops, lines.parts == 2, lambda: ops.store(address + lines.gap, imag))

        self._cover(square, row, one)
