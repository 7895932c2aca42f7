"""Runs each `tf.function` eagerly, so that its layers have values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from ..layers import Inputs, Observer, Watcher


class _TensorFlow(Watcher):
    def inputs_of(self, model: Any) -> Inputs | None:
        is_ours = isinstance(model, tf.Module) or hasattr(model, "get_concrete_function")
        return Inputs("tensorflow") if is_ours else None

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(eager or observer is not None)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(eager)


WATCHER = _TensorFlow
