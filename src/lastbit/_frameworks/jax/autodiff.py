"""Derivatives of JAX functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from ..autodiff import Flat, Pullback, Storage

MATH = jax.numpy
CONJUGATES = True
STORAGE = Storage()


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    outputs, pull = jax.vjp(lambda xs: list(fn(xs)), list(primals))
    return outputs, lambda cotangents: pull(list(cotangents))[0]


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return jax.jvp(lambda xs: list(fn(xs)), [list(primals)], [list(tangents)])[1]


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Arguments other than arrays are static, and must be the same at each call."""
    latest: list[Any] = []

    @jax.jit
    def traced(arrays: list[Any]) -> Any:
        leaves, structure = latest
        return fn(*structure.unflatten(x if a is None else a for x, a in zip(leaves, arrays, strict=True)))

    def call(*args: Any) -> Any:
        latest[:] = jax.tree.flatten(args)
        return traced([x if isinstance(x, jax.Array) else None for x in latest[0]])

    return call


def allow_float64() -> AbstractContextManager[Any]:
    return jax.enable_x64(True)


class RandomState:
    """JAX has no global generator."""

    def __init__(self, seed: int) -> None:
        pass

    def replay(self, thorough: bool) -> None:
        pass

    def restore(self) -> None:
        pass
