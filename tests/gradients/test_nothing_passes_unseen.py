"""A pass covers every array and every cotangent, or says what it left out."""

import collections
import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from gradients.corpus import custom, locked, spoiled
from gradients.test_same_in_each_framework import OPS, registered
from test_trees_keep_their_types import TREES, Extension, ForJax, Opaque, Plain

import lastbit as lb
from lastbit._frameworks import framework_named
from lastbit._tree import leaves
from lastbit.testing import assert_gradients

X = torch.randn(24, generator=torch.Generator().manual_seed(0))


def second(tree):
    return [leaf for _, leaf in leaves(tree)][1]


@pytest.mark.parametrize("name", TREES)
def test_each_kind_of_tree_is_checked_going_in_and_coming_out(name):
    make, x = TREES[name], X[:3].double()

    def fn(tree):
        assert type(tree) is type(make(x, x))
        return make(x, second(tree) * second(tree).detach())

    assert [row.verdict for row in lb.check_gradients(fn, (make(x, x),)).inputs] == ["pass", "fail"]


@pytest.mark.parametrize("make", [Plain, ForJax])
@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "tensorflow", "jax compiled", "tensorflow compiled"])
def test_a_dataclass_is_checked_in_each_framework(name, make):
    framework = framework_named(name.split()[0])
    ops, x = OPS[framework.name], framework.from_numpy(X[:4].numpy())
    bad = registered(framework, ops.sin, lambda g, x: -g * ops.cos(x))
    report = lb.check_gradients(lambda m: make(ops.exp(m.a), bad(m.b)), make(x, x), compile="compiled" in name)
    assert [(row.name, row.verdict) for row in report.inputs] == [("m.a", "pass"), ("m.b", "fail")]
    assert report.failures[0].output == "output.b"


def test_an_extension_type_is_checked():
    report = lb.check_gradients(lambda m: Extension(m.a, m.b * tf.stop_gradient(m.b)), Extension([1.0], [2.0]))
    assert [row.verdict for row in report.inputs] == ["pass", "fail"]


def test_the_other_tools_take_a_dataclass():
    m = Plain(np.array([2.0]), "text")
    assert lb.gradient_of(lambda m: Plain(m.a**2, None))(m) == Plain(4, None)
    assert lb.numerical_gradient(lambda m: m.a**2, m).gradient.a == pytest.approx(4)
    assert lb.check_gradients(lambda m: m.a**2, m, grad=lambda u, m: Plain(2 * u * m.a, None))
    assert lb.check_gradients(lambda m: m.a**2, m, grad=lambda u, m: {"a": 2 * u * m.a})
    assert lb.check_gradients(lambda m: m.a**2, m, grad=lambda u, m: Plain(u * m.a, None)).verdict == "fail"
    assert lb.check_gradients(
        lambda d: d.popitem()[1] ** 2 * len(d.default_factory("ab")), collections.defaultdict(list, a=2.0)
    )


@dataclasses.dataclass
class Cached:
    w: object

    def __post_init__(self):
        self.copy = self.w


@pytest.mark.parametrize(
    ("fn", "inputs", "words"),
    [
        (lambda x, o: x * o.a.detach(), (X, Opaque(X + 1, 3)), "o.a is out of reach"),
        (lambda x, o: x, (X, {"k": Opaque(None, [torch.nn.Linear(2, 2)])}), r"o\['k'\].b\[0\].weight"),
        (lambda m: m.w * 2, (Cached(X),), "m.copy is out of reach"),
        (lambda x: (x, torch.distributions.Normal(x.detach(), 1)), X, r"output\[1\].loc"),
        (lambda x, q: x * q.float(), (X, X.to(torch.float8_e4m3fn)), "q is sparse, or too narrow"),
        (lambda x: (x, x.to(torch.float8_e5m2)), X, r"output\[1\] is sparse, or too narrow"),
        (lambda x: torch.ones(3), X, "No input has any effect"),
    ],
)
def test_arrays_out_of_reach_are_named_and_rule_out_a_pass(fn, inputs, words):
    assert lb.check_gradients(fn, inputs).verdict == "inconclusive"
    with pytest.raises(AssertionError, match=words):
        assert_gradients(fn, inputs)


def test_whatever_is_held_constant_is_named():
    model, weight = torch.nn.Linear(24, 2), tf.Variable([2.0])
    frozen = torch.nn.Linear(24, 2).requires_grad_(False)
    for fn, inputs, options, words in [
        (lambda x: model(x), X, {}, "model.weight, model.bias are held constant"),
        (functools.partial(lambda m, x: m(x), model), X, {}, "fn.args[0]"),
        (frozen, X, {}, "fn.weight, fn.bias are held constant"),
        (model, X, {"grad": lambda u, x: u @ model.weight}, "fn.weight, fn.bias are held constant"),
        (lambda x: x * weight, tf.constant([1.0]), {}, "weight is held constant"),
        (jax.tree_util.Partial(jnp.multiply, jnp.ones(2)), jnp.ones(2), {}, "fn.args[0] is held constant"),
        (lambda x, scale: x * scale, (X, 0.5), {}, "scale is held constant"),
        (lambda x: x.log(), X, {}, f"{(X < 0).sum()} of 24 in output"),
    ]:
        assert words in str(lb.check_gradients(fn, inputs, **options))
        with warnings.catch_warnings(action="error"):
            assert_gradients(fn, inputs, **options)
    assert not lb.check_gradients(model, X).notes


def test_a_function_that_closes_over_its_input_does_not_pass():
    model = torch.nn.Linear(24, 2)
    assert lb.check_gradients(lambda w: model(X), model.weight).verdict == "inconclusive"
    with pytest.raises(ValueError, match=r"cannot reach o\.a"):
        lb.check_gradients(lambda o: o.a, Opaque(X, None))


NONLINEAR = {
    "magnitude": torch.abs,
    "positive part": torch.relu,
    "clipped at 100": lambda g: g.clamp(-100, 100),
    "clipped at 1e6": lambda g: g.clamp(-1e6, 1e6),
    "small ones dropped": lambda g: g * (g.abs() > 1e-6),
    "a constant added": lambda g: g + 1e-9,
}


@pytest.mark.parametrize("name", NONLINEAR)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_gradient_that_is_not_linear_in_its_cotangent_fails_at_every_seed(name, dtype):
    fn = custom(lambda x: x.exp().sum(), lambda g, x: NONLINEAR[name](g) * x.exp())
    for seed in (0, 1, 7):
        assert lb.check_gradients(fn, X[:4].to(dtype), seed=seed).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_linearity_is_checked_in_each_framework(framework, dtype):
    ops, x = OPS[framework.name], framework.from_numpy(np.array([0.5], dtype))
    fn = registered(framework, ops.exp, lambda g, x: ops.abs(g) * ops.exp(x))
    assert {lb.check_gradients(fn, x, seed=seed).verdict for seed in range(3)} == {"fail"}


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, x: (g if g.std() else 2 * g) * x.cos(), "all ones"),
        (lambda g, x: g * (g / g) * x.cos(), "holds zeros"),
    ],
)
def test_a_short_cut_for_special_cotangents_fails(backward, words):
    (failure,) = lb.check_gradients(custom(torch.sin, backward), X).failures
    assert failure.pattern == "nonlinear" and words in failure.detail


def test_a_small_output_s_nonlinearity_is_not_hidden_by_a_large_one():
    fn = custom(lambda x: (x.sin(), 1e-9 * x.sum()), lambda g, h, x: g * x.cos() + 1e-9 * h.abs())
    assert {lb.check_gradients(fn, X.double(), seed=seed).verdict for seed in range(3)} == {"fail"}


def test_forward_mode_is_linear_in_its_tangent():
    class Exp(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g * 2)
        jvp = staticmethod(lambda ctx, v: v.clamp(-1e4, 1e4) * 2)

    report = lb.check_gradients(Exp.apply, X, forward=True)
    assert [(row.mode, row.verdict) for row in report.inputs] == [("reverse", "pass"), ("forward", "fail")]


@pytest.mark.parametrize("lock", [False, True])
def test_a_sum_that_stalls_on_cotangents_of_one_sign_is_imprecise(lock):
    fn = custom(lambda b: b.expand(1024, 4).clone(), lambda g, b: sum(g.unbind()))
    b = X[:4].bfloat16()
    report = lb.check_gradients(locked(fn, "bfloat16") if lock else fn, b)
    assert report.verdict == "imprecise" and "256, not 1024" in str(report), report
    assert lb.check_gradients(lambda b: b.expand(1024, 4), b)


def test_the_claim_for_one_element_says_of_what_and_holds():
    weights = torch.logspace(0, -6, 24)
    flip = torch.where(torch.arange(24) == 23, -1, 1)
    loss = spoiled(lambda x: (x * weights).sum(), lambda g, x: g * flip)
    assert "of the largest element" in str(lb.check_gradients(locked(loss, "float32"), X))
    # The last output's offset hides its slope.
    offset = spoiled(lambda x: x + 1e9 * (flip < 0), lambda g, x: g * flip)
    report = lb.check_gradients(locked(offset, "float32"), X)
    assert not report or (report.inputs[0].element_resolution > 1 and "could pass" in str(report))


def test_atol_excuses_values_only():
    loose = custom(torch.sin, lambda g, x: g.clamp(-100, 100) * (x.cos() + 1e-3))
    with pytest.raises(AssertionError, match="not linear"):
        assert_gradients(loose, X[:4], atol=0.01)
    with pytest.raises(AssertionError, match="could not judge"):
        assert_gradients(lambda x: x**1.5, torch.tensor([0.0, 1.0]), atol=0.01)
