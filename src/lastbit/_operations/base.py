"""What an operation tells the frameworks, and what it asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from .._arithmetic.formats import FLOATS
from .._engines.cpu.float_mode import ieee_mode
from .splitting import Partial, Span, Split

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device as Gpu
    from .._engines.gpu.compiler import Tensor
    from .._engines.gpu.shards import Ranks

Shape = tuple[Any, ...]  # a length may be unknown or symbolic
Device = Literal["cpu", "cuda", "array"]
F = TypeVar("F", bound=Callable[..., Any])

OPERATIONS: dict[str, type["Operation"]] = {}
"""Each operation, by the name that stored graphs know it by."""

KERNELS: dict[tuple[type["Operation"], Device], Callable[..., Any]] = {}
"""How each operation runs on each device. Where it has no kernel, its arrays go to the CPU and back."""


def kernel(device: Device) -> Callable[[F], F]:
    """Put a method of an operation in `KERNELS`. A subclass inherits no kernel.

    * "cpu", which each operation needs, takes NumPy arrays.
    * "cuda" takes the GPU engine's `Device` and then tensors, and returns None for those that it cannot take.
    * "array" takes an `ArrayOps` and then arrays, and writes the operation in a framework's own operations, if the
      operation `lowers` for their dtypes.
    """

    def mark(method: F) -> F:
        vars(method)["device"] = device
        return method

    return mark


class Layout(NamedTuple):
    """Of a NumPy array, whose strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, x: np.ndarray) -> "Layout":
        return cls(x.shape, x.strides, x.dtype)


Fill = Callable[..., int | None]
"""Takes the address of each input, and then of a contiguous result. It may return a count of results that it has left
in doubt, and the "cpu" kernel must then run instead."""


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

    Fields are Python literals, so that it can be written into a compiled graph. Axes count from the end, and leading
    axes that all the inputs share are a batch; an input that is the same for the whole batch comes as a broadcast view.
    Kernels and `jvp` return one array, or a tuple if there are several `dtypes`.
    """

    dtype: str

    stored_name: ClassVar[str]
    faster_on_host: ClassVar[bool] = False  # whether its "cpu" kernel beats its "array" kernel compiled for a CPU

    def __init_subclass__(cls, stored_name: str | None = None) -> None:
        if stored_name is not None:
            cls.stored_name, OPERATIONS[stored_name] = stored_name, cls
        KERNELS.update({(cls, method.device): method for method in vars(cls).values() if hasattr(method, "device")})

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.stored_name

    def __call__(self, *arrays: np.ndarray) -> Any:
        with ieee_mode():
            return KERNELS[type(self), "cpu"](self, *arrays)

    def kernel_for(self, device: Device) -> Callable[..., Any] | None:
        method = KERNELS.get((type(self), device))
        return method and method.__get__(self)

    def planned(self, *inputs: np.ndarray) -> Fill | None:
        """A short cut for small calls, which serves any inputs with the layouts of these. They are not empty."""
        return None

    def lowers(self, *dtypes: str) -> bool:
        """Whether it has an "array" kernel for inputs of these dtypes."""
        return (type(self), "array") in KERNELS

    # Results

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [inputs[0]] * len(self.dtypes)

    @property
    def layout(self) -> Literal["contiguous", "kept", "pointwise"]:
        """Whether the result has the first input's layout; and if so, whether no element depends on its position."""
        return "contiguous"

    def over_batch(self, mapped: Sequence[bool]) -> "Operation | None":
        """For `vmap`: the operation on a batch along a first axis that only these inputs have, if there is one.
        With None, the other inputs are broadcast."""
        return None

    # Derivatives

    @abstractmethod
    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The results' tangents. A tangent of None is zero, and at least one is not."""

    @abstractmethod
    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """Each input's gradient, or None for an input that has none."""

    def wanted_gradients(
        self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        """As `vjp`, but a gradient that is not wanted may be None."""
        return self.vjp(xp, inputs, cotangents)

    @property
    def differentiable(self) -> bool:
        return all(is_inexact(np.dtype(dtype)) for dtype in self.dtypes)

    @property
    def linear(self) -> bool:
        """Whether the derivatives need only the inputs' shapes and dtypes. `jvp` applies no other kind to a tangent,
        unless it is `bilinear`."""
        return False

    @property
    def index_inputs(self) -> tuple[int, ...]:
        """The numbers of the inputs that hold indices. Derivatives need their values, even if it is `linear`."""
        return ()

    def check_indices(self, indices: np.ndarray) -> None:
        """Raise if one of the `index_inputs` is out of range, as an "array" kernel cannot."""
        raise NotImplementedError

    @property
    def bilinear(self) -> bool:
        """Whether it is linear in each of two inputs, so that the gradient of one needs only the other's values."""
        return False

    def moved_by(self, tangents: Sequence[Any]) -> bool:
        """Whether any of these tangents, None for zero, belongs to an input that has a derivative."""
        return any(tangent is not None for tangent in tangents)

    # Shards and chunks

    def split(self, *ranks: int) -> Split | None:
        """How it may be cut into pieces, for inputs of these ranks. With None, shards and chunks are refused."""
        return None

    def for_piece(self, spans: Sequence[Span], whole: Shape, host_input: np.ndarray) -> np.ndarray:
        """If the split is `positional`: what its input becomes for the piece of the first input at these spans."""
        raise NotImplementedError

    def summands(self, *ranks: int) -> Sequence[tuple["Operation", Sequence[int]]]:
        """If the split has merged axes: operations whose `partial`s merge into this one's, and the inputs of each."""
        return [(self, range(len(ranks)))]

    def partial(self, *pieces: np.ndarray, rough: bool = False) -> Partial:
        """What some pieces give before rounding. A `rough` one is quicker, but `finish` may find it too coarse."""
        raise NotImplementedError

    def merge_on_gpu(
        self, device: "Gpu", whole: Shape, groups: Sequence[tuple["Ranks", Sequence["Tensor"]]]
    ) -> "Tensor | None":
        """This rank's result, from the pieces that each group of ranks has cut; the first input has the shape `whole`.
        With None, which all ranks must agree on, they exchange their elements instead, and run the "cuda" kernel."""
        return None

    def finish(self, partial: Any) -> Any:
        """The results, from the merger of all the partials; or None if they were rough, and leave a doubt."""
        raise NotImplementedError


def declared_split(operation: Operation, ranks: Sequence[int], kind: str, advice: str) -> Split:
    if (split := operation.split(*ranks)) is None:
        raise TypeError(f"{operation.title} does not take {kind}; pass {advice}")
    return split


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def from_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind == "c" or dtype.name in FLOATS
