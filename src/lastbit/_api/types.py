"""The types in public signatures."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from .._frameworks.tracing import entry

P = ParamSpec("P")


class Array(Protocol):
    """An array of any framework."""

    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
NumPyLike = NDArray[Any] | np.generic | Sequence[Any] | complex
ArrayLike = Array | NumPyLike
DType = object
"""A name, or any framework's dtype."""
Seed = int | Sequence[int | Array] | Array
Axes = int | tuple[int, ...] | None
Algorithm = Literal["auto_select", "philox", "threefry"]


class ArrayFunction(Protocol[P]):
    """A function whose result is an array of its first argument's kind."""

    @overload
    def __call__(self, x: NumPyLike, *args: P.args, **kwargs: P.kwargs) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: ArrayT, *args: P.args, **kwargs: P.kwargs) -> ArrayT: ...


def array_function(function: Callable[Concatenate[Any, P], Array]) -> ArrayFunction[P]:
    """As `entry`, and type checkers learn that an array keeps its type through the call."""
    return cast("ArrayFunction[P]", entry(function))
