"""NumPy arrays, and whatever converts to them."""

from typing import Any

import numpy as np

from ..base import Framework


class NumPy(Framework):
    name = "numpy"

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return array

    def dtype(self, x: Any) -> np.dtype:
        return np.asarray(x).dtype

    def has_dtype(self, dtype: np.dtype) -> bool:
        return True


FRAMEWORK = NumPy()
