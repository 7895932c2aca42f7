"""Runs an operation on real tensors, with the kernel for their device, and records nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._engines.cpu.float_mode import ieee_mode
from ..._operations.base import Fill, Operation, as_tuple, from_tuple
from . import access, gpu_queue, memory
from .layouts import is_permuted
from .plans import Plans


class Plan(NamedTuple):
    """An operation's short cut, for CPU tensors of some layouts."""

    fill: Fill
    extents: list[int]
    new_result: Callable[[], torch.Tensor]

    def run(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """None if the usual kernel must run after all."""
        out = self.new_result()  # which a tracer may have made a fake one
        if (addresses := access.addresses([*tensors, out], self.extents)) is None:
            return None
        with ieee_mode():
            return None if self.fill(*addresses) else out


_PLANS: Plans[Plan | None] = Plans()


def _new_plan(operation: Operation, tensors: Sequence[torch.Tensor]) -> Plan | None:
    if not all(map(access.span, tensors)) or any(x.is_complex() for x in tensors):
        return None
    with ieee_mode():
        fill = operation.planned(*map(memory.borrow, tensors))
    if fill is None:
        return None
    [shape] = operation.shapes(*(tuple(x.shape) for x in tensors))
    dtype = np.dtype(operation.dtype)
    size = math.prod(shape) * dtype.itemsize
    if not memory.has_dtype(dtype):
        return None
    return Plan(fill, [*map(access.extent, tensors), size], memory.maker(shape, None, getattr(torch, dtype.name)))


def plan_for(operation: Operation, tensors: Sequence[torch.Tensor]) -> Plan | None:
    """For dense CPU tensors. A caller that meets the same layouts again and again may keep it."""
    if type(operation).planned is Operation.planned:  # such as a random draw, whose keys would crowd the others out
        return None
    key = operation, *[(x.dtype, x.shape, x.stride()) for x in tensors]
    try:
        return _PLANS[key]
    except KeyError:
        return _PLANS.keep(key, _new_plan(operation, tensors))


def _is_dense_on_cpu(x: torch.Tensor) -> bool:
    return x.is_cpu and x.layout is torch.strided and not x.is_nested


def run_on_gpu(operation: Operation, tensors: Sequence[Any]) -> Any:
    """The results, or None if no kernel can give them there."""
    if gpu_queue.available(tensors[0].device.type) and (kernel := operation.kernel_for("cuda")):
        try:
            return kernel(gpu_queue.Queue(tensors[0].device), *access.each_readable(tensors))
        except gpu_queue.CompileError:
            return None
    return None


def run(operation: Operation, tensors: Sequence[Any]) -> Any:
    """Contiguous results."""
    planned = all(map(_is_dense_on_cpu, tensors)) and not gpu_queue.available("cpu")
    if planned and (plan := plan_for(operation, tensors)) and (result := plan.run(tensors)) is not None:
        return result
    device = tensors[0].device
    if (kind := device.type) != "cpu" or gpu_queue.available(kind):
        if (results := run_on_gpu(operation, tensors)) is not None:
            return results
        gpu_queue.warn_of_host(operation.title, tensors[0].dtype, kind)
    return from_tuple([memory.from_numpy(y, device) for y in as_tuple(operation(*map(memory.borrow, tensors)))])


def run_in_layout(operation: Operation, tensors: Sequence[Any]) -> Any:
    """As `run`, but in the first tensor's layout if the operation keeps it."""
    x = tensors[0]
    if x.is_contiguous() or operation.layout == "contiguous" or not is_permuted(x):
        return run(operation, tensors)
    if operation.layout == "kept":
        return access.plain_copy(run(operation, tensors), x.stride())
    access.check_storage(x, "a tensor")
    result = run(operation, [x.detach().permute(sorted(range(x.ndim), key=x.stride, reverse=True))])
    return result.as_strided(x.shape, x.stride()).detach()  # autograd must not take it for a view
