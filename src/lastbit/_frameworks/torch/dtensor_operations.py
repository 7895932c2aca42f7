"""Operations on DTensors, with the bits of the whole tensor. Ranks exchange partial sums, never their elements."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from ..._operations import pieces
from ..._operations.base import Operation
from ..._operations.normalize import Normalize
from ..._operations.pieces import Partial
from ..._operations.reductions import JointNorm, PrefixSums, Reduce
from ..._operations.rounding import Cast, CastBlocks
from . import compat, gpu_queue, memory, operations
from .dtensor_layout import local_part, moved, spans_of, split_axes

# With more results than this, rough sums would often leave one of them in doubt, and be wasted.
_FEW = 64


def apply(operation: Operation, *tensors: Any) -> Any:
    if torch.compiler.is_compiling() or compat.in_forward_mode():
        raise TypeError("lastbit cannot export DTensors, or take them in forward mode; pass x.full_tensor()")
    if isinstance(operation, JointNorm):  # a plain tensor counts as replicated
        mesh = next(x.device_mesh for x in tensors if isinstance(x, DTensor))
        tensors = tuple(x if isinstance(x, DTensor) else DTensor.from_local(x, mesh) for x in tensors)
    else:
        count = len(tensors) if isinstance(operation, Reduce) or getattr(operation, "alg", None) is None else 1
        tensors = (*(_placed_like(x, tensors[0]) for x in tensors[:count]), *tensors[count:])
    return _Function.apply(operation, *tensors)


def _placed_like(x: Any, first: Any) -> Any:
    if not isinstance(first, DTensor) or (x.ndim and not isinstance(x, DTensor)):
        raise TypeError("got both a DTensor and a plain tensor; convert that with distribute_tensor first")
    if not isinstance(x, DTensor):
        return x
    split_axes(x)
    alike = x.shape != first.shape or (x.device_mesh, x.placements) == (first.device_mesh, first.placements)
    return x if alike else x.redistribute(first.device_mesh, first.placements)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> Any:
        if isinstance(operation, JointNorm):
            return _joint_norm(operation, tensors)
        return _reduce(operation, tensors) if isinstance(operation, Reduce) else _each_shard(operation, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.layouts = [(x.device_mesh, x.placements) if isinstance(x, DTensor) else None for x in inputs]
        operations._Function.setup_context(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        pairs = zip(operations._Function.backward(ctx, cotangent), ctx.layouts, strict=True)
        return tuple(x if x is None or layout is None else x.redistribute(*layout) for x, layout in pairs)


def _local(x: Any) -> Any:
    return local_part(x) if isinstance(x, DTensor) else x


def _on_host(part: Any) -> np.ndarray:
    if not part.is_cpu:
        gpu_queue.warn_of_host("reduction across ranks", part.dtype, part.device.type)
    return memory.to_numpy(part)


def _assembled(part: Any, mesh: Any, placements: Sequence[Any], shape: tuple[int, ...]) -> Any:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)


def _splitting(x: Any, axes: Sequence[int]) -> tuple[int, ...]:
    """The dimensions of the mesh that split any of these axes."""
    return tuple(i for i, axis in enumerate(split_axes(x)) if axis in axes and x.device_mesh.size(i) > 1)


def _each_shard(operation: Operation, tensors: Sequence[Any]) -> Any:
    x, parts = tensors[0], list(map(_local, tensors))
    if isinstance(operation, PrefixSums | Normalize | CastBlocks) and _splitting(x, [operation.axis]):
        raise ValueError(
            f"cumsum, normalize and block formats need their axis whole on each rank, but axis "
            f"{operation.axis % x.ndim} is sharded; redistribute the DTensor to another placement first"
        )
    if isinstance(operation, Cast) and operation.alg is not None:
        keys = pieces.piece_keys(memory.to_numpy(parts[1]), spans_of(x), x.shape)
        parts[1] = torch.from_numpy(keys.astype(np.int64))
    return _assembled(operations.run(operation, parts), x.device_mesh, x.placements, operation.shape(tuple(x.shape)))


def _pooled(partial: Partial, mesh: Any, dimensions: Sequence[int]) -> Partial:
    """Every rank merges the same sums in the same order, so all agree on whether rough ones are enough."""
    for dimension in dimensions:
        gathered: list[Any] = [None] * mesh.size(dimension)
        dist.all_gather_object(gathered, partial, mesh.get_group(dimension))
        partial = pieces.merged(gathered)
    return partial


def _reduce(operation: Reduce, tensors: Sequence[Any]) -> Any:
    x, parts = tensors[0], list(map(_local, tensors))
    shape = operation.shape(tuple(x.shape))
    if dimensions := _splitting(x, operation.axes):
        arrays = list(map(_on_host, parts))

        def attempt(rough: bool) -> Any:
            partial = pieces.partial_of(operation, *arrays, rough=rough)
            return pieces.finished(operation, _pooled(partial, x.device_mesh, dimensions))

        result = attempt(rough=math.prod(shape) <= _FEW)
        part = memory.from_numpy(attempt(rough=False) if result is None else result, parts[0].device)
    else:
        part = operations.run(operation, parts)
    kept = [axis for axis in range(-x.ndim, 0) if operation.keepdims or axis not in operation.axes]
    placements = [
        Replicate() if axis is None or axis in operation.axes else moved(placement, kept.index(axis))
        for placement, axis in zip(x.placements, split_axes(x), strict=True)
    ]
    return _assembled(part, x.device_mesh, placements, shape)


def _squares(members: Sequence[tuple[Reduce, Any]], rough: bool) -> Partial:
    """The sum of this rank's squares. A GPU finds a rough one itself, so that its tensors stay where they are."""
    parts = [part for _, part in members]
    if gpu_queue.available(parts[0].device.type) and rough and members[0][0].dtype != "float64":
        from . import cuda

        root = cuda.run(JointNorm("float64", tuple(part.ndim for part in parts)), parts)
        if root is not None:
            return pieces.partial_of_norm(root.item(), sum(part.numel() for part in parts))
    return pieces.merged(pieces.partial_of(norm, _on_host(part), rough=rough) for norm, part in members)


def _joint_norm(operation: JointNorm, tensors: Sequence[Any]) -> Any:
    """Tensors that are split in the same way share one exchange."""
    groups = defaultdict(list)
    for index, x in enumerate(tensors):
        axes = operation.axes_of(index)
        groups[x.device_mesh, _splitting(x, axes)].append((Reduce(operation.dtype, "norm", axes), local_part(x)))

    def attempt(rough: bool) -> Any:
        totals = []
        for (mesh, dimensions), members in groups.items():
            totals.append(_pooled(_squares(members, rough), mesh, dimensions))
        return pieces.finished(Reduce(operation.dtype, "norm", ()), pieces.merged(totals))

    first = tensors[0]
    if any(dimensions for _, dimensions in groups):
        result = attempt(rough=True)
        part = memory.from_numpy(attempt(rough=False) if result is None else result, first.device)
    else:
        part = operations.run(operation, list(map(local_part, tensors)))
    return _assembled(part, first.device_mesh, [Replicate()] * first.device_mesh.ndim, ())
