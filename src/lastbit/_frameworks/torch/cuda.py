"""CUDA tensors, by way of the GPU engine. Work goes on the current stream, and the host never waits for it."""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.optimizers.optimizer_step import Job, Plan
from ..._engines.gpu import elementwise, optimizer_step, reduce
from ..._engines.gpu.compiler import Kernel
from ..._operations.base import Operation
from ..._operations.reductions import JointNorm, Reduce
from ..._operations.rounding import Cast, check_indices
from .access import readable
from .operations import warn_of_triton

_FORMATS = {getattr(torch, name): format for name, format in FLOATS.items() if hasattr(torch, name)}
# Reading across rows pays once a slice holds this many elements; smaller ones are transposed first.
_SLICE = 512


class _CompileError(Exception):
    """Triton could not build a kernel. The user has been warned."""


@cache
def _compiled(kernel: Kernel, index: int) -> Any:
    """The kernel loaded on one GPU, or None."""
    try:
        compiled = kernel.compile()
        compiled[1, 1, 1]  # builds its launcher, with the C compiler, and loads it
    except Exception as error:  # Triton passes on whatever its tools raise
        warn_of_triton(repr(error))
        return None
    return compiled


class Queue:
    """The engine's `Device`. torch reuses freed memory in the stream's order, so it need last only until launch."""

    def __init__(self, device: Any, deferred: bool = False) -> None:
        """If `deferred`, launches wait for `flush`, so that none has written if another fails to compile."""
        self.device, self._deferred = device, deferred
        self._held: list[Any] = []
        self._waiting: list[Callable[[], None]] = []

    def launch(self, kernel: Kernel, programs: int, *words: int) -> None:
        with torch.cuda.device(self.device.index):
            compiled = _compiled(kernel, self.device.index)
            if compiled is None:
                raise _CompileError
            if self._deferred:
                self._waiting.append(partial(compiled[programs, 1, 1], *words))
            else:
                compiled[programs, 1, 1](*words)

    def flush(self) -> None:
        while self._waiting:
            with torch.cuda.device(self.device.index):
                self._waiting.pop(0)()

    def hold(self, x: Any) -> int:
        self._held.append(x)
        return x.data_ptr()

    def scratch(self, size: int) -> int:
        return self.hold(torch.empty(size, dtype=torch.uint8, device=self.device))

    def upload(self, words: Sequence[int]) -> int:
        with torch.cuda.device(self.device.index):
            capturing = torch.cuda.is_current_stream_capturing()
        if capturing:
            raise RuntimeError(
                "this lastbit call sends the GPU a new table each time, as its optimizers and global_norm do, so a "
                "CUDA graph cannot capture it; call it outside the graph"
            )
        table = torch.frombuffer(array("Q", words), dtype=torch.uint8)
        return self.hold(table.pin_memory().to(self.device, non_blocking=True))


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
    except _CompileError:
        return None


def update(plan: Plan, jobs: Sequence[Job]) -> bool:
    """Run an optimizer's jobs in place, on their one GPU. If that cannot be done, write nothing and return False."""
    queue = Queue(jobs[0].tensors[0].device, deferred=True)
    try:
        optimizer_step.update(queue, plan, jobs, torch.Tensor.data_ptr)
    except _CompileError:
        return False
    queue.flush()
    return True
