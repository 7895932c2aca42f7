"""Reductions of the elements that a mask chooses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arithmetic.formats import FLOATS
from .._arithmetic.summation.statistics import STATISTICS
from .._engines.array.reduction_ops import ReductionOps
from .._engines.cpu.memory import words
from . import lowered_reductions
from .base import Math, kernel
from .reductions import Reduce, in_range, safe_divide

if TYPE_CHECKING:
    from .._engines.cpu.partial_sums import PartialRows
    from .._engines.gpu.compiler import Device, Tensor


@dataclass(frozen=True)
class MaskedReduce(Reduce, stored_name="masked_reduce"):
    """The same, of the elements at which the second input, a boolean array of the same shape, is true."""

    @property
    def title(self) -> str:
        return f"{self.name} with where="

    @property
    def linear(self) -> bool:
        return False

    def partial(self, *pieces: np.ndarray, rough: bool = False) -> "PartialRows":
        x, lengths = self._pad(pieces[0], pieces[1])
        return self._partial([x], lengths, rough)

    @kernel("array")
    def lower(self, ops: ReductionOps, *arrays: Any) -> Any:
        options = self.axes, self.dtype, self.keepdims, self.correction
        return lowered_reductions.reduce(ops, self.name, arrays[:1], *options, mask=arrays[1])

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> "Tensor | None":
        return super().run_on_gpu(device, *tensors)

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        x, lengths = self._pad(arrays[0], arrays[1], spread=STATISTICS[self.name].term == "moments")
        return self._reduce([x], lengths)

    def _pad(self, x: np.ndarray, mask: np.ndarray, spread: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A copy of `x` in which the elements left out add nothing, and how many are left in each row.

        They become −0; or for a `spread`, which is measured from a row's first element, the first that counts.
        """
        if x.itemsize == 1 and x.dtype.name in FLOATS:  # some have no −0
            x = x.astype(np.float32)
        filler = np.asarray(-0.0 if x.dtype.kind != "c" else complex(-0.0, -0.0)).astype(x.dtype)
        if spread and x.size:
            ends = range(-len(self.axes), 0)
            moved = [np.moveaxis(a, self.axes, ends) for a in (x, mask)]
            kept, reduced = moved[0].shape[: x.ndim - len(ends)], moved[0].shape[x.ndim - len(ends) :]
            first = np.unravel_index(moved[1].reshape(*kept, -1).argmax(-1), reduced) if reduced else ()
            filler = np.expand_dims(moved[0][(*np.indices(kept, sparse=True), *first)], self.axes)
        return _select(mask, x, filler), np.asarray(
            np.count_nonzero(mask, self.axes if len(self.axes) < x.ndim else None)
        )

    def zero_unchosen(self, xp: Math, inputs: Sequence[Any], x: Any) -> Any:
        return xp.where(inputs[1], xp.broadcast(x, inputs[1]), 0)

    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        if self.name == "sum":
            return [1, None]
        mask, wide = inputs[1], replace(self, dtype=dtype, keepdims=True)
        x = self.zero_unchosen(xp, inputs, xp.astype(inputs[0], dtype))
        if self.name in ("norm", "std"):
            x = in_range(xp, x, xp.apply(wide, x, mask))
        if self.name == "norm":
            return [safe_divide(xp, x, xp.apply(wide, x, mask)), None]
        real = {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)
        count = xp.astype(xp.apply(Reduce(real, "sum", self.axes, True), mask), dtype)
        if self.name == "mean":
            return [safe_divide(xp, 1, count), None]
        mean = replace(wide, name="mean", correction=0)
        centred = x
        for _ in range(2):
            centred = self.zero_unchosen(xp, inputs, centred - xp.apply(mean, centred, mask))
        slope = centred / xp.where(count == 0, count + 1, count - self.correction)
        if self.name == "var":
            return [2 * slope, None]
        return [safe_divide(xp, slope, self.zero_unchosen(xp, inputs, xp.apply(wide, x, mask))), None]


def _select(mask: np.ndarray, x: np.ndarray, filler: np.ndarray) -> np.ndarray:
    """As `np.where`, which is several times as slow on a mask with no pattern."""
    if x.dtype.kind == "c":
        return np.where(mask, x, filler)
    codes = np.asarray(words(x) ^ words(filler))
    codes *= mask
    codes ^= words(filler)
    return codes.view(x.dtype.newbyteorder("="))
