"""Operations under autograd, torch.func and the compiler: one custom op, inside one autograd.Function."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._operations.base import Operation, from_text
from . import memory


@cache
def gpu_engine(device_type: str) -> Any:
    """The module that has kernels for this type of device, or None. torch calls AMD's GPUs "cuda" too."""
    if device_type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return None
    from . import cuda

    return cuda


@cache
def _warn_of_host(name: str, dtype: Any, device_type: str) -> None:
    advice = "; the kernels for NVIDIA GPUs need `pip install triton`" * (find_spec("triton") is None)
    warnings.warn(
        f"lastbit has no {device_type} kernel for this {name} of {dtype}, so each call copies its tensors to the host "
        f"and back, which is slower but gives the same bits{advice}",
        stacklevel=2,
    )


def run(operation: Operation, tensors: Sequence[Any]) -> Any:
    """Compute on real tensors, recording nothing."""
    device = tensors[0].device
    kind = device.type
    if (engine := gpu_engine(kind)) and (result := engine.run(operation, tensors)) is not None:
        return result
    if engine or kind != "cpu":
        _warn_of_host(getattr(operation, "name", f"{type(operation).__name__} operation"), tensors[0].dtype, kind)
    return memory.from_numpy(operation(*map(memory.to_numpy, tensors)), device)


def _empty_result(text: str, tensors: Sequence[Any]) -> Any:
    operation = from_text(text)
    shape = operation.shape(*(tuple(x.shape) for x in tensors))
    return tensors[0].new_empty(shape, dtype=getattr(torch, operation.dtype))


_LIBRARY = torch.library.Library("lastbit", "FRAGMENT")
_LIBRARY.define("run(str operation, Tensor[] tensors) -> Tensor")
_LIBRARY.impl("run", lambda text, tensors: run(from_text(text), tensors), "CompositeExplicitAutograd")
torch.library.register_fake("lastbit::run", _empty_result, lib=_LIBRARY)


def tracing() -> bool:
    """Whether torch is recording the operations that run, or running them on stand-ins."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()


def is_plain(x: Any) -> bool:
    """Whether `x` is an ordinary tensor whose memory can be read."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta:
        return False
    return not (tracing() or torch._C._functorch.is_functorch_wrapped_tensor(x))


def apply(operation: Operation, *tensors: Any) -> Any:
    if any(map(memory.is_dtensor, tensors)):
        from . import sharded

        return sharded.apply(operation, *tensors)
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if recorded or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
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
        if all(map(is_plain, tensors)):
            return run(operation, tensors)
        return torch.ops.lastbit.run(operation.to_text(), list(tensors))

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
        with forward_ad._set_fwd_grad_enabled(True):
            inputs = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            # The tangent must not be a view of another, unless the result is a view too.
            return ctx.operation.jvp(_Math(), inputs, tangents).clone()

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, *tensors: Any) -> tuple[Any, int]:
        batched = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        return apply(operation, *batched), 0
