"""Derivatives of TensorFlow functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from ..autodiff import Flat, Pullback, Storage, compiled_on_arrays

MATH = tf.math
CONJUGATES = False


class _Tensors(Storage):
    def alias(self, x: Any) -> Any:
        return x if isinstance(x, tf.Variable) else tf.identity(x)

    def trainable(self, x: Any) -> bool:
        return isinstance(x, tf.Variable) and x.trainable


STORAGE = _Tensors()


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


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return compiled_on_arrays(fn, tf.function, tf.is_tensor)


def allow_float64() -> AbstractContextManager[Any]:
    return nullcontext()


class RandomState:
    """TensorFlow's unseeded ops can't be replayed, so a seed is set for the while. No public call reads it back."""

    def __init__(self, seed: int) -> None:
        self._context = context.context()
        self._saved = self._context._seed, getattr(self._context, "_rng", None)
        self._generator = stateful_random_ops.global_generator
        self._counter = None if self._generator is None else tf.identity(self._generator.state)
        self._seed = seed % 2**31
        self._reseed()

    def _reseed(self) -> None:
        tf.random.set_seed(self._seed)
        self._fresh = self._context._rng.getstate()

    def _rewind_generator(self) -> None:
        if self._generator is not None:
            self._generator.reset(self._counter)

    def replay(self, thorough: bool) -> None:
        # Seeding empties the cache of kernels, which slows every op of the next call.
        if thorough or self._context._rng.getstate() != self._fresh:
            self._reseed()
        self._rewind_generator()

    def restore(self) -> None:
        tf.random.set_seed(self._saved[0])
        self._context._rng = self._saved[1]
        self._rewind_generator()
