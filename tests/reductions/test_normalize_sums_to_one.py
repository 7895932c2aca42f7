import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import WIDE, assert_same, grid, values
from oracles.reductions import reduced, shares_of

import lastbit as lb


def check(x, dtype=None):
    result = lb.normalize(x, dtype=dtype)
    assert result.dtype == (dtype or x.dtype)
    assert (reduced("sum", result, result.dtype.name, -1) == 1).all()
    for row, shares in zip(x, result, strict=True):
        assert values(shares) == shares_of(row, result.dtype.name)


@pytest.mark.parametrize("dtype", WIDE)
def test_random_and_constant_vectors(dtype):
    rng = np.random.default_rng(0)
    for length in (1, 3, 10, 49):
        x = rng.random((40, length)) ** rng.integers(1, 9, (40, 1)) + 1e-4
        x[0], x[1:9, 1::2] = 0.3, 0
        check(x.astype(dtype))
    check(np.ones((1, 1003), dtype))


@given(st.lists(st.floats(0, allow_infinity=False), min_size=1, max_size=12).filter(any))
def test_the_whole_range_of_float64(xs):
    check(np.array([xs]))


def test_axis_and_layout_change_nothing():
    x = np.random.default_rng(1).random((50, 7, 3)).astype(np.float32)
    assert_same(lb.normalize(x.astype(">f4").T, 1).T, np.moveaxis(lb.normalize(np.moveaxis(x, 1, -1).copy()), -1, 1))


@pytest.mark.parametrize("dtype", WIDE[:3])
def test_an_inner_axis_of_any_length(dtype):
    x = np.random.default_rng(1).random((2, 77, 13)).astype(dtype)
    assert_same(lb.normalize(x, 1), lb.normalize(x.swapaxes(1, 2).copy()).swapaxes(1, 2))


def test_vectors_with_no_answer_are_nan():
    for dtype in WIDE[:2]:
        result = lb.normalize(
            np.array([[1, -0.3], [0, 0], [np.inf, 1], [np.nan, 1], [-1, -2], [1, 3], [-0.0, 3]], dtype)
        )
        assert_same(result, np.array([[np.nan] * 2] * 5 + [[0.25, 0.75], [-0.0, 1]]))


def test_counts_give_float64():
    assert lb.normalize([1, 0, 3]).tolist() == [0.25, 0, 0.75]
    assert lb.normalize(np.empty((2, 0))).shape == (2, 0)


@pytest.mark.parametrize("dtype", WIDE)
def test_tails_and_extreme_sums_stay_in_compiled_code(dtype, monkeypatch):
    monkeypatch.setattr("lastbit._engines.cpu.normalize._finish_exactly", lambda *_: pytest.fail("went to Python"))
    rng, on = np.random.default_rng(0), grid(dtype)
    tiny, usual = 2.0 ** (on.min_exponent - on.digits + 1), rng.random((20, 9)) + 0.01
    tails = np.exp(rng.random((4, 300)) * np.log(tiny))
    tails[:, 7] = 1
    peak, one_tiny = usual * tiny * 1e3, usual.copy()
    peak[:, 2], one_tiny[:, 4] = 1, tiny
    for x in (tails, peak, one_tiny, usual * tiny * 999, usual * (float(on.highest) / 2), rng.integers(1, 5, (30, 6))):
        check(x.astype(dtype))
    check(lb.normalize(usual.astype(dtype)))


def test_many_moves():
    """float16's quotients of a long row are subnormal, so their errors add up."""
    rng = np.random.default_rng(0)
    check(np.round(rng.random((1, 60000)) * 0.1 + 1, 2).astype(np.float16))
    check(rng.integers(0, 3, (30, 500)).astype("bfloat16"))


def test_rows_that_the_kernels_leave_in_doubt():
    """The first quotient is within 2**-106 of a tie. In the second row, the nearest floats miss 1 by under 2**-100."""
    check(np.array([[0.5, 0.5 - 2.0**-53], [1, 2.0**-1074]]))
    chain = [2.0**-25 * (1 - 2.0**-20) * 2.0 ** (-20 * k) for k in range(4)]
    for last in (2.0**-106, 2.0**-105, 2.0**-104):
        check(np.array([[1 - 2.0**-24 + 2.0**-25, *chain, last]]), "float32")


def test_threads_change_nothing(monkeypatch):
    x = np.random.default_rng(0).random(1 << 20, np.float32) ** 9
    for shaped in (x, x.reshape(-1, 4)):
        results = []
        for threads in "13":
            monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
            results.append(lb.normalize(shaped))
        assert_same(*results)
        assert (lb.sum(results[0], -1) == 1).all()


def test_float64_results_suit_numpys_multinomial():
    x = np.float32([1, 1, 1, 0])
    check(x[None], "float64")
    assert np.random.default_rng(0).multinomial(5, lb.normalize(x, dtype="float64")).sum() == 5
    with pytest.raises(TypeError, match="16 bits or more"):
        lb.normalize(x, dtype="float8_e4m3fn")
