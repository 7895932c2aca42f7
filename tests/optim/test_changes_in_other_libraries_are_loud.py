"""Where lastbit relies on another library's private names, a change there raises, and gives no wrong answer."""

import keras
import numpy as np
import optax
import pytest
import tensorflow as tf

import lastbit.keras as lk
from lastbit._frameworks.jax import optax_compat
from lastbit.optim import record

RUN = [1.0, 2.0], [[0.5, -3.0], [1.0, 1.0]]


def test_keras_decays_the_weights_once():
    variable, optimizer = keras.Variable(np.ones(2, "float32")), lk.SGD(0.5, weight_decay=0.5)
    optimizer.apply([keras.ops.zeros(2)], [variable])
    assert variable.numpy().tolist() == [0.75, 0.75]


def test_a_keras_that_decays_elsewhere_is_refused(monkeypatch):
    for kind in keras.optimizers.SGD.__mro__:
        if "_apply_weight_decay" in vars(kind):
            monkeypatch.delattr(kind, "_apply_weight_decay")
    with pytest.raises(RuntimeError, match="decay twice"):
        lk.SGD()


def test_a_tensorflow_that_keeps_a_setting_elsewhere_is_refused():
    optimizer = tf.compat.v1.train.AdamOptimizer()
    del optimizer._beta2
    with pytest.raises(RuntimeError, match="where this TensorFlow keeps beta2"):
        record(optimizer, *RUN)


def test_an_optax_that_keeps_a_setting_elsewhere_is_refused(monkeypatch):
    closures = optax_compat._closures

    def without_b2(function, seen):
        for closure in closures(function, seen):
            yield closure._replace(variables={key: x for key, x in closure.variables.items() if key != "b2"})

    monkeypatch.setattr(optax_compat, "_closures", without_b2)
    with pytest.raises(RuntimeError, match="where this optax keeps b2"):
        record(optax.adam(0.1), *RUN)


SIGN = optax.GradientTransformation(lambda p: (), lambda g, state, p=None: (g / abs(g), state))
UNKNOWN = {
    "lion": optax.lion(0.1),
    "sign_sgd": optax.sign_sgd(0.1),
    "the user's own": optax.chain(SIGN, optax.scale(-0.1)),
    "stateless": optax.chain(optax.stateless(lambda g, p: g / abs(g)), optax.scale(-0.1)),
    "normalized": optax.chain(optax.normalize_by_update_norm(), optax.scale(-0.1)),
    "prodigy": optax.contrib.prodigy(),
    "accumulated": optax.chain(optax.MultiSteps(optax.scale_by_adam(), 2), optax.scale(-0.1)),
    "partitioned": optax.chain(optax.partition({0: optax.scale_by_adam()}, 0), optax.scale(-0.1)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_optax_chain_is_not_called_sgd(name):
    with pytest.raises(ValueError, match=r"no rules for optax's|no learning rate"):
        record(UNKNOWN[name], *RUN)


@pytest.mark.parametrize(
    "chain",
    [
        optax.chain(optax.clip_by_global_norm(1), optax.add_decayed_weights(0.1), optax.sgd(0.5, 0.9)),
        optax.apply_if_finite(optax.sgd(optax.constant_schedule(0.5)), 3),
        optax.inject_hyperparams(optax.sgd)(0.5),
    ],
)
def test_gradient_descent_may_be_clipped_and_wrapped(chain):
    trace = record(chain, *RUN)
    assert (trace.optimizer, trace.hyperparameters["learning_rate"]) == ("sgd", 0.5)


@pytest.mark.parametrize("factory", [optax.adagrad, optax.rmsprop, optax.adamw])
def test_injected_settings_are_all_found(factory):
    plain, injected = (record(make(0.5), *RUN) for make in (factory, optax.inject_hyperparams(factory)))
    assert (injected.optimizer, injected.hyperparameters) == (plain.optimizer, plain.hyperparameters)
