"""The loop around the conversion rule, and the tiles that every element-wise loop uses.

Each loop has two kernels. In the grouped one a thread takes eight adjacent elements, with wide loads and one block
of the generator. The other takes any elements: the last few of an array, and arrays whose addresses are out of line.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from ..._arithmetic.casts.conversion import CastSpec, convert, prepare
from ..._arithmetic.casts.random import BLOCK_SHIFT, DIGIT_BITS, Stream, block, check_indices
from ..._arithmetic.formats import BFLOAT16, FLOAT32, FLOATS, Format, storage_bits
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel
from .triton_ops import ALIGNMENT, U64, TritonOps

GROUP = 8
_ROWS = 128
_FLOAT8 = [format for format in FLOATS.values() if format.bits == 8 and format.signed]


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

    def stored_key(self, address: Value, length: Value) -> tuple[Value, Value, Value]:
        """Each row's seed words, and the offset of element 0, from stored keys that each serve `length` elements."""
        keys, run = self._ops.array(address, U64), self.starts / length
        key0, key1, low, high = (self._ops.load(keys, run * 4 + index, self._inside) for index in range(4))
        return key0, key1, low + (high << 32) - run * length

    def shifted_stream(self, alg: str, key: Sequence[Value], indices: Value) -> tuple[Stream, Value]:
        """As `stream`, for groups whose indices are out of line, and with the first digits. A group draws those of the
        two aligned groups that it overlaps."""
        ops, shift = self._ops, BLOCK_SHIFT[alg]
        own, words = indices + self._column, list[Value]()
        key0, key1, low, high, start = (ops.resize(x, 32) for x in (*key, own, own >> 32, indices))
        for later in range(2 * GROUP >> shift):
            number = ((indices & -GROUP) >> shift) + later
            words += block(ops, alg, (key0, key1), ops.resize(number, 32), ops.resize(number >> 32, 32), start & 0)
        for step in (2, 1):
            words = [ops.select(start & 2 * step != 0, b, a) for a, b in zip(words, words[step:], strict=False)]
        words = [ops.select(start & 1 != 0, (a >> DIGIT_BITS) | (b << DIGIT_BITS), a) for a, b in pairwise(words)]
        digits, column = (
            [x for word in words for x in (word & 0xFFFF, word >> DIGIT_BITS)],
            ops.resize(self._column, 32),
        )
        for place in (1, 2, 4):
            digits = [ops.select(column & place != 0, b, a) for a, b in zip(digits[::2], digits[1::2], strict=True)]
        return Stream(alg, (key0, key1), low, high), digits[0]


def grouped_part(size: int, addresses: Sequence[int], in_line: bool) -> int:
    """How many elements, from the first on, can go in groups."""
    return size - size % GROUP if in_line and math.gcd(*addresses) % ALIGNMENT == 0 else 0


def key_words(device: Device, keys: Tensor | None, size: int) -> tuple[list[int], bool]:
    """A kernel's three words for keys that serve `size` elements, and whether they are for `Tile.stored_key`.

    One key from the host is passed as its seed's words and its offset. Others are passed as an address and a length.
    """
    if keys is None:
        return [0, 0, 0], False
    length = size // (keys.numel() // 4)
    if not keys.is_cpu:  # reading a key back from the GPU, to check it, would stall the stream
        return [device.hold(keys.long()), length, 0], True
    words = keys.reshape(-1).tolist()
    offsets = [low + (high << 32) for low, high in zip(words[2::4], words[3::4], strict=True)]
    check_indices(max(offsets), length)
    return ([device.upload(words), length, 0], True) if length < size else ([*words[:2], offsets[0]], False)


def _float8_target(spec: CastSpec) -> Format | None:
    """The target, if `_stochastic_float8` serves."""
    target, exact_noise = spec.target, spec.alg and spec.random_bits is None
    suits = spec.source in (FLOAT32, BFLOAT16) and exact_noise and not spec.back
    return target if suits and isinstance(target, Format) and target in _FLOAT8 else None


def _stochastic_float8(
    ops: TritonOps, target: Format, codes: Value, first: Value, in_full: Callable[[], Value]
) -> Value:
    """The stochastic rule from float32 codes, as a carry. A tile with a tie, or a value out of range, is done in full.

    Adding the smallest normal value to a subnormal lines it up with the normal ones. That may round f up to a whole
    first digit, so a sum that comes out exactly whole counts as a tie too.
    """
    size, smallest = ops.abs(ops.from_bits(codes)), 2.0**target._min_exponent
    dropped = FLOAT32.mantissa_bits - target.mantissa_bits
    step = 1 << (dropped - DIGIT_BITS)  # of the first digit
    fixed = ops.bits_of(size + ops.maximum(size, smallest)) - ((127 + target._min_exponent) << 23)
    total = fixed + (0xFFFF - first) * step
    magnitude = total >> dropped
    signed = magnitude | ((codes >> 24) & 0x80)
    usual = ops.select(magnitude == 0, 0, signed) if target.specials == "fnuz" else signed
    nearness = ops.select(size <= target.max, (total - 1) << (32 - dropped), -1)
    doubt = ops.largest(nearness) >= -(step + 1) << (32 - dropped)
    return ops.branch(doubt, lambda: [in_full()], lambda: [usual])[0]


@kernel
def _convert(spec: CastSpec, grouped: bool, stored_keys: bool, shifted: bool = False) -> Callable[..., None]:
    """If `shifted`, the offset is no multiple of a group."""
    (variant, target), narrow = prepare(spec), _float8_target(spec)

    def body(ops: TritonOps, x: Value, out: Value, size: Value, key0: Value, key1: Value, offset: Value) -> None:
        tile, stream, first = Tile(ops, grouped, ops.program(), size), None, None
        if stored_keys:
            key0, key1, offset = tile.stored_key(key0, key1)
        if spec.alg and shifted:
            stream, first = tile.shifted_stream(spec.alg, (key0, key1), offset + tile.starts)
        elif spec.alg:
            stream = tile.stream(spec.alg, (key0, key1), offset + tile.starts)
            first = stream.digit(ops, 0)
        codes = tile.load(x, storage_bits(spec.source), variant.width)
        in_full = partial(convert, ops, variant, target, codes, stream, first)
        if narrow is not None and first is not None:
            results = _stochastic_float8(ops, narrow, codes << 16 if spec.source == BFLOAT16 else codes, first, in_full)
        else:
            results = in_full()
        tile.store(out, variant.stored_bits, results)

    return body


def convert_tensor(device: Device, spec: CastSpec, x: Tensor, dtype: str, keys: Tensor | None = None) -> Tensor:
    """Each of the `keys` is four words, its seed's and then its offset's, and serves an equal run of the elements."""
    out, size = device.empty(x.shape, dtype), x.numel()
    if not size:
        return out
    source, target = device.hold(x), out.data_ptr()
    (*seed, offset), stored = key_words(device, keys, size)
    if stored:
        device.launch(_convert(spec, False, True), ceiling(size, tile_size(False)), source, target, size, *seed, offset)
        return out
    part = grouped_part(size, (source, target), True)
    for grouped, start, count in ((True, 0, part), (False, part, size - part)):
        if count:
            places = source + start * x.itemsize, target + start * out.itemsize
            programs = ceiling(count, tile_size(grouped))
            loop = _convert(spec, grouped, False, grouped and offset % GROUP != 0)
            device.launch(loop, programs, *places, count, *seed, offset + start)
    return out
