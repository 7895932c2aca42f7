from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import WIDE, assert_same, grid, round_value, values
from oracles.reductions import reduced

import lastbit as lb


def check(x):
    result, on = lb.normalize(x), grid(x.dtype.name)
    assert result.dtype == x.dtype
    assert (reduced("sum", result, x.dtype.name, -1) == 1).all()
    for row, shares in zip(x, result, strict=True):
        total = sum(map(Fraction, values(row)))
        quotients = [Fraction(v) / total for v in values(row)]
        assert all(
            q in (round_value(v, on, "down"), round_value(v, on, "up"))
            for v, q in zip(quotients, values(shares), strict=True)
        )
        nearest = np.array([round_value(v, on) for v in quotients])
        if reduced("sum", nearest, x.dtype.name) == 1:
            assert values(shares) == nearest.tolist()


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


def test_vectors_with_no_answer_are_nan():
    result = lb.normalize([[1, -0.5], [0, 0], [np.inf, 1], [np.nan, 1], [1, 3]])
    assert_same(result, np.array([[np.nan] * 2] * 4 + [[0.25, 0.75]]))


def test_counts_give_float64():
    assert lb.normalize([1, 0, 3]).tolist() == [0.25, 0, 0.75]
    assert lb.normalize(np.empty((2, 0))).shape == (2, 0)
