"""Operations under autograd, torch.func and the compiler: one custom op, inside one autograd.Function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..._operations.base import Operation, as_tuple, from_tuple
from ..._operations.text import from_text, from_version_1, to_text
from . import access, compat, memory, unseen
from .derivatives import TorchMath, gradients, save_inputs
from .dispatch import run_in_layout
from .layouts import is_permuted


def _real_results(text: str, tensors: Sequence[Any]) -> list[Any]:
    return list(as_tuple(run_in_layout(from_text(text), tensors)))


def _empty_results(text: str, tensors: Sequence[Any]) -> list[Any]:
    operation = from_text(text)
    first = tensors[0]
    dtypes = [getattr(torch, dtype) for dtype in operation.dtypes]
    if operation.layout != "contiguous" and is_permuted(first):
        return [first.new_empty_strided(first.shape, first.stride(), dtype=dtypes[0])]
    shapes = operation.shapes(*(tuple(x.shape) for x in tensors))
    return [first.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _differentiable_results(text: str, tensors: Sequence[Any]) -> list[Any]:
    """An exported graph holds the op alone, without the Function around it."""
    dual = compat.in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    if not (dual or _on_tape(tensors)):
        with compat.below_autograd():
            return list(torch.ops.lastbit.apply(text, tensors))
    if compat.in_functorch():
        raise RuntimeError(
            "torch.func cannot differentiate lastbit's calls in an exported graph; "
            "use torch.autograd.grad, or the module that was exported"
        )
    return list(_Function.apply(from_text(text), *tensors))


def _batch_first(
    operation: Operation, size: int, axes: Sequence[int | None], tensors: Sequence[Any]
) -> tuple[Operation, list[Any]]:
    moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)]
    if batched := operation.over_batch([axis is not None for axis in axes]):
        return batched, moved
    return operation, [x.expand(size, *x.shape) if axis is None else x for x, axis in zip(moved, axes, strict=True)]


def _batched_results(info: Any, axes: Sequence[Any], text: str, tensors: Sequence[Any]) -> tuple[list[Any], list[int]]:
    operation, tensors = _batch_first(from_text(text), info.batch_size, axes[1], tensors)
    results = torch.ops.lastbit.apply(to_text(operation), tensors)
    return results, [0] * len(results)


def _version_1(text: str, tensors: Sequence[Any]) -> Any:
    """The op of graphs that were stored then, which count on one contiguous result."""
    text, index = from_version_1(text)
    return torch.ops.lastbit.apply(text, tensors)[index].contiguous()


_LIBRARY = torch.library.Library("lastbit", "FRAGMENT")
_LIBRARY.define("apply(str operation, Tensor[] tensors) -> Tensor[]")
_LIBRARY.impl("apply", _real_results, "CompositeExplicitAutograd")
_LIBRARY.impl("apply", _differentiable_results, "Autograd")
torch.library.register_fake("lastbit::apply", _empty_results, lib=_LIBRARY)
torch.library.register_vmap("lastbit::apply", _batched_results, lib=_LIBRARY)
_LIBRARY.define("run(str operation, Tensor[] tensors) -> Tensor")
_LIBRARY.impl("run", _version_1, "CompositeImplicitAutograd")
_LIBRARY.impl("run", _version_1, "FuncTorchBatchedDecomposition")


def is_plain(x: Any) -> bool:
    """Whether `x` is an ordinary tensor, and no subclass or stand-in that must see each operation on it."""
    return type(x) in access.PLAIN and not (x.is_meta or access.is_transformed(x))


def _is_watched() -> bool:
    """Whether a compiler, a dispatch mode or a log must see each operation."""
    is_traced = torch.compiler.is_compiling() or compat.dispatch_mode_count() > 0 or torch.jit.is_tracing()
    return is_traced or unseen.is_logged()


def _on_tape(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def apply(operation: Operation, *tensors: Any) -> Any:
    if any(map(memory.is_dtensor, tensors)):
        from . import dtensor_operations

        return dtensor_operations.apply(operation, *tensors)
    if _on_tape(tensors) or compat.in_forward_mode() or compat.in_functorch():
        return from_tuple(_Function.apply(operation, *tensors))
    return from_tuple(_Function.forward(operation, *tensors))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> tuple[Any, ...]:
        if not _is_watched() and all(map(is_plain, tensors)):
            return as_tuple(run_in_layout(operation, tensors))
        return tuple(torch.ops.lastbit.apply(to_text(operation), list(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_inputs(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *gradients(ctx, apply, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        if not ctx.operation.differentiable:
            return (None,) * len(ctx.operation.dtypes)
        # torch switches forward mode off in here, which would make an enclosing jvp see zeros.
        with compat.set_forward_mode(True):
            inputs = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            # A tangent must not be a view of another, unless its result is a view too.
            return tuple(change.clone() for change in as_tuple(ctx.operation.jvp(TorchMath(apply), inputs, tangents)))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, *tensors: Any) -> tuple[Any, ...]:
        operation, batches = _batch_first(operation, info.batch_size, axes[1:], tensors)
        results = as_tuple(apply(operation, *batches))
        return results, (0,) * len(results)
