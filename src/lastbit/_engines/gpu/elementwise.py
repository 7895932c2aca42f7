"""The loop around the conversion rule, and the tiles that every element-wise loop uses.

Each loop has two kernels. In the grouped one a thread takes eight adjacent elements, with wide loads and one block
of the generator. The other takes any elements: the last few of an array, and arrays whose groups are out of line.
"""

import math
from collections.abc import Callable, Sequence

from ..._arithmetic.casts.conversion import CastSpec, convert, prepare
from ..._arithmetic.casts.random import Stream, check_indices
from ..._arithmetic.formats import storage_bits
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel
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
        self._ops, self._grouped, self.shape = ops, grouped, (_ROWS, columns)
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


def convert_tensor(device: Device, spec: CastSpec, x: Tensor, dtype: str, keys: Tensor | None = None) -> Tensor:
    """Each of the `keys` is four words, its seed's and then its offset's, and serves an equal run of the elements."""
    out, size = device.empty(x.shape, dtype), x.numel()
    if not size:
        return out
    source, target, words = device.hold(x), out.data_ptr(), [0] * 4
    if keys is not None:
        length = size // (keys.numel() // 4)
        if keys.is_cpu:  # reading a key back from the GPU, to check it, would stall the stream
            words = keys.reshape(-1).tolist()
            check_indices(max(low + (high << 32) for low, high in zip(words[2::4], words[3::4], strict=True)), length)
        if length < size or not keys.is_cpu:
            stored = device.upload(words) if keys.is_cpu else device.hold(keys.long())
            device.launch(
                _convert(spec, False, True), ceiling(size, tile_size(False)), source, target, size, stored, length, 0
            )
            return out
    offset = words[2] + (words[3] << 32)
    part = grouped_part(size, (source, target), offset % GROUP == 0)
    for grouped, start, count in ((True, 0, part), (False, part, size - part)):
        if count:
            places = source + start * x.itemsize, target + start * out.itemsize
            programs = ceiling(count, tile_size(grouped))
            device.launch(_convert(spec, grouped, False), programs, *places, count, *words[:2], offset + start)
    return out
