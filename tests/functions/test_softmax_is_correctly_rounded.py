import numpy as np
import pytest
from functions import samples
from hypothesis import given
from hypothesis import strategies as st
from oracles import functions as oracle
from oracles.bits import assert_same_bits
from oracles.grids import assert_same

import lastbit as lb
from lastbit._engines.cpu import softmax as engine

NAMES = ["softmax", "log_softmax", "logsumexp"]
every_function = pytest.mark.parametrize("name", NAMES)


@every_function
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_rows_of_every_kind(name, dtype):
    for seed in range(samples.SCALE):
        for length in (1, 2, 4, 19):
            x = samples.rows(dtype, length, seed)
            result = getattr(lb, name)(x, -1)
            assert result.dtype == dtype
            assert_same(result, oracle.of_rows(name, x), np.arange(result.size) // (result.size // len(x)))
            if dtype == "float32" or samples.SCALE > 1:
                assert_same_bits(getattr(lb, name)(x.T.copy(), 0).T, result)


@given(st.sampled_from(NAMES), st.lists(st.floats(), min_size=1, max_size=5), st.lists(st.floats(width=32), min_size=1))
def test_any_row(name, doubles, singles):
    for x in (np.array(doubles), np.array(singles, np.float32)):
        assert_same(getattr(lb, name)(x), oracle.of_rows(name, x), np.arange(len(x)))


@every_function
def test_float32_rows_next_to_ties(name, monkeypatch):
    """Of millions of rows, those that the first pass leaves in doubt."""
    found, settle = [], engine._settle

    def noted(name, x, out, doubts):
        outer, _, inner = np.unravel_index(doubts, out.shape)
        found.extend(x[outer, :, inner][:20])
        settle(name, x, out, doubts)

    monkeypatch.setattr(engine, "_settle", noted)
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(-64, 64, (2, 1 << 14)) * 2.0**-23)
    x = np.concatenate([x, x + np.float32(np.log(0.5)), rng.standard_normal((2, 1 << 22), np.float32)], 1)
    getattr(lb, name)(x, 0)
    assert found
    hard = np.array(found)
    assert_same(getattr(lb, name)(hard, 1), oracle.of_rows(name, hard))


@every_function
def test_ordinary_rows_stay_in_compiled_code(name, last_resorts):
    rng = np.random.default_rng(0)
    for dtype in ("float64", "float32", "bfloat16"):
        for scale in (1, 30, 1000):
            x = samples.cast(rng.standard_normal((300, 50)) * scale, dtype)
            for rows in (x, lb.log_softmax(x), np.where(x < 0, -np.inf, x).astype(dtype), x * 0, x * np.nan):
                getattr(lb, name)(rows.astype(dtype), -1)
    assert not last_resorts


@every_function
def test_the_last_resort_is_right_wherever_it_is_asked(name):
    x = samples.rows("float64", 3)
    x = x[np.isfinite(x.max(1))]
    rows, columns = np.nonzero(np.isfinite(x) if name != "logsumexp" else np.ones((len(x), 1)))
    expected = np.reshape(oracle.of_rows(name, x), (len(x), -1))[rows, columns]
    assert_same(engine.last_resort_of(name, x, rows, columns, x.dtype), expected, rows)


@every_function
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_padding_layout_and_threads_change_nothing(name, dtype, monkeypatch):
    call, rng = getattr(lb, name), np.random.default_rng(0)
    x = samples.cast(rng.standard_normal(700) * 4, dtype)
    expected = call(x)
    assert_same(expected, oracle.of_rows(name, x))
    for threads, length in [("1", 701), ("3", 70_000), ("3", 600_000)]:
        monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
        places, padded = rng.choice(length, 700, replace=False), np.full(length, -np.inf, dtype)
        padded[places] = x
        assert_same_bits(call(padded) if name == "logsumexp" else call(padded)[places], expected)
    x = samples.cast(rng.standard_normal((3, 70, 2, 333)), dtype)
    for axis in range(4):
        expected = np.stack([call(rows, -1) for rows in np.moveaxis(x, axis, -1).reshape(3, -1, x.shape[axis])])
        for laid_out in (x, np.asfortranarray(x), x.astype(x.dtype.newbyteorder())):
            result = call(laid_out, axis)
            assert result.flags.c_contiguous
            assert_same_bits(
                (result if name == "logsumexp" else np.moveaxis(result, axis, -1)).ravel(), expected.ravel()
            )


@every_function
def test_the_second_pass_agrees_on_a_long_row_and_on_wide_slabs(name):
    rng = np.random.default_rng(0)
    for shape in [(600_000,), (40, 5000)]:
        x = rng.standard_normal(shape, np.float32) * 3
        assert_same_bits(getattr(lb, name)(x, 0), getattr(lb, name)(x.astype(float), 0).astype(np.float32))


def test_several_axes_scalars_empty_arrays_and_integers():
    x = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)
    rows = x.transpose(1, 0, 2).reshape(4, 15)
    assert_same_bits(lb.logsumexp(x, (0, 2), keepdims=True), lb.logsumexp(rows, 1).reshape(1, 4, 1))
    assert_same_bits(lb.softmax(x, (2, 0)), lb.softmax(rows).reshape(4, 3, 5).transpose(1, 0, 2))
    assert_same_bits(lb.logsumexp(x), lb.logsumexp(x.ravel(), 0))
    assert (lb.softmax(np.float32(3)), lb.log_softmax(3.0), lb.logsumexp(3.0)) == (1, 0, 3)
    assert_same_bits(lb.logsumexp(x[:, :0], 1), np.full((3, 5), -np.inf, np.float32))
    assert lb.softmax(x[:, :0], 1).shape == (3, 0, 5) and lb.logsumexp(x[:0], 1).shape == (0, 5)
    assert_same_bits(lb.softmax([1, 2, 2**53]), lb.softmax([1.0, 2.0, 2.0**53]))
