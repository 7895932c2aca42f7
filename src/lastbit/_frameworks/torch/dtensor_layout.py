"""Where a DTensor's local part lies in the whole."""

from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from ..._operations.splitting import Span


def split_axes(x: Any) -> list[int | None]:
    """For each dimension of the mesh, the axis of `x` that it splits, counted from the end; or None."""
    if x.device_mesh.get_coordinate() is None:
        raise ValueError("this rank is not in the DTensor's mesh; make the call only on the ranks that are")
    if any(placement.is_partial() for placement in x.placements):
        raise ValueError(
            f"a DTensor placed as {x.placements} is a sum still to be made; "
            "redistribute it first, or make that sum exactly with lastbit.torch.all_reduce(x.to_local())"
        )
    return [None if placement.is_replicate() else placement.dim % x.ndim - x.ndim for placement in x.placements]


def local_part(x: Any) -> Any:
    """A tensor that shares the memory of this rank's part."""
    with torch.no_grad():
        part = x.to_local()
    return part.wait() if hasattr(part, "wait") else part  # a collective may still be filling it


def spans_of(x: Any) -> list[Span]:
    """The indices that this rank holds along each axis."""
    splits = split_axes(x)
    spans = [
        _span(x.device_mesh, tuple(p if s == axis else None for p, s in zip(x.placements, splits, strict=True)), n)
        for axis, n in enumerate(x.shape, -x.ndim)
    ]
    held = tuple(local_part(x).shape)
    expected = tuple(map(len, spans))
    if held != expected and (0 not in held or 0 not in expected):
        raise ValueError(
            f"this rank holds {held} of a DTensor of shape {tuple(x.shape)}, where its placements imply {expected}; "
            "split it as torch.chunk does, and pass the whole shape and stride to DTensor.from_local"
        )
    return spans


@lru_cache(maxsize=1024)
def _span(mesh: Any, placements: tuple[Any, ...], length: int) -> Span:
    if any(p is not None and type(p) is not Shard for p in placements):
        return _strided_span(mesh, placements, length)
    span = range(length)
    for dimension, (placement, rank) in enumerate(zip(placements, mesh.get_coordinate(), strict=True)):
        if placement is not None:
            size = -(-len(span) // mesh.size(dimension))
            span = span[rank * size : (rank + 1) * size]
    return span


def _strided_span(mesh: Any, placements: tuple[Any, ...], length: int) -> Span:
    """FSDP on top of tensor parallelism splits in an order of its own, so let torch split the indices themselves."""
    along = [Replicate() if p is None else with_axis(p, 0) for p in placements]
    indices = distribute_tensor(torch.arange(length), mesh, along, src_data_rank=None).to_local().numpy(force=True)
    if len(indices) and (indices[1:] - indices[:-1] == 1).all():
        return range(int(indices[0]), int(indices[-1]) + 1)
    return indices if len(indices) else range(0)


def with_axis(placement: Any, axis: int) -> Any:
    """The same kind of split, along another axis."""
    return Shard(axis) if type(placement) is Shard else type(placement)(axis, split_factor=placement.split_factor)
