"""Derivatives of NumPy functions, by autograd."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import autograd.builtins
import autograd.numpy
import numpy as np
from autograd import make_jvp, make_vjp
from autograd.extend import defjvp, defvjp, primitive

from ..autodiff import Flat, Generators, Pullback, Storage
from .compat import getval

MATH = autograd.numpy
CONJUGATES = True
allow_float64 = nullcontext


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    with _quiet():
        pull, outputs = make_vjp(_on_tuples(fn))(autograd.builtins.tuple(primals))
    return list(outputs), lambda cotangents: list(pull(autograd.builtins.tuple(cotangents)))


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    with _quiet():
        return list(make_jvp(_on_tuples(fn))(tuple(primals))(tuple(tangents))[1])


def _on_tuples(fn: Flat) -> Callable[[Any], Any]:
    return lambda primals: autograd.builtins.tuple(fn([primals[i] for i in range(len(primals))]))


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Output seems independent of input")
        yield


def compile_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    raise ValueError(
        "NumPy has no compiler to check under; leave compile=False, or pass torch, JAX or TensorFlow arrays"
    )


@primitive
def _copy(x: Any, like: Any) -> Any:
    copy = np.empty_like(like, dtype=x.dtype)
    copy[...] = x
    return copy


defvjp(_copy, lambda result, x, like: lambda cotangent: cotangent)
defjvp(_copy, lambda tangent, result, x, like: tangent)


class _Arrays(Storage):
    mutable = assignable = True

    def copy(self, x: Any, like: Any) -> Any:
        return _copy(x, like)

    def may_share_memory(self, x: Any, y: Any) -> bool:
        return np.may_share_memory(x, y)

    def is_contiguous(self, x: Any) -> bool:
        return x.flags.c_contiguous

    def laid_out(self, x: Any, order: Sequence[int]) -> Any:
        return x.transpose(order).copy().transpose(np.argsort(order))

    def contents(self, x: Any) -> Any:
        return getval(x)

    def strided_view(self, buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return np.lib.stride_tricks.as_strided(buffer, shape, [stride * buffer.itemsize for stride in strides])


STORAGE: Storage = _Arrays()


class RandomState(Generators):
    def __init__(self, seed: int) -> None:
        self._numpy: Any = np.random.get_state(legacy=False)
        self._python = random.getstate()
        if self._numpy["bit_generator"] == "MT19937":  # NumPy reads the words one by one, and a list's far faster
            self._numpy["state"]["key"] = self._numpy["state"]["key"].tolist()

    def restore(self) -> None:
        np.random.set_state(self._numpy)
        random.setstate(self._python)
