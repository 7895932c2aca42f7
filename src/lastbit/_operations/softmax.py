"""softmax, log_softmax and logsumexp, and their derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .base import Fill, Math, Operation, kernel
from .functions import require_exact_in_float64
from .reductions import Reduce, Reduction, working_dtype
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor


@cache
def _engine() -> ModuleType:
    from .._engines.cpu import softmax

    return softmax


def _on_cpu(name: str, x: np.ndarray, axes: tuple[int, ...], dtype: str) -> np.ndarray:
    require_exact_in_float64(name, x)
    return _engine().apply_softmax(name, x, axes, np.dtype(dtype))


def _on_gpu(device: "Device", operation: "Softmax | LogSumExp", x: "Tensor") -> "Tensor | None":
    from .._engines.gpu.softmax import apply_softmax

    return apply_softmax(device, operation.title, x, operation.axes, operation.dtype, replace(operation, axes=(-1,)))


@dataclass(frozen=True)
class Softmax(Operation, stored_name="softmax"):
    """The softmax over some axes, or its logarithm."""

    axes: tuple[int, ...]
    log: bool = False

    @property
    def title(self) -> str:
        return "log_softmax" if self.log else "softmax"

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return _on_cpu(self.title, arrays[0], self.axes, self.dtype)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor") -> "Tensor | None":
        return _on_gpu(device, self, x)

    def planned(self, *inputs: np.ndarray) -> Fill | None:
        suits = inputs[0].dtype == self.dtype and self.axes == (-1,)
        return _engine().planned(self.title, inputs[0]) if suits else None

    def split(self, *ranks: int) -> Split:
        labels = range(-ranks[0], 0)
        return Split([labels], [labels], dict.fromkeys(self.axes, 0))

    def _parts(self, xp: Math, x: Any, change: Any) -> tuple[Any, Any, Reduce]:
        dtype = working_dtype(xp, self.dtype, [x])
        shares = xp.apply(Softmax(dtype, self.axes), xp.astype(x, dtype))
        return shares, xp.astype(change, dtype), Reduce(dtype, "sum", self.axes, keepdims=True)

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        shares, tangent, add_up = self._parts(xp, inputs[0], tangents[0])
        centred = tangent - xp.apply(add_up, shares * tangent)
        return xp.astype(centred if self.log else shares * centred, self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        shares, cotangent, add_up = self._parts(xp, inputs[0], cotangents[0])
        if self.log:
            gradient = cotangent - shares * xp.apply(add_up, cotangent)
        else:
            gradient = shares * (cotangent - xp.apply(add_up, shares * cotangent))
        return [xp.astype(gradient, xp.dtype(inputs[0]).name)]


@dataclass(frozen=True)
class LogSumExp(Reduction, stored_name="logsumexp"):
    axes: tuple[int, ...]
    keepdims: bool = False

    def axes_of(self, index: int) -> tuple[int, ...]:
        return self.axes

    @property
    def keeps_axes(self) -> bool:
        return self.keepdims

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return _on_cpu(self.title, arrays[0], self.axes, self.dtype).reshape(self.shapes(arrays[0].shape)[0])

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor") -> "Tensor | None":
        result = _on_gpu(device, self, x)
        return None if result is None else result.reshape(self.shapes(tuple(x.shape))[0]).detach()

    def split(self, *ranks: int) -> Split:
        labels = range(-ranks[0], 0)
        return Split([labels], [self._remaining(labels, None)], dict.fromkeys(self.axes, 0))

    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        return [xp.apply(Softmax(dtype, self.axes), xp.astype(inputs[0], dtype))]
