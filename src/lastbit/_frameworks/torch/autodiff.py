"""Derivatives of PyTorch functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad

from ..autodiff import Flat, Pullback, Storage

MATH = torch
CONJUGATES = False


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    """Tensors that require a gradient are used as they are, so `fn` may close over them. `.grad` is left alone."""
    with torch.enable_grad():
        primals = [x if x.requires_grad else x.detach().requires_grad_() for x in primals]
        outputs = list(fn(primals))

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        live = [(y, u) for y, u in zip(outputs, cotangents, strict=True) if y.requires_grad]
        if not live:
            return [None] * len(primals)
        ys, us = zip(*live, strict=True)
        gradients = torch.autograd.grad(ys, primals, us, allow_unused=True, create_graph=differentiable)
        return [g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients]

    return outputs, pullback


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, v) for x, v in zip(primals, tangents, strict=True)]
        return [forward_ad.unpack_dual(y).tangent for y in fn(duals)]


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return fn(*args)

    # Dynamo counts compilations for each code object, and past a limit it runs eagerly. So each gets its own.
    return torch.compile(FunctionType(call.__code__.replace(), globals(), closure=call.__closure__), dynamic=False)


def allow_float64() -> AbstractContextManager[Any]:
    return nullcontext()


class _Holder(torch.nn.Module):
    """Lets `functional_call` swap the tensors of several modules around any call."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class _Tensors(Storage):
    mutable = True

    def tracked(self, x: Any) -> Any:
        return x.requires_grad_()

    def marked(self, x: Any) -> bool:
        return x.requires_grad and not isinstance(x, torch.nn.Parameter)

    def copy(self, x: Any, like: Any) -> Any:
        if x.layout != torch.strided or like.is_contiguous() or _overlaps(like):
            return x.clone()
        return x.new_empty_strided(like.shape, like.stride()).copy_(x)

    def alias(self, x: Any) -> Any:
        return x.view_as(x)

    def history(self, x: Any) -> Any:
        return x.grad_fn

    def strided(self, buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return buffer.as_strided(tuple(shape), tuple(strides))

    def modules(self, candidates: dict[str, Any]) -> tuple[dict[str, Any], Callable[..., Any]]:
        holder = _Holder()
        prefixes: dict[str, str] = {}
        for name, module in candidates.items():
            if isinstance(module, torch.nn.Module):
                key = str(len(prefixes))
                prefixes[key] = name
                holder.add_module(key, module)
        if not prefixes:
            return super().modules(candidates)
        tensors = dict(holder.named_parameters()) | dict(holder.named_buffers())
        named = {f"{prefixes[key.partition('.')[0]]}.{key.partition('.')[2]}": x for key, x in tensors.items()}

        def run(state: dict[str, Any], call: Callable[[], Any]) -> Any:
            return torch.func.functional_call(holder, dict(zip(tensors, state.values(), strict=True)), (call,))

        return named, run

    def frozen(self, x: Any) -> bool:
        return not x.requires_grad


def _overlaps(x: Any) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


STORAGE = _Tensors()


class RandomState:
    def __init__(self, seed: int) -> None:
        self._cpu = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def replay(self, thorough: bool) -> None:
        self.restore()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)
