"""Backward passes whose values look right at first sight, beside their right twins. All are model-labelled."""

import numpy as np
import pytest
import torch
from gradients.corpus import custom, packed
from gradients.test_same_in_each_framework import OPS, registered

import lastbit as lb
from lastbit.testing import assert_gradients

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


class ExpThatReusesItsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].mul_(g)


def exp_in_its_cotangent(g, x):
    return g.contiguous().mul_(x.exp())


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "victim"),
    [
        (custom(torch.exp, exp_in_its_cotangent), X, {}, "the incoming gradient of output"),
        (custom(torch.exp, exp_in_its_cotangent), X.bfloat16(), {"reference": torch.exp}, "the incoming gradient"),
        (np.exp, X.numpy(), {"grad": lambda u, x: np.multiply(u, np.exp(x), out=u)}, "the incoming gradient"),
        (ExpThatReusesItsOutput.apply, X, {}, "its output"),
        (custom(torch.mul, lambda g, x, w: (w.mul_(g), None)), (X.clone().requires_grad_(), X), {}, "its input"),
    ],
)
def test_a_backward_pass_may_overwrite_nothing_of_the_callers(fn, inputs, options, victim):
    (failure,) = lb.check_gradients(fn, inputs, **options).failures
    assert failure.pattern == "overwrites" and victim in failure.detail


@pytest.mark.parametrize("options", [{}, {"atol": 0.1}, {"reference": lambda x: (x.sin(), (-x * x).log())}])
def test_an_output_that_is_all_nan_is_no_pass(options):
    with pytest.raises(AssertionError, match=r"output\[1\] is all NaN"):
        assert_gradients(lambda x: (x.sin(), (-x * x).log()), X[0], **options)
    with pytest.raises(AssertionError, match="No output is finite"):
        assert_gradients(lambda x: (x * np.nan, (-x * x).log()), X[0], **options)


def test_an_infinite_output_does_not_excuse_nan_in_other_gradients():
    mask = torch.zeros(4, 6).index_put_((torch.tensor(1), torch.tensor(2)), torch.tensor(-torch.inf))

    def masked(x):
        return (x + mask).log_softmax(-1)

    assert_gradients(masked, X)
    wrong = custom(masked, lambda g, x: g - masked(x).exp() * (g + 0 * masked(x)).sum(-1, True))
    assert lb.check_gradients(wrong, X).verdict == "inconclusive"


def test_a_zero_gradient_is_measured_at_other_inputs(framework):
    ops, x = OPS[framework.name], framework.from_numpy(np.zeros(5, np.float32))

    def check(factor):
        return lb.check_gradients(registered(framework, ops.cos, lambda g, x: -factor * g * ops.sin(x)), x)

    assert check(1).resolution < 1e-3
    assert [check(factor).verdict for factor in (1, 0, 2)] == ["pass", "inconclusive", "inconclusive"]


def test_zero_weights_hide_no_fault():
    wrong = custom(torch.mul, lambda g, x, w: (2 * g * w, g * x))
    for options in ({}, {"reference": torch.mul}):
        report = lb.check_gradients(wrong, (X, 0 * X), **options)
        assert [row.verdict for row in report.inputs] == ["inconclusive", "pass"]


@pytest.mark.parametrize("use_reference", [False, True])
def test_a_fresh_layer_passes_only_if_it_is_right_with_other_weights(use_reference):
    def scale(x, w):
        return x.sin() * w

    options = {"reference": scale} if use_reference else {}
    forgets_w = custom(scale, lambda g, x, w: (g * x.cos(), (g * x.sin()).sum(0)))
    assert_gradients(scale, (X, torch.ones(6)), **options)
    with pytest.raises(AssertionError, match="may hide a fault"):
        assert_gradients(forgets_w, (X, torch.ones(6)), **options)
    relu = {"reference": torch.relu} if use_reference else {}
    assert lb.check_gradients(custom(torch.relu, lambda g, x: g), X.abs(), **relu).verdict == "inconclusive"


@pytest.mark.parametrize("use_reference", [False, True])
def test_a_gradient_that_is_zero_by_design_passes_unless_it_is_the_only_one(use_reference):
    def check(fn, *inputs):
        return lb.check_gradients(fn, inputs, reference=fn if use_reference else None).verdict

    assert check(lambda x, shift: (x + shift).softmax(-1), X, X[:, :1]) == "pass"
    assert check(lambda x: (4 * x).round(), X) == "pass"
    assert check(lambda x: x.softmax(-1).sum(), X) == "inconclusive"


def test_a_detached_output_is_not_excused_by_a_marked_one():
    def fn(x, spoil):
        y, mean, _ = torch.native_layer_norm(x, (6,), None, None, 1e-5)
        return y, 2 * mean, spoil(x).cos()

    assert_gradients(fn, (X, torch.clone))
    assert lb.check_gradients(fn, (X, torch.detach)).verdict == "fail"


def test_with_a_reference_the_inputs_set_the_precision():
    def narrow(x):
        return x.bfloat16() @ x.bfloat16().T

    assert lb.check_gradients(narrow, X, reference=lambda x: x @ x.T).verdict == "fail"
    assert_gradients(narrow, X, reference=lambda x: x @ x.T, precision="bfloat16")
    with pytest.raises(ValueError, match="pass a reference"):
        lb.check_gradients(narrow, X, precision="bfloat16")


def test_with_a_reference_saved_inputs_are_tried_in_other_layouts():
    wrong = custom(torch.sin, lambda g, x: g * packed(x).cos())
    (failure,) = lb.check_gradients(wrong, X, reference=torch.sin).failures
    assert failure.pattern == "layout"
    assert_gradients(wrong, X, reference=torch.sin, strided=False)
    assert_gradients(torch.nn.functional.dropout, X, reference=torch.nn.functional.dropout)
    assert_gradients(lambda x: x.view(-1).sin(), X, reference=lambda x: x.flatten().sin())


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_saved_inputs_are_tried_in_other_layouts_however_small_the_gradient(scale):
    wrong = custom(lambda x: scale * x.sin(), lambda g, x: scale * g * packed(x).cos())
    (failure,) = lb.check_gradients(wrong, X).failures
    assert failure.pattern == "layout"
    assert_gradients(wrong, X, strided=False)
    assert_gradients(lambda x: scale * x.sin().mean(), X)


def test_the_mean_of_many_elements_does_not_hide_ignored_strides():
    wrong = custom(torch.sin, lambda g, x: g * packed(x).cos())
    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    (failure,) = lb.check_gradients(lambda x: wrong(x).mean(), x).failures
    assert failure.pattern == "layout"


@pytest.mark.parametrize("fn", [torch.sigmoid, torch.tanh, torch.nn.functional.dropout])
@pytest.mark.parametrize("shift", [0, 7, 15])
def test_a_layout_that_only_moves_roundings_or_random_numbers_is_no_failure(fn, shift):
    x = shift + torch.rand(9, 37, generator=torch.Generator().manual_seed(0))
    assert not lb.check_gradients(fn, x).failures
