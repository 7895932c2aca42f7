"""What lastbit asks of a framework's arrays."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np


class Framework(ABC):
    """One framework's arrays. Dtypes are NumPy's, with ml_dtypes for the narrow ones."""

    name: str

    @abstractmethod
    def to_numpy(self, x: Any) -> np.ndarray:
        """The values of `x`, detached from any tape. CPU memory is shared, so don't write to it."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        """`array` as this framework's, on the device of `like`. It may share memory with `array`."""

    @abstractmethod
    def dtype(self, x: Any) -> np.dtype:
        """The dtype of `x`."""

    @abstractmethod
    def has_dtype(self, dtype: np.dtype) -> bool:
        """Whether the framework, as now configured, has arrays of this dtype."""
