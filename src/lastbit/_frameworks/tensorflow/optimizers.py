"""Runs tf.compat.v1's optimizers, and lends TensorFlow's primitives. See ../recording.py."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from ..recording import Step, Steps, name_of

_ATTRIBUTES = {
    "_momentum": "momentum",
    "_use_nesterov": "nesterov",
    "_decay": "rho",
    "_rho": "rho",
    "_centered": "centered",
    "_beta1": "beta1",
    "_beta2": "beta2",
    "_epsilon": "epsilon",
    "_initial_accumulator_value": "initial_accumulator",
}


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
    found = {name: _value(getattr(optimizer, key)) for key, name in _ATTRIBUTES.items() if hasattr(optimizer, key)}
    name = name_of(optimizer)
    return name, {**found, "initial_accumulator": 1.0} if name == "rmsprop" else found


def run(optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> Steps:
    # These optimizers have no config to rebuild them from, so copy one and give it empty state.
    fresh = copy.copy(optimizer)
    vars(fresh).update(
        {key: type(value)() for key, value in vars(fresh).items() if isinstance(value, dict | set | list)}
    )
    variable = tf.Variable(start)
    rate = fresh._lr if hasattr(fresh, "_lr") else fresh._learning_rate

    def apply(gradient: Any) -> None:
        fresh.apply_gradients([(gradient, variable)])

    step = tf.function(apply, jit_compile=True, autograph=False) if compile else apply
    for gradient in gradients:
        step(tf.constant(gradient))
        state = [fresh.get_slot(variable, name).numpy() for name in fresh.get_slot_names()]
        yield Step(variable.numpy(), float(_value(rate)), state)
