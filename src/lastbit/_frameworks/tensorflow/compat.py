"""TensorFlow's private random state and tape. Each use fails if a name is gone, and a test checks what each means."""

import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.ops import stateful_random_ops

from ..autodiff import Generators

record_operation, stop_recording = record.record_operation, record.stop_recording


class RandomState(Generators):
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
