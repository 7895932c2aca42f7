"""Runs the optimizers of Keras 3, on any backend, and of tf_keras. See ../recording.py."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import to_numpy
from ..recording import Steps, name_of, shortest_decimal
from . import keras_compat, legacy_compat

_RENAMED = {"beta_1": "beta1", "beta_2": "beta2", "initial_accumulator_value": "initial_accumulator"}
_SAME = ("momentum", "nesterov", "rho", "centered", "epsilon", "amsgrad", "weight_decay")
# In a legacy Nadam, `decay` belongs to the momentum's schedule. In the other legacy optimizers it lowers the rate.
_SCHEDULE_DECAY = 0.004


def describe(optimizer: Any) -> tuple[str, dict[str, Any]]:
    name, config = name_of(optimizer), optimizer.get_config()
    found = {
        _RENAMED.get(key, key): shortest_decimal(value) if isinstance(value, np.float32) else value
        for key, value in config.items()
        if key in _RENAMED or key in _SAME
    }
    if name == "nadam" and config.get("decay", _SCHEDULE_DECAY) != _SCHEDULE_DECAY:
        found["momentum_decay"] = config["decay"]
    return name, found


def run(optimizer: Any, start: np.ndarray, gradients: Iterable[np.ndarray], compile: bool) -> Steps:
    keras = sys.modules.get("keras")
    if keras is not None and isinstance(optimizer, keras.optimizers.Optimizer):
        # A schedule is passed as it is: one of the user's own may not survive serialization.
        rate = keras_compat.rate_or_schedule(optimizer)
        config = {**optimizer.get_config(), **({"learning_rate": rate} if callable(rate) else {})}
        fresh = type(optimizer).from_config(config)
        tensor = keras.ops.convert_to_tensor
        variable = keras.Variable(tensor(start.copy()), dtype=start.dtype.name)
        fresh.build([variable])
    else:
        import tensorflow as tf

        config = optimizer.get_config()
        if name_of(optimizer) == "nadam" and "decay" in config:  # which its constructor would drop
            config["schedule_decay"] = config.pop("decay")
        fresh = type(optimizer).from_config(config)
        tensor, variable = tf.constant, tf.Variable(start)

    def apply(gradient: Any) -> None:
        fresh.apply_gradients([(gradient, variable)])

    step = _compile(apply, variable) if compile else apply
    for gradient in gradients:
        rate = legacy_compat.rate_after_decay(fresh) if "decay" in config else fresh.learning_rate
        rate = shortest_decimal(_copy(rate))
        step(tensor(gradient.copy()))
        yield _copy(variable), rate


def _copy(x: Any) -> np.ndarray:
    return np.array(to_numpy(x.value if hasattr(x, "path") else x))


def _compile(function: Any, variable: Any) -> Any:
    if hasattr(variable, "path") and sys.modules["keras"].backend.backend() != "tensorflow":
        raise ValueError("compile=True needs Keras on its TensorFlow backend; leave it out")
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)


def build(name: str, **settings: Any) -> Any:
    """Keras 3's optimizer of this name, from hyper-parameters in lastbit's names."""
    import keras

    names = {ours: theirs for theirs, ours in _RENAMED.items()}
    return keras.optimizers.get({"class_name": name, "config": {names.get(k, k): x for k, x in settings.items()}})
