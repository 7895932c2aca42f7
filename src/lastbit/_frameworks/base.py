"""What lastbit asks of a framework's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._operations.base import Operation, Shape


class Framework(ABC):
    """One framework's arrays. Dtypes are NumPy's, with ml_dtypes for the narrow ones."""

    name: str

    @abstractmethod
    def accept(self, x: Any) -> Any:
        """`x` as a dense array, still on its tape; or an error that says what to pass instead."""

    def accept_all(self, arrays: list[Any]) -> tuple[list[Any], set[np.dtype], tuple[int, ...]]:
        """`accept` of each, with their dtypes and each one's rank."""
        arrays = list(map(self.accept, arrays))
        return arrays, set(map(self.dtype, arrays)), tuple(len(self.shape(x)) for x in arrays)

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

    @abstractmethod
    def apply(self, operation: Operation, *arrays: Any) -> Any:
        """Run an operation, in whatever mode the framework is in: eager, recording, batching or compiling."""

    def constant(self, array: np.ndarray, like: Any) -> Any:
        """As `from_numpy`, in a way that a compiler can record."""
        return self.from_numpy(array, like)

    def shape(self, x: Any) -> Shape:
        return tuple(x.shape)

    def flatten(self, x: Any) -> Any:
        return x.reshape(-1)

    @abstractmethod
    def broadcast_arrays(self, x: Any, y: Any) -> Sequence[Any]: ...

    def with_length_of(self, x: Any, other: Any, axis: int) -> Any:
        """`x`, with a check that an axis is as long as in the other, if that can be known only when a graph runs."""
        return x

    def compiling(self) -> bool:
        """Whether the calling code is being traced, to be run again later without Python."""
        return False

    def capturing(self) -> bool:
        """Whether the device's work is going into a graph, to be replayed with the same arguments."""
        return False

    def is_symbolic(self, x: Any) -> bool:
        """Whether the values of `x` cannot be read now."""
        return False

    def seed_data(self, seed: Any) -> Any:
        """The integers behind the framework's own kind of random key; anything else as it is."""
        return seed

    def split_words(self, x: Any) -> tuple[Any, Any]:
        """The low and high 32 bits of a symbolic integer scalar."""
        raise NotImplementedError

    def pack_words(self, words: Sequence[Any]) -> Any:
        """A vector of 32-bit words, from Python integers and results of `split_words`."""
        return np.array(words, np.uint32)

    def require_dtype(self, dtype: np.dtype) -> None:
        if not self.has_dtype(dtype):
            raise TypeError(
                f"{self.name} has no {dtype} arrays; lastbit.quantize(x, '{dtype}') gives that grid in x's dtype"
            )
