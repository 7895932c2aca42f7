import tracemalloc

import autograd.numpy as anp
import numpy as np
import pytest
import torch
from gradients.corpus import custom, locked, set_at, spoiled
from hypothesis import given, settings
from hypothesis import strategies as st

import lastbit as lb
from lastbit.testing import assert_gradients

X = torch.randn(30, generator=torch.Generator().manual_seed(0))
DTYPES = st.sampled_from(["float64", "float32", "bfloat16"])
STEPS = [torch.sin, torch.tanh, torch.relu, torch.abs, torch.square, lambda x: x.softmax(0), lambda x: x.cumsum(0)]
STEPS += [lambda x: x.sort().values, lambda x: x - x.mean(), lambda x: x * 7 + 3, lambda x: x.clamp(-1, 1)]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), DTYPES, st.booleans(), st.integers(0, 999))
def test_no_chain_of_built_in_functions_fails(steps, dtype, lock, seed):
    def fn(x):
        for step in steps:
            x = step(x)
        return x

    x = torch.randn(12, generator=torch.Generator().manual_seed(seed)).to(getattr(torch, dtype))
    report = lb.check_gradients(locked(fn, dtype) if lock else fn, x, seed=seed)
    assert report.verdict != "fail", report


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_an_error_of_twice_the_stated_resolution_does_not_pass(dtype):
    x = X.to(getattr(torch, dtype))
    (row,) = lb.check_gradients(locked(torch.sin, dtype), x).inputs
    assert row.resolution < {"float64": 1e-6, "float32": 1e-3, "bfloat16": 0.15}[dtype]
    scaled = spoiled(torch.sin, lambda g, x: g * (1 + 2 * row.resolution))
    dented = spoiled(torch.sin, set_at(int(x.abs().argmin()), lambda g: g * (1 + 2 * row.element_resolution)))
    assert not lb.check_gradients(locked(scaled, dtype), x)
    assert not lb.check_gradients(locked(dented, dtype), x)


def test_a_right_formula_that_loses_its_digits_is_imprecise():
    report = lb.check_gradients(torch.tanh, torch.tensor([4.0], dtype=torch.bfloat16))
    assert report.verdict == "imprecise"
    assert "right in float64" in str(report) and "it is 0," in str(report)


def test_a_fault_in_one_dtype_s_path_fails_in_that_dtype_only():
    fn = spoiled(torch.sin, lambda g, x: -g if x.dtype == torch.bfloat16 else g)
    assert lb.check_gradients(fn, X.bfloat16()).verdict == "fail"
    assert lb.check_gradients(fn, X)
    assert lb.check_gradients(spoiled(torch.sin, lambda g, x: -g if x.dtype == torch.float64 else g), X)


def test_a_zero_gradient_among_200_000_elements_fails_in_linear_memory():
    x = np.random.default_rng(0).standard_normal(200_000).astype(np.float32)
    tracemalloc.start()
    report = lb.check_gradients(np.tanh, x, grad=lambda u, x: 0 * u)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.failures[0].pattern == "zero"
    assert peak < 800 * x.size


def test_a_module_s_parameters_are_checked_and_its_state_is_left_alone():
    class Faulty(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias.detach()

    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2), Faulty(4, 2))
    model[0].bias.requires_grad_(False)
    x = X.view(6, 5).clone().requires_grad_()
    x.grad = torch.ones_like(x)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    report = lb.check_gradients(model, x)
    assert [(row.name, row.verdict) for row in report.inputs] == [
        *((name, "pass") for name in ("input", "fn.0.weight", "fn.1.weight", "fn.1.bias", "fn.3.weight")),
        ("fn.3.bias", "fail"),
    ]
    assert lb.check_gradients(lambda m, x: m(x).sum(), (model, x)).failures[0].input == "m.3.bias"
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(p.grad is None for p in model.parameters()) and x.grad.eq(1).all() and torch.equal(x.flatten(), X)


def test_tensors_that_require_no_gradient_are_held_if_others_do():
    fn = custom(torch.mul, lambda g, x, target: (g * target, None))
    report = lb.check_gradients(fn, (X.clone().requires_grad_(), X))
    assert report and "held constant" in str(report)
    assert lb.check_gradients(fn, (X, X)).verdict == "fail"


def test_inputs_keep_their_strides():
    fn = spoiled(torch.sin, lambda g, x: g if x.is_contiguous() else -g)
    assert lb.check_gradients(fn, X.view(5, 6), strided=False)
    assert lb.check_gradients(fn, X.view(5, 6).T, strided=False).verdict == "fail"


def test_writing_to_an_input_is_reported_and_does_no_harm():
    x, array = X.clone(), X.numpy().copy()
    report = lb.check_gradients(torch.relu_, x)
    assert report.verdict == "inconclusive" and "overwrites" in str(report)
    report = lb.check_gradients(lambda x: np.multiply(x, 2, out=x), array, grad=lambda u, x: 2 * u)
    assert report.failures[0].pattern == "overwrites"
    assert torch.equal(x, X) and np.array_equal(array, X.numpy())


def test_a_generator_of_the_function_s_own_is_reported():
    rng = np.random.default_rng(0)
    report = lb.check_gradients(lambda x: x * rng.random(x.shape), X.numpy())
    assert report.verdict == "inconclusive" and "non-deterministic" in str(report)


def test_the_seed_alone_decides_the_report():
    reports = [lb.check_gradients(locked(torch.sin, "float32"), X, seed=seed) for seed in (1, 1, 2)]
    assert reports[0] == reports[1] != reports[2]


def test_odd_inputs_work():
    frozen = np.broadcast_to(np.float32(0.5), (2, 3))
    assert lb.check_gradients(lambda x, empty: (anp.sin(x), empty * 2), (frozen, np.empty((0, 2))))
    assert lb.check_gradients(lambda x, y: x * anp.sum(y), (2.0, [1.0, 3]))
    assert lb.check_gradients(anp.sin, X.numpy().astype(">f4"))
    assert lb.check_gradients(lambda x: x[x > 0], X)
    assert lb.check_gradients(torch.log, -X.abs()).verdict == "inconclusive"
    with torch.no_grad():
        assert lb.check_gradients(torch.sin, X)


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "words"),
    [
        (X, X, {}, "fn must be a function"),
        (torch.sin, torch.arange(3), {}, "nothing to differentiate"),
        (torch.argmax, X, {}, "no floating-point array"),
        (torch.sin, X, {"order": 3}, "order must be 1 or 2"),
        (torch.sin, X, {"seed": -1}, "seed must be"),
        (torch.sin, X, {"forward": True, "grad": torch.mul}, "reverse mode only"),
        (torch.add, (X, X), {"grad": lambda u, x, y: u}, "for each of the 2 inputs"),
        (anp.sin, X.numpy(), {"compile": True}, "NumPy has no compiler"),
        (lambda x: np.asarray(x, float), X.numpy(), {}, "pass grad="),
    ],
)
def test_bad_arguments_are_explained(fn, inputs, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        lb.check_gradients(fn, inputs, **options)


def test_assert_gradients_raises_on_all_but_a_pass():
    assert_gradients(torch.sin, X)
    with pytest.raises(AssertionError, match="sign is wrong"):
        assert_gradients(torch.sin, X, grad=lambda u, x: -u * x.cos(), strict=False)
    saturated = torch.tensor([4.0], dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="imprecise"):
        assert_gradients(torch.tanh, saturated, strict=False)
    with pytest.raises(AssertionError, match="imprecise"):
        assert_gradients(torch.tanh, saturated)


def test_atol_alone_decides_when_it_is_given():
    def grad(u, x):
        return u * (x.cos() + 1e-3 * (torch.arange(30) == 7))

    assert_gradients(torch.sin, X, grad=grad, atol=1.1e-3)
    with pytest.raises(AssertionError, match=r"output\[7\] / d inputs\[0\]\[7\]"):
        assert_gradients(torch.sin, X, grad=grad, atol=0.9e-3)
    with pytest.raises(AssertionError, match="atol is 1e-05"):
        assert_gradients(torch.sin, X.bfloat16(), atol=1e-5)
    with pytest.raises(ValueError, match="the limit is"):
        assert_gradients(torch.sin, torch.ones(4000), atol=1e-3)


def test_numerical_gradient_says_where_there_is_none():
    gradient, error = lb.numerical_gradient(lambda x: np.sqrt(x).sum(), np.array([0.0, 1e-20, 4.0]))
    assert np.isnan(gradient[0]) and error[0] == np.inf
    assert gradient[2] == pytest.approx(0.25, abs=1e-9)
    assert abs(gradient[1] - 5e9) < 3 * error[1]
    with pytest.raises(ValueError, match="use check_gradients"):
        lb.numerical_gradient(np.sin, np.ones(200_000))
