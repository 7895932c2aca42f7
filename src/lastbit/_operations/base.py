"""What an operation tells the frameworks, and what it asks of them."""

from abc import ABC, abstractmethod
from ast import literal_eval
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, ClassVar, Protocol

import numpy as np

from .._arithmetic.formats import FLOATS
from .._engines.cpu.float_mode import ieee_mode

Shape = tuple[Any, ...]  # a length may be unknown or symbolic


class Math(Protocol):
    """The differentiable operations, beyond arithmetic operators, in which derivatives are written."""

    def apply(self, operation: "Operation", *arrays: Any) -> Any: ...

    def dtype(self, x: Any) -> np.dtype: ...

    def astype(self, x: Any, dtype: str) -> Any: ...

    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    def expand(self, x: Any, axis: int) -> Any:
        """Insert an axis of length one."""

    def broadcast(self, x: Any, like: Any) -> Any: ...

    def flip(self, x: Any, axis: int) -> Any: ...

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        """An axis's length, as a number or a scalar of this dtype."""


@dataclass(frozen=True)
class Operation(ABC):
    """A function of arrays with its options fixed. Defining one makes it work in every framework and mode.

    Fields are Python literals, and axes count from the end. So an operation can be written as text into a compiled
    graph, and leading axes that all its inputs share are a batch.
    """

    dtype: str  # of the result

    TABLE: ClassVar[dict[str, type["Operation"]]] = {}

    def __init_subclass__(cls) -> None:
        cls.TABLE[cls.__name__] = cls

    @abstractmethod
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        """Compute on the host."""

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        with ieee_mode():
            return self.run(*arrays)

    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape."""
        return shapes[0]

    @abstractmethod
    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The result's tangent. A tangent of None is zero, and at least one is not."""

    @abstractmethod
    def vjp(self, xp: Math, inputs: Sequence[Any], cotangent: Any) -> list[Any]:
        """Each input's gradient, or None for an input that has none."""

    @property
    def differentiable(self) -> bool:
        return is_inexact(np.dtype(self.dtype))

    @property
    def reads_inputs(self) -> bool:
        """Whether the derivative needs the inputs' values, and not just their shapes and dtypes."""
        return True

    def moved_by(self, tangents: Sequence[Any]) -> bool:
        """Whether any of these tangents, None for zero, belongs to an input that has a derivative."""
        return any(tangent is not None for tangent in tangents)

    @property
    def lowers(self) -> bool:
        """Whether `lower` can write it in a framework's own integer operations."""
        return False

    def lower(self, ops: Any, *arrays: Any) -> Any:
        raise NotImplementedError

    def to_text(self) -> str:
        return repr((type(self).__name__, *astuple(self)))


@lru_cache(maxsize=1024)
def from_text(text: str) -> Operation:
    name, *fields = literal_eval(text)
    return Operation.TABLE[name.replace("Round", "Cast")](*fields)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind == "c" or dtype.name in FLOATS
