"""One norm over several arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._engines.array.reduction_ops import ReductionOps
from . import lowered_reductions
from .base import Math, Operation, Shape, kernel
from .reductions import Reduce, Reduction, in_range, safe_divide
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.cpu.partial_sums import PartialRows
    from .._engines.gpu.compiler import Device, Tensor
    from .._engines.gpu.shards import Ranks


@dataclass(frozen=True)
class JointNorm(Reduction, stored_name="global_norm"):
    """One norm over several arrays, which have these ranks."""

    ranks: tuple[int, ...]

    def axes_of(self, index: int) -> tuple[int, ...]:
        return tuple(range(-self.ranks[index], 0))

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> "Tensor | None":
        from .._engines.gpu.reduce import joint_norm

        return joint_norm(device, tensors, self.dtype) if tensors[0].ndim == self.ranks[0] else None

    def lowers(self, *dtypes: str) -> bool:
        return lowered_reductions.takes(self.dtype, dtypes)

    @kernel("array")
    def lower(self, ops: ReductionOps, *arrays: Any) -> Any:
        return lowered_reductions.joint_norm(ops, arrays, self.ranks, self.dtype)

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        from .._engines.cpu.joint_norm import joint_norm

        out = np.empty(self.shapes(arrays[0].shape)[0], self.dtype)
        for index in np.ndindex(out.shape):
            out[index] = joint_norm([x[(*index, ...)] for x in arrays], out.dtype)
        return out

    def split(self, *ranks: int) -> Split:
        batch = range(ranks[0] - self.ranks[0])
        return Split([[*batch, *((i, axis) for axis in self.axes_of(i))] for i in range(len(ranks))], [batch])

    def summands(self, *ranks: int) -> Sequence[tuple[Operation, Sequence[int]]]:
        return [(Reduce(self.dtype, "norm", self.axes_of(index)), [index]) for index in range(len(ranks))]

    def merge_on_gpu(
        self, device: "Device", whole: Shape, groups: Sequence[tuple["Ranks", Sequence["Tensor"]]]
    ) -> "Tensor | None":
        from .._engines.gpu.shards import joint_norm_of_shards

        return joint_norm_of_shards(device, groups, self.dtype) if len(whole) == self.ranks[0] else None

    def finish(self, partial: "PartialRows") -> np.ndarray | None:
        return Reduce(self.dtype, "norm", ()).finish(partial)

    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        wide = replace(self, dtype=dtype)
        size = xp.apply(wide, *inputs)
        scaled = [in_range(xp, xp.astype(x, dtype), self.restore_axes(xp, size, i)) for i, x in enumerate(inputs)]
        norm = xp.apply(wide, *scaled)
        return [safe_divide(xp, x, self.restore_axes(xp, norm, i)) for i, x in enumerate(scaled)]
