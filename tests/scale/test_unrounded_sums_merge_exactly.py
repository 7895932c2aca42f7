"""`ExactSums`, which pieces of reductions and products share, against `fractions`."""

from fractions import Fraction
from functools import reduce

import numpy as np
import pytest

from lastbit._arithmetic.summation.statistics import UNIT, read_flags
from lastbit._engines.cpu import exact_sums
from lastbit._engines.cpu.exact_sums import ExactSums
from lastbit._operations.products import Product

LARGEST = np.finfo(float).max


def merged(terms, floats):
    """Each row of terms is one piece. The halves are merged apart, so both sides of the last merge can spill."""
    pieces = [ExactSums(np.vstack([row, np.zeros((floats - 1, len(row)))]), {}) for row in terms]
    halves = [reduce(ExactSums.merge, pieces[first::2]) for first in (0, 1)]
    return halves[0].merge(halves[1])


@pytest.mark.parametrize("floats", [2, 3])
@pytest.mark.parametrize("exponents", [(0, 5), (-100, 100), (-1074, 1023), (1022, 1024)])
def test_no_bit_is_lost(floats, exponents, monkeypatch):
    monkeypatch.setattr(exact_sums, "_STRETCH", 16)
    random = np.random.default_rng(0)
    terms = np.ldexp(random.uniform(-1, 1, (12, 50)), random.integers(*exponents, (12, 50), endpoint=True))
    sums = merged(terms, floats)
    found = [Fraction(total.units, 1 << UNIT) for total in sums.totals(np.arange(sums.size))]
    assert found == [sum(map(Fraction, column)) for column in terms.T.tolist()]
    assert bool(sums.spilled) == (exponents != (0, 5))


@pytest.mark.parametrize("floats", [2, 3])
def test_zeros_infinities_and_overflows_stay_apart(floats):
    columns = [
        [-0.0, -0.0, -0.0, -0.0],
        [-0.0, 1.0, -0.0, -1.0],
        [LARGEST, -LARGEST, LARGEST, -LARGEST],
        [LARGEST, -np.inf, LARGEST, 1.0],
        [np.inf, 1.0, 1e-300, -np.inf],
    ]
    totals = merged(np.transpose(columns), floats).totals(np.arange(len(columns)))
    assert [total.units for total in totals[:3]] == [0, 0, 0]
    minus, infinite, nan = read_flags(np.array([total.flags for total in totals]))
    assert minus.tolist() == [True, False, False, True, False]
    assert infinite.tolist() == [False, False, False, True, False]
    assert nan.tolist() == [False, False, False, False, True]


@pytest.mark.parametrize("binades", [4, 15, 19, 60])
def test_products_of_bfloat16_lose_no_bit_where_plain_sums_just_do_or_just_fail(binades):
    """Each column's sizes span up to so many binades. The sums are long enough for three pieces."""
    random = np.random.default_rng(binades)
    spans = np.linspace(1, binades, 20).astype(int)
    x, y = np.ldexp(random.uniform(1, 2, (2, 600, 20)), random.integers(0, spans, (2, 600, 20))).astype("bfloat16")
    found = Product("float64", "km", "kn", "mn").partial(x, y).sums.as_floats()
    whole_numbers = [np.frompyfunc(int, 1, 1)(each.astype(float) * 128) for each in (x, y)]
    exact = whole_numbers[0].T @ whole_numbers[1]
    assert [sum(map(Fraction, column)) * 128**2 for column in zip(*found, strict=True)] == exact.ravel().tolist()
