"""Operations on DTensors, with the bits of the whole tensor. Ranks exchange unrounded sums, as tensors."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..._arithmetic.formats import FLOATS
from ..._operations.base import Operation, Shape, as_tuple, declared_split, from_tuple
from ..._operations.splitting import Partial, Split
from . import access, compat, dispatch, gpu_queue, memory
from .derivatives import gradients, save_inputs
from .dtensor_layout import local_part, spans_of, split_axes, with_axis
from .ranks import Ranks, all_have_kernels, merge_all

# With more results than this, rough sums would often leave one of them in doubt, and be wasted.
_FEW = 64

# For each dimension of a mesh that cuts some inputs: the label of the axes that it cuts, and how.
Cuts = dict[int, tuple[Hashable, Any]]
# Summands, each with this rank's pieces of its inputs; and those that each group of ranks has cut.
Members = list[tuple[Operation, Sequence[Any]]]
Groups = dict[Ranks, Members]


def apply(operation: Operation, *tensors: Any) -> Any:
    if torch.compiler.is_compiling() or compat.in_forward_mode():
        raise TypeError("lastbit cannot export DTensors, or take them in forward mode; pass x.full_tensor()")
    ranks = [x.ndim for x in tensors]
    aligned = list(tensors)
    split = declared_split(operation, ranks, "DTensors", "x.full_tensor()")
    for _, inputs in operation.summands(*ranks):
        own = {index: tensors[index] for index in inputs if isinstance(tensors[index], DTensor)}
        if not own:  # a plain tensor that stands alone counts as replicated
            mesh = next(x.device_mesh for x in tensors if isinstance(x, DTensor))
            own = {index: DTensor.from_local(tensors[index], mesh) for index in inputs}
        if any(label is not None for index in inputs if index not in own for label in split.inputs[index]):
            raise TypeError("got both a DTensor and a plain tensor; convert that with distribute_tensor first")
        mesh = next(iter(own.values())).device_mesh
        cuts = _cuts(split, own)
        for index, x in own.items():
            wanted = _placements(mesh, cuts, split.inputs[index])
            aligned[index] = (
                x if (x.device_mesh, list(x.placements)) == (mesh, wanted) else x.redistribute(mesh, wanted)
            )
            for dimension, axis in enumerate(split_axes(aligned[index])):
                if axis is not None and mesh.size(dimension) > 1 and split.step(split.inputs[index][axis]) != 1:
                    raise ValueError(
                        f"{operation.title} needs its axis whole on each rank, but axis {axis % x.ndim} is sharded; "
                        "redistribute the DTensor to another placement first"
                    )
    return from_tuple(_Function.apply(operation, *aligned))


def _cuts(split: Split, tensors: dict[int, Any]) -> Cuts:
    """The first input that has a label decides how it is cut."""
    cuts: Cuts = {}
    decided: set[Hashable] = {None}
    for index, x in tensors.items():
        for dimension, axis in enumerate(split_axes(x)):
            if axis is not None and split.inputs[index][axis] not in decided:
                cuts.setdefault(dimension, (split.inputs[index][axis], x.placements[dimension]))
        decided.update(split.inputs[index])
    return cuts


def _placements(mesh: Any, cuts: Cuts, labels: Sequence[Hashable]) -> list[Any]:
    found = {
        dimension: with_axis(how, labels.index(label)) for dimension, (label, how) in cuts.items() if label in labels
    }
    return [found.get(dimension, Replicate()) for dimension in range(mesh.ndim)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> tuple[Any, ...]:
        ranks = [x.ndim for x in tensors]
        shapes = operation.shapes(*(tuple(x.shape) for x in tensors))
        split = declared_split(operation, ranks, "DTensors", "x.full_tensor()")
        parts = [local_part(x) if isinstance(x, DTensor) else x for x in tensors]
        if split.positional is not None:
            adapted = operation.for_piece(
                spans_of(tensors[0]), tensors[0].shape, memory.to_numpy(parts[split.positional])
            )
            parts[split.positional] = torch.from_numpy(adapted.astype(np.int64))
        # Summands that are cut in the same way share one exchange.
        groups: Groups = defaultdict(list)
        layouts = []
        for summand, inputs in operation.summands(*ranks):
            own = {index: tensors[index] for index in inputs if isinstance(tensors[index], DTensor)}
            mesh = next(iter(own.values())).device_mesh
            cuts = _cuts(split, own)
            merged = split.merged_labels(inputs)
            dimensions = tuple(i for i, (label, _) in sorted(cuts.items()) if label in merged and mesh.size(i) > 1)
            groups[Ranks(mesh, dimensions)].append((summand, [parts[index] for index in inputs]))
            layouts.append((mesh, cuts))

        mesh, cuts = layouts[0]
        if not any(group.dimensions for group in groups):
            results = as_tuple(dispatch.run(operation, parts))
        elif not (_is_of_floats(operation, parts) and all_have_kernels(tuple(groups), parts[0].device)):
            results = _merge_on_host(operation, groups, math.prod(shapes[0]) <= _FEW, parts[0].device)
        elif (found := _merge_on_gpu(operation, groups, tuple(tensors[0].shape), parts[0].device)) is not None:
            results = (found,)
        elif len(layouts) == 1:
            results = (_exchange_elements(operation, split, tensors, cuts, next(iter(groups))),)
        else:
            results = _merge_on_host(operation, groups, False, parts[0].device)
        return tuple(map(partial(_assemble, mesh, cuts), results, split.results, shapes))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.layouts = [(x.device_mesh, x.placements) if isinstance(x, DTensor) else None for x in inputs[1:]]
        save_inputs(ctx, inputs, results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        pairs = zip(gradients(ctx, apply, cotangents), ctx.layouts, strict=True)
        return None, *(x if x is None or layout is None else x.redistribute(*layout) for x, layout in pairs)


def _assemble(mesh: Any, cuts: Cuts, part: Any, labels: Sequence[Hashable], shape: tuple[int, ...]) -> Any:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, _placements(mesh, cuts, labels), shape=torch.Size(shape), stride=stride)


def _merge_on_host(operation: Operation, groups: Groups, rough: bool, device: Any) -> tuple[Any, ...]:
    def share(members: Members, rough: bool) -> Partial:
        if device.type != "cpu":
            gpu_queue.warn_of_host("reduction across ranks", members[0][1][0].dtype, device.type)
        return merge_all(summand.partial(*map(memory.to_numpy, own), rough=rough) for summand, own in members)

    def attempt(rough: bool) -> Any:
        return operation.finish(
            merge_all(ranks.pool(partial(share, own, rough), device) for ranks, own in groups.items())
        )

    arrays = attempt(rough)
    return tuple(memory.from_numpy(y, device) for y in as_tuple(attempt(False) if arrays is None else arrays))


def _is_of_floats(operation: Operation, parts: Sequence[Any]) -> bool:
    """Whether it has only real floats, masks and indices."""
    values = (x for index, x in enumerate(parts) if index not in operation.index_inputs)
    return operation.dtype in FLOATS and all(x.is_floating_point() or x.dtype == torch.bool for x in values)


def _merge_on_gpu(operation: Operation, groups: Groups, whole: Shape, device: Any) -> Any:
    pieces = [
        (ranks, access.each_readable([x for _, own in members for x in own])) for ranks, members in groups.items()
    ]
    try:
        return operation.merge_on_gpu(gpu_queue.Queue(device), whole, pieces)
    except gpu_queue.CompileError:  # going to the host now would leave the other ranks waiting
        raise RuntimeError(
            f"Triton could not build a kernel for {operation.title} across ranks, and a warning has said why; "
            "install the version that torch asks for, or pass x.full_tensor()"
        ) from None


def _exchange_elements(operation: Operation, split: Split, tensors: Sequence[Any], cuts: Cuts, ranks: Ranks) -> Any:
    """This rank's part of the result, where partial sums would be larger than the inputs, as in a matrix product.

    The ranks cut the result's longest axes in place of the summed ones, so each adds whole rows.
    """
    mesh = ranks.mesh
    [labels] = split.results
    [shape] = operation.shapes(*(tuple(x.shape) for x in tensors))
    staying = {dimension: cut for dimension, cut in cuts.items() if dimension not in ranks.dimensions}
    free = [label for label in split.kept if label not in dict(staying.values())]
    free.sort(key=lambda label: -shape[labels.index(label)])
    moved = staying | {dimension: (label, Shard(0)) for dimension, label in zip(ranks.dimensions, free, strict=False)}
    pairs = zip(tensors, split.inputs, strict=True)
    parts = [local_part(x.detach().redistribute(mesh, _placements(mesh, moved, own))) for x, own in pairs]
    result = _assemble(mesh, moved, dispatch.run(operation, parts), labels, shape)
    return local_part(result.redistribute(mesh, _placements(mesh, cuts, labels))).contiguous()
