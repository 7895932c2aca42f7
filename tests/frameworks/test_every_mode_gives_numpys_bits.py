from contextlib import nullcontext

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from frameworks.cases import CASES, SMOOTH, TANGENT, X
from oracles.grids import assert_same, every_value, random_codes
from sampling import LONG, one_in

import lastbit as lb
from lastbit._frameworks import framework_of, to_numpy
from lastbit._operations.base import OPERATIONS, Operation

every_case = pytest.mark.parametrize("name", CASES)
every_smooth_case = pytest.mark.parametrize("name", SMOOTH)
SLOW_TO_TRACE = () if LONG else ("std", "masked_std", "masked_sum")  # in TensorFlow, where var and mean stand for them
BATCH = np.stack([X, X[::-1] * 3])


def check(result, expected):
    assert to_numpy(result).dtype == expected.dtype
    assert_same(to_numpy(result), expected)


def test_the_table_covers_every_operation(monkeypatch):
    used, call = set(), Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda self, *arrays: (used.add(type(self)), call(self, *arrays))[1])
    for case in CASES.values():
        case.call(X)
    autograd.grad(lambda x: CASES["segment_sum"].call(x)[0, 0])(X)  # a gather serves only as its gradient
    assert used == {kind for kind in OPERATIONS.values() if kind.__module__.startswith("lastbit.")}
    functions = {name for name in lb.__all__ if hasattr(getattr(lb, name), "autograph_info__")}
    assert {"sum", "cast"} < functions <= set(CASES)


@every_case
@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"], indirect=True)
def test_eager(name, framework):
    result = CASES[name].call(framework.from_numpy(X))
    assert framework_of(result) is framework
    check(result, CASES[name].call(X))


@every_case
def test_batched(name):
    call = CASES[name].call
    expected = np.stack([call(x) for x in BATCH])
    check(torch.func.vmap(call)(torch.from_numpy(BATCH)), expected)
    check(jax.jit(jax.vmap(call, 2))(np.moveaxis(BATCH, 0, 2)), expected)


@every_case
def test_jax_jit(name):
    case = CASES[name]
    check(jax.jit(case.call)(X), case.call(X))
    export = jax.export.export(jax.jit(case.call), platforms=["cpu", "cuda", "tpu"][: 3 if case.on_device else 1])
    with nullcontext() if case.on_device else pytest.raises(Exception, match="callback"):
        export(X)


@pytest.mark.parametrize("name", [name for name in CASES if name not in SLOW_TO_TRACE])
def test_tf_function_with_unknown_batch_size(name):
    case = CASES[name]
    for jit in {False, case.on_device}:
        compiled = tf.function(case.call, input_signature=[tf.TensorSpec([None, 40])], jit_compile=jit)
        check(compiled(X), case.call(X))


def test_torch_compile():
    def everything(x):
        return [case.call(x) for case in CASES.values()]

    x = torch.tensor(X, requires_grad=True)
    results = torch.compile(everything, fullgraph=True, backend="aot_eager")(x)
    for result, expected in zip(results, everything(X), strict=True):
        check(result, expected)
    gradients = [torch.autograd.grad(sum(r.float().sum() for r in rs), x)[0] for rs in (results, everything(x))]
    lb.testing.assert_close(*gradients, rtol=1e-5)


def test_inductor_with_changing_seeds_and_shapes():
    compiled = torch.compile(lambda x, seed: lb.sum(lb.stochastic_cast(x, torch.bfloat16, seed), 1), fullgraph=True)
    for seed, rows in [(1, 3), (2, 2), (2**40, 3), (torch.tensor(4), 3)]:
        expected = lb.sum(lb.stochastic_cast(X[:rows], "bfloat16", int(seed)), 1)
        check(compiled(torch.from_numpy(X[:rows]), seed), expected)


def derivatives(name):
    """Weights for the output; then, in float64, the weighted gradient, the tangent, and a second derivative."""
    smooth, x, tangent = CASES[name].smooth, torch.tensor(X).double(), torch.tensor(TANGENT).double()
    weights = np.resize(np.float32([1, -2, 0.5]), np.shape(CASES[name].call(X)))
    gradient = torch.func.grad(lambda x: (smooth(x) * torch.tensor(weights)).sum())
    second = torch.func.jvp(gradient, (x,), (tangent,))[1]
    return weights, gradient(x).numpy(), torch.func.jvp(smooth, (x,), (tangent,))[1].numpy(), second.numpy()


def close(result, expected):
    tolerance = 1e-5 if to_numpy(result).itemsize > 2 else 1e-2
    lb.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


@every_smooth_case
def test_torch_derivatives(name):
    call, (weights, gradient, change, second) = CASES[name].call, derivatives(name)
    x, tangent = torch.tensor(X, requires_grad=True), torch.from_numpy(TANGENT)

    def loss(x):
        return (call(x).float() * torch.tensor(weights)).sum()

    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    close(first, gradient)
    close(torch.autograd.grad((first * tangent).sum() + 0 * x.sum(), x)[0], second)
    close(torch.func.vmap(torch.func.grad(loss))(x[None])[0], gradient)
    close(torch.func.jvp(call, (x,), (tangent,))[1], change)
    twice = torch.func.jvp(lambda x: torch.func.jvp(loss, (x,), (tangent,))[1], (x,), (tangent,))[1]
    close(twice, np.sum(second * TANGENT))
    with torch.autograd.forward_ad.dual_level():
        dual = call(torch.autograd.forward_ad.make_dual(x.detach(), tangent))
        check(dual, CASES[name].call(X))
        close(torch.autograd.forward_ad.unpack_dual(dual).tangent, change)


@every_smooth_case
def test_jax_derivatives(name):
    call, (weights, gradient, change, second) = CASES[name].call, derivatives(name)
    slope = jax.grad(lambda x: (call(x).astype("float32") * weights).sum())
    (value, tangent), (first, curvature) = jax.jit(lambda x: [jax.jvp(f, (x,), (TANGENT,)) for f in (call, slope)])(X)
    check(value, call(X))
    close(tangent, change)
    close(first, gradient)
    close(curvature, second)
    mapped = jax.grad(lambda xs: (jax.vmap(call)(xs).astype("float32") * weights).sum())
    close(jax.jit(mapped)(np.stack([X, X])), np.stack([gradient] * 2))


@every_smooth_case
def test_tensorflow_derivatives(name):
    call, (weights, gradient, change, second) = CASES[name].call, derivatives(name)

    def both(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.cast(call(x), tf.float32) * weights)
            first = tf.convert_to_tensor(inner.gradient(loss, x))
            along = tf.reduce_sum(first * TANGENT)
        return first, outer.gradient(along, x, unconnected_gradients="zero")

    graph = tf.function(both, input_signature=[tf.TensorSpec([None, 40])], autograph=False)
    for first, curvature in [both(tf.Variable(X))] + ([] if name in SLOW_TO_TRACE else [graph(X)]):
        close(first, gradient)
        close(curvature, second)

    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.constant(TANGENT)) as forward:
            result = call(x)
        return forward.jvp(result)

    if name not in SLOW_TO_TRACE:
        close(tf.function(tangent, autograph=False)(tf.constant(X)), change)


@every_smooth_case
@pytest.mark.filterwarnings("ignore:Output seems independent")
def test_autograd_derivatives(name):
    call, (weights, gradient, change, second) = CASES[name].call, derivatives(name)
    slope = autograd.grad(lambda x: anp.sum(call(x).astype("float32") * weights))
    close(slope(X), gradient)
    close(autograd.make_jvp(call)(X)(TANGENT)[1], change)
    close(autograd.grad(lambda x: anp.sum(slope(x) * TANGENT))(X), second)


def test_norm_gradients_neither_overflow_nor_turn_nan():
    for x, expected in [([1e20, 1, 1], [1, 1e-20, 1e-20]), ([0, 0, 0], [0, 0, 0])]:
        lb.testing.assert_close(torch.func.grad(lb.norm)(torch.tensor(x).float()), np.float32(expected), max_ulps=1)
        lb.testing.assert_close(jax.grad(lb.norm)(jnp.float32(x)), np.float32(expected), max_ulps=1)


@pytest.mark.parametrize(
    ("source", "target"),
    one_in(
        2,
        [
            ("float32", "float8_e4m3fn"),
            ("float32", "bfloat16"),
            ("float32", "int32"),
            ("bfloat16", "float16"),
            ("float16", "float8_e5m2"),
            ("float8_e5m2", "int8"),
            ("bfloat16", "float32"),
            ("int32", "bfloat16"),
        ],
    ),
)
def test_xla_keeps_every_special_value(source, target):
    x = random_codes(source, 1 << 17) if source.endswith("32") else every_value(source)

    def casts(x):
        return lb.cast(x, target), lb.stochastic_cast(x, target, 3, offset=2**32 - 9)

    for compiled in (jax.jit(casts), tf.function(casts, jit_compile=True, autograph=False)):
        for result, expected in zip(
            compiled(tf.constant(x) if hasattr(compiled, "python_function") else x), casts(x), strict=True
        ):
            check(result, expected)


def test_traced_seeds_and_offsets():
    def rounded(x, seed, offset=0):
        return lb.stochastic_cast(x, "float16", seed, offset=offset)

    key = jax.random.key(9)
    check(jax.jit(rounded)(X, 7, 11), rounded(X, 7, 11))
    check(jax.jit(rounded)(X, key), rounded(X, jax.random.key_data(key).tolist()))
    check(rounded(X, key), rounded(X, jax.random.key_data(key).tolist()))
    check(jax.jit(rounded)(X, (3, -4)), rounded(X, (3, -4)))
    each = np.stack([rounded(X, seed) for seed in range(3)])
    check(jax.vmap(rounded, (None, 0))(jnp.asarray(X), jnp.arange(3)), each)
    check(jax.jit(jax.vmap(rounded, (None, 0)))(X, jnp.arange(3)), each)
    check(torch.func.vmap(rounded, (None, 0))(torch.from_numpy(X), torch.arange(3)), each)
    compiled = tf.function(rounded, jit_compile=True)
    check(compiled(tf.constant(X), tf.constant([3, -4])), rounded(X, (3, -4)))
    check(compiled(tf.constant(X), tf.Variable(2**40 + 1, dtype=tf.int64), tf.constant(5)), rounded(X, 2**40 + 1, 5))


def test_float64_under_jit():
    x = random_codes("float64", 4000)
    with jax.enable_x64():
        check(jax.jit(lambda x: lb.stochastic_cast(x, "float32", 1))(x), lb.stochastic_cast(x, "float32", 1))
        check(jax.jit(lb.cumsum)(x[:9]), lb.cumsum(x[:9]))


def test_flush_to_zero_changes_nothing():
    x = np.float32([1e-40, 1e-40])
    calls = [lb.sum, lb.norm, lb.cumsum, lb.normalize, lambda x: lb.quantize(x, "nvfp4", tensor_scale=2.0**-126)]
    expected = [call(x) for call in calls]
    assert expected[0] == 2 * x[0] > 0
    for call, right in zip(calls, expected, strict=True):
        check(jax.jit(call)(x), right)
        check(tf.function(call, autograph=False)(tf.constant(x)), right)
    large = np.full(1 << 20, 1e-42, np.float32)
    total = lb.sum(large)
    assert torch.set_flush_denormal(True)
    try:
        results = [call(x) for call in calls], lb.sum(large), lb.compare(x, x * 0, atol=0), x * 2
    finally:
        torch.set_flush_denormal(False)
    assert [r.tobytes() for r in results[0]] == [e.tobytes() for e in expected]
    assert results[1] == total
    assert not results[2]
    assert not results[3].any(), "the caller's mode must be restored"


def test_a_generator_never_freezes_its_noise():
    noise = lb.Generator(0)

    def step(x):
        return noise.stochastic_cast(x, "bfloat16")

    for compiled in (jax.jit(step), jax.jit(lambda _: step(X)), tf.function(step), torch.compile(step)):
        with pytest.raises(Exception, match="pass a seed that changes"):
            compiled(torch.from_numpy(X) if hasattr(compiled, "_torchdynamo_orig_callable") else X)
    assert noise.state_dict()["offset"] == 0


def test_values_narrower_than_a_byte():
    def calls(x):
        narrow = lb.cast(x, "float4_e2m1fn")
        return narrow, lb.sum(narrow, 0, dtype="float4_e2m1fn"), lb.sum(lb.cast(x * 3, "int4"), 1, dtype="int32")

    for compiled in (jax.jit(calls), tf.function(calls, autograph=False)):
        for result, expected in zip(
            compiled(jnp.asarray(X) if hasattr(compiled, "lower") else tf.constant(X)), calls(X), strict=True
        ):
            check(result, expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="lastbit_on_the_host"):
        tf.function(lambda x: lb.cast(x, "int4"), jit_compile=True, autograph=False)(X)


def test_global_norm_of_a_collection_on_autograds_tape():
    gradient = autograd.grad(lb.global_norm)({"a": np.array([3.0]), "b": [np.array([4.0])]})
    lb.testing.assert_close(gradient, {"a": [0.6], "b": [np.array([0.8])]})


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_calls_that_no_graph_can_hold_run_untouched_inside_torch_compile():
    def step(x):
        return x + float(lb.sum([1.0, 2.0])), lb.Accumulator().add(x).result(), lb.ulp_distance(x, x + 2**-23)

    assert [float(result) for result in torch.compile(step, backend="eager")(torch.ones(()))] == [4, 1, 1]
