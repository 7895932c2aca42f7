"""Every private name that lastbit uses of the optimizers in tf.compat.v1 and tf_keras.optimizers.legacy."""

import copy
import inspect
from typing import Any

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


def settings(optimizer: Any) -> dict[str, Any]:
    """A tf.compat.v1 optimizer keeps each argument of its constructor under that name, with an underscore."""
    kind = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("tensorflow."))
    for name in inspect.signature(kind).parameters:
        if f"_{name}" in _ATTRIBUTES and not hasattr(optimizer, f"_{name}"):
            raise RuntimeError(f"lastbit cannot find where this TensorFlow keeps {name}; upgrade lastbit")
    return {name: getattr(optimizer, key) for key, name in _ATTRIBUTES.items() if hasattr(optimizer, key)}


def learning_rate(optimizer: Any) -> Any:
    return optimizer._lr if hasattr(optimizer, "_lr") else optimizer._learning_rate


def fresh_copy(optimizer: Any) -> Any:
    """A tf.compat.v1 optimizer has no config to rebuild it from, so this copies it and empties its state."""
    fresh = copy.copy(optimizer)
    vars(fresh).update({key: type(x)() for key, x in vars(fresh).items() if isinstance(x, dict | set | list)})
    return fresh


def rate_after_decay(optimizer: Any) -> Any:
    return optimizer._decayed_lr("float32")
