import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import WIDE, assert_same, grid, round_value, values
from oracles.reductions import exact
from reductions.samples import hard_rows

import lastbit as lb

NAMES = ["sum", "mean", "var", "std", "norm"]


def expected(name, x, mask, dtype, correction=0):
    """Along the last axis."""
    rows = zip(x, np.broadcast_to(mask, x.shape), strict=True)
    return np.array([round_value(exact(name, values(a[m]), None, correction), grid(dtype)) for a, m in rows])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", WIDE[:2])
def test_hard_rows(name, dtype):
    x = np.tile(hard_rows(dtype, 77), (3, 1))
    mask = np.random.default_rng(0).random(x.shape) < np.repeat([0.02, 0.5, 1], len(x) // 3)[:, None]
    assert_same(getattr(lb, name)(x, 1, where=mask), expected(name, x, mask, dtype))


@pytest.mark.parametrize("correction", [1, 0.1, -2])
def test_corrections_meet_each_rows_own_count(correction):
    x, mask = hard_rows("float64", 77), np.tri(28, 77, -1, bool)[::-1]
    assert_same(lb.var(x, 1, ddof=correction, where=mask), expected("var", x, mask, "float64", correction))


@given(st.lists(st.tuples(st.floats(), st.booleans()), max_size=20), st.sampled_from(NAMES))
def test_any_floats(pairs, name):
    x, mask = np.array([x for x, _ in pairs], float), np.array([m for _, m in pairs], bool)
    assert_same(getattr(lb, name)(x, where=mask), expected(name, x[None], mask, "float64")[0])


@pytest.mark.parametrize("name", ["mean", "var"])
def test_layouts_axes_and_broadcasting(name):
    rng = np.random.default_rng(0)
    x, call = rng.standard_normal((3, 4, 5)), getattr(lb, name)
    for view in (x, np.asfortranarray(x), x[::-1, :, ::-1], x.astype(">f8")):
        for mask in (rng.random(x.shape) < 0.5, rng.random((4, 1)) < 0.5, np.asfortranarray(x < 0), np.True_):
            for axes in [(), (0,), (1,), (0, 2), (0, 1, 2)]:
                result = call(view, axes, where=mask, keepdims=True)
                assert result.shape == view.sum(axes, keepdims=True).shape
                ends = range(-len(axes), 0)
                a, m = (
                    np.moveaxis(np.broadcast_to(a, x.shape), axes, ends).reshape(result.size, -1) for a in (view, mask)
                )
                assert_same(result.ravel(), expected(name, a, m, "float64"))


def test_nothing_chosen_is_an_empty_array():
    x = np.array([-0.0, np.nan])
    assert_same([getattr(lb, name)(x, where=False) for name in NAMES], [0, np.nan, np.nan, np.nan, 0])
    assert_same(lb.sum(np.stack([x, x]), 1, where=[[True, False], [False, False]]), [-0.0, 0.0])
    assert lb.std(np.empty((0, 3)), 1, where=np.empty((0, 3), bool)).shape == (0,)
    assert lb.mean(2.0, where=np.True_) == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fnuz", "float8_e8m0fnu", "int8", "bool", "complex64"])
def test_other_dtypes(dtype):
    x, mask = np.array([[1, 2, 4], [8, 1, 2]]).astype(dtype), np.array([True, False, True])
    for call in (lb.sum, lb.mean):
        assert call(x, 1, where=mask).tobytes() == call(x[:, mask], 1).tobytes()


@pytest.mark.parametrize("name", NAMES)
def test_gaps_get_no_gradient_and_spoil_no_other(framework, name):
    x = np.float32([[1, np.nan, 4, 6], [np.nan] * 4, [np.inf, 2, 3, 7]])
    mask, call = np.isfinite(x), getattr(lb, name)

    def gradient(function, x):
        return framework.to_numpy(lb.gradient_of(function)(framework.from_numpy(x)))

    found = gradient(lambda x: lb.sum(call(x, 1, where=mask)), x)
    assert (found[~mask] == 0).all()
    for row in (0, 2):
        np.testing.assert_allclose(found[row, mask[row]], gradient(call, x[row, mask[row]]), rtol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_chunks(name):
    import dask.array as da

    x = hard_rows("float64", 77)
    mask = np.random.default_rng(0).random(x.shape) < np.linspace(0, 0.3, len(x))[::-1, None]
    for where in (mask, da.from_array(mask, (9, 50))):
        result = getattr(lb, name)(da.from_array(x, (20, 30)), 1, where=where)
        assert_same(result.compute(), expected(name, x, mask, "float64"))


def test_bad_masks_name_the_next_step():
    with pytest.raises(TypeError, match="mask != 0"):
        lb.sum([1.0, 2.0], where=[1, 0])
    with pytest.raises(ValueError, match=r"where of shape \(3,\) does not broadcast"):
        lb.sum([1.0, 2.0], where=[True] * 3)
