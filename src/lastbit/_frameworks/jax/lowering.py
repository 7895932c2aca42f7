"""The integer rules in JAX's own operations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arithmetic.formats import FORMATS, Integer
from ..._arithmetic.symbolic import Value
from ..._engines.array.word_ops import ArrayOps


class JaxOps(ArrayOps):
    xp = jnp

    def leading_zeros(self, x: Value) -> Value:
        return Value(self, lax.clz(x.raw))

    def multiply_wide(self, x: Value, constant: int | Value) -> tuple[Value, Value]:
        other = constant.raw if isinstance(constant, Value) else jnp.full_like(x.raw, np.uint32(constant))
        # XLA cannot compile lax.mulhi for more than one device.
        factors = x.raw, other, jnp.full_like(x.raw, 32)
        with jax.enable_x64(True):
            a, b, shift = (factor.astype(np.uint64) for factor in factors)
            return Value(self, (a * b >> shift).astype(np.uint32)), x * constant

    def while_loop(self, test: Callable[[Any], Any], body: Callable[[Any], Any], state: tuple[Any, ...]) -> Any:
        return lax.while_loop(test, body, state)

    def carrier(self, dtype: str) -> str:
        format = FORMATS[dtype]
        return dtype if format.bits >= 8 else "int32" if isinstance(format, Integer) else "float32"

    def bitcast(self, raw: Any, dtype: str) -> Any:
        return lax.bitcast_convert_type(raw, dtype)

    def positions(self, x: Value, batch: int) -> tuple[Value, Value]:
        shape = x.raw.shape[batch:]
        if not any(map(jax.export.is_symbolic_dim, shape)):
            return super().positions(x, batch)
        # An exported function may be given 2**32 elements or more.
        low = high = Value(self, jnp.zeros(shape, np.uint32))
        for axis, length in enumerate(shape):
            factor = Value(self, jnp.full(shape, jnp.asarray(length), np.uint32))
            carried, start = self.multiply_wide(low, factor)
            low = start + Value(self, lax.broadcasted_iota(np.uint32, shape, axis))
            high = high * factor + carried + self.resize(low < start, 32)
        return low, high

    def block_maximum(self, x: Value, axis: int, size: int) -> Value:
        # After a reshape, XLA would gather a sharded axis unless each device had the same number of whole blocks.
        window = [1] * x.raw.ndim
        window[axis] = size
        padded = _cut_or_pad(x.raw, axis, (x.raw.shape[axis] + size - 1) // size * size)
        return Value(self, lax.reduce_window(padded, x.raw.dtype.type(0), lax.max, window, window, "VALID"))

    def spread(self, blocks: Value, axis: int, size: int, like: Value) -> Value:
        return Value(self, _cut_or_pad(jnp.repeat(blocks.raw, size, axis), axis, like.raw.shape[axis]))


def _cut_or_pad(x: Any, axis: int, length: Any) -> Any:
    """Cut an axis, or pad it with zeros. A slice would need proof that one symbolic length is within another."""
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = 0, length - x.shape[axis], 0
    return lax.pad(x, x.dtype.type(0), edges)
