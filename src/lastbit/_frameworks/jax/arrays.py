"""JAX arrays."""

from typing import Any

import jax
import numpy as np

from ..base import Framework


class Jax(Framework):
    name = "jax"

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return jax.device_put(array)

    def dtype(self, x: Any) -> np.dtype:
        return x.dtype

    def has_dtype(self, dtype: np.dtype) -> bool:
        return jax.dtypes.canonicalize_dtype(dtype) == dtype


FRAMEWORK = Jax()
