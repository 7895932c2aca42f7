import dataclasses
import warnings
from decimal import Decimal
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import NARROW, every_value, grid, step_at

import lastbit as lb
from lastbit._frameworks import framework_of
from lastbit.testing import assert_close


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e8m0fnu", *NARROW])
def test_distance_counts_grid_points(dtype):
    with np.errstate(invalid="ignore"):
        wide = every_value(dtype).astype(float)
    points = np.unique(wide[np.isfinite(wide)]).astype(dtype)
    order = np.random.default_rng(0).permutation(len(points))
    assert (lb.ulp_distance(points, points[order]) == np.abs(order - np.arange(len(points)))).all()


def test_special_values_and_huge_distances():
    top = np.finfo(np.float32).max
    a, b = np.float32([0, np.nan, np.inf, top, np.nan, np.inf]), np.float32([-0.0, -np.nan, np.inf, np.inf, 1, -np.inf])
    assert lb.ulp_distance(a, b).tolist() == [0, 0, 0, np.inf, np.inf, np.inf]
    assert not lb.compare(top, np.float32(np.inf), max_ulps=1)
    assert not lb.compare(top, np.float32(np.inf), rtol=10)
    steps = 2 * int(np.float64(1e308).view(np.int64))
    assert lb.compare(1e308, -1e308).max_ulps == steps <= int(lb.ulp_distance(1e308, -1e308))
    assert lb.ulp_distance([2**63 - 1, -5], [2**63 - 2, 5]).tolist() == [1, 10]
    assert not lb.compare([2**63 - 1], [2**63 - 2])
    assert not lb.compare([2**63 - 1], [2**63 - 2], atol=0)


def test_mixed_dtypes_are_measured_in_the_narrower():
    assert lb.ulp_distance(np.float32(0.1), 0.1) == 0
    assert lb.ulp_distance(np.float32(1 + 2**-7), np.array(1, "bfloat16")) == 1
    assert lb.ulp_distance([100.0, np.nan, 6.5], np.array([6, 0, 6], "float4_e2m1fn")).tolist() == [np.inf, np.inf, 0]
    assert lb.ulp_distance([1000.0], np.array([np.nan], "float8_e4m3fn")) == np.inf


@given(st.floats(-3e38, 3e38), st.integers(-3, 3))
def test_fractional_error_matches_fractions(exact, shift):
    actual = np.float32(exact * (1 + shift * 1e-7))
    expected = abs(Fraction(float(actual)) - Fraction(exact)) / step_at(abs(Fraction(exact)), grid("float32"))
    assert lb.ulp_error(actual, exact) == lb.ulp_error(actual, Fraction(exact)) == float(expected)


def test_error_against_references_wider_than_float64():
    assert lb.ulp_error([1 / 3, 0.1], [Fraction(1, 3), Decimal("0.1")]).tolist() == [1 / 3, 0.4]
    assert lb.ulp_error(2.0**53, 2**53 + 1) == 0.5
    actual = np.float16([np.inf, np.inf, np.nan, np.nan, 1])
    assert lb.ulp_error(actual, [65520, 65519, np.nan, 1, np.inf]).tolist() == [0, np.inf, 0, np.inf, np.inf]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-6), ("float32", 1e-6), ("float16", 1e-3), ("bfloat16", 1e-2)]
)
def test_the_looser_dtype_sets_the_default(dtype, tolerance):
    x = np.array([0, 100], dtype)
    assert lb.compare(x, np.array([0.9 * tolerance, 100 * (1 + 0.9 * tolerance)]))
    assert lb.compare(x, np.array([1.1 * tolerance, 100 * (1 + 1.1 * tolerance)])).count == 2


def test_narrow_formats_default_to_one_ulp():
    assert lb.compare(np.array([1, 1], "float8_e4m3fn"), [1.125, 1.25]).count == 1


def test_explicit_tolerances():
    a, b = [1000.0], [np.nextafter(1000, 2000)]
    assert not lb.compare(a, b, max_ulps=0)
    assert not lb.compare(a, b, atol=0)
    assert lb.compare(a, b, max_ulps=1)
    assert not lb.compare(a, [1000.0001], atol=1e-5)
    assert not lb.compare([0.0], [1e-30], rtol=1e-3)
    assert lb.compare([0.0, *a], [1e-30, *b], max_ulps=1, atol=1e-20)
    assert lb.compare([np.nan, 1j], [np.nan, 1j], atol=0)
    with pytest.raises(ValueError, match="zero or more"):
        lb.compare(a, b, atol=-1)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((2, 3)), np.ones((3, 2)), r"shapes differ: \(2, 3\) against \(3, 2\)"),
        (np.ones(1), 1.0, "shapes differ"),
        ({"a": {"b": 1}}, {"a": {"c": 1}}, r"keys differ at \['a'\]: only the first has 'b'"),
        ([np.ones(1)], [np.ones(1)] * 2, "lengths differ"),
        ({"a": None}, {"a": 0.0}, "kinds differ"),
        ({"a": "x"}, {"a": "y"}, "values differ"),
    ],
)
def test_forms_must_match_exactly(a, b, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(a, b)
    with pytest.raises(ValueError, match=message):
        lb.ulp_distance(a, b)


def test_a_failure_names_the_worst_element_across_frameworks(framework):
    expected = np.ones((300, 300), "bfloat16")
    actual = expected.copy()
    actual[0, 1], actual[250, 7], actual[299, 0] = 1.0078125, 2, 1.5
    mine, theirs = {"layer": [1.0, framework.from_numpy(actual)]}, {"layer": (1.0, expected)}
    with pytest.raises(AssertionError) as failure:
        assert_close(mine, theirs)
    assert str(failure.value).splitlines() == [
        "2 of 90001 elements differ by more than rtol=0.01, atol=0.01",
        "worst: ['layer'][1] index (250, 7): actual 2.0, expected 1.0, 128 ULPs of bfloat16",
        "spread in ULPs: 89998 at 0, 1 at 1, 2 at 17-256",
        "first to differ: ['layer'][1]",
        "largest relative L2 error: ['layer'][1] (3.73e-03)",
        "leaf          dtype      rel. L2    cosine  max ULPs  outside tolerance",
        "['layer'][0]  float64          0  1.000000         0             0 of 1",
        "['layer'][1]  bfloat16  3.73e-03  0.999993       128         2 of 90000",
    ]
    distances = lb.ulp_distance(mine, theirs)["layer"][1]
    assert framework_of(distances) is framework
    assert framework.to_numpy(distances)[250, 7] == 128


@dataclasses.dataclass
class Layer:
    weight: object
    activation: object = np.tanh


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    layer: object
    label: str = dataclasses.field(default="a", metadata={"static": True})


def test_dataclasses_and_registered_trees_are_compared_inside(framework):
    one, other = (framework.from_numpy(np.float32([1, x])) for x in (1, 1 + 2**-10))
    assert lb.compare(State(Layer(one)), State(Layer(one))).size == 2
    assert lb.compare(Layer(one), {"weight": one, "activation": np.tanh})
    assert "worst: .layer.weight index (1,)" in str(lb.compare(State(Layer(one)), State(Layer(other))))
    assert framework.to_numpy(lb.ulp_distance(State(Layer(one)), State(Layer(other))).layer.weight)[1] == 2**13
    assert "static fields differ" in lb.compare(State(one), State(one, "b")).mismatches[0]
    assert "values differ at .activation" in lb.compare(Layer(one), Layer(one, np.sin)).mismatches[0]
    assert "kinds differ" in lb.compare(Layer(one), one).mismatches[0]
    assert "cannot look inside the object at .weight" in lb.compare(Layer(object()), Layer(object())).mismatches[0]
    assert not lb.compare(Layer(one), (one, np.tanh))
    with pytest.raises(TypeError, match="cannot look inside a generator"):
        lb.compare(*[(x for x in [one])] * 2)


def test_a_link_back_to_the_parent_is_followed_once():
    a, b = Layer(1.0), Layer(1.0)
    a.activation, b.activation = a, b
    assert lb.compare(a, b).size == 1


@pytest.mark.parametrize("tolerance", [{}, {"max_ulps": 0}, {"max_ulps": 1e6}, {"rtol": 1.0}])
def test_an_overflow_is_a_difference(tolerance):
    assert not lb.compare(np.float32([1e5]), np.float16([np.inf]), **tolerance)
    assert not lb.compare(np.float16([-np.inf]), np.array([-(10**5)]), **tolerance)
    assert lb.compare(np.float32([np.inf, np.nan]), np.float16([np.inf, np.nan]), **tolerance)


SOFTMAX = np.full(4096, 2**-12, "bfloat16")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (0 * SOFTMAX, SOFTMAX),
        (np.array([0.5, 0, 0, 0], "bfloat16"), np.array([0.5, 0.009, 0.009, 0.009], "bfloat16")),
        (np.float16([0, 0, 0, 0, 0]), np.float16([0, 0, 0, 0, 1e-4])),
        ({"loss": 2.0, "grad": np.float32([-3e-7])}, {"loss": 2.0, "grad": np.float32([3e-7])}),
        ([0.0, -np.inf], [1e-9, -np.inf]),
        (np.r_[np.zeros(70_000), 1.0], np.r_[np.full(70_000, 1e-9), 1.0]),
        ([0j], [1e-200j]),
    ],
)
def test_small_values_do_not_hide_under_the_default(actual, expected):
    assert not lb.compare(actual, expected)
    with pytest.raises(AssertionError, match="differ by more than"):
        assert_close(actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 1e-3), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("median", [1e3, 1, 0.25, 0.2, 0.01, 1e-3])
def test_the_default_atol_follows_the_median_below_a_quarter(dtype, tolerance, median):
    expected = np.array([0, 0, 0, 0, median / 50, median, 50 * median])
    least, most = (tolerance, tolerance) if median >= 0.25 else (2 * median * tolerance, 4 * median * tolerance)
    actual = expected.astype(dtype)
    actual[:2] = 0.95 * least, 1.05 * most
    report = lb.compare(actual, expected)
    assert (report.count, report.worst.index) == (1, (1,))


def test_the_default_passes_rounding_at_any_scale():
    rng = np.random.default_rng(0)
    tiny = rng.standard_normal(1000) * 1e-6
    assert_close(tiny.astype(np.float16), tiny)
    for dtype in (np.float32, np.float64):
        q = np.linalg.qr(rng.standard_normal((16, 16)))[0].astype(dtype)
        assert_close(np.eye(16, dtype=dtype), q.T @ q)  # most expected values are what rounding left of a zero


@pytest.mark.parametrize(
    ("both", "words"),
    [(np.full(3, np.nan), "all NaN"), (None, "neither side holds an array"), ({}, "neither side holds an array")],
)
def test_a_comparison_of_nothing_is_no_pass(both, words):
    with pytest.raises(AssertionError, match=words):
        assert_close(both, both)
    report = lb.compare(both, both)
    assert report and words in str(report)


def test_other_passes_are_silent():
    with warnings.catch_warnings(action="error"):
        assert_close(0 * SOFTMAX, SOFTMAX, atol=0.01)
        assert_close(SOFTMAX, 0 * SOFTMAX)
        assert_close([1.0, np.nan], [1.0, np.nan])
        assert_close(np.empty(0), np.empty(0))
        assert_close({"a": 1.0, "b": None}, {"a": 1.0, "b": None})
    assert lb.compare({"a": 1.0, "b": None}, {"a": 1.0, "b": None}).notes == ["both sides are None at ['b']"]


def test_each_distance_falls_in_its_bin():
    steps = [0, 0, *(2**k + offset for k in range(1, 62) for offset in (-1, 0, 1))]
    report = lb.compare(np.zeros(len(steps), np.int64), np.int64(steps))
    spans = {"0": (0, 0), "1": (1, 1), "2": (2, 2), "3-4": (3, 4), "5-16": (5, 16), "17-256": (17, 256)}
    spans |= {"257-65536": (257, 65536), "65537+": (65537, 2**63), "inf": (1, 0)}
    assert report.histogram == {name: sum(low <= n <= high for n in steps) for name, (low, high) in spans.items()}
    assert (report.size, report.max_ulps) == (len(steps), 2**61 + 1)
