"""A bound that is too small would go wrong only near a rounding boundary, so test the bounds themselves."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.grids import values
from oracles.reductions import exact

from lastbit._arithmetic.summation import error_bounds
from lastbit._arithmetic.summation.error_bounds import Ball
from lastbit._engines.cpu.fast_pass import Workspace
from lastbit._engines.cpu.rows import Rows

OPS = SimpleNamespace(
    abs=abs,
    sqrt=math.sqrt,
    select=lambda condition, a, b: a if condition else b,
    fma=lambda a, b, c: float(Fraction(a) * Fraction(b) + Fraction(c)),
)


def contains(ball, number):
    high, below, above, finite = error_bounds.ends(OPS, ball)
    return finite and Fraction(high) + Fraction(below) <= number <= Fraction(high) + Fraction(above)


@st.composite
def edges(draw):
    """A ball, and a number at its very edge."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    high = math.ldexp(rng.uniform(1, 2), draw(st.sampled_from([-1060, -540, -399, -350, 0, 1, 300])))
    low, radius = (high * rng.uniform(-1, 1) * draw(st.sampled_from([0, 2**-53, 2**-70, 2**-100])) for _ in range(2))
    return Ball(high, low, abs(radius)), Fraction(high) + Fraction(low) + Fraction(radius)


@settings(max_examples=400)
@given(edges(), edges(), st.integers(1, 2**40))
def test_ball_arithmetic_encloses_the_truth(first, second, count):
    (a, x), (b, y) = first, second
    assert contains(error_bounds.merge(OPS, a, error_bounds.negative(b)), x - y)
    assert contains(error_bounds.multiply(OPS, a, b), x * y)
    assert contains(error_bounds.divide(OPS, a, float(count)), x / count)
    if a.high > 2.0**-400:
        high, below, above, _ = error_bounds.ends(OPS, error_bounds.root(OPS, a))
        assert (Fraction(high) + Fraction(below)) ** 2 <= x <= (Fraction(high) + Fraction(above)) ** 2


@pytest.mark.parametrize("term", ["sum", "product", "moments"])
@pytest.mark.parametrize(("dtype", "depth"), [("float32", 0), ("float32", 1), ("float64", 1), ("float64", 2)])
@pytest.mark.parametrize("order", "CF")
def test_the_fast_pass_encloses_the_truth(term, dtype, depth, order):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = rng.uniform(1, 2, (16, 300)) * 2.0 ** rng.integers(-60, 60, (16, 300)) * rng.choice([-1, 1], (16, 300))
    x[0], x[1] = 2.0**-53 * (1 - 2.0**-20), 2.0**-106 * (1 - 2.0**-20)  # every addition errs the same way
    x[:2, :16], x[1, 16:32] = 1, 2.0**-53
    x[2] = rng.standard_normal(300) * math.sqrt(info.smallest_subnormal) * 99  # products underflow
    x = np.asarray(x, dtype, order=order)
    y = np.asarray(np.roll(x, 1, 1), order=order)
    with Workspace.take() as work:
        Rows([x, y] if term == "product" else [x], (-1,)).fast(term, depth, 0, len(x), work)
        found = work.planes[:6, : len(x)].T.tolist()
    for row, other, parts in zip(x, y, found, strict=True):
        row = values(row)
        if term == "moments":
            row = [Fraction(v) - Fraction(row[0]) for v in row]
            assert contains(Ball(*parts[3:]), sum(v * v for v in row))
        assert contains(Ball(*parts[:3]), exact("vecdot" if term == "product" else "sum", row, values(other)))
