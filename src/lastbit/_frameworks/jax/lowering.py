"""The integer rules in JAX's own operations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arithmetic.formats import FORMATS, Integer
from ..._engines.arrays import ArrayOps
from ..._engines.symbolic import Value


class JaxOps(ArrayOps):
    xp = jnp

    def leading_zeros(self, x: Value) -> Value:
        return Value(self, lax.clz(x.raw))

    def multiply_wide(self, x: Value, constant: int) -> tuple[Value, Value]:
        # XLA cannot compile lax.mulhi for more than one device.
        with jax.enable_x64(True):
            factors = x.raw, jnp.full_like(x.raw, np.uint32(constant)), jnp.full_like(x.raw, 32)
            a, b, shift = (factor.astype(np.uint64) for factor in factors)
            return Value(self, (a * b >> shift).astype(np.uint32)), x * constant

    def while_loop(self, test: Callable[[Any], Any], body: Callable[[Any], Any], state: tuple[Any, ...]) -> Any:
        return lax.while_loop(test, body, state)

    def carrier(self, dtype: str) -> str:
        format = FORMATS[dtype]
        return dtype if format.bits >= 8 else "int32" if isinstance(format, Integer) else "float32"

    def bitcast(self, raw: Any, dtype: str) -> Any:
        return lax.bitcast_convert_type(raw, dtype)

    def block_maximum(self, x: Value, axis: int, size: int) -> Value:
        moved = jnp.moveaxis(x.raw, axis, -1)
        *lead, length = moved.shape
        padded = jnp.pad(moved, [(0, 0)] * len(lead) + [(0, -length % size)])
        return Value(self, jnp.moveaxis(padded.reshape(*lead, -(-length // size), size).max(-1), -1, axis))

    def spread(self, blocks: Value, axis: int, size: int, like: Value) -> Value:
        return Value(self, lax.slice_in_dim(jnp.repeat(blocks.raw, size, axis), 0, like.raw.shape[axis], axis=axis))
