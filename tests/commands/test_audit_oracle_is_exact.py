"""The audit's integer oracle, against fractions."""

from fractions import Fraction

import gfloat
import numpy as np
import pytest
from gfloat import formats
from hypothesis import given
from hypothesis import strategies as st

from lastbit._tools.audit import exact

DTYPES = ["float64", "float32", "float16", "bfloat16"]


@st.composite
def matrices(draw):
    """Any finite bit patterns, or small integers, which cancel and tie."""
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    rows, columns = draw(st.integers(1, 3)), draw(st.integers(1, 6))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    if draw(st.booleans()):
        x = np.frombuffer(rng.bytes(rows * columns * dtype.itemsize), dtype).copy()
        with np.errstate(invalid="ignore"):
            x[~np.isfinite(x)] = 0
    else:
        grid = exact.Grid.of(dtype)
        scale = rng.choice([0, grid.least])
        steps = rng.choice([0, 1, -1, 3, 2.0**grid.precision], rows * columns)
        x = np.ldexp(steps, scale).astype(dtype)
    return x.reshape(rows, columns)


def fractions(x):
    return [Fraction(value) for value in x.astype(np.float64).tolist()]


def check(found, truths, power=1):
    """Each of `found` is the nearest value on the grid to the `power`th root of its truth, with the right rest."""
    grid = found.grid
    for steps, rest, unit, truth in zip(found.steps, found.rest, found.unit, truths, strict=True):
        assert steps == int(steps) and int(steps) * truth >= 0
        sign = -1 if truth < 0 else 1
        scaled, steps, rest = abs(truth) / Fraction(2) ** (int(unit) * power), abs(int(steps)), Fraction(sign * rest)
        assert unit >= grid.least and scaled < 2 ** (grid.precision * power)
        assert unit == grid.least or scaled >= 2 ** ((grid.precision - 1) * power)
        low, high = max(steps - Fraction(1, 2), 0) ** power, (steps + Fraction(1, 2)) ** power
        assert low < scaled < high or (scaled in (low, high) and steps % 2 == 0)
        slack = Fraction(1, 2**28)
        assert max(steps + rest - slack, 0) ** power <= scaled <= (steps + rest + slack) ** power


@given(matrices())
def test_moments(x):
    found = exact.Moments.of(x)
    for moments, rows in ((found, [fractions(row) for row in x]), (found.of_all_rows(), [fractions(x.ravel())])):
        check(moments.exact("sum"), [sum(row) for row in rows])
        check(moments.exact("mean"), [sum(row) / len(row) for row in rows])
        check(moments.exact("var"), [sum((v - sum(row) / len(row)) ** 2 for v in row) / len(row) for row in rows])
        check(moments.exact("norm"), [sum(v * v for v in row) for row in rows], power=2)


@given(matrices(), st.integers(1, 3))
def test_dot_and_prefixes(x, stride):
    check(exact.dot(x[0], x[-1]), [sum(a * b for a, b in zip(fractions(x[0]), fractions(x[-1]), strict=True))])
    values, stride = fractions(x.ravel()), min(stride, x.size)
    check(exact.prefixes(x.ravel(), stride), [sum(values[:end]) for end in range(stride, x.size + 1, stride)])


@given(matrices())
def test_matmul(x):
    rows = [fractions(row) for row in x]
    products = [sum(a * b for a, b in zip(row, column, strict=True)) for row in rows for column in rows[::-1]]
    check(exact.matmul(x, x[::-1].T), products)


@pytest.mark.parametrize("shape", [(1, 70_000), (9, 5000), (40_000, 1)])
def test_full_mantissas_across_blocks(shape):
    x = np.full(shape, 2.0**53 - 1)
    x[0, 0] = 2.0**37  # Sets the other terms at their largest shift.
    moments = exact.Moments.of(x).of_all_rows()
    values = [int(value) for value in x.ravel().tolist()]
    check(moments.exact("sum"), [Fraction(sum(values))])
    check(moments.exact("norm"), [Fraction(sum(v * v for v in values))], power=2)


def test_errors_are_in_ulps_of_the_exact_result():
    truth = exact.Moments.of(np.array([[1, 2**-25]] * 4, np.float32)).exact("sum")
    assert truth.errors(np.array([1, 1 + 2**-22, np.nan, np.inf])).tolist() == [0.25, 1.75, np.inf, np.inf]
    overflowing = exact.Moments.of(np.array([[65504, 16], [65504, 8]], np.float16)).exact("sum")
    assert overflowing.errors(np.array([np.inf, np.inf])).tolist() == [0, np.inf]


def test_grid_rounds_as_gfloat_does():
    x = np.ldexp(np.arange(-448.0 * 8, 448 * 8), -3) * np.array([[1], [2**-12]])
    expected = gfloat.round_ndarray(formats.format_info_ocp_e4m3, x)
    assert np.array_equal(exact.Grid.of(np.dtype("float8_e4m3fn")).nearest(x), expected)
