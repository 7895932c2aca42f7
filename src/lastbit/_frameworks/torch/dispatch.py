"""Runs an operation on real tensors, with the kernel for their device, and records nothing."""

from collections.abc import Sequence
from typing import Any

from ..._operations.base import Operation, as_tuple, from_tuple
from . import access, gpu_queue, memory
from .layouts import is_permuted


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
