"""lastbit.keras trains where bfloat16 stalls, and resumes exactly. KERAS_BACKEND chooses the backend under test."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import lastbit as lb
import lastbit.keras as lk
from lastbit._arithmetic.optimizers.optimizer_step import noise_key


def values(variable):
    return keras.ops.convert_to_numpy(keras.ops.cast(variable, "float32"))


def network(start, dtype, optimizer, **options):
    dense = [keras.layers.Dense(n, act, use_bias=False, dtype=dtype) for n, act in ((32, "tanh"), (4, None))]
    model = keras.Sequential([keras.Input((16,)), *dense])
    model.set_weights(start)
    model.compile(optimizer, "mse", **options)
    return model


def test_it_reaches_float32s_loss_where_bfloat16_stalls(stalling):
    start, x, y, loss = stalling

    def final(dtype, optimizer):
        model = network(start, dtype, optimizer(5e-5), steps_per_execution=16 * 21)
        model.fit(np.tile(x, (63, 1)), np.tile(y, (63, 1)), batch_size=64, shuffle=False, verbose=0)
        return loss([values(w) for w in model.weights])

    wide = final("float32", keras.optimizers.AdamW)
    assert not final("bfloat16", keras.optimizers.AdamW) < 4 * wide  # it may be NaN: 0.999 is 1 in bfloat16
    assert final("bfloat16", lk.AdamW) < 1.5 * wide


def test_a_saved_model_goes_on_as_if_it_never_stopped(stalling, tmp_path):
    start, x, y, _ = stalling
    model = network(start, "bfloat16", lk.AdamW(1e-3, seed=2**40 + 3, gradient_accumulation_steps=2))
    model.fit(x, y, batch_size=256, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded.optimizer), loaded.optimizer.seed) == (lk.AdamW, 2**40 + 3)
    for each in (model, loaded):
        each.fit(x, y, batch_size=256, shuffle=False, verbose=0)
    for ours, theirs in zip(*([*m.weights, *m.optimizer.variables] for m in (model, loaded)), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(values(ours), values(theirs))
    assert (values(model.weights[0]) != start[0]).mean() > 0.5


@pytest.mark.parametrize(
    ("name", "arguments"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9, "nesterov": True}), ("SGD", {})]
)
def test_float32_variables_follow_keras(name, arguments):
    random, results = np.random.default_rng(0), []
    start, *gradients = random.normal(size=(4, 2, 50)).astype("float32")
    for module in (lk, keras.optimizers):
        variables = [keras.Variable(start[0], name="kernel"), keras.Variable(start[1], name="bias")]
        optimizer = getattr(module, name)(0.01, weight_decay=0.5, **arguments)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        for gradient in gradients:
            optimizer.apply([keras.ops.array(g) for g in gradient], variables)
        results.append([values(x) for x in variables])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


def test_weights_have_the_documented_noise():
    variables = [keras.Variable(np.ones(999), dtype="bfloat16") for _ in range(2)]
    optimizer = lk.SGD(2.0**-10, seed=7)
    for step in (1, 2):
        before = [values(x) for x in variables]
        optimizer.apply([keras.ops.ones(999, "bfloat16")] * 2, variables)
        for number, (old, new) in enumerate(zip(before, variables, strict=True)):
            expected = lb.stochastic_cast(old - 2.0**-10, "bfloat16", noise_key((7, 0), step, number))
            np.testing.assert_array_equal(values(new), expected.astype("float32"))


def test_float16_does_not_underflow():
    variable = keras.Variable(np.ones(3), dtype="float16")
    lk.AdamW().apply([keras.ops.array([0, 1e-3, 1], "float16")], [variable])
    np.testing.assert_allclose(values(variable), [1, 0.999, 0.999], atol=5e-4)


def test_an_embeddings_sparse_gradient_works_compiled():
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(4, 8, dtype="bfloat16")])
    model.compile(lk.SGD(1.0, momentum=0.5), "mse", jit_compile=keras.backend.backend() != "torch")
    before = values(model.weights[0])
    model.fit(np.array([[1], [1]]), np.ones((2, 1, 8)), verbose=0)
    assert (values(model.weights[0]) != before).all(axis=1).tolist() == [False, True, False, False]


def embedded(optimizer, dtype="float32", **options):
    """A model with an Embedding, after four steps on batches that repeat some rows and leave out others."""
    random = np.random.default_rng(0)
    layers = keras.layers.Embedding(9, 4, dtype=dtype), keras.layers.Flatten(), keras.layers.Dense(1, dtype=dtype)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.set_weights([random.normal(size=w.shape).astype("bfloat16").astype("float32") for w in model.weights])
    model.compile(optimizer, "mse", **{"jit_compile": False, **options})
    model.fit(random.integers(0, 8, (16, 3)), random.normal(size=(16, 1)), batch_size=4, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("AdamW", {}, {}),
        ("AdamW", {"amsgrad": True, "global_clipnorm": 0.5}, {"jit_compile": True}),
        ("AdamW", {"gradient_accumulation_steps": 2, "clipvalue": 0.5}, {}),
        ("SGD", {"momentum": 0.9, "clipnorm": 0.5, "weight_decay": 0.1}, {"run_eagerly": True}),
    ],
)
def test_a_model_with_an_embedding_trains_as_with_keras(name, arguments, options):
    class Dense(getattr(keras.optimizers, name)):
        def update_step(self, gradient, *rest):
            # Given slices, Keras's Adam squares a repeated row's parts one by one, unlike on its other backends.
            super().update_step(tf.convert_to_tensor(gradient), *rest)

    ours, theirs = (embedded(kind(0.05, **arguments), **options) for kind in (getattr(lk, name), Dense))
    for actual, expected in zip(ours.weights, theirs.weights, strict=True):
        np.testing.assert_allclose(values(actual), values(expected), rtol=1e-4, atol=1e-5)


def test_an_embedding_trains_in_bfloat16_with_a_scaled_loss():
    ours = embedded(keras.optimizers.LossScaleOptimizer(lk.AdamW(0.05), initial_scale=8.0), "bfloat16")
    np.testing.assert_allclose(values(ours.weights[0]), values(embedded(lk.AdamW(0.05)).weights[0]), atol=0.04)


def test_the_repeated_rows_of_a_gradient_do_not_stall():
    variable = keras.Variable(np.zeros((2, 1)), dtype="bfloat16")
    lk.SGD(1.0).apply([tf.IndexedSlices(tf.ones((1024, 1), "bfloat16"), tf.ones(1024, "int32"), (2, 1))], [variable])
    assert values(variable).tolist() == [[0], [-1024]]


@pytest.mark.parametrize("kind", [keras.Variable, tf.Variable])
def test_a_variable_weight_decay_is_read_at_each_step(kind):
    decay, variable = kind(0.0), keras.Variable(np.ones(3), dtype="float64")
    optimizer = lk.AdamW(0.5, weight_decay=decay)
    optimizer.build([variable])
    step = tf.function(lambda: optimizer.apply([tf.zeros(3, "float64")]))
    step()
    decay.assign(0.5)
    step()
    assert values(variable).tolist() == [0.75] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_accumulate_in_float32(dtype):
    """In either dtype, 2048 + 1 rounds back to 2048."""
    variable = keras.Variable(np.zeros(3), dtype=dtype)
    optimizer = lk.SGD(1.0, gradient_accumulation_steps=4)
    for term in (2048, 1, 1, -2048):
        optimizer.apply([keras.ops.full((3,), term, dtype)], [variable])
    assert values(variable).tolist() == [-0.5] * 3


@pytest.mark.parametrize(
    ("arguments", "rate", "term"),
    [
        ({"clipnorm": 1.0}, 1.0, 512),
        ({"global_clipnorm": 1.0}, 1.0, 512),
        ({"loss_scale_factor": 2**15}, 2.0**26, 2**-12),
    ],
)
def test_float16_gradients_are_clipped_and_unscaled_in_float32(arguments, rate, term):
    """In float16, the squares would overflow and the quotient underflow, and either way the gradient would be 0."""
    variable = keras.Variable(np.zeros(4), dtype="float16")
    lk.SGD(rate, **arguments).apply([keras.ops.full((4,), term, "float16")], [variable])
    assert values(variable).tolist() == [-0.5] * 4


def test_an_average_of_16_bit_variables_moves():
    variables = [keras.Variable(np.ones(3), dtype=dtype) for dtype in ("bfloat16", "float16", "float32")]
    optimizer = lk.SGD(0.0, use_ema=True, ema_momentum=0.998)
    for _ in range(20):
        optimizer.apply([keras.ops.zeros(3, x.dtype) for x in variables], variables)
        for x in variables:
            x.assign(keras.ops.full((3,), 2, x.dtype))
    optimizer.finalize_variable_values(variables)
    for x in variables:
        np.testing.assert_allclose(values(x), np.array(2 - 0.998**19).astype(x.dtype).astype("float32"), rtol=1e-5)


def test_amsgrad_keeps_float32s_state_through_a_save(stalling, tmp_path):
    start, x, y, _ = stalling
    model = network(start, "bfloat16", lk.AdamW(amsgrad=True, use_ema=True, ema_overwrite_frequency=2))
    model.fit(x, y, batch_size=512, validation_data=(x, y), callbacks=[keras.callbacks.SwapEMAWeights()], verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for ours, theirs in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(values(ours), values(theirs))
    assert [x.dtype for x in loaded.optimizer.variables if "velocity" in x.name] == ["float32"] * 4
    assert lk.AdamW.from_config(lk.AdamW(amsgrad=True, state_dtype="bfloat16").get_config()).state_dtype == "bfloat16"


def test_what_would_go_wrong_is_refused():
    with pytest.raises(ValueError, match="state_dtype"):
        lk.AdamW(state_dtype="float16")
    for kind, version in ((lk.SGD, 2), (lk.AdamW, 3)):
        with pytest.raises(ValueError, match="upgrade"):
            kind.from_config({**kind().get_config(), "lastbit_version": version})


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_other_backends_give_the_same_noise_and_fit(backend):
    script = f"""
import runpy
tests = runpy.run_path({__file__!r})
assert tests["keras"].backend.backend() == {backend!r}
tests["test_weights_have_the_documented_noise"]()
tests["test_an_embeddings_sparse_gradient_works_compiled"]()
tests["test_gradients_accumulate_in_float32"]("bfloat16")
tests["test_an_average_of_16_bit_variables_moves"]()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "KERAS_BACKEND": backend}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
