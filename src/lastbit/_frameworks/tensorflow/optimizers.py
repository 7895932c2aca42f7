"""Runs tf.compat.v1's optimizers, and lends TensorFlow's primitives. See ../recording.py."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from ..recording import Steps, name_of
from . import legacy_compat


def rsqrt(x: np.ndarray) -> np.ndarray:
    with tf.device("CPU"):
        return tf.raw_ops.Rsqrt(x=x).numpy()


def power(x: float, y: float, double: bool) -> float:
    kind = np.float64 if double else np.float32
    with tf.device("CPU"):
        return float(tf.raw_ops.Pow(x=kind(x), y=kind(y)))


def _value(setting: Any) -> Any:
    setting = setting() if callable(setting) else setting
    return setting.numpy().item() if tf.is_tensor(setting) else setting


def describe(optimizer: Any) -> tuple[str, dict[str, Any]]:
    found = {name: _value(x) for name, x in legacy_compat.settings(optimizer).items()}
    name = name_of(optimizer)
    return name, {**found, "initial_accumulator": 1.0} if name == "rmsprop" else found


def run(optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> Steps:
    fresh, variable = legacy_compat.fresh_copy(optimizer), tf.Variable(start)

    def apply(gradient: Any) -> None:
        fresh.apply_gradients([(gradient, variable)])

    step = tf.function(apply, jit_compile=True, autograph=False) if compile else apply
    for gradient in gradients:
        step(tf.constant(gradient))
        yield variable.numpy(), float(_value(legacy_compat.learning_rate(fresh)))
