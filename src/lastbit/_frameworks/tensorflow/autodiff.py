"""Derivatives of TensorFlow functions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from ..autodiff import Flat, Pullback, Storage, compile_on_arrays
from .compat import RandomState  # noqa: F401

MATH = tf.math
CONJUGATES = False
allow_float64 = nullcontext


class _Tensors(Storage):
    assignable = True

    def alias(self, x: Any) -> Any:
        return x if isinstance(x, tf.Variable) else tf.identity(x)

    def cast(self, x: Any, like: Any) -> Any:
        return tf.cast(x, like.dtype)

    def is_writable(self, x: Any) -> bool:
        return isinstance(x, tf.Variable)

    def is_trainable(self, x: Any) -> bool:
        return isinstance(x, tf.Variable) and x.trainable


STORAGE: Storage = _Tensors()


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    """Variables are watched as they are, so `fn` may close over them."""
    primals = list(primals)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(primals)
        outputs = [tf.convert_to_tensor(y) for y in fn(primals)]

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        gradients = tape.gradient(outputs, primals, output_gradients=list(cotangents))
        return [g if g is None else tf.convert_to_tensor(g) for g in gradients]

    return outputs, pullback


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    with tf.autodiff.ForwardAccumulator(list(primals), list(tangents)) as accumulator:
        outputs = list(fn(list(primals)))
    return accumulator.jvp(outputs)


def compile_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    return compile_on_arrays(fn, tf.function, tf.is_tensor)
