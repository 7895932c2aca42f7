"""Derivatives of JAX functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from ..autodiff import Flat, Generators, Pullback, Storage, compile_on_arrays

MATH = jax.numpy
CONJUGATES = True
allow_float64 = partial(jax.enable_x64, True)
STORAGE = Storage()
RandomState = Generators  # JAX has no global generator


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    outputs, pull = jax.vjp(lambda xs: list(fn(xs)), list(primals))
    return outputs, lambda cotangents: pull(list(cotangents))[0]


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return jax.jvp(lambda xs: list(fn(xs)), [list(primals)], [list(tangents)])[1]


def compile_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    return compile_on_arrays(fn, jax.jit, lambda x: isinstance(x, jax.Array))
