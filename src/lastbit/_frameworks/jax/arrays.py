"""JAX arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import take_current_trace

from ..._operations.base import Operation
from ..base import Framework
from . import operations


class Jax(Framework):
    name = "jax"

    def accept(self, x: Any) -> Any:
        return x

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return operations.place_like(array, like)

    def dtype(self, x: Any) -> np.dtype:
        return x.dtype

    def has_dtype(self, dtype: np.dtype) -> bool:
        # JAX names the 6-bit floats, but cannot hold them.
        named = hasattr(jnp, dtype.name) and not dtype.name.startswith("float6_")
        return named and jax.dtypes.canonicalize_dtype(dtype) == dtype

    def require_dtype(self, dtype: np.dtype) -> None:
        if dtype.itemsize >= 8 and not self.has_dtype(dtype):
            raise TypeError(f"jax has {dtype} switched off; call jax.config.update('jax_enable_x64', True) first")
        super().require_dtype(dtype)

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        return operations.apply(operation, *arrays)

    def broadcast_arrays(self, x: Any, y: Any) -> Sequence[Any]:
        return jnp.broadcast_arrays(x, y)

    def compiling(self) -> bool:
        # Outside any transformation, making an array would start the backend, which takes most of a GPU's memory.
        with take_current_trace() as trace, jax.core.eval_context(), take_current_trace() as plain:
            transformed = trace is not plain
        return transformed and self.is_symbolic(jax.lax.iota(np.int32, 1))

    def is_symbolic(self, x: Any) -> bool:
        return isinstance(x, jax.core.Tracer)

    def seed_data(self, seed: Any) -> Any:
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            data = jax.random.key_data(seed)
            seed = data[0] if data.shape == (1,) else data
        # A key of four words, such as rbg's, has halves that are equal or each random, so the first tells keys apart.
        return seed[:2] if seed.shape == (4,) and seed.dtype == np.uint32 else seed

    def split_words(self, x: Any) -> tuple[Any, Any]:
        if x.dtype.itemsize < 8:
            return x.astype(np.uint32), jnp.where(x < 0, np.uint32(0xFFFFFFFF), np.uint32(0))
        return x.astype(np.uint32), (x >> 32).astype(np.uint32)

    def pack_words(self, words: Sequence[Any]) -> Any:
        if any(map(self.is_symbolic, words)):
            return jnp.stack([np.uint32(word) if isinstance(word, int) else word for word in words])
        return super().pack_words(words)


FRAMEWORK = Jax()
