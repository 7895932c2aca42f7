"""lastbit.jax trains where bfloat16 stalls, under jit and scan, with the documented noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sampling import one_in

import lastbit as lb
from lastbit._arithmetic.optimizers.optimizer_step import noise_key
from lastbit.jax import apply_updates, low_precision

BF16 = jnp.bfloat16


def trained(optimizer, params, gradient, steps, stochastic=True):
    def step(carry, i):
        params, state = carry
        updates, state = optimizer.update(gradient(params, i), state, params)
        return (apply_updates(params, updates, i) if stochastic else optax.apply_updates(params, updates), state), None

    return jax.jit(lambda params: jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps))[0])(params)


def test_it_reaches_float32s_loss_where_bfloat16_stalls(stalling):
    start, x, y, loss = stalling

    def final(dtype, ours):
        def error(weights, i):
            inputs, targets = (jnp.asarray(a).reshape(16, 64, -1)[i % 16] for a in (x, y))
            return jnp.mean((jnp.tanh(inputs.astype(dtype) @ weights[0]) @ weights[1] - targets) ** 2)

        optimizer = low_precision(optax.adamw(5e-5)) if ours else optax.adamw(5e-5)
        return loss(trained(optimizer, [jnp.asarray(w, dtype) for w in start], jax.grad(error), 1008, ours)[0])

    wide = final(jnp.float32, False)
    assert final(BF16, False) > 4 * wide
    assert final(BF16, True) < 1.5 * wide


def test_decay_survives_and_hyperparameters_keep_their_precision():
    optimizer = low_precision(optax.inject_hyperparams(optax.adamw)(1e-3, weight_decay=0.1))
    params, state = trained(optimizer, jnp.ones(2000, BF16), lambda x, i: jnp.zeros_like(x), 1000)
    assert float(lb.mean(params, dtype="float32")) == pytest.approx(0.9048, abs=0.002)
    assert state.inner_state.hyperparams["b2"] == np.float32(0.999)
    assert state.inner_state.inner_state[0].nu.dtype == BF16
    assert (state.version, state.count) == (1, 1000)


def test_the_second_moment_falls():
    def gradient(x, i):
        return jnp.full_like(x, jnp.where(i < 1000, 1, 0.01))

    _, state = trained(low_precision(optax.scale_by_adam()), jnp.ones(2000, BF16), gradient, 3000)
    assert float(lb.mean(state.inner_state.nu, dtype="float32")) == pytest.approx(0.0856, abs=0.001)


@pytest.mark.parametrize(("seed", "words"), [(jnp.uint32(5), (5, 0)), (jax.random.key(9), (0, 9))])
def test_each_leaf_has_the_documented_noise_eager_or_compiled(seed, words):
    params = {"a": jnp.ones(999, BF16), "b": jnp.ones(999, BF16), "c": jnp.ones(3), "d": jnp.ones(2, BF16), "e": None}
    updates = {"a": jnp.full(999, 0.003), "b": jnp.full(999, 0.003, BF16), "c": 1e-3, "d": None, "e": None}
    for new in (apply_updates(params, updates, seed), jax.jit(apply_updates)(params, updates, seed)):
        for number, name in enumerate("ab"):
            exact = 1 + np.asarray(updates[name], "float32")
            np.testing.assert_array_equal(new[name], lb.stochastic_cast(exact, "bfloat16", noise_key(words, 0, number)))
        assert new["c"].tolist() == [np.float32(1.001)] * 3
        assert (new["d"].tolist(), new["d"].dtype, new["e"]) == ([1, 1], BF16, None)


def test_the_state_alone_resumes_and_extra_arguments_pass():
    def optimizer(seed):
        return low_precision(optax.chain(optax.trace(0.9), optax.contrib.reduce_on_plateau()), seed)

    gradient = jnp.linspace(0.1, 1, 500)
    state = optimizer(3).init(gradient)
    _, state = optimizer(4).update(gradient, jax.tree.map(np.asarray, state), value=1.0)
    expected = lb.stochastic_cast(gradient, "bfloat16", noise_key((3, 0), 1, 0))
    np.testing.assert_array_equal(state.inner_state[0].trace, expected)


@pytest.mark.parametrize(
    ("wrap", "second"),
    [
        (lambda inner: optax.apply_if_finite(inner, 3), np.nan),
        (lambda inner: optax.conditionally_mask(inner, lambda step: step != 1), np.nan),
        (lambda inner: optax.MultiSteps(inner, 2), 2),
    ],
)
@pytest.mark.parametrize("inside", [True, False])
def test_optaxs_wrappers_work_inside_or_on_float32_gradients(wrap, second, inside):
    inner = optax.sgd(1.0, momentum=0.5)
    ours = low_precision(wrap(inner)) if inside else wrap(low_precision(inner))

    def run(optimizer, dtype, gradient_dtype):
        def gradient(x, i):
            return jnp.full(x.shape, jnp.where(i == 1, second, 1), gradient_dtype)

        return trained(optimizer, jnp.zeros(3, dtype), gradient, 4)[0].tolist()

    assert run(ours, BF16, BF16 if inside else "float32") == run(wrap(inner), "float32", "float32")


@pytest.mark.parametrize(
    "search", one_in(2, [optax.scale_by_backtracking_linesearch(20), optax.scale_by_zoom_linesearch(20)])
)
def test_lbfgs_and_its_line_searches_find_a_minimum(search):
    def loss(x):
        return jnp.sum(jnp.arange(1, 9, dtype=BF16) * (x - 3) ** 2)

    optimizer = low_precision(optax.lbfgs(linesearch=search))

    @jax.jit
    def step(x, state):
        value, gradient = jax.value_and_grad(loss)(x)
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=loss)
        return apply_updates(x, updates, state.count), state

    x = jnp.zeros(8, BF16)
    state = optimizer.init(x)
    for _ in range(15):
        x, state = step(x, state)
    assert x.dtype == BF16
    np.testing.assert_allclose(x.astype("float32"), 3, atol=0.04)


def narrow_fields(transformation, **options):
    state = jax.eval_shape(low_precision(transformation, **options).init, {"w": jnp.ones((128, 128), BF16)})
    paths = [path for path, x in jax.tree.leaves_with_path(state) if x.dtype == BF16]
    return " ".join(sorted({[key.name for key in path if hasattr(key, "name")][-1] for path in paths}))


ADAM = optax.adam(0.1)
DEFAULTS = [
    *((getattr(optax, name)(0.1), "mu nu") for name in ("adamw", "adamax", "nadam", "radam", "lamb", "yogi")),
    (optax.sgd(0.1, 0.9), "trace"),
    (optax.rmsprop(0.1), "nu"),
    (optax.rmsprop(0.1, bias_correction=True), "nu"),
    (optax.adagrad(0.1), "sum_of_squares"),
    (optax.adadelta(0.1), "e_g e_x"),
    (optax.adafactor(0.1, momentum=0.9), "ema v_col v_row"),
    (optax.lion(0.1), "mu"),
    (optax.novograd(0.1), "mu"),
    (optax.rprop(0.1), "prev_updates step_sizes"),
    (optax.contrib.adopt(0.1), "mu nu"),
    (optax.contrib.muon(0.1), "mu"),  # and not its coefficients
    (optax.contrib.schedule_free_adamw(0.1), "nu"),
    (optax.MultiSteps(ADAM, 4), "mu nu"),
    (optax.apply_if_finite(ADAM, 4), "mu nu"),
    (optax.partition({"all": ADAM}, {"w": "all"}), "mu nu"),
    (optax.named_chain(("first", optax.clip(1.0)), ("second", ADAM)), "mu nu"),
    (optax.inject_hyperparams(optax.adam)(0.1, b1=optax.constant_schedule(0.9)), "mu nu"),
    (optax.chain(optax.scale_by_amsgrad(), optax.stateless(lambda x, _: x), optax.trace(0.9)), "trace"),
    *((getattr(optax, name)(0.1), "") for name in ("amsgrad", "adabelief", "adan", "sm3", "lbfgs")),
    (optax.rmsprop(0.1, centered=True), ""),
    (optax.GradientTransformation(ADAM.init, lambda *arguments: ADAM.update(*arguments)), ""),
    (optax.GradientTransformation(lambda params: params, lambda updates, state, params: (updates, state)), ""),
]


@pytest.mark.parametrize(("transformation", "narrow"), DEFAULTS)
def test_only_known_state_has_16_bits_by_default(transformation, narrow):
    assert narrow_fields(transformation) == narrow
    assert narrow_fields(transformation, state_dtype="float32") == ""


def test_the_user_may_round_any_state():
    assert narrow_fields(optax.amsgrad(0.1), state_dtype="bfloat16") == "mu nu nu_max"


@pytest.mark.parametrize("inner", [optax.rmsprop(1e-4, 0.99, centered=True), optax.amsgrad(1e-4)])
def test_state_that_16_bits_cannot_bear_is_that_of_float32s_run(inner):
    def gradient(x, i):
        return (1 + 0.1 * jax.random.normal(jax.random.key(i), x.shape)).astype(BF16).astype(x.dtype)

    params, state = trained(low_precision(inner), jnp.zeros(1000, BF16), gradient, 800)
    wide_params, wide_state = trained(inner, jnp.zeros(1000), gradient, 800, stochastic=False)
    for ours, theirs in zip(jax.tree.leaves(state.inner_state), jax.tree.leaves(wide_state), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    assert float(params.astype("float32").mean()) == pytest.approx(float(wide_params.mean()), rel=0.01)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="bfloat16 or float32"):
        low_precision(optax.adam(1e-3), state_dtype=jnp.float16)
    with pytest.raises(ValueError, match="reshape"):
        apply_updates(jnp.ones(3, BF16), jnp.ones((3, 1)), 0)
    with pytest.raises(TypeError, match="seed"):
        apply_updates(jnp.ones(3, BF16), jnp.ones(3), None)


def test_a_state_from_a_later_version_is_refused():
    params, transformation = jnp.ones(3, jnp.bfloat16), low_precision(optax.sgd(0.1))
    with pytest.raises(ValueError, match="upgrade lastbit"):
        transformation.update(params, transformation.init(params)._replace(version=2))
