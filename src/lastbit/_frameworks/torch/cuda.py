"""CUDA tensors, by way of the GPU engine. Work goes on the current stream, and the host never waits for it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._arithmetic.formats import FLOATS
from ..._engines.gpu import elementwise, reduce
from ..._operations.base import Operation
from ..._operations.reductions import JointNorm, Reduce
from ..._operations.rounding import Cast, check_indices
from .access import readable
from .gpu_queue import CompileError, Queue

_FORMATS = {getattr(torch, name): format for name, format in FLOATS.items() if hasattr(torch, name)}
# Reading across rows pays once a slice holds this many elements; smaller ones are transposed first.
_SLICE = 512


def _contiguous(x: Any) -> Any:
    return x if x.is_contiguous() else x.detach().contiguous()


def _round(queue: Queue, operation: Cast, x: Any, key: Any = None) -> Any:
    if key is not None and operation.alg is None:  # the caller's noise is checked on the host
        return None
    out = _empty(operation, x.shape, x.device)
    if not x.numel():
        return out
    spec, source, target = operation.spec, queue.hold(_contiguous(x)), out.data_ptr()
    if key is None:
        elementwise.convert_array(queue, spec, source, target, x.numel())
        return out
    keys = key.reshape(-1, 4)
    length = x.numel() // len(keys)
    if keys.is_cpu:  # reading a key back from the GPU, to check it, would stall the stream
        words = keys.tolist()
        offset = max(low + (high << 32) for _, _, low, high in words)
        check_indices(offset, length)
        if len(keys) == 1:
            elementwise.convert_array(queue, spec, source, target, length, words[0][:2], offset)
            return out
        stored = queue.upload([word for four in words for word in four])
    else:
        stored = queue.hold(keys.to(x.device, torch.int64).contiguous())
    elementwise.convert_runs(queue, spec, source, target, x.numel(), stored, length)
    return out


def _empty(operation: Operation, shape: Sequence[int], device: Any) -> Any:
    return torch.empty(shape, dtype=getattr(torch, operation.dtype), device=device)


def _summable(queue: Queue, x: Any) -> Any:
    """bfloat16 holds every value of every 8-bit float."""
    return x if x.itemsize > 1 else _round(queue, Cast("bfloat16", _FORMATS[x.dtype].name), x)


def _memory_order(x: Any, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -x.stride(axis))


def _reduce(queue: Queue, operation: Reduce, x: Any, *others: Any) -> Any:
    if operation.name not in reduce.NAMES or x.dtype not in _FORMATS:
        return None
    out = _empty(operation, operation.shape(tuple(x.shape)), x.device)
    if not x.numel():
        return _filled(out, math.nan if operation.name == "mean" else 0.0)
    x, length, inner = _summable(queue, x), x.numel() // out.numel(), 1
    if out.numel() == 1:
        x = _dense(x)
    else:
        # Kept axes stay in order, and the others may take any order and any place among them.
        kept = [axis for axis in range(-x.ndim, 0) if axis not in operation.axes]
        reduced = _memory_order(x, operation.axes)
        for cut in reversed(range(len(kept) + 1)):
            view = x.permute(*kept[:cut], *reduced, *kept[cut:])
            inner = math.prod(x.shape[axis] for axis in kept[cut:])
            if view.is_contiguous() and (inner == 1 or inner * length >= _SLICE):
                break
        else:
            view, inner = x.permute(*kept, *reduced), 1
        x = _contiguous(view)
    shape = out.numel() // inner, length, inner
    formats = _FORMATS[x.dtype], FLOATS[operation.dtype]
    reduce.reduce_rows(queue, operation.name, *formats, x.data_ptr(), shape, out.data_ptr())
    return out


def _filled(out: Any, value: float) -> Any:
    operation = Cast(_FORMATS[out.dtype].name, "float32")
    return _round(Queue(out.device), operation, torch.full(out.shape, value, dtype=torch.float32, device=out.device))


def _dense(x: Any) -> Any:
    """The same elements, contiguous, in any order."""
    return _contiguous(x if x.is_contiguous() else x.permute(_memory_order(x, range(x.ndim))))


def _joint_norm(queue: Queue, operation: JointNorm, *tensors: Any) -> Any:
    device = tensors[0].device
    if tensors[0].ndim != operation.ranks[0] or any(x.dtype not in _FORMATS or x.device != device for x in tensors):
        return None
    out = _empty(operation, (), device)
    dense = [_dense(_summable(queue, x)) for x in tensors if x.numel()]
    if not dense:
        return _filled(out, 0.0)
    arrays = [(_FORMATS[x.dtype], x.data_ptr(), x.numel()) for x in dense]
    reduce.joint_norm(queue, arrays, FLOATS[operation.dtype], out.data_ptr())
    return out


_KERNELS: dict[type[Operation], Callable[..., Any]] = {Cast: _round, Reduce: _reduce, JointNorm: _joint_norm}


def run(operation: Operation, tensors: Sequence[Any]) -> Any:
    """The operation's result, or None if it has no kernel."""
    function = _KERNELS.get(type(operation))
    try:
        return None if function is None else function(Queue(tensors[0].device), operation, *map(readable, tensors))
    except CompileError:
        return None
