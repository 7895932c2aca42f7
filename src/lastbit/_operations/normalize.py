"""Quotients that sum to exactly one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .base import Math, Operation, kernel
from .reductions import Reduce, working_dtype
from .splitting import Split, along_axis

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor


@dataclass(frozen=True)
class Normalize(Operation, stored_name="normalize"):
    """Round each quotient to nearest. If the row then misses 1, take the other neighbour for those that erred the same
    way as the row, largest first, until it no longer does.

    That always ends. With all of them moved, the sum would be on the other side of 1 or at it. One move changes it by
    at most the spacing below 1, and the sums that round to 1 span one and a half times that.
    """

    axis: int

    def split(self, *ranks: int) -> Split:
        return along_axis(ranks[0], self.axis)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor") -> "Tensor | None":
        from .._engines.gpu.normalize import normalize

        return normalize(device, x, self.axis, self.dtype)

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        from .._engines.cpu.normalize import normalize

        (x,) = arrays
        if not x.size:
            return np.empty(x.shape, self.dtype)
        if x.dtype.kind in "iu" and max(-int(x.min()), int(x.max())) >= 1 << 53:
            raise ValueError("normalize takes integers under 2**53; cast larger ones to float64 first")
        return normalize(x, self.axis, np.dtype(self.dtype))

    def _parts(self, xp: Math, x: Any, change: Any) -> tuple[Any, Any, Any, Any]:
        dtype = working_dtype(xp, self.dtype, [x])
        add_up = Reduce(dtype, "sum", (self.axis,), keepdims=True)
        total = xp.apply(add_up, x)
        return xp.astype(x, dtype) / total, total, xp.astype(change, dtype), add_up

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        shares, total, tangent, add_up = self._parts(xp, inputs[0], tangents[0])
        return xp.astype((tangent - shares * xp.apply(add_up, tangent)) / total, self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        shares, total, cotangent, add_up = self._parts(xp, inputs[0], cotangents[0])
        return [xp.astype((cotangent - xp.apply(add_up, shares * cotangent)) / total, xp.dtype(inputs[0]).name)]
