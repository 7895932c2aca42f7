"""Rows of special, tiny or huge values get the right bits, and not by way of Python's integers, which are slow."""

import numpy as np
import pytest
from oracles.grids import WIDE, assert_same
from oracles.reductions import prefixes, reduced
from reductions.samples import extreme_rows

import lastbit as lb
from lastbit._engines.cpu.rows import Rows


@pytest.fixture(autouse=True)
def no_python_integers(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a row went to Python's integers")

    monkeypatch.setattr(Rows, "exact", refuse)


def check(name, x, axis, dtype=None, every=1):
    """`every` thins the rows that the slow oracle checks."""
    y = np.roll(x, 1, 1 + axis) if name == "vecdot" else x
    result = lb.vecdot(x, y, axis=axis, dtype=dtype) if name == "vecdot" else getattr(lb, name)(x, axis, dtype)
    x, y = (np.moveaxis(a, axis, -1)[::every] for a in (x, y))
    assert_same(result[::every], reduced(name, x, result.dtype.name, -1, y))


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "norm", "vecdot"])
def test_float64_rows_and_columns(name):
    # The smaller matrices are too small to be sampled first.
    for count, every in ((21, 1), (300, 13)):
        for x in extreme_rows(count, 8).values():
            check(name, x, -1, every=every)
    for x in extreme_rows(2, 100).values():
        check(name, x, -1)


def test_a_narrower_result():
    for x in extreme_rows(21, 8).values():
        check("mean", x, -1, "float32")


@pytest.mark.parametrize("dtype", WIDE[1:])
def test_narrow_rows_with_special_values(dtype):
    x = np.random.default_rng(0).choice([1, -2.5, 0, np.inf, -np.inf, np.nan], (60, 3)).astype(dtype)
    for name in ("sum", "mean", "std", "norm", "vecdot"):
        check(name, x, -1)


def test_rows_too_short_for_their_correction():
    assert np.isnan(lb.var(np.ones((50, 1)), 1, correction=1)).all()


def test_prefixes():
    for count, every in ((21, 1), (300, 13)):
        for x in extreme_rows(count, 11).values():
            assert_same(lb.cumsum(x, 1)[::every], prefixes(x[::every], "float64"))


@pytest.mark.parametrize("kind", ["near 1e-305", "near 3e+307", "one nan", "one 1e-200", "huge, and one infinity"])
def test_prefixes_of_a_long_row(kind):
    [x] = extreme_rows(1, 8301)[kind]
    assert_same(lb.cumsum(x), prefixes(x, "float64"))


def test_a_nan_in_one_row_does_not_vouch_for_an_overflow_in_another():
    """The huge values cancel in one order of addition, and overflow in another."""
    x = np.ones((2, 8300))
    x[0, 5], x[1, :4] = np.nan, [1e308, 1e308, -1e308, -1e308]
    assert_same(lb.cumsum(x, 1), prefixes(x, "float64"))
    x[1, :4], x[1, -4:], x[1, 0] = 1, x[1, :4].copy(), -np.inf
    assert_same(lb.cumsum(x[1]), prefixes(x[1], "float64"))
    x = np.ones((2, 100))
    x[0, 5], x[1, [0, 4, 8, 12]], x[1, 1] = np.nan, [1e308, 1e308, -1e308, -1e308], 1e-30
    for order in ([0, 4, 8, 12], [0, 8, 4, 12], [0, 8, 12, 4]):
        x[1, order] = [1e308, 1e308, -1e308, -1e308]
        check("sum", x, -1)


def test_special_values_pass_along_a_long_float32_row():
    x = np.ones(8300, np.float32)
    x[[100, 5000]] = np.inf, -np.inf
    assert_same(lb.cumsum(x), prefixes(x, "float32"))


def test_long_rows_on_several_threads(monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "3")
    x = np.random.default_rng(0).standard_normal(1 << 20)
    for power in (-950, 950):
        assert lb.std(np.ldexp(x, power)) == np.ldexp(lb.std(x), power)
        assert lb.global_norm([np.ldexp(x, power)]) == np.ldexp(lb.norm(x), power)
    x[-1] = -np.inf
    assert_same(
        [lb.sum(x), lb.var(x), lb.global_norm([x]), lb.Accumulator().add(x).result()],
        [-np.inf, np.nan, np.inf, -np.inf],
    )


def test_chunks_with_special_values():
    import dask.array as da

    x = np.random.default_rng(0).choice([1, -2.5, 0.5, 3, np.inf, -np.inf, np.nan], (4, 50))
    for name in ("sum", "std", "norm"):
        assert_same(getattr(lb, name)(da.from_array(x, 2), 0).compute(), reduced(name, x, "float64", 0))
