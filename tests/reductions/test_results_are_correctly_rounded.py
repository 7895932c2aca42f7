import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import WIDE, assert_same, every_value, random_codes, values
from oracles.reductions import prefixes, reduced
from reductions.samples import hard_rows

import lastbit as lb

NAMES = ["sum", "mean", "var", "std", "norm", "vecdot"]


def check(name, x, axis=-1, dtype=None):
    y = np.roll(x, 1, 0) if name == "vecdot" else None
    result = lb.vecdot(x, y, axis=axis, dtype=dtype) if y is not None else getattr(lb, name)(x, axis, dtype)
    assert_same(result, reduced(name, x, result.dtype.name, axis, y))
    return result


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", WIDE)
def test_hard_rows(name, dtype):
    for length in (3, 77) if dtype in WIDE[:2] else (77,):
        assert check(name, hard_rows(dtype, length)).dtype == dtype


@pytest.mark.parametrize("name", ["sum", "var", "vecdot"])
@pytest.mark.parametrize("dtype", WIDE[:2])
def test_hard_columns(name, dtype):
    check(name, np.ascontiguousarray(hard_rows(dtype, 77).T), 0)


@pytest.mark.parametrize("dtype", WIDE)
def test_long_hard_rows(dtype):
    check("sum", hard_rows(dtype, 4500))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", WIDE[:2])
def test_many_short_rows_where_ties_are_common(name, dtype):
    rng = np.random.default_rng(0)
    for length in (1, 2, 4):
        check(name, (rng.standard_normal((150, length)) * 2.0 ** rng.integers(-2, 2, (150, length))).astype(dtype))


@given(st.lists(st.floats(), max_size=40), st.sampled_from(NAMES))
def test_any_floats(xs, name):
    check(name, np.array(xs, float))


@pytest.mark.parametrize(
    ("source", "target"), [("float64", "float32"), ("float64", "bfloat16"), ("float32", "float64")]
)
def test_another_result_dtype_rounds_once(source, target):
    for name in ("sum", "std"):
        assert check(name, hard_rows("float32", 77).astype(source), dtype=target).dtype == target
    assert lb.sum([1, 2**-8, 2**-70], dtype="bfloat16") == 1.0078125


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"])
def test_narrow_formats_give_float32(dtype):
    assert check("sum", np.stack([every_value(dtype), np.roll(every_value(dtype), 3)]), 0).dtype == np.float32


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_doubt_that_overflows_both_ways_is_not_taken_for_nan(dtype):
    x = np.zeros(100, np.float32)
    x[:3] = 1e30, 1, -1e30
    assert lb.sum(x, dtype=dtype) == 1
    assert np.isnan(lb.sum(-np.abs(x), dtype=dtype))
    assert lb.cumsum([1e300, 1e200, 1e100, 1, -1e300, -1e200, -1e100], dtype=dtype)[-1] == 1


def test_every_layout_and_set_of_axes():
    x = np.random.default_rng(0).standard_normal((3, 34, 2, 9)).astype(np.float32)
    views = [x, x.T, x[::-1, ::-2, :, 1:], x.astype(">f4"), np.broadcast_to(x[:, :1], x.shape), x.transpose(2, 0, 3, 1)]
    for view in views:
        for axes in [(), (0,), (1,), (3,), (0, 2), (1, 3), (3, 0, 1), (0, 1, 2, 3)]:
            result = lb.sum(view, axes, keepdims=True)
            assert result.shape == np.sum(view, axes, keepdims=True).shape
            # These float32 values have exact float64 sums.
            assert_same(result.ravel(), np.sum(view, axes, np.float64).astype(np.float32).ravel())
    assert_same(lb.var(x.T, (0, 2)), reduced("var", x.T, "float32", (0, 2)))


@pytest.mark.parametrize("shape", [(1 << 20,), (20000, 40), (40, 20000), (300000, 3)])
def test_threads_and_order_change_nothing(shape, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape).astype(np.float32)
    x[0], x[-1] = 1e30, -1e30
    for axis in range(x.ndim):
        results = []
        for threads in "135":
            monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
            results.append(lb.sum(x, axis))
            x = np.flip(x, axis) if threads == "1" else x
        assert_same(results[1], results[0])
        assert_same(results[2], results[0])
        first = np.moveaxis(x, axis, -1).reshape(-1, shape[axis])[-1]
        assert results[0].ravel()[-1] == np.float32(math.fsum(values(first)))


def test_no_temporary_is_the_size_of_the_input():
    x = np.ones((2000, 2000), ">f4").T[::-1]
    lb.sum(x, 0)
    tracemalloc.start()
    lb.sum(x, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8


@pytest.mark.parametrize("dtype", WIDE)
def test_each_prefix(dtype):
    x = hard_rows(dtype, 40)
    assert_same(lb.cumsum(x, -1), prefixes(x, dtype))
    if dtype == "float32":
        assert_same(lb.cumsum(np.ascontiguousarray(x.T), 0), prefixes(x, dtype).T)
        assert_same(lb.cumsum(x[13:15]), prefixes(x[13:15].ravel(), dtype))


@pytest.mark.parametrize("dtype", WIDE[:2])
def test_each_prefix_of_a_long_row(dtype):
    rows = hard_rows(dtype, 8300)
    rows[16, 8000] = np.inf
    for row in rows[[14, 16, 21, 25]]:
        assert_same(lb.cumsum(row), prefixes(row, dtype))


@given(st.lists(st.floats(), max_size=30))
def test_each_prefix_of_any_floats(xs):
    assert_same(lb.cumsum(xs), prefixes(np.array(xs, float), "float64"))


def test_prefixes_on_several_threads(monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "3")
    x = np.random.default_rng(0).integers(0, 99, 1 << 20)
    for shape, axis in [((-1,), 0), ((2, -1), 1), ((-1, 64), 0), ((-1, 8), 1), ((16, 8, -1), 1)]:
        whole = x.reshape(shape)
        assert_same(lb.cumsum(whole.astype(np.float32), axis), whole.cumsum(axis).astype(np.float32))


def test_cases_that_others_get_wrong():
    assert lb.sum(np.ones((2**24 + 2, 2), np.float32), 0).tolist() == [16777218] * 2
    assert lb.sum(np.ones(258, "bfloat16")) == lb.cumsum(np.ones(258, "bfloat16"))[-1] == 258
    assert lb.mean(np.full(65536, 0.25, np.float16)) == 0.25
    assert lb.sum(np.float32([1e8, 1, -1e8])) == 1
    assert lb.norm(np.float32([1e20, 1, 1])) == np.float32(1e20)
    assert lb.norm(np.float32([3e-30, 4e-30])) == np.float32(5e-30)
    x = np.random.default_rng(0).normal(1e4, 1, (10**6, 2)).astype(np.float32)
    assert_same(lb.var(x, 0), x.astype(float).var(0).astype(np.float32))


def test_empty_and_scalar_input():
    assert_same(lb.sum(np.empty((0, 2)), 0), np.zeros(2))
    assert_same([lb.mean([]), lb.var([]), lb.norm([]), lb.dot([], []), lb.global_norm({})], [np.nan, np.nan, 0, 0, 0])
    assert lb.sum(np.empty((0, 2)), 1).shape == lb.cumsum([]).shape == (0,)
    assert lb.sum(2.5) == lb.norm(np.array(-2.5)) == lb.cumsum(2.5)[0] == 2.5


def test_a_scalar_has_an_axis_as_in_torch(framework):
    x = framework.from_numpy(np.array(2.5, np.float32))
    for axis in (0, -1):
        results = [call(x, axis) for call in (lb.sum, lb.mean, lb.norm, lb.var, lb.cumsum, lb.normalize)]
        assert [framework.to_numpy(result).tolist() for result in results] == [2.5, 2.5, 2.5, 0, 2.5, 1]
    with pytest.raises(ValueError, match="out of bounds"):
        lb.sum(x, 1)


@pytest.mark.parametrize("correction", [1, 1.5, 0.1, -2, 77, 80])
def test_corrections(correction):
    x = hard_rows("float64", 77)
    assert_same(lb.var(x, 1, correction=correction), reduced("var", x, "float64", 1, correction=correction))
    assert_same(lb.std(x, 1, ddof=correction), reduced("std", x, "float64", 1, correction=correction))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64"])
def test_integers(dtype):
    x = (random_codes(dtype, 200) if dtype != "bool" else np.arange(200) % 3 == 0).reshape(2, 100).copy()
    x[1] = x[1] % 1000 if x.itemsize > 1 else x[1]
    assert check("std", x).dtype == check("mean", x).dtype == np.float64
    assert lb.sum(x[1]).dtype == lb.cumsum(x[1]).dtype == np.int64
    assert lb.sum(x[1]) == lb.cumsum(x[1])[-1] == sum(values(x[1]))


def test_integer_sums_are_exact_or_refused():
    big = np.array([2**63 - 1, 2**63 - 1, -(2**63), -(2**62) + 1])
    assert lb.sum(big) == 2**62 - 1
    assert lb.dot([2**40 + 1, 2**40], [2**40 + 1, -(2**40)]) == 2**41 + 1
    assert lb.sum(big[:2], dtype="uint64") == 2**64 - 2
    for call in (lambda: lb.sum(big[:2]), lambda: lb.cumsum(big), lambda: lb.sum([100, 100], dtype="int8")):
        with pytest.raises(OverflowError, match="float dtype"):
            call()


def test_complex_numbers_sum_part_by_part():
    x = np.array([[1e8 + 1j, 1 + 1e8j, -1e8 - 1e8j], [1, 2j, 3]], np.complex64)
    assert lb.sum(x, 1).tolist() == lb.sum(x.astype(">c8").T, 0).tolist() == [1 + 1j, 4 + 2j]
    assert lb.mean(x[0], dtype="complex128") == complex(1 / 3, 1 / 3)


def test_vecdot_broadcasts_and_promotes():
    x, y = hard_rows("float16", 9)[13:20, None], hard_rows("bfloat16", 9)[16:18]
    result = lb.vecdot(x, y)
    assert result.dtype == np.float32
    assert_same(result, reduced("vecdot", np.broadcast_to(x, (7, 2, 9)), "float32", -1, np.broadcast_to(y, (7, 2, 9))))


@pytest.mark.parametrize("dtype", WIDE[:2])
def test_global_norm_is_the_norm_of_everything(dtype):
    for row in hard_rows(dtype, 77):
        tree = {"a": row[:30].reshape(5, 6), "b": [row[30:76], None, (row[76], row[:0])]}
        assert_same(lb.global_norm(tree), reduced("norm", row, dtype))
    tie = [np.array([1.0], dtype), np.array([2.0**-12, 2.0**-12, 2.0**-24], dtype)]  # (1 + 2**-24) squared
    assert lb.global_norm(iter(tie), dtype="float32") == 1
    assert lb.global_norm([*tie, np.array([1e-30], dtype)], dtype="float32") == 1 + 2**-23


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lb.sum([1.0], 1), ValueError, "axis 1 is out of bounds"),
        (lambda: lb.sum([[1.0]], (0, -2)), ValueError, "twice"),
        (lambda: lb.sum([1.5], dtype="int32"), TypeError, "ask for a float dtype"),
        (lambda: lb.sum([1j], dtype="float32"), TypeError, "complex"),
        (lambda: lb.norm([1j]), TypeError, "real and imaginary"),
        (lambda: lb.sum(np.ma.array([1.0])), TypeError, "masked"),
        (lambda: lb.var([1.0], correction=1, ddof=1), ValueError, "only one"),
        (lambda: lb.dot([[1.0]], [1.0]), ValueError, "vecdot"),
        (lambda: lb.dot([1.0], [1.0, 2.0]), ValueError, "must match"),
    ],
)
def test_bad_arguments_name_the_next_step(call, error, message):
    with pytest.raises(error, match=message):
        call()
