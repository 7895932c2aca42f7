"""Derivatives of JAX functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from ..autodiff import Flat, Pullback, Storage, compiled_on_arrays

MATH = jax.numpy
CONJUGATES = True
STORAGE = Storage()


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    outputs, pull = jax.vjp(lambda xs: list(fn(xs)), list(primals))
    return outputs, lambda cotangents: pull(list(cotangents))[0]


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return jax.jvp(lambda xs: list(fn(xs)), [list(primals)], [list(tangents)])[1]


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return compiled_on_arrays(fn, jax.jit, lambda x: isinstance(x, jax.Array))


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
