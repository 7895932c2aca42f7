"""Hashes an array on its GPU, in one launch."""

from collections.abc import Callable, Sequence
from itertools import chain

from ..._arithmetic.digests import SIZE, WORDS, Axis, spread_of, with_terms
from ..._arithmetic.formats import FORMATS, storage_bits
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel, with_words
from .triton_ops import F64, U32, U64, TritonOps

_TILE = 1024
_MOST_PROGRAMS = 1024


@kernel
def _hasher(dtype: str, sized: bool, rank: int) -> Callable[..., None]:
    def body(ops: TritonOps, data: Value, size: Value, programs: Value, out: Value, *axes: Value) -> None:
        codes = ops.array(data, f"uint{storage_bits(FORMATS[dtype])}")

        def add(turn: Value, *sums: Value) -> list[Value]:
            index = (turn * programs + ops.program()) * _TILE + ops.iota(1, _TILE)[1]
            rest = index
            offset = position = index & 0
            for number in range(rank):
                length, stride, places = axes[3 * number : 3 * number + 3]
                above = rest / length if number < rank - 1 else rest & 0
                along = rest - above * length
                offset = offset + along * stride
                position = position + along * places
                rest = above
            spread = spread_of(ops.resize(position, 32))
            return with_terms(ops, dtype, ops.load(codes, offset, index < size), spread, sums)

        zeros = [ops.constant(0, kind, (1, _TILE)) for kind in [U32] * WORDS + [F64] * 2 * sized]
        turns = (size + programs * _TILE - 1) / (programs * _TILE)
        for field, lanes in enumerate(ops.count(0, turns, add, *zeros)):
            total = ops.row_sums(ops.resize(lanes, 64) if field < WORDS else lanes)
            place = ops.constant(field, U64, (1, 1))
            ops.add_atomically(ops.array(out, U64 if field < WORDS else F64), place, total, place == field)

    return with_words(body, 4 + 3 * rank)


def digest(device: Device, x: Tensor, dtype: str, axes: Sequence[Axis], sized: bool) -> Tensor:
    """A tensor with the bytes of its `Digest`."""
    out = device.empty((SIZE // 8,), "int64").zero_()
    programs = min(ceiling(x.numel(), _TILE), _MOST_PROGRAMS)
    words = x.data_ptr(), x.numel(), programs, out.data_ptr(), *chain(*axes)
    device.launch(_hasher(dtype, sized, len(axes)), programs, *words)
    return out
