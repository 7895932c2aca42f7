"""The loop around the conversion rule, and the tiles that every element-wise loop uses.

Each loop has two kernels. In the grouped one a thread takes eight adjacent elements, with wide loads and one block
of the generator. The other takes any elements: the last few of an array, and arrays whose groups are out of line.
"""

import math
from collections.abc import Callable, Sequence

from ..._arithmetic.casts.conversion import CastSpec, convert, prepare
from ..._arithmetic.casts.random import Stream
from ..._arithmetic.formats import storage_bits
from ..._arithmetic.symbolic import Value
from .compiler import Device, ceiling, kernel
from .triton_ops import ALIGNMENT, U64, TritonOps

GROUP = 8
_ROWS = 128


def tile_size(grouped: bool) -> int:
    return _ROWS * GROUP if grouped else _ROWS


class Tile:
    """Some adjacent elements, as rows of one group or of one element."""

    def __init__(self, ops: TritonOps, grouped: bool, number: Value, size: Value) -> None:
        columns = GROUP if grouped else 1
        rows, self._column = ops.iota(_ROWS, columns)
        self._ops, self._grouped = ops, grouped
        self.starts = (number * _ROWS + rows) * columns
        self._positions, self._inside = self.starts + self._column, self.starts < size

    def _array(self, address: Value, bits: int) -> Value:
        return self._ops.array(address, f"uint{bits}", self._grouped)

    def load(self, address: Value, bits: int, width: int) -> Value:
        return self._ops.resize(self._ops.load(self._array(address, bits), self._positions, self._inside), width)

    def store(self, address: Value, bits: int, codes: Value) -> None:
        self._ops.store(self._array(address, bits), self._positions, codes, self._inside)

    def stream(self, alg: str, key: Sequence[Value], indices: Value) -> Stream:
        """From the index of each row's first element. Written so, the compiler sees that a group shares a block."""
        key0, key1, low, high = (self._ops.resize(x, 32) for x in (*key, indices, indices >> 32))
        if self._grouped:
            low = (low & -GROUP) | self._ops.resize(self._column, 32)
        return Stream(alg, (key0, key1), low, high)


def grouped_part(size: int, addresses: Sequence[int], in_line: bool) -> int:
    """How many elements, from the first on, can go in groups."""
    return size - size % GROUP if in_line and math.gcd(*addresses) % ALIGNMENT == 0 else 0


@kernel
def _convert(spec: CastSpec, grouped: bool, stored_keys: bool) -> Callable[..., None]:
    variant, target = prepare(spec)

    def body(ops: TritonOps, x: Value, out: Value, size: Value, key0: Value, key1: Value, offset: Value) -> None:
        tile, stream = Tile(ops, grouped, ops.program(), size), None
        if stored_keys:
            keys, length = ops.array(key0, U64), key1
            run = tile.starts / length
            key0, key1, low, high = (ops.load(keys, run * 4 + index, tile.starts < size) for index in range(4))
            offset = low + (high << 32) - run * length
        if spec.alg:
            stream = tile.stream(spec.alg, (key0, key1), offset + tile.starts)
        codes = tile.load(x, storage_bits(spec.source), variant.width)
        tile.store(out, variant.stored_bits, convert(ops, variant, target, codes, stream))

    return body


def convert_array(
    device: Device, spec: CastSpec, x: int, out: int, size: int, key: Sequence[int] = (0, 0), offset: int = 0
) -> None:
    """Convert the contiguous elements at one address into those at another."""
    part = grouped_part(size, (x, out), offset % GROUP == 0)
    for grouped, start, count in ((True, 0, part), (False, part, size - part)):
        if count:
            places = x + start * storage_bits(spec.source) // 8, out + start * prepare(spec)[0].stored_bits // 8
            programs = ceiling(count, tile_size(grouped))
            device.launch(_convert(spec, grouped, False), programs, *places, count, *key, offset + start)


def convert_runs(device: Device, spec: CastSpec, x: int, out: int, size: int, keys: int, length: int) -> None:
    """Each run of `length` elements has four 64-bit words at `keys`: its key's two halves, and then its offset's."""
    device.launch(_convert(spec, False, True), ceiling(size, tile_size(False)), x, out, size, keys, length, 0)
