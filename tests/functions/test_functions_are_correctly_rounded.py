import numpy as np
import pytest
from functions import samples
from hypothesis import given
from hypothesis import strategies as st
from oracles import functions as oracle
from oracles.bits import assert_same_bits
from oracles.grids import NARROW, assert_same, every_value, random_codes

import lastbit as lb
from lastbit._engines.cpu import functions as engine

every_function = pytest.mark.parametrize("name", oracle.NAMES)
wide_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


@every_function
def test_every_input_of_16_bits_or_fewer(name, last_resorts):
    engine._table.cache_clear()
    engine._route.cache_clear()
    for dtype in ("float16", "bfloat16"):
        x = every_value(dtype)
        assert_same_bits(getattr(lb.math, name)(x), oracle.quickly(name, x), x)
    for dtype in NARROW if samples.SCALE > 1 else ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"]:
        x = every_value(dtype)
        assert_same(result := getattr(lb.math, name)(x), oracle.function(name, x), x)
        assert result.dtype == dtype
    assert not last_resorts, "the GPU's kernels count on two words being enough"


@every_function
@wide_dtypes
def test_ordinary_extreme_and_special_arguments(name, dtype):
    x = np.concatenate([samples.mixed(dtype, 150), samples.edges(dtype), samples.near_ties(name, dtype)])
    assert_same(getattr(lb.math, name)(x), oracle.function(name, x), x)


@every_function
def test_a_million_float32_codes(name):
    x = random_codes("float32", 1 << 20)
    assert_same_bits(getattr(lb.math, name)(x), oracle.quickly(name, x), x)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "cos", "sigmoid", "rsqrt"])
def test_the_last_resort_is_for_near_ties_alone(name, last_resorts):
    getattr(lb.math, name)(samples.mixed("float64", 30_000))
    assert not last_resorts
    getattr(lb.math, name)(samples.near_ties(name, "float64"))
    assert last_resorts


@every_function
def test_the_last_resort_is_right_wherever_it_is_asked(name):
    x = np.concatenate([samples.mixed("float64", 8), [5e-324, 1.0, 4.0, 709.0, -745.0]])
    x = x[np.isfinite(oracle.approximate(name, x)) & np.isfinite(x) & (abs(x) < {"erf": 7}.get(name, np.inf))]
    assert_same(engine.last_resort_of(name, [x], x.dtype), oracle.function(name, x), x)


@given(st.sampled_from(oracle.NAMES), st.floats(), st.floats(width=32))
def test_any_argument(name, double, single):
    for x in (np.array([double]), np.array([single], np.float32)):
        assert_same(getattr(lb.math, name)(x), oracle.function(name, x), x)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_powers(dtype):
    rng, count = np.random.default_rng(0), 150 * samples.SCALE
    specials = [0, 0.5, 1, 2, 3, 2.0**60, 1e-310, np.inf, np.nan]
    grid = np.meshgrid(*[np.concatenate([specials, np.negative(specials)])] * 2)
    near_one = 1 + rng.integers(-9, 9, count) * 2.0 ** -rng.choice([7, 10, 23, 52], count)
    with np.errstate(divide="ignore"):
        pairs = [
            (grid[0].ravel(), grid[1].ravel()),
            (rng.random(count) * 4, rng.standard_normal(count) * 5),
            (rng.standard_normal(count) * 4, rng.integers(-70, 70, count)),
            (near_one, rng.uniform(-750, 750, count) / rng.choice([1, 8], count) / np.log(near_one)),
            (random_codes(dtype, count), rng.standard_normal(count)),
        ]
    x, y = (np.concatenate([samples.cast(pair[k], dtype) for pair in pairs]) for k in (0, 1))
    assert_same(lb.math.pow(x, y), oracle.power(x, y, dtype), np.arange(len(x)))


@pytest.mark.parametrize(("dtype", "bits"), [("float64", 54), ("float32", 25), ("float16", 12), ("bfloat16", 9)])
def test_powers_that_are_ties(dtype, bits, last_resorts):
    def odd_roots(n):
        first = int(2 ** ((bits - 1) / n)) + 1 | 1
        return [m for m in range(first, first + 12, 2) if (m**n).bit_length() == bits]

    x, y = samples.cast([(sign * m / 4, n) for n in range(2, 35) for m in odd_roots(n) for sign in (1, -1)], dtype).T
    assert_same(lb.math.pow(x, y), oracle.power(x, y, dtype), x)
    assert not last_resorts, "whole powers tie too often to leave compiled code"
    least = {54: -1075, 25: -150, 12: -25, 9: -134}[bits]
    x, y = samples.cast([*((m * m, 1.5) for m in odd_roots(3)), (4, least / 2), (0.5, -least)], dtype).T
    assert_same(lb.math.pow(x, y), oracle.power(x, y, dtype), x)
    assert last_resorts


def test_a_python_number_keeps_its_precision_and_the_other_arguments_dtype():
    x = samples.cast(np.random.default_rng(0).random(300) * 1e4, "float32")
    assert_same(result := lb.math.pow(x, 0.1), oracle.power(x, np.full(300, 0.1), "float32"))
    assert result.dtype == np.float32 and (result != lb.math.pow(x, np.float32(0.1))).any()
    assert_same(lb.math.pow(1.001, x), oracle.power(np.full(300, 1.001), x, "float32"))
    assert_same(lb.math.pow(1e-310, x / 1e5), oracle.power(np.full(300, 1e-310), x / 1e5, "float32"))
    assert lb.math.pow(2, 0.5) == 2**0.5 and lb.math.pow(np.float16(2), 2).dtype == np.float16


def test_powers_broadcast_and_mix_dtypes():
    x, y = np.float16([[0.3], [7]]), samples.cast([1.5, -2, 0.1], "bfloat16")
    assert_same(result := lb.math.pow(x, y), oracle.power(*np.broadcast_arrays(x, y), "float32"))
    assert (result.shape, result.dtype) == ((2, 3), np.float32)
    whole = np.array([3, 2**30 + 1, -5])
    assert_same(
        lb.math.pow(np.float32(-1.0000001), whole), oracle.power(np.float32([-1.0000001] * 3), whole, "float32")
    )


def test_layouts_and_threads_change_nothing(monkeypatch):
    x = samples.cast(np.random.default_rng(0).standard_normal((700, 401)) * 1e7, "float32")
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "1")
    for source in (x, x.astype(float), x.astype("bfloat16")):
        expected = lb.math.sin(source)
        with monkeypatch.context() as patch:
            patch.setenv("LASTBIT_NUM_THREADS", "3")
            assert_same_bits(lb.math.sin(source), expected)
        assert_same_bits(lb.math.sin(source.T[::-2]), expected.T[::-2])
        assert_same_bits(lb.math.sin(np.broadcast_to(source[0, 0], (2, 3))), np.full((2, 3), expected[0, 0]))
        for length in range(35):
            assert_same_bits(lb.math.sin(source[1, :length]), expected[1, :length])
    assert_same_bits(lb.math.sin(x.astype(">f4")), lb.math.sin(x))
    assert type(lb.math.sin(x[0, 0])) is np.float32


def test_integers_and_booleans_give_float64():
    for x in (np.array([0, 1, 2**53, -7]), np.int8([3, -128]), np.array([True, False])):
        assert_same(result := lb.math.sin(x), oracle.function("sin", x, "float64"))
        assert result.dtype == np.float64


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lb.math.exp([1j]), TypeError, "exp does not take complex"),
        (lambda: lb.math.log(["a"]), TypeError, "log takes floats and integers"),
        (lambda: lb.math.sin([2**53 + 1]), ValueError, r"sin takes integers of up to 2\*\*53"),
        (lambda: lb.math.pow([2.0], 2**53 + 1), ValueError, r"pow takes integers of up to 2\*\*53"),
        (lambda: lb.math.pow(np.ones(2), np.ones(3)), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: lb.softmax(np.ones(2), 1), ValueError, "axis 1 is out of bounds"),
        (lambda: lb.logsumexp(np.ones((2, 2)), (0, -2)), ValueError, "names an axis twice"),
        (lambda: lb.log_softmax([1j]), TypeError, "log_softmax does not take complex"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
