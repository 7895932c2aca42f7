"""How a whole tensor lies on a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from ...._frameworks.torch.dtensor_layout import with_axis
from ..compat import Operator
from . import compat

Placements = tuple[Any, ...]
WHOLE = Replicate()


def is_cut(placement: Any) -> bool:
    return not (placement.is_replicate() or placement.is_partial())


def groups_of(placement: Any) -> int:
    """A strided cut first divides its axis into groups, and gives each rank a piece of each."""
    return int(placement.split_factor) if isinstance(placement, compat.StridedShard) else 1


def mesh_of(operator: Operator, sharded: Sequence[DTensor]) -> Any:
    """A tensor that is replicated may be on another, as the norms of a model's gradients often are."""
    mesh = sharded[0].device_mesh
    if all(x.device_mesh is mesh for x in sharded):
        return mesh
    spread = [x.device_mesh for x in sharded if not all(placement.is_replicate() for placement in x.placements)]
    if any(other != spread[0] for other in spread):
        raise ValueError(
            f"{operator} got DTensors that are sharded over different meshes; call full_tensor() on one, and "
            "distribute it over the other's mesh"
        )
    return spread[0] if spread else mesh


def _chunk(span: range, count: int, index: int) -> range:
    size = -(-len(span) // count)
    return span[index * size : (index + 1) * size]


def runs_of(cut: Any, length: int, ranks: int, rank: int) -> list[range]:
    """The indices that a rank holds along a cut axis."""
    groups = groups_of(cut)
    return [_chunk(_chunk(range(length), groups, group), ranks, rank) for group in range(groups)]


def piece_of(x: Tensor, placement: Any, ranks: int, rank: int) -> Tensor:
    if not is_cut(placement):
        return x
    runs = runs_of(placement, x.shape[placement.dim], ranks, rank)
    pieces = [x.narrow(placement.dim, run.start, len(run)) for run in runs]
    return torch.cat(pieces, placement.dim) if pieces[1:] else pieces[0]


@dataclass(frozen=True, eq=False)
class Layout:
    """The dimensions of the mesh cut the tensor in turn, from the first. The shape and the strides are the whole's."""

    mesh: Any
    placements: Placements
    shape: torch.Size
    strides: tuple[int, ...]
    _specs: dict[torch.dtype, compat.Spec] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(x: Tensor, mesh: Any) -> "Layout":
        """A tensor that is not on this mesh counts as replicated."""
        own = isinstance(x, DTensor) and x.device_mesh == mesh
        return Layout(mesh, x.placements if own else (WHOLE,) * mesh.ndim, x.shape, x.stride())  # type: ignore[attr-defined]

    def placed(self, placements: Sequence[Any]) -> "Layout":
        return self if tuple(placements) == self.placements else replace(self, placements=tuple(placements))

    def whole(self) -> "Layout":
        return self.placed([WHOLE] * self.mesh.ndim)

    def summed(self) -> "Layout":
        """With each `Partial` made `Replicate`."""
        return self.placed([WHOLE if placement.is_partial() else placement for placement in self.placements])

    def resized(self, axis: int, length: int) -> "Layout":
        shape = list(self.shape)
        shape[axis] = length
        return replace(self, shape=torch.Size(shape))

    def shape_before(self, dimension: int) -> list[int]:
        """Of this rank's part, before that dimension of the mesh cuts it."""
        shape = list(self.shape)
        for earlier, cut in enumerate(self.placements[:dimension]):
            if is_cut(cut):
                runs = runs_of(cut, shape[cut.dim], self.mesh.size(earlier), self.mesh.get_coordinate()[earlier])
                shape[cut.dim] = sum(map(len, runs))
        return shape

    @cached_property
    def local_shape(self) -> list[int]:
        return self.shape_before(self.mesh.ndim)

    def indices(self, axis: int) -> Tensor:
        """Those that this rank holds along an axis, on the host."""
        found = torch.arange(self.shape[axis], device="cpu")
        for dimension, cut in enumerate(self.placements):
            if is_cut(cut) and cut.dim == axis:
                found = piece_of(
                    found, with_axis(cut, 0), self.mesh.size(dimension), self.mesh.get_coordinate()[dimension]
                )
        return found

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The axes, from the outermost in memory. A part of length 1 or 0 could not tell."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: (-self.strides[axis], self.shape[axis] > 1)))

    def in_order(self, part: Tensor) -> Tensor:
        """A dense tensor with the whole's order of axes, so that it has the views that the whole has."""
        return part if part.permute(self.order).is_contiguous() else self.copy_of(part)

    def copy_of(self, part: Tensor) -> Tensor:
        return self.empty(part, part.shape).copy_(part)

    def empty(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.empty_permuted(shape, self.order, dtype=like.dtype, device=like.device)

    def wrap(self, part: Tensor) -> DTensor:
        if part.dtype not in self._specs:
            self._specs[part.dtype] = compat.spec(self.mesh, self.placements, self.shape, self.strides, part.dtype)
        return compat.wrap(part, self._specs[part.dtype])
