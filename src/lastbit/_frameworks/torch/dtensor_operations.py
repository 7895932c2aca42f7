"""Operations on DTensors, with the bits of the whole tensor. Ranks exchange partial sums, never their elements."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from ..._operations.base import Operation, as_tuple, declared_split, from_tuple
from ..._operations.splitting import Partial, Split
from . import compat, dispatch, gpu_queue, memory
from .derivatives import gradients, save_inputs
from .dtensor_layout import local_part, spans_of, split_axes, with_axis

# With more results than this, rough sums would often leave one of them in doubt, and be wasted.
_FEW = 64

# For each dimension of a mesh that cuts some inputs: the label of the axes that it cuts, and how.
Cuts = dict[int, tuple[Hashable, Any]]


def apply(operation: Operation, *tensors: Any) -> Any:
    if torch.compiler.is_compiling() or compat.in_forward_mode():
        raise TypeError("lastbit cannot export DTensors, or take them in forward mode; pass x.full_tensor()")
    ranks, aligned = [x.ndim for x in tensors], list(tensors)
    split = declared_split(operation, ranks, "DTensors", "x.full_tensor()")
    for _, inputs in operation.summands(*ranks):
        own = {index: tensors[index] for index in inputs if isinstance(tensors[index], DTensor)}
        if not own:  # a plain tensor that stands alone counts as replicated
            mesh = next(x.device_mesh for x in tensors if isinstance(x, DTensor))
            own = {index: DTensor.from_local(tensors[index], mesh) for index in inputs}
        if any(label is not None for index in inputs if index not in own for label in split.inputs[index]):
            raise TypeError("got both a DTensor and a plain tensor; convert that with distribute_tensor first")
        mesh, cuts = next(iter(own.values())).device_mesh, _cuts(split, own)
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
        ranks, shapes = [x.ndim for x in tensors], operation.shapes(*(tuple(x.shape) for x in tensors))
        split = declared_split(operation, ranks, "DTensors", "x.full_tensor()")
        parts = [local_part(x) if isinstance(x, DTensor) else x for x in tensors]
        if split.positional is not None:
            adapted = operation.for_piece(
                spans_of(tensors[0]), tensors[0].shape, memory.to_numpy(parts[split.positional])
            )
            parts[split.positional] = torch.from_numpy(adapted.astype(np.int64))
        # Summands that are cut in the same way share one exchange.
        groups, layouts = defaultdict(list), []
        for summand, inputs in operation.summands(*ranks):
            own = {index: tensors[index] for index in inputs if isinstance(tensors[index], DTensor)}
            mesh, cuts, merged = next(iter(own.values())).device_mesh, _cuts(split, own), split.merged_labels(inputs)
            dimensions = tuple(i for i, (label, _) in sorted(cuts.items()) if label in merged and mesh.size(i) > 1)
            groups[mesh, dimensions].append((summand, [parts[index] for index in inputs]))
            layouts.append((mesh, cuts))

        def attempt(rough: bool) -> Any:
            totals = (_pool(partial(_partial, operation, own, rough), *group) for group, own in groups.items())
            return operation.finish(_merge(totals))

        if any(dimensions for _, dimensions in groups):
            arrays = attempt(rough=math.prod(shapes[0]) <= _FEW)
            results = [
                memory.from_numpy(y, parts[0].device) for y in as_tuple(attempt(False) if arrays is None else arrays)
            ]
        else:
            results = list(as_tuple(dispatch.run(operation, parts)))
        mesh, cuts = layouts[0]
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


def _merge(partials: Iterable[Partial]) -> Partial:
    return reduce(lambda a, b: a.merge(b), partials)


def _partial(operation: Operation, members: Sequence[tuple[Operation, Sequence[Any]]], rough: bool) -> Partial:
    """This rank's share of some summands. A GPU may find a rough one itself, so that its tensors stay on it."""
    parts = [part for _, own in members for part in own]
    if rough and (found := operation.partial_on_gpu(lambda other: dispatch.run_on_gpu(other, parts), parts)):
        return found
    if not parts[0].is_cpu:
        gpu_queue.warn_of_host("reduction across ranks", parts[0].dtype, parts[0].device.type)
    return _merge(summand.partial(*map(memory.to_numpy, own), rough=rough) for summand, own in members)


def _pool(share: Callable[[], Partial], mesh: Any, dimensions: Sequence[int]) -> Partial:
    """Every rank merges the same sums in the same order, so all agree on whether rough ones are enough. If one
    refuses its values, as for an id out of range, all raise its error rather than wait for it."""
    own: Partial | ValueError
    try:
        own = share()
    except ValueError as error:
        own = error
    for dimension in dimensions:
        gathered: list[Any] = [None] * mesh.size(dimension)
        dist.all_gather_object(gathered, own, mesh.get_group(dimension))
        own = next((x for x in gathered if isinstance(x, ValueError)), None) or _merge(gathered)
    if isinstance(own, ValueError):
        raise own
    return own
