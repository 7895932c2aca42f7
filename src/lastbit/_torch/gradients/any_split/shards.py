"""Terms that hold DTensors, and the part of them that belongs to this rank's shard of a parameter."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...._frameworks.torch.memory import is_dtensor
from .terms import Product, Step

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def whole(x: Tensor) -> Tensor:
    """All the ranks of a DTensor's mesh must make the call."""
    return _placed(x, [None] * x.device_mesh.ndim) if is_dtensor(x) else x


def _placed(x: Any, axes: list[int | None]) -> Tensor:
    """This rank's part, when each dimension of the mesh cuts one axis or none."""
    from torch.distributed.tensor import Replicate, Shard

    from ...._frameworks.torch.dtensor_layout import local_part

    placements = tuple(Replicate() if axis is None else Shard(axis) for axis in axes)
    return local_part(x if x.placements == placements else x.redistribute(placements=placements))


def own_product(product: Product, parameter: "DTensor") -> Product | None:
    """For the gradient of a whole matrix. In column and row parallelism, each rank has its operands already."""
    from torch.distributed.tensor import Replicate, Shard

    if not all(is_dtensor(x) and x.device_mesh == parameter.device_mesh for x in product):
        return None
    if not all(type(placement) in (Replicate, Shard) for placement in parameter.placements):
        return None
    cut = [placement.dim % 2 if isinstance(placement, Shard) else None for placement in parameter.placements]
    x, y = (_placed(each, [1 if axis == own else None for axis in cut]) for own, each in enumerate(product))
    return Product(x, y)


def own_part(parameter: "DTensor") -> Step:
    """From a tensor of the parameter's whole shape."""
    from ...._frameworks.torch.dtensor_layout import spans_of

    spans: list[Any] = spans_of(parameter)

    def run(x: Tensor) -> Tensor:
        for axis, span in enumerate(spans):
            x = x[(slice(None),) * axis + (slice(span.start, span.stop) if isinstance(span, range) else span,)]
        return x

    return Step(run)


def own_rows(rows: Tensor, parameter: "DTensor") -> tuple[Step, Tensor] | None:
    """For rows that are added to a whole matrix: the step that takes those of this rank, and their numbers there."""
    from ...._frameworks.torch.dtensor_layout import spans_of

    held, columns = spans_of(parameter)
    if not (isinstance(held, range) and isinstance(columns, range)):
        return None
    chosen = ((rows >= held.start) & (rows < held.stop)).nonzero().squeeze(1)
    return Step(lambda x: x[chosen, columns.start : columns.stop]), rows[chosen] - held.start
