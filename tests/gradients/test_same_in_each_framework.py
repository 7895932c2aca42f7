import autograd.extend
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from gradients.corpus import custom

import lastbit as lb
from lastbit._frameworks import framework_named, framework_of, part, to_numpy

OPS = {"numpy": anp, "torch": torch, "jax": jnp, "tensorflow": tf}
X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def registered(framework, forward, backward):
    """`forward`, with `backward(cotangent, x)` as its gradient, by the framework's own mechanism."""
    if framework.name == "torch":
        return custom(forward, backward)
    if framework.name == "tensorflow":
        return tf.custom_gradient(lambda x: (forward(x), lambda g: backward(g, x)))
    if framework.name == "jax":
        fn = jax.custom_vjp(forward)
        fn.defvjp(lambda x: (forward(x), x), lambda x, g: (backward(g, x),))
        return fn
    fn = autograd.extend.primitive(forward)
    autograd.extend.defvjp(fn, lambda y, x: lambda g: backward(g, x))
    return fn


@pytest.fixture
def ops(framework):
    return OPS[framework.name]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_registered_gradients_are_what_is_checked(framework, ops, dtype):
    with part(framework.name, "autodiff").allow_float64() if dtype == "float64" else jax.enable_x64(False):
        x = framework.from_numpy(X.astype(dtype))
        right = lb.check_gradients(registered(framework, ops.sin, lambda g, x: g * ops.cos(x)), (x,))
        wrong = lb.check_gradients(registered(framework, ops.sin, lambda g, x: g * ops.cos(x) * 3), (x,))
    assert (right.verdict, right.framework, right.dtype) == ("pass", framework.name, dtype)
    (failure,) = wrong.failures
    assert (wrong.verdict, failure.pattern, failure.output_index) == ("fail", "factor", failure.index)
    assert failure.at == float(X.astype(dtype)[failure.index])
    assert failure.numerical == pytest.approx(np.cos(failure.at), rel=1e-6)
    assert failure.analytic == pytest.approx(3 * np.cos(failure.at), rel=1e-6)
    assert not jax.config.jax_enable_x64


def test_nested_inputs_and_outputs_are_named(framework, ops):
    bad = registered(framework, ops.exp, lambda g, x: -g * ops.exp(x))

    def fn(x, params, index, label):
        assert (label, to_numpy(index).tolist()) == ("text", [1, 2])
        return {"a": x * params["w"][0], "b": (index, None, bad(params["w"][1]))}

    x, index = framework.from_numpy(X), framework.from_numpy(np.array([1, 2], np.int32))
    report = lb.check_gradients(fn, (x, {"w": [x, x], "unused": x}, index, "text"))
    assert {row.name: row.verdict for row in report.inputs} == {
        "x": "pass",
        "params['w'][0]": "pass",
        "params['w'][1]": "fail",
        "params['unused']": "pass",
    }
    assert report.failures[0].output == "output['b'][2]"


def test_a_hand_written_gradient_needs_no_autodiff(framework):
    def foreign(fn):
        return lambda *xs: framework.from_numpy(fn(*map(to_numpy, xs)))

    inputs = framework.from_numpy(X), framework.from_numpy(X[0].copy())
    left, right = foreign(lambda u, x, b: u * b), foreign(lambda u, x, b: (u * x).sum(0))
    fn = foreign(np.multiply)
    assert lb.check_gradients(fn, inputs, grad=lambda *a: (left(*a), right(*a)))
    assert lb.check_gradients(fn, inputs, grad=lambda *a: (left(*a), None)).failures[0].pattern == "missing"
    assert lb.check_gradients(fn, inputs, grad=lambda *a: (left(*a), left(*a))).failures[0].pattern == "shape"


def test_a_gradient_of_the_wrong_shape_fails(framework):
    fn = registered(framework, lambda x: x * 2, lambda g, x: g[:2])
    assert lb.check_gradients(fn, framework.from_numpy(X)).failures[0].pattern == "shape"


def test_forward_mode_and_second_order_pass_on_a_right_function(framework, ops):
    x = framework.from_numpy(X)
    report = lb.check_gradients(lambda x, y: ops.sin(x) * y, (x, x), forward=True, order=2)
    assert report, report
    assert {row.mode for row in report.inputs} == {"reverse", "forward", "second order"}


def test_second_order_sees_a_backward_pass_that_is_off_the_tape(framework, ops):
    cos = registered(framework, ops.cos, lambda g, x: 0 * g)
    fn = registered(framework, ops.sin, lambda g, x: g * cos(x))
    report = lb.check_gradients(fn, framework.from_numpy(X), order=2)
    assert [row.mode for row in report.inputs if row.failure] == ["second order"]


def test_forward_mode_has_its_own_verdict():
    fn = autograd.extend.primitive(np.sin)
    autograd.extend.defvjp(fn, lambda y, x: lambda g: g * np.cos(x))
    autograd.extend.defjvp(fn, lambda v, y, x: 2 * v * np.cos(x))
    report = lb.check_gradients(fn, X, forward=True)
    assert [(row.mode, row.verdict) for row in report.inputs] == [("reverse", "pass"), ("forward", "fail")]


def test_complex_arrays_follow_each_framework_s_convention(framework, ops):
    z = framework.from_numpy((X + 1j * X[::-1]).astype(np.complex64))
    assert lb.check_gradients(lambda z: (z * z, ops.abs(z)), z)
    assert lb.check_gradients(registered(framework, lambda z: z * z, lambda g, z: g * z), z).verdict == "fail"


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_compile_checks_the_compiled_function(name, monkeypatch):
    # Tracing is what is under test. Generating C++ would take a minute.
    monkeypatch.setattr(torch, "compile", lambda fn, compile=torch.compile, **k: compile(fn, backend="aot_eager", **k))
    framework, ops = framework_named(name), OPS[name]
    traced = {
        "torch": lambda x: torch.compiler.is_compiling(),
        "jax": lambda x: "Dynamic" in type(x).__name__,
        "tensorflow": lambda x: not tf.executing_eagerly(),
    }[name]
    bad = registered(framework, ops.sin, lambda g, x: -g * ops.cos(x))

    def fn(x, label):
        return bad(x) if traced(x) and label == "bad" else ops.sin(x)

    x = framework.from_numpy(X)
    assert lb.check_gradients(fn, (x, "bad"))
    assert lb.check_gradients(fn, (x, "good"), compile=True)
    assert lb.check_gradients(fn, (x, "bad"), compile=True).failures[0].pattern == "sign"


DROPOUT = {
    "numpy": (np.random.seed, np.random.random, lambda x: x * (np.random.random(x.shape) < 0.5)),
    "torch": (torch.manual_seed, lambda: torch.rand(()), torch.nn.functional.dropout),
    "tensorflow": (tf.random.set_seed, lambda: tf.random.uniform(()), lambda x: tf.nn.dropout(x, 0.5)),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", DROPOUT)
def test_dropout_is_replayed_and_the_generator_restored(name, compile):
    seed, draw, dropout = DROPOUT[name]
    seed(5)
    expected = [float(draw()) for _ in range(2)]
    seed(5)
    first = float(draw())
    assert lb.check_gradients(dropout, framework_named(name).from_numpy(X), compile=compile and name == "tensorflow")
    assert [first, float(draw())] == expected
    tf.random.set_seed(None)


def test_tensorflow_s_dropout_needs_no_seed():
    assert lb.check_gradients(lambda x: tf.nn.dropout(x, 0.5), tf.Variable(X))
    assert float(tf.random.uniform(())) != float(tf.random.uniform(()))


@pytest.mark.parametrize("fn", [jnp.sin, tf.sin])
def test_numpy_inputs_follow_the_function_s_framework(fn):
    report = lb.check_gradients(fn, X)
    assert report and report.framework != "numpy"


def test_gradient_of_gives_every_input_s_gradient(framework):
    x, index = framework.from_numpy(X), framework.from_numpy(np.array([1], np.int32))
    dx, rest = lb.gradient_of(lambda x, rest, k: x * x * rest["y"] * k)(x, {"y": x, "z": x, "i": index}, k=2)
    assert framework_of(dx) is framework and rest["i"] is None
    np.testing.assert_allclose(to_numpy(dx), 4 * X * X, rtol=1e-6)
    np.testing.assert_allclose(to_numpy(rest["y"]), 2 * X * X, rtol=1e-6)
    assert to_numpy(rest["z"]).tolist() == np.zeros_like(X).tolist()
    np.testing.assert_allclose(to_numpy(lb.gradient_of(lb.gradient_of(lambda x: x * x * x))(x)), 6 * X, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_numerical_gradient_is_within_its_error(framework, ops, dtype):
    values = np.array([1e-3, -0.5, 0.0, 20.0], dtype)
    (gradient, nothing), (error, _) = lb.numerical_gradient(
        lambda x, k: ops.exp(x * k), (framework.from_numpy(values), 2)
    )
    assert framework_of(gradient) is framework and framework.dtype(gradient) == dtype and nothing is None
    exact, error = 2 * np.exp(2 * values.astype(float)), to_numpy(error).astype(float)
    assert (np.abs(to_numpy(gradient).astype(float) - exact) <= 1.01 * error).all()
    assert (error < exact * {"float32": 1e-6, "bfloat16": 0.01}[dtype]).all()
