"""Train bfloat16 variables with float32's results: drop-in replacements for two of Keras 3's optimizers.

Gradients are unscaled, accumulated and clipped in float32, and `use_ema=True` averages in float32. `weight_decay` may
be a variable. An `Embedding`'s gradient is made dense, with repeated rows added first. Keras's own Adam on TensorFlow
squares those rows one by one, so its steps differ there.
"""

from typing import Any, Self

import keras
import numpy as np
from keras import ops

from ._api.arguments import name_of, seed_words
from ._api.casts import stochastic_cast
from ._arithmetic.optimizers.dialects import rule_for
from ._arithmetic.optimizers.dialects.keras3 import adam_coefficients
from ._arithmetic.optimizers.optimizer_step import NARROW, noise_key
from ._arithmetic.optimizers.planner import StateDtype, check_state_dtype
from ._arithmetic.optimizers.rule import Ops, Options, Settings
from ._frameworks.tensorflow import keras_compat
from ._frameworks.versions import require

require("keras")

__all__ = ["SGD", "AdamW"]

# These cover the layout of the state and the mapping from seeds to noise. A config has the lowest that holds it.
_VERSION, _VERSION_WITH_FLOAT32_STATE = 1, 2
_Named = dict[str, Any]


class _BackendOps(Ops):
    """The rules' operations on the backend's tensors, which its compiler may fuse."""

    abs, sqrt, rsqrt, maximum = map(staticmethod, (ops.abs, ops.sqrt, ops.rsqrt, ops.maximum))

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def select_positive(self, test: Any, a: Any, b: Any) -> Any:
        return ops.where(test > 0, a, b)


def _dtype(x: Any) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def _dense(x: Any) -> Any:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        # An Embedding's gradient, which Keras would leave as it is. Repeated rows are added in float32 at least.
        if isinstance(x, tf.IndexedSlices):
            return tf.convert_to_tensor(tf.cast(x, tf.float32) if _dtype(x) in NARROW else x)
    return ops.convert_to_tensor(x, sparse=False)


def _widened(x: Any) -> Any:
    if x is None or _dtype(x) not in NARROW:
        return x
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.cast(x, tf.float32)  # which leaves an Embedding's gradient sparse
    return ops.cast(x, "float32")


class _Stochastic(keras_compat.DecaysInItsStep, keras_compat.AveragesByItself, keras.optimizers.Optimizer):
    """Replaces the step of the Keras optimizer that follows it among a class's bases."""

    state_dtype = "bfloat16"  # that of 16-bit variables

    def __init__(
        self, *args: Any, seed: int | tuple[int, int] = 0, lastbit_version: int = _VERSION, **kwargs: Any
    ) -> None:
        if lastbit_version != _VERSION:
            raise ValueError(f"this optimizer has version {lastbit_version!r}, not {_VERSION}; upgrade lastbit")
        super().__init__(*args, **kwargs)
        low, high = seed_words(seed)
        self.seed = low | high << 32

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed, "lastbit_version": _VERSION}

    def build(self, variables: Any) -> None:
        if self.built:
            return
        super().build(variables)
        # Keras copies and swaps its averages with the variables, so they must keep that dtype. These run beside them.
        self._wide_averages = [
            self.add_variable_from_reference(x, "wide_average") if self.use_ema and _dtype(x) in NARROW else None
            for x in variables
        ]

    def add_variable(self, shape: Any, initializer: Any = "zeros", dtype: Any = None, **kwargs: Any) -> Any:
        name = str(kwargs.get("name"))
        if dtype is not None and keras.backend.standardize_dtype(dtype) in NARROW:
            if name.endswith(("_gradient_accumulator", "_wide_average")):
                dtype = "float32"
            elif not name.endswith("_average"):
                dtype = self.state_dtype  # float16 would underflow
        return super().add_variable(shape, initializer, dtype, **kwargs)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Keras unscales, accumulates and clips gradients in their own dtype, so it gets them in float32."""
        clips = self.clipnorm or self.global_clipnorm or self.clipvalue
        if clips or self.gradient_accumulation_steps or self.loss_scale_factor is not None:
            grads = [_widened(x) for x in grads]
        super().apply(grads, trainable_variables)

    def update_averages(self, variables: Any, averages: Any) -> None:
        """As Keras does for `use_ema`, but in float32 at least. The first step copies the variables."""
        for variable, average, wide in zip(variables, averages, self._wide_averages, strict=True):
            if average is None:
                continue
            running = average if wide is None else wide
            momentum = ops.multiply(ops.cast(ops.not_equal(self.iterations, 0), running.dtype), self.ema_momentum)
            fresh = ops.multiply(ops.subtract(1, momentum), ops.cast(variable, running.dtype))
            new = ops.stop_gradient(ops.add(ops.multiply(momentum, running), fresh))
            running.assign(new)
            if wide is not None:
                average.assign(ops.cast(new, average.dtype))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        number = keras_compat.variable_index(self, variable)
        working = "float64" if _dtype(variable) == "float64" else "float32"

        def load(x: Any) -> Any:
            return ops.stop_gradient(ops.cast(_dense(x), working))

        step, lr = ops.cast(self.iterations + 1, "int32"), load(learning_rate)
        name, switches, slots, coefficients = self._terms(number, lr, ops.cast(step, working))
        # A variable may change after this step has been traced, and may have another dtype.
        constant = isinstance(self.weight_decay, int | float | None)
        decay = self.weight_decay if constant else load(self.weight_decay)
        decays = (not constant or bool(decay)) and keras_compat.decays(self, variable)
        weights, state = rule_for("keras3", name).update(
            _BackendOps(),
            Options.of(**switches, weight_decay=decays),
            load(variable),
            load(gradient),
            {slot: load(x) for slot, x in slots.items()},
            {"lr": lr, "decay": decay, **coefficients},
        )
        first, second = noise_key(tuple(seed_words(self.seed)), 0, number)
        key = first, step + int(np.uint32(second).view(np.int32))
        for target, x in [(variable, weights), *((slots[slot], state[slot]) for slot in slots)]:
            self.assign(target, stochastic_cast(x, _dtype(target), key) if _dtype(target) in NARROW else x)

    def _terms(self, number: int, lr: Any, step: Any) -> tuple[str, _Named, _Named, _Named]:
        """The rule's name and switches, a variable's state, and the coefficients, which may be traced."""
        raise NotImplementedError


@keras.saving.register_keras_serializable("lastbit")
class AdamW(_Stochastic, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, computed in float32. 16-bit variables and their state are stored without bias.

    It takes Keras's arguments, and `seed=0`, which decides the rounding noise and is saved with the model.
    `state_dtype` is that of 16-bit variables' state: bfloat16 by default, or float32 with `amsgrad`, whose maximum
    would keep the peaks of the noise.
    """

    def __init__(
        self,
        *args: Any,
        seed: int | tuple[int, int] = 0,
        lastbit_version: int = _VERSION,
        state_dtype: StateDtype | None = None,
        **kwargs: Any,
    ) -> None:
        version = _VERSION if lastbit_version == _VERSION_WITH_FLOAT32_STATE else lastbit_version
        super().__init__(*args, seed=seed, lastbit_version=version, **kwargs)
        default = "float32" if self.amsgrad else "bfloat16"
        self.state_dtype = default if state_dtype is None else check_state_dtype(name_of(state_dtype))

    def get_config(self) -> dict[str, Any]:
        wide = {"state_dtype": "float32", "lastbit_version": _VERSION_WITH_FLOAT32_STATE}
        return super().get_config() | (wide if self.state_dtype == "float32" else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        implied = {"state_dtype": "bfloat16"} if config.get("lastbit_version") == _VERSION else {}
        return super().from_config(implied | config, custom_objects)

    def _terms(self, number: int, lr: Any, step: Any) -> tuple[str, _Named, _Named, _Named]:
        first, second = (ops.power(ops.cast(beta, _dtype(lr)), step) for beta in (self.beta_1, self.beta_2))
        settings = Settings(beta1=self.beta_1, beta2=self.beta_2, epsilon=self.epsilon)
        coefficients = adam_coefficients(settings, lr, first, second, ops.sqrt)
        return "adamw", {"amsgrad": self.amsgrad}, keras_compat.adam_state(self, number), coefficients


@keras.saving.register_keras_serializable("lastbit")
class SGD(_Stochastic, keras.optimizers.SGD):
    """`keras.optimizers.SGD`, computed in float32. 16-bit variables and their state are stored without bias.

    It takes Keras's arguments, and `seed=0`, which decides the rounding noise and is saved with the model.
    """

    def _terms(self, number: int, lr: Any, step: Any) -> tuple[str, _Named, _Named, _Named]:
        slots = {"momentum_buffer": self.momentums[number]} if self.momentum else {}
        return "sgd", {"momentum": self.momentum, "nesterov": self.nesterov}, slots, {"momentum": self.momentum}
