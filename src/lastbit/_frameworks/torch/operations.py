"""Operations under autograd, torch.func and the compiler: one custom op, inside one autograd.Function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._operations.base import Operation, from_text
from . import access, compat, gpu_queue, memory
from .layouts import is_cast, is_permuted, run_in_layout


def run(operation: Operation, tensors: Sequence[Any]) -> Any:
    """Compute on real tensors, recording nothing."""
    device = tensors[0].device
    kind = device.type
    if engine := gpu_queue.available(kind):
        from . import cuda

        if (result := cuda.run(operation, tensors)) is not None:
            return result
    if engine or kind != "cpu":
        gpu_queue.warn_of_host(
            getattr(operation, "name", f"{type(operation).__name__} operation"), tensors[0].dtype, kind
        )
    return memory.from_numpy(operation(*map(memory.to_numpy, tensors)), device)


def _real_result(text: str, tensors: Sequence[Any], keep_layout: bool = False) -> Any:
    operation = from_text(text)
    return run_in_layout(run, operation, tensors) if keep_layout else run(operation, tensors)


def _empty_result(text: str, tensors: Sequence[Any], keep_layout: bool = False) -> Any:
    operation = from_text(text)
    dtype = getattr(torch, operation.dtype)
    if keep_layout and is_permuted(first := tensors[0]):
        return first.new_empty_strided(first.shape, first.stride(), dtype=dtype)
    return tensors[0].new_empty(operation.shape(*(tuple(x.shape) for x in tensors)), dtype=dtype)


def _differentiable_result(text: str, tensors: Sequence[Any], keep_layout: bool = False) -> Any:
    """An exported graph holds the op alone, without the Function around it."""
    if _differentiating(tensors):
        if compat.in_functorch():
            raise RuntimeError(
                "torch.func cannot differentiate lastbit's calls in an exported graph; "
                "use torch.autograd.grad, or the module that was exported"
            )
        result = _Function.apply(from_text(text), *tensors)
        return result if keep_layout else result.contiguous()
    with compat.below_autograd():
        return torch.ops.lastbit.run(text, tensors, keep_layout)


def _batch_first(size: int, axes: Sequence[int | None], tensors: Sequence[Any]) -> list[Any]:
    pairs = zip(tensors, axes, strict=True)
    return [x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs]


def _batched_result(info: Any, axes: Sequence[Any], text: str, tensors: Sequence[Any], *rest: bool) -> tuple[Any, int]:
    return torch.ops.lastbit.run(text, _batch_first(info.batch_size, axes[1], tensors), *rest), 0


_LIBRARY = torch.library.Library("lastbit", "FRAGMENT")
# Stored graphs that lack the last argument count on a contiguous result.
_LIBRARY.define("run(str operation, Tensor[] tensors, bool keep_layout=False) -> Tensor")
_LIBRARY.impl("run", _real_result, "CompositeExplicitAutograd")
_LIBRARY.impl("run", _differentiable_result, "Autograd")
torch.library.register_fake("lastbit::run", _empty_result, lib=_LIBRARY)
torch.library.register_vmap("lastbit::run", _batched_result, lib=_LIBRARY)


def is_plain(x: Any) -> bool:
    """Whether `x` is an ordinary tensor, and no subclass or stand-in that must see each operation on it."""
    return type(x) in access.PLAIN and not (x.is_meta or access.is_transformed(x))


def _watched() -> bool:
    """Whether a compiler or a dispatch mode must see each operation."""
    return torch.compiler.is_compiling() or compat.dispatch_mode_count() > 0 or torch.jit.is_tracing()


def _differentiating(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return compat.in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def apply(operation: Operation, *tensors: Any) -> Any:
    if any(map(memory.is_dtensor, tensors)):
        from . import dtensor_operations

        return dtensor_operations.apply(operation, *tensors)
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if recorded or compat.in_forward_mode() or compat.in_functorch():
        return _Function.apply(operation, *tensors)
    return _Function.forward(operation, *tensors)


class _Math:
    apply = staticmethod(apply)
    where = staticmethod(torch.where)

    def dtype(self, x: Any) -> np.dtype:
        return memory.numpy_dtype(x.dtype)

    def astype(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def expand(self, x: Any, axis: int) -> Any:
        return x.unsqueeze(axis)

    def broadcast(self, x: Any, like: Any) -> Any:
        return x.expand(like.shape)

    def flip(self, x: Any, axis: int) -> Any:
        return x.flip(axis)

    def length(self, x: Any, axis: int, dtype: str) -> Any:
        return x.shape[axis]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> Any:
        if not _watched() and all(map(is_plain, tensors)):
            return run_in_layout(run, operation, tensors)
        return torch.ops.lastbit.run(operation.to_text(), list(tensors), is_cast(operation))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.operation, *tensors = inputs
        if not ctx.operation.differentiable:
            ctx.mark_non_differentiable(output)
            return
        if not ctx.operation.reads_inputs:
            # Only shapes and dtypes are needed, so the caller may free or overwrite the inputs.
            tensors = [torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) for x in tensors]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        return None, *ctx.operation.vjp(_Math(), ctx.saved_tensors, cotangent)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        if not ctx.operation.differentiable:
            return None
        # torch switches forward mode off in here, which would make an enclosing jvp see zeros.
        with compat.set_forward_mode(True):
            inputs = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            # The tangent must not be a view of another, unless the result is a view too.
            return ctx.operation.jvp(_Math(), inputs, tangents).clone()

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, *tensors: Any) -> tuple[Any, int]:
        return apply(operation, *_batch_first(info.batch_size, axes[1:], tensors)), 0
