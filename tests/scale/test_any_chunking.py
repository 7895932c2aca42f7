"""Dask arrays give the in-memory bits, lazily."""

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from products.samples import KINDS, operands
from reductions.samples import hard_segments
from scale.samples import awkward, rational

import lastbit as lb

STATISTICS = [lb.sum, lb.mean, lb.var, lb.std, lb.norm]


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous", split_every=4):
        yield


@st.composite
def chunked(draw, dtypes=("float32", "float64"), rank=0):
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 7, 9, 0]), min_size=rank, max_size=3))
    x = awkward(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 999)))
    cuts = [sorted(draw(st.lists(st.integers(0, n), min_size=n > 2, max_size=2))) for n in shape]
    chunks = tuple(tuple(np.diff([0, *inner, n]).tolist()) for inner, n in zip(cuts, shape, strict=True))
    return x, da.from_array(x, chunks)


def check(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert_same_bits(lazy.compute(), expected)


@settings(max_examples=100)
@given(chunked(), st.sampled_from(STATISTICS), st.booleans(), st.data())
def test_reductions(pair, function, keepdims, data):
    x, lazy = pair
    axis = data.draw(st.none() | st.sets(st.integers(0, x.ndim - 1)).map(tuple)) if x.ndim else None
    check(function(lazy, axis, keepdims=keepdims), function(x, axis, keepdims=keepdims))


@pytest.mark.parametrize("seed", range(4))
def test_sums_are_the_rational_ones(seed):
    x = awkward((40, 6), "float64", seed, finite=True)
    expected = [float(sum(map(rational, column)) / 40) for column in x.T]
    assert lb.mean(da.from_array(x, (7, 4)), 0).compute().tolist() == expected


def test_no_chunk_is_rounded_or_overflows():
    top = np.finfo(np.float64).max
    x = da.from_array(np.array([top, top, 5e-324, -top, -top]), 1)
    assert lb.sum(x).compute() == 5e-324
    assert np.signbit(lb.sum(da.full(5, -0.0, chunks=2)).compute())
    assert not np.signbit(lb.sum(da.from_array(np.array([-0.0, 1, -1]), 1)).compute())


def test_more_rows_than_a_tile_in_any_layout():
    x = awkward((3, 100, 90), "float32", 0).transpose(0, 2, 1)
    lazy = da.from_array(x, (2, -1, -1)).map_blocks(np.asfortranarray)
    check(lb.std(lazy, 0, ddof=1), lb.std(x, 0, ddof=1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(600, 501), (80, 4102)])
def test_long_chunks(seed, shape):
    x = awkward(shape, "float32", seed)
    x = x.T if seed % 2 else x
    lazy = da.from_array(x, (len(x) // 2 + 1, -1))
    for function in (lb.sum, lb.var):
        check(function(lazy, dtype="float64"), function(x, dtype="float64"))
    check(lb.vecdot(lazy.ravel(), lazy.ravel()[::-1]), lb.vecdot(x.ravel(), x.ravel()[::-1]))
    check(lb.sum(da.concatenate([lazy, -lazy[::-1]])), lb.sum(np.concatenate([x, -x])))
    assert np.signbit(lb.sum(da.full(1 << 19, -0.0, dtype="float32", chunks=1 << 18)).compute())


def test_other_dtypes():
    x = awkward((9, 4), "float32", 1, finite=True)
    for array in (lb.cast(x, "bfloat16"), x.view(np.complex64), x > 0, x.view(np.int32)):
        check(lb.sum(da.from_array(array, 2), 0), lb.sum(array, 0))
    assert lb.sum(da.from_array(np.array([2**62, 2**62, 1, -(2**62)]), 2)).compute() == 2**62 + 1
    with pytest.raises(OverflowError, match="does not fit"):
        lb.sum(da.full(4, 2**62, chunks=1)).compute()


def test_products_and_trees():
    x, y = awkward((5, 9), "float32", 1, finite=True), awkward((9,), "float32", 2, finite=True)
    a, b = da.from_array(x, (2, 4)), da.from_array(y, 5)
    check(lb.vecdot(a, b), lb.vecdot(x, y))
    check(lb.global_norm({"a": a, "b": [b, None, b[3]]}), lb.global_norm([x, y, y[3]]))
    check(lb.cumsum(a.rechunk({1: -1}), 1), lb.cumsum(x, 1))
    check(lb.normalize(abs(a).rechunk({1: -1})), lb.normalize(abs(x)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_matmul_cut_along_every_axis(kind, dtype):
    x, y = operands(kind, 11, 23, 10, dtype)
    check(lb.matmul(da.from_array(x, (10, (9, 0, 1, 13))), da.from_array(y, (12, 7))), lb.matmul(x, y))


def test_matmul_of_batches_and_vectors():
    x, y = awkward((3, 1, 4, 9), "float32", 1), awkward((2, 9, 5), "float32", 2)
    for a, b in [(x, y), (x, y[0]), (x[0, 0, 0], y), (x, y[0, :, 0]), (x[0, 0, 0], y[0, :, 0]), (x[..., :0], y[:, :0])]:
        for chunks in (2, 5, -1):
            check(lb.matmul(da.from_array(a, chunks), da.from_array(b, chunks)), lb.matmul(a, b))
    whole = np.arange(-6, 6).reshape(3, 4) << 28
    check(lb.matmul(da.from_array(whole, 2), da.from_array(whole.T, 2)), whole @ whole.T)
    check(lb.matmul(da.from_array(x, 5), da.from_array(y, 5), dtype="bfloat16"), lb.matmul(x, y, dtype="bfloat16"))


def test_matmul_with_unknown_chunk_sizes():
    x, keep = awkward((12, 3), "float32", 0), np.arange(12) % 5 > 0
    lazy = da.from_array(x, (4, 3))[da.from_array(keep, 4)]
    assert_same_bits(lb.matmul(lazy.T, lazy).compute(), lb.matmul(x[keep].T, x[keep]))


@settings(max_examples=25)
@given(chunked(rank=1), st.integers(1, 3), st.booleans())
def test_segment_sums(pair, count, lazy_ids):
    x, lazy = pair
    ids = np.arange(len(x)) % count
    check(lb.segment_sum(lazy, da.from_array(ids, 4) if lazy_ids else ids, 3), lb.segment_sum(x, ids, 3))


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64", "int64"])
def test_crowded_segments_are_condensed_without_rounding(dtype):
    x, ids = hard_segments("float64" if dtype == "float64" else "float32", 40)
    if dtype in ("complex64", "int64"):
        x, ids = x.view(dtype) if dtype == "complex64" else x.view(dtype) >> 6, ids[::2]
    check(lb.segment_sum(da.from_array(x, 200), ids, 30), lb.segment_sum(x, ids, 30))
    with pytest.raises(ValueError, match="less than num_segments=2"):
        lb.segment_sum(da.from_array(x, 200), ids, 2).compute()


@given(chunked(["float32"]), st.sampled_from(["philox", "threefry"]), st.sampled_from([0, 5, 2**32 - 9]))
def test_casts(pair, alg, offset):
    x, lazy = pair
    options = {"alg": alg, "offset": offset}
    check(lb.stochastic_cast(lazy, "bfloat16", 7, **options), lb.stochastic_cast(x, "bfloat16", 7, **options))
    check(lb.cast(lazy, "float16", rounding="up"), lb.cast(x, "float16", rounding="up"))


def test_ties_draw_their_later_digits_by_position():
    x = np.random.default_rng(0).random((700, 1500))
    check(lb.stochastic_cast(da.from_array(x, (400, 700)), "int8", 1), lb.stochastic_cast(x, "int8", 1))


def test_seeds_make_different_tasks():
    x = da.full(64, 0.5, chunks=16)
    noise = lb.Generator(0)
    first, second = dask.compute(noise.stochastic_cast(x, "int8"), noise.stochastic_cast(x, "int8"))
    assert_same_bits(np.concatenate([first, second]), lb.stochastic_cast(np.full(128, 0.5), "int8", 0))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_blocks_cut_by_chunks(format):
    x = np.random.default_rng(0).normal(size=(70, 5)).astype(np.float32)
    lazy, options = da.from_array(x, (25, 2)), {"axis": 0, "rounding": "stochastic", "seed": 3}
    check(lb.quantize(lazy, format, **options), lb.quantize(x, format, **options))
    for parts in zip(*(lb.quantize(a, format, axis=0, return_parts=True) for a in (lazy, x)), strict=True):
        check(*parts)


def test_the_callers_noise():
    x = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
    options = {"rounding": "stochastic", "noise": np.arange(8), "random_bits": 3}
    check(lb.quantize(da.from_array(x, 4), "bfloat16", **options), lb.quantize(x, "bfloat16", **options))


def test_nothing_is_computed():
    def fail(chunk):
        raise AssertionError("computed")

    x = da.ones((8, 8), chunks=4).map_blocks(fail, meta=np.empty((0, 0)))
    results = [*(function(x, 0) for function in STATISTICS), lb.cast(x, "float16"), lb.stochastic_cast(x, "int8", 0)]
    for result in results:
        with pytest.raises(AssertionError, match="computed"):
            result.compute()
    for needs_values in (
        lambda: lb.compare(x, x),
        lambda: lb.Accumulator().add(x),
        lambda: lb.check_gradients(abs, [x]),
    ):
        with pytest.raises(TypeError, match=r"pass x.compute\(\)"):
            needs_values()


def test_unknown_chunk_sizes():
    x = awkward((50,), "float32", 0, finite=True)
    lazy = da.from_array(x, 7)
    assert_same_bits(lb.var(lazy[lazy > 0]).compute(), lb.var(x[x > 0]))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        lb.stochastic_cast(lazy[lazy > 0], "bfloat16", 0)


def test_unknown_chunk_sizes_must_turn_out_equal():
    lazy = da.from_array(np.arange(1.0, 9), 4)
    first, second = (lazy[da.from_array(np.bool_(m), 4)] for m in ([1, 1, 1, 0, 1, 0, 0, 0], [1, 0, 0, 0, 1, 1, 1, 0]))
    assert (lb.dot(first, first).compute(), lb.sum(first, where=first > 1).compute()) == (39, 10)
    for result in (lb.dot(first, second), lb.sum(first, where=second > 0)):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            result.compute()


@pytest.mark.parametrize("chunks", [-1, (2, -1, 3), 2])
def test_keepdims(chunks):
    x = awkward((4, 5, 6), "float32", 0)
    for axis in (0, 1, (0, 2), None):
        result = lb.sum(da.from_array(x, chunks), axis, keepdims=True)
        assert result.shape == x.sum(axis, keepdims=True).shape
        assert_same_bits(result.compute(), lb.sum(x, axis, keepdims=True))


def test_an_empty_chunk_beside_an_axis_of_length_one():
    x = awkward((1, 70), "float32", 0, finite=True)
    lazy = da.from_array(x, ((1, 0), (30, 40)))
    for part, expected in zip(*(lb.quantize(a, "nvfp4", return_parts=True) for a in (lazy, x)), strict=True):
        assert_same_bits(part.compute(), expected)
    assert_same_bits(lb.sum(lazy[:, 0], where=np.array([True])).compute(), x[0, 0])
    assert lb.dot(*(da.from_array(x[0, :0], [sizes]) for sizes in ((0, 0), (0, 0, 0)))).compute() == 0


def test_refusals():
    x = da.ones(8, chunks=4)
    with pytest.raises(ValueError, match=r"rechunk\(\{0: -1\}\)"):
        lb.cumsum(x)
    with pytest.raises(TypeError, match="masked"):
        lb.sum(da.ma.masked_equal(x, 1))
    with pytest.raises(TypeError, match="not an array"):
        lb.sum(dask.delayed(np.ones)(3))
    with pytest.raises(TypeError, match="has a chunk of int8"):
        lb.cast(x.map_blocks(np.int8, dtype=float), "float16").compute()
    with pytest.raises(ValueError, match="declared as"):
        lb.stochastic_cast(x.map_blocks(lambda chunk: chunk[1:]), "bfloat16", 0).compute()
