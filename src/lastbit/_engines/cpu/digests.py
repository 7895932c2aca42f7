"""Hashes an array where it lies, in one pass over its memory."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..._arithmetic.digests import GOLDEN, SIZE, WORDS, Axis, spread_of, with_terms
from ..._arithmetic.formats import FORMATS, storage_bits
from ..._arithmetic.symbolic import Value
from .compiler import has_feature, kernel
from .llvm_ops import F64, U32, U64, LlvmOps, traced, word_type
from .threads import GRAIN, split, thread_count

_LANES = 32 if has_feature("avx512f") else 8
_LINE, _AHEAD = 64, 2048  # bytes
_Sums = ctypes.c_uint8 * SIZE


@kernel
def _hasher(dtype: str, sized: bool) -> Callable[..., None]:
    bits = storage_bits(FORMATS[dtype])
    size = bits // 8

    @traced
    def body(ops: LlvmOps, axes: Value, count: Value, data: Value, start: Value, stop: Value, out: Value) -> None:
        def axis_at(number: Value | int) -> list[Value]:
            return [ops.load(axes + (number * 3 + field) * 8, U64) for field in range(3)]

        def outwards(number: Value, rest: Value, offset: Value, position: Value) -> list[Value]:
            length, stride, places = axis_at(number)
            above = rest / length
            index = rest - above * length
            return [above, offset + index * stride, position + index * places]

        def add_row(row: Value, *sums: Value) -> list[Value]:
            def add(codes: Value, spread: Value, sums: Sequence[Value]) -> list[Value]:
                return [spread + advance, *with_terms(ops, dtype, codes, spread, sums)]

            def add_adjacent(column: Value, spread: Value, *sums: Value) -> list[Value]:
                address = data + (offset + column) * size
                for line in range(0, _LANES * size, _LINE):
                    ops.prefetch(address + (_AHEAD + line))
                return add(ops.load(address, word_type(bits), _LANES), spread, sums)

            def add_others(column: Value, spread: Value, *sums: Value) -> list[Value]:
                address, left = data + (offset + column * stride) * size, end - column

                def apart() -> list[Value]:
                    codes = ops.load(address, word_type(bits), _LANES, stride * size, left)
                    return [ops.select(ops.iota(U64, _LANES) < left, codes, 0)]

                [codes] = ops.branch(
                    stride != 1, apart, lambda: [ops.load_padded(address, word_type(bits), _LANES, left)]
                )
                return add(codes, spread, sums)

            _, offset, position = ops.count(1, count, outwards, row, row & 0, row & 0)
            begin = ops.maximum(start, row * width) - row * width
            end = ops.minimum(stop - row * width, width)
            middle = ops.select(stride == 1, end - ((end - begin) & (_LANES - 1)), begin)
            first = ops.resize(position + begin * places, 32) + ops.iota(U32, _LANES) * ops.resize(places, 32)
            advance = ops.resize(places * (_LANES * GOLDEN), 32)
            state = ops.loop(begin, middle, _LANES, add_adjacent, spread_of(first), *sums)
            return ops.loop(middle, end, _LANES, add_others, *state)[1:]

        width, stride, places = axis_at(0)
        zeros = [ops.constant(0, element, _LANES) for element in [U32] * WORDS + [F64] * 2 * sized]
        totals = ops.count(start / width, (stop + width - 1) / width, add_row, *zeros)
        for field, total in enumerate(totals):
            ops.store(out + 8 * field, ops.fold(total, lambda a, b: a + b))

    def run(axes: int, count: int, data: int, start: int, stop: int, out: int) -> None:
        body(axes, count, data, start, stop, out)

    return run


class Hasher:
    """Hashes arrays of one dtype and layout, given their addresses."""

    def __init__(self, dtype: str, axes: Sequence[Axis], sized: bool) -> None:
        self._table = np.array(axes, np.int64)
        self._size = int(self._table[:, 0].prod())
        self._kernel = partial(_hasher(dtype, sized), self._table.ctypes.data, len(axes))

    def _part(self, address: int, start: int, stop: int) -> bytes:
        sums = _Sums()
        self._kernel(address, start, stop, ctypes.addressof(sums))
        return bytes(sums)

    def __call__(self, address: int) -> bytes:
        """The bytes of its `Digest`."""
        if self._size < 2 * GRAIN:
            return self._part(address, 0, self._size)
        each = split(partial(self._part, address), self._size, thread_count(self._size))
        parts = np.frombuffer(b"".join(each), np.uint64).reshape(len(each), -1)
        with np.errstate(all="ignore"):
            return parts[:, :WORDS].sum(0).tobytes() + parts[:, WORDS:].view(np.float64).sum(0).tobytes()
