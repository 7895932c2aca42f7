"""Cumulative sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arithmetic.formats import INTEGERS
from .base import Math, Operation, kernel
from .reductions import cannot_overflow, in_integer_dtype
from .splitting import Split, along_axis

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor


@dataclass(frozen=True)
class PrefixSums(Operation, stored_name="cumsum"):
    axis: int

    @property
    def linear(self) -> bool:
        return True

    def split(self, *ranks: int) -> Split:
        return along_axis(ranks[0], self.axis)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", x: "Tensor") -> "Tensor | None":
        from .._engines.gpu.prefix_sums import prefix_sums

        return prefix_sums(device, x, self.axis, self.dtype)

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        if self.dtype in INTEGERS:
            safe = cannot_overflow(x, x.shape[self.axis])
            return in_integer_dtype(
                np.cumsum(x if safe else x.astype(object), self.axis, np.int64 if safe else object), self.dtype
            )
        from .._engines.cpu.prefix_sums import prefix_sums

        return prefix_sums(x, self.axis, np.dtype(self.dtype))

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.apply(self, tangents[0])

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        backwards = replace(self, dtype=xp.dtype(inputs[0]).name)
        return [xp.flip(xp.apply(backwards, xp.flip(cotangents[0], self.axis)), self.axis)]
