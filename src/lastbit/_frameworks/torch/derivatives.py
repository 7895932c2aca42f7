"""What an autograd.Function does for an operation, whether its tensors are plain or sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._operations.base import Operation
from . import memory


class TorchMath:
    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        return self._apply(operation, *arrays)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return torch.where(condition, a, b)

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


def save_inputs(ctx: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """The inputs are the operation and its tensors."""
    ctx.operation, *tensors = inputs
    if not ctx.operation.differentiable:
        ctx.mark_non_differentiable(*results)
        return
    if ctx.operation.linear:
        # Only shapes and dtypes are needed, so the caller may free or overwrite the inputs.
        tensors = [
            x
            if number in ctx.operation.index_inputs
            else torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)
            for number, x in enumerate(tensors)
        ]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def gradients(ctx: Any, apply: Callable[..., Any], cotangents: Sequence[Any]) -> list[Any]:
    """Those of the tensors that `save_inputs` saw."""
    operation: Operation = ctx.operation
    return operation.wanted_gradients(TorchMath(apply), ctx.saved_tensors, cotangents, ctx.needs_input_grad[1:])
