"""Rows of the random stream's 32-bit words."""

from collections.abc import Callable

from ..._arithmetic.casts.random import block
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel
from .triton_ops import U32, U64, TritonOps

_TILE = 512


@kernel
def _drawer() -> Callable[..., None]:
    def body(ops: TritonOps, key: Value, starts: Value, length: Value, out: Value, size: Value) -> None:
        index = ops.program() * _TILE + ops.iota(_TILE, 1)[0]
        inside, row = index < size, index / length
        position = ops.load(ops.array(starts, U64), row, inside) + (index - row * length)
        key0, key1, low, high = (ops.resize(x, 32) for x in (key, key >> 32, position >> 2, position >> 34))
        a, b, c, d = block(ops, "philox", (key0, key1), low, high, low & 0)
        odd = position & 1 != 0
        word = ops.select(position & 2 != 0, ops.select(odd, d, c), ops.select(odd, b, a))
        ops.store(ops.array(out, U32), index, word, inside)

    return body


def draw_words(device: Device, key: int, starts: Tensor, length: int) -> Tensor:
    out = device.empty((len(starts), length), "int32")
    if size := out.numel():
        device.launch(_drawer(), ceiling(size, _TILE), key, device.hold(starts), length, out.data_ptr(), size)
    return out
