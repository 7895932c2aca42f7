"""Correctly rounded element-wise functions, and their derivatives."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .base import Fill, Math, Operation, is_inexact, kernel
from .reductions import working_dtype
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

# Each takes `f(name, x)`, and none subtracts from 1, which would lose the tails.
_SLOPES: dict[str, Callable[[Callable[[str, Any], Any], Any], Any]] = {
    "exp": lambda f, x: f("exp", x),
    "expm1": lambda f, x: f("exp", x),
    "log": lambda f, x: 1 / x,
    "log1p": lambda f, x: 1 / (1 + x),
    "sin": lambda f, x: f("cos", x),
    "cos": lambda f, x: -f("sin", x),
    "tanh": lambda f, x: 4 * f("sigmoid", 2 * x) * f("sigmoid", -2 * x),
    "erf": lambda f, x: _TWO_OVER_ROOT_PI * f("exp", -(x * x)),
    "sigmoid": lambda f, x: f("sigmoid", x) * f("sigmoid", -x),
    "sqrt": lambda f, x: 0.5 * f("rsqrt", x),
    "rsqrt": lambda f, x: -0.5 * f("rsqrt", x) / x,
}


@cache
def _engine() -> ModuleType:
    from .._engines.cpu import functions

    return functions


def require_exact_in_float64(title: str, x: np.ndarray) -> None:
    if x.dtype.kind in "iu" and x.itemsize == 8 and x.size and max(-int(x.min()), int(x.max())) > 1 << 53:
        raise ValueError(f"{title} takes integers of up to 2**53; cast larger ones to float64 first")


@dataclass(frozen=True)
class Pointwise(Operation):
    """A function of arrays of one shape, whose change is the sum of a slope times each one's change."""

    @abstractmethod
    def slope(self, xp: Math, inputs: Sequence[Any], index: int) -> Any:
        """With respect to one input. The inputs have the dtype in which to work."""

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        return list(arrays)

    def on_cpu(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        for x in arrays:
            require_exact_in_float64(self.title, x)
        return _engine().apply_function(self.title, self.arguments(arrays), arrays[0].shape, np.dtype(self.dtype))

    def on_gpu(self, device: "Device", tensors: Sequence["Tensor"]) -> "Tensor | None":
        from .._engines.gpu.functions import apply_function

        return apply_function(device, self.title, self.arguments(tensors), self.dtype, self)

    def split(self, *ranks: int) -> Split:
        labels = range(-ranks[0], 0)
        return Split([labels] * len(ranks), [labels])

    def _times_slopes(self, xp: Math, inputs: Sequence[Any], changes: Sequence[Any]) -> list[Any]:
        dtype = working_dtype(xp, self.dtype, inputs)
        wide = [xp.astype(x, dtype) for x in inputs]
        return [
            None
            if change is None or not is_inexact(xp.dtype(x))
            else xp.astype(change, dtype) * self.slope(xp, wide, i)
            for i, (x, change) in enumerate(zip(inputs, changes, strict=True))
        ]

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        parts = [part for part in self._times_slopes(xp, inputs, tangents) if part is not None]
        return xp.astype(reduce(operator.add, parts), self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        pairs = zip(inputs, self._times_slopes(xp, inputs, [cotangents[0]] * len(inputs)), strict=True)
        return [None if gradient is None else xp.astype(gradient, xp.dtype(x).name) for x, gradient in pairs]


@dataclass(frozen=True)
class Function(Pointwise, stored_name="function"):
    """A function of one argument."""

    name: str

    @property
    def title(self) -> str:
        return self.name

    @property
    def layout(self) -> Literal["pointwise"]:
        return "pointwise"

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return self.on_cpu(arrays)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> "Tensor | None":
        return self.on_gpu(device, tensors)

    def planned(self, *inputs: np.ndarray) -> Fill | None:
        return _engine().planned(self.name, inputs[0]) if inputs[0].dtype == self.dtype else None

    def slope(self, xp: Math, inputs: Sequence[Any], index: int) -> Any:
        dtype = xp.dtype(inputs[0]).name
        return _SLOPES[self.name](lambda name, x: xp.apply(Function(dtype, name), x), inputs[0])


@dataclass(frozen=True)
class Power(Pointwise, stored_name="pow"):
    """A base to a power. One of the two may be a number, in the text of `float.hex`, and is then no input."""

    base: str | None = None
    exponent: str | None = None

    @property
    def layout(self) -> Literal["contiguous", "pointwise"]:
        return "pointwise" if self.base or self.exponent else "contiguous"

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        return [next(given) if text is None else float.fromhex(text) for text in (self.base, self.exponent)]

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return self.on_cpu(arrays)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> "Tensor | None":
        return self.on_gpu(device, tensors)

    def slope(self, xp: Math, inputs: Sequence[Any], index: int) -> Any:
        """x**0 is constant in x, and so is 0**y in a y that is not negative. Each slope is then 0, and never NaN."""
        (x, y), wide = self.arguments(inputs), replace(self, dtype=xp.dtype(inputs[0]).name)
        if self.exponent:
            return y and y * xp.apply(replace(wide, exponent=(y - 1).hex()), x)
        if self.base:
            logarithm = float(Function("float64", "log")(np.array(x))) if x else xp.where(y < 0, y - math.inf, y * 0)
            return xp.apply(wide, y) * logarithm
        if index == 0:
            return y * xp.apply(wide, x, xp.where((x == 0) & (y == 0), y, y - 1))
        return xp.apply(wide, x, y) * xp.apply(Function(wide.dtype, "log"), xp.where((x == 0) & (y >= 0), x + 1, x))
