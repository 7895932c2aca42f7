import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import lastbit as lb

BFLOAT16 = ml_dtypes.bfloat16
A, B = (np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate([(70, 9), (9, 70)]))


def spoiled(change, index=...):
    def kernel(a, b):
        y = a @ b
        y[index] = change(y[index])
        return y

    return lb.check_outputs(kernel, (A, B), reference=np.matmul)


@pytest.mark.parametrize(
    ("change", "index", "pattern", "words"),
    [
        (np.zeros_like, ..., "zeros", "all zeros"),
        (np.zeros_like, np.s_[64:], "zero_tail", "rows 64 to 69 (past the last whole tile of 64)"),
        (np.zeros_like, np.s_[:, 15::16], "tile_edges", "zero only in columns that are 15 modulo 16"),
        (lambda y: y + 1, np.s_[32:48, 16:32], "slices", "rows 32 to 47 and columns 16 to 31"),
        (lambda y: y + 1, np.s_[:, [3, 20, 24]], "slices", "columns 3, 20, 24"),
        (lambda y: y * np.float32(1.0003), ..., "factor", "1.0003 times"),
        (lambda y: y * np.linspace(2, 3, 70)[:, None], ..., "row_factors", "from 2 to 3"),
        (np.negative, ..., "sign", "sign"),
        (lambda y: y - np.float32(0.25), ..., "bias", "too low by 0.25"),
        (lambda y: y + 1e-4, (5, 6), "isolated", "one element"),
        (lambda y: np.nan, np.s_[7], "nan", "only in row 7"),
        (np.transpose, ..., "permuted", "swapped"),
        (lambda y: y[::-1], ..., "permuted", "wrong places"),
        (np.tril, ..., "triangle", "above the diagonal"),
        (lambda y: np.pad(y[1:-1, 1:-1], 1, "edge"), ..., "edges", "outermost"),
        (lambda y: y.astype(np.float16), ..., "noise", "spread throughout"),
    ],
)
def test_patterns(change, index, pattern, words):
    report = spoiled(change, index)
    assert (report.verdict, report.failures[0].pattern) == ("fail", pattern), report
    assert words in str(report)


def test_the_worst_element_has_its_exact_value():
    (row,) = spoiled(lambda y: y + 1e-3, (5, 6)).outputs
    exact = sum(Fraction(float(a)) * Fraction(float(b)) for a, b in zip(A[5], B[:, 6], strict=True))
    assert (row.index, row.beyond, row.size) == ((5, 6), 1, 4900)
    assert row.expected == pytest.approx(float(exact), rel=1e-14) and row.actual == pytest.approx(
        exact + 1e-3, abs=1e-5
    )
    assert 1e-8 < row.allowance < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_what_a_pass_says_it_would_see_is_seen(dtype):
    inputs = A.astype(dtype), B.astype(dtype)

    def check(factors):
        return lb.check_outputs(
            lambda a, b: (np.float64(a) @ np.float64(b) * factors).astype(dtype), inputs, reference=np.matmul
        )

    (row,) = check(1).outputs
    assert row.verdict == "pass" and row.resolution < 8 * ml_dtypes.finfo(dtype).eps
    assert check(1 + 1.1 * row.resolution).verdict == check(1 - 1.1 * row.resolution).verdict == "fail"
    one_element = [1 + row.element_resolution * np.eye(1, 4900, place).reshape(70, 70) for place in range(0, 4900, 499)]
    assert sum(check(factors).verdict == "fail" for factors in one_element) >= 3  # it is a median


def test_a_factor_far_below_a_rounding_is_seen_in_a_kernel_that_rounds_once():
    x = np.random.default_rng(0).standard_normal((64, 512)).astype(BFLOAT16)

    def standardize(x, ddof=0):
        y = x.astype(np.float32)
        return (y / y.std(1, keepdims=True, ddof=ddof)).astype(x.dtype)

    assert lb.check_outputs(standardize, x, reference=standardize).verdict == "pass"
    report = lb.check_outputs(lambda x: standardize(x, 1), x, reference=standardize)
    assert report.verdict == "fail" and "0.999" in str(report)


def test_sums_of_equal_terms_and_scattered_sums_may_run_in_order():
    x = np.full((3, 4096), 0.1, np.float32)
    assert lb.check_outputs(lambda x: x.cumsum(1)[:, -1], x, reference=lambda x: x.sum(1)).verdict == "pass"
    assert lb.check_outputs(lambda x: x[:, 1:].sum(1), x, reference=lambda x: x.sum(1)).verdict == "fail"

    def scatter(x):
        return x.new_zeros(1, 70).index_add(0, torch.zeros(70, dtype=torch.long), x)

    assert lb.check_outputs(lambda x: scatter(x.flip(0)), torch.tensor(A @ B), reference=scatter).verdict == "pass"


def test_stochastic_rounding_passes_and_truncation_is_imprecise():
    options = {"reference": np.copy, "precision": "bfloat16"}
    assert lb.check_outputs(lambda x: lb.stochastic_cast(x, "bfloat16", 0), A, **options).verdict == "pass"
    report = lb.check_outputs(lambda x: (x.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16), A, **options)
    assert (report.verdict, report.outputs[0].pattern) == ("imprecise", "truncated")


def test_a_reference_that_loses_precision_as_the_kernel_does_makes_it_imprecise():
    report = lb.check_outputs(np.cumsum, np.ones(1000, BFLOAT16), reference=np.cumsum)
    assert report.verdict == "imprecise" and report.outputs[0].actual == 256


def test_zeros_do_not_pass_where_rounding_explains_anything():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    assert not lb.check_outputs(lambda x: x[:, 0] * 0, (B + 30).astype(BFLOAT16), reference=variance)


def test_nested_outputs_pair_by_name_and_each_gets_a_row():
    def kernel(batch, scale):
        return {"sum": batch["x"].sum(1) * scale, "sign": batch["x"] >= 0.5, "name": "a", "top": batch["x"].argmax(1)}

    def reference(batch, scale):
        return {"top": batch["x"].argmax(1), "sign": batch["x"] > 0, "sum": scale * batch["x"].sum(1)}

    report = lb.check_outputs(kernel, ({"x": A}, 0.3), reference=reference)
    assert [(row.name, row.verdict) for row in report.outputs] == [
        ("output['sum']", "pass"),
        ("output['sign']", "fail"),
        ("output['top']", "pass"),
    ]
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_large_integers_are_compared_exactly():
    x = np.array([2**62, 5])
    assert lb.check_outputs(lambda x: x + x // 2, x, reference=lambda x: x // 2 + x).verdict == "pass"
    assert lb.check_outputs(lambda x: x + (x > 9), x, reference=lambda x: x).verdict == "fail"


def test_kernels_and_references_may_work_in_place():
    def double(x, y):
        y[...] = 2 * x

    x, y = torch.ones(5), torch.zeros(5)
    for reference in (double, lambda x, y: x + x):
        report = lb.check_outputs(double, (x, y), reference=reference)
        assert report.verdict == "pass" and report.outputs[0].name == "y"
        assert lb.check_outputs(lambda x, y: double(x[1:], y[1:]), (x, y), reference=reference).verdict == "fail"
    assert lb.check_outputs(lambda x, y: None, (x, y), reference=double).verdict == "fail"
    with pytest.raises(ValueError, match="returns no array and changes none"):
        lb.check_outputs(lambda x, y: None, (x, y), reference=torch.add)
    assert lb.check_outputs(lambda x, y: 2 * x, (x, y), reference=double).verdict == "pass"
    assert "fn overwrites x" in str(lb.check_outputs(lambda x: x.mul_(2), x, reference=lambda x: 2 * x))
    assert x.tolist() == [1] * 5 and not y.any()
    v = tf.Variable([1.0, 2.0])
    assert lb.check_outputs(lambda v: v.assign_add(v), v, reference=lambda v: v.assign(2 * v)).verdict == "pass"
    assert v.numpy().tolist() == [1, 2]


def test_a_kernel_that_ignores_strides_fails():
    x = torch.tensor(A)[::2, 1:]
    assert lb.check_outputs(lambda x: x.as_strided(x.shape, (8, 1)).exp(), x, reference=torch.exp).verdict == "fail"


@pytest.mark.filterwarnings("ignore::RuntimeWarning:.*test_reports", "ignore:invalid value encountered in sqrt")
def test_special_values_must_match():
    x = np.float16([np.nan, np.inf, -np.inf, 0, 300, 1e-4, 2])
    report = lb.check_outputs(lambda x: x * x, x, reference=np.square)
    assert report.verdict == "pass" and "1 of 7 elements are NaN in both" in str(report)
    for kernel in (lambda x: np.where(np.isnan(x), 0, x * x), lambda x: x * abs(x)):
        assert lb.check_outputs(kernel, x, reference=np.square).verdict == "fail"
    assert lb.check_outputs(np.sqrt, -abs(A), reference=np.sqrt).verdict == "inconclusive"


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_scalars_complex_numbers_and_extreme_scales(scale):
    z = (np.float64(A[:, 0]) + 1j * A[:, 1]) * scale
    assert lb.check_outputs(lambda z: np.fft.fft(z[::-1].conj())[0].conj(), z, reference=np.sum).verdict == "pass"
    assert lb.check_outputs(lambda z: z.sum().conj(), z, reference=np.sum).verdict == "fail"
    assert lb.check_outputs(lambda x: x / 3, scale, reference=lambda x: x * (1 / 3)).verdict == "pass"


def test_empty_and_misshapen_outputs():
    assert lb.check_outputs(np.exp, np.zeros((0, 3)), reference=np.exp).verdict == "inconclusive"
    report = lb.check_outputs(lambda x: x.sum(0), A, reference=lambda x: x.sum(0, keepdims=True))
    assert report.failures[0].pattern == "shape" and "(1, 9)" in str(report)


def test_arrays_out_of_reach_are_named():
    def kernel(x):
        return x, torch.distributions.Normal(x, 1.0)

    with pytest.raises(AssertionError, match=r"Not checked: output\[1\]\.scale"):
        lb.testing.assert_outputs(kernel, torch.ones(3), reference=kernel)


def test_the_assertion_raises_on_all_but_a_pass():
    lb.testing.assert_outputs(np.matmul, (A, B), reference=np.matmul)
    with pytest.raises(AssertionError, match="all zeros"):
        lb.testing.assert_outputs(np.zeros_like, A, reference=np.exp, strict=False)
    for verdict, x in (("imprecise", np.ones(400, BFLOAT16)), ("inconclusive", np.zeros(9))):
        with pytest.raises(AssertionError, match=verdict):
            lb.testing.assert_outputs(np.cumsum, x, reference=np.cumsum)
        with pytest.warns(RuntimeWarning, match=verdict) as caught:
            lb.testing.assert_outputs(np.cumsum, x, reference=np.cumsum, strict=False)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"reference": A}, TypeError, "use lastbit.compare"),
        ({"fn": None}, TypeError, "fn must be a function"),
        ({"seed": -1}, ValueError, "seed"),
        ({"precision": "int8"}, ValueError, "precision must be one of float64"),
        ({"reference": lambda x: (x, x)}, ValueError, r"fn gives output, but the reference gives output\[0\]"),
        ({"fn": lambda x: None, "reference": lambda x: "text"}, ValueError, "nothing to compare"),
        ({"reference": lambda x, y: x}, TypeError, "must take the arguments that fn takes"),
        ({"inputs": (torch.ones(1), tf.ones(1))}, TypeError, "mix arrays"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        lb.check_outputs(**{"fn": np.exp, "inputs": A, "reference": np.exp} | options)
