"""Derivatives of NumPy functions, by autograd. The other frameworks' modules have the same names."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import autograd.builtins
import autograd.numpy
import ml_dtypes
import numpy as np
from autograd.core import make_jvp, make_vjp
from autograd.extend import VSpace, defjvp, defvjp, primitive
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval

from ..autodiff import Flat, Pullback, Storage

MATH = autograd.numpy
"""Where the differentiable elementary functions are."""

CONJUGATES = True
"""Whether a complex gradient is the conjugate of `∂/∂re + i·∂/∂im`."""

# A reduction of a bfloat16 array gives a scalar of this type, which autograd doesn't know.
ArrayBox.register(ml_dtypes.bfloat16)
VSpace.register(ml_dtypes.bfloat16, ArrayVSpace)


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    """`fn(primals)`, and a function to call once that takes a cotangent for each output to a gradient for each primal.

    A gradient may be None where it is zero. With `differentiable`, an enclosing `vjp` can see through the pullback.
    """
    with _quiet():
        pull, outputs = make_vjp(_on_tuples(fn), autograd.builtins.tuple(primals))
    return list(outputs), lambda cotangents: list(pull(autograd.builtins.tuple(cotangents)))


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """The tangent of each output, by forward mode. It may be None where it is zero."""
    with _quiet():
        return list(make_jvp(_on_tuples(fn), tuple(primals))(tuple(tangents))[1])


def _on_tuples(fn: Flat) -> Callable[[Any], Any]:
    return lambda primals: autograd.builtins.tuple(fn([primals[i] for i in range(len(primals))]))


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Output seems independent of input")
        yield


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under the framework's compiler."""
    raise ValueError(
        "NumPy has no compiler to check under; leave compile=False, or pass torch, JAX or TensorFlow arrays"
    )


def allow_float64() -> AbstractContextManager[Any]:
    """A context in which the framework has float64."""
    return nullcontext()


@primitive
def _copy(x: Any, like: Any) -> Any:
    copy = np.empty_like(like, dtype=x.dtype)
    copy[...] = x
    return copy


defvjp(_copy, lambda result, x, like: lambda cotangent: cotangent)
defjvp(_copy, lambda tangent, result, x, like: tangent)


class _Arrays(Storage):
    mutable = True

    def copy(self, x: Any, like: Any) -> Any:
        return _copy(x, like)

    def contents(self, x: Any) -> Any:
        return getval(x)

    def strided(self, buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return np.lib.stride_tricks.as_strided(buffer, shape, [stride * buffer.itemsize for stride in strides])


STORAGE = _Arrays()


class RandomState:
    """The global generators as they are now."""

    def __init__(self, seed: int) -> None:
        self._numpy, self._python = np.random.get_state(), random.getstate()

    def replay(self, thorough: bool) -> None:
        """Make the next call draw what the last one did. `thorough` asks for steps that are too slow to take always."""
        self.restore()

    def restore(self) -> None:
        """Put the generators back."""
        np.random.set_state(self._numpy)
        random.setstate(self._python)
