"""Moves a few arrays of one size between 16 bits and float32, in one pass. They share their reads' waiting time, and
one draw of noise."""

from collections.abc import Callable, Sequence
from functools import partial

from ..._arithmetic.casts.from_float32 import Noise, stochastic_float16, with_noise
from ..._arithmetic.casts.rounding import stochastic_bfloat16
from ..._arithmetic.symbolic import Value
from . import noise as bulk
from .compiler import kernel
from .float_mode import ieee_mode
from .llvm_ops import U16, U32, U64, LlvmOps, traced
from .optimizer_step import stream_at, widen_lanes
from .threads import split, thread_count

MOST = 4
_BLOCK, _LANES = 512, 16


@kernel
def _mover(dtypes: tuple[str, ...], rounds: bool) -> Callable[..., None]:
    @traced
    def block(ops: LlvmOps, start: Value, stop: Value, key0: Value, key1: Value, offset: Value, *places: Value) -> None:
        if rounds:
            buffer = ops.scratch(2 * _BLOCK + bulk.SLACK)
            digits = bulk.draw_digits(ops, "philox", (key0, key1), offset + start, stop - start, buffer)

        def step(i: Value) -> None:
            count = stop - i
            narrow, wide = ([x + i * size for x in places[k : 2 * len(dtypes) : 2]] for k, size in enumerate((2, 4)))
            for place in narrow:
                ops.prefetch(place + 2 * _BLOCK)
            for place in wide:
                ops.prefetch(place + 4 * _BLOCK)
            if not rounds:
                for dtype, source, target in zip(dtypes, narrow, wide, strict=True):
                    code = ops.resize(ops.load(source, U16, _LANES, count=count), 32)
                    ops.store(target, widen_lanes(ops, dtype, code), count=count)
                return

            def rounded(noise: Noise) -> list[Value]:
                return [
                    stochastic_float16(ops, x, noise) if dtype == "float16" else stochastic_bfloat16(ops, x, first)
                    for dtype, x in zip(dtypes, codes, strict=True)
                ]

            def later(k: Value) -> Value:
                return stream_at(ops, (key0, key1), offset + i + ops.iota(U64, _LANES)).digit(ops, k)

            codes = [ops.load(place, U32, _LANES, count=count) for place in wide]
            first = ops.resize(ops.load(digits + (i - start) * 2, U16, _LANES), 32)
            for target, code in zip(narrow, with_noise(ops, first, later, rounded), strict=True):
                ops.store(target, ops.resize(code, 16), count=count)

        ops.loop(start, stop, _LANES, step)

    def run(
        key0: int, key1: int, offset: int, a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int,
        start: int, stop: int,
    ) -> None:  # fmt: skip
        for at in range(start, stop, _BLOCK):
            block(at, min(stop, at + _BLOCK), key0, key1, offset, a, b, c, d, e, f, g, h)

    return run


def move(dtypes: tuple[str, ...], addresses: Sequence[int], size: int, noise: tuple[int, int, int] | None) -> None:
    """`addresses` has each 16-bit array, and then its float32 one. There are at most `MOST` pairs.

    Without `noise`, widen them. With a key's two words and an offset, round as `stochastic_cast` does.
    """
    padded = *addresses, *[0] * (2 * MOST - len(addresses))
    with ieee_mode():
        split(partial(_mover(dtypes, noise is not None), *noise or (0, 0, 0), *padded), size, thread_count(size))
