"""Derivatives of PyTorch functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad

from ..autodiff import Flat, Pullback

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


def strided(buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return buffer.as_strided(tuple(shape), tuple(strides))


class RandomState:
    def __init__(self, seed: int) -> None:
        self._cpu = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def replay(self, thorough: bool) -> None:
        self.restore()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)
