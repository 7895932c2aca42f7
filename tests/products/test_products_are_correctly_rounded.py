"""Values. Each new dtype compiles several kernels, so most pairings of dtype and path wait for LONG_RUNS."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.grids import NARROW, WIDE, assert_same, every_value
from products import samples
from products.routes import each_dtype
from products.samples import KINDS, LONG, cast, check_by_fractions, check_by_vecdot, operands

import lastbit as lb
from lastbit._engines.cpu.products.multiply import _Worker
from lastbit._engines.cpu.products.workspace import MOST_DOUBTS

DTYPES = ["float64", "float32"] + ["float16"] * LONG
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@each_kind
@each_dtype(*DTYPES)
def test_against_fractions(kind, dtype):
    for seed in range(10 if LONG else 1):
        check_by_fractions(*operands(kind, 9, 11, 10, dtype, seed))
        check_by_fractions(*operands(kind, 1, 29, 9, dtype, seed))


@each_kind
@each_dtype(*DTYPES)
def test_against_vecdot_across_tiles_and_pieces(kind, dtype):
    for seed, shape in enumerate([(33, 300, 53), (70, 5, 61), (1, 530, 201)] + [(300, 700, 600), (4, 9000, 99)] * LONG):
        check_by_vecdot(*operands(kind, *shape, dtype, seed))


@each_kind
@each_dtype("float32")
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5] if LONG else [1, 3, 5])
def test_few_rows_by_a_weight_in_either_order(kind, rows, dtype):
    x, y = operands(kind, rows, 77, 45, dtype)
    expected = check_by_vecdot(x, y)
    assert_same(lb.matmul(x, np.asfortranarray(y)), expected)
    assert_same(lb.matmul(y.T, x.T), expected.T)


@each_dtype(*DTYPES)
@settings(max_examples=1000 if LONG else 40)
@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 999), data=st.data())
def test_any_shape(kind, dtype, seed, data):
    sizes = st.sampled_from([1, 3, 4, 5, 8, 9, 23, 24, 25, 40, 49, 100])
    shape = data.draw(sizes), data.draw(sizes | st.integers(250, 530)), data.draw(sizes)
    x, y = operands(kind, *shape, dtype, seed)
    check_by_vecdot(*(np.asarray(z, order=data.draw(st.sampled_from("CF"))) for z in (x, y)))


@pytest.mark.parametrize("kind", [samples.normal, samples.near_ties, samples.signed_zeros, samples.special])
@pytest.mark.parametrize("rows", [1, 5])
@each_dtype("float32")
def test_a_summed_axis_long_enough_to_set_sums_aside(kind, rows, dtype):
    for length in (16_384, 16_640, 16_648, 33_025):
        check_by_vecdot(*operands(kind, rows, length, 6, dtype))


@pytest.mark.parametrize("rows", [1, 8])
def test_errors_that_all_lean_one_way(rows):
    """A float64 sum drops each small product, and so ends as far under a tie as it can. The true sum is over it."""
    for length in (40, 256, 2048):
        x, y = np.full((rows, length), 2.0**-27, np.float32), np.full((length, 9), 2.0**-26 - 2.0**-40, np.float32)
        x[:, :3], y[:3] = [1, 2.0**-12, 2.0**-27], [[1], [2.0**-12], [-(length - 8) * 2.0**-26]]
        for weight in (y, np.asfortranarray(y)):
            assert (lb.matmul(x, weight) == 1 + 2.0**-23).all()


def test_whole_numbers_one_bit_too_long_for_float64():
    """The sum is 1 over a tie, and a float64 sum loses that 1."""
    x, y = np.float32([[2**27, 2**15, 3, 5]] * 5), np.float32([[2**26] * 5, [2**14] * 5, [7] * 5, [-4] * 5])
    assert (lb.matmul(x, y) == 2.0**53 + 2.0**30).all()


@each_dtype("float32", "float64", *["float8_e8m0fnu"] * LONG)
def test_more_doubts_than_the_list_holds(dtype, monkeypatch):
    monkeypatch.setattr(_Worker, "_worth_going_deeper", lambda *_: False)
    x, y = operands(samples.normal, 200, 2, 260, "float32" if dtype == "float8_e8m0fnu" else dtype)
    x, y = np.hstack([x * 2.0**100, x, x * -(2.0**100), x * 0]), np.vstack([y] * 4)
    x = x.astype(y.dtype)
    y[-1, 0] = np.nan
    assert len(x) * y.shape[1] > MOST_DOUBTS
    check_by_vecdot(x, y, dtype)


@each_dtype("float32", "float64")
def test_a_matrix_by_its_inverse(dtype):
    q = np.linalg.qr(np.random.default_rng(0).standard_normal((70, 70)))[0].astype(dtype)
    check_by_vecdot(q.T.copy(), q)


@each_dtype("float16", *(NARROW if LONG else ["float8_e4m3fn"]))
def test_narrow_floats(dtype):
    for kind in KINDS:
        check_by_fractions(*operands(kind, 5, 7, 9, dtype), dtype)


@each_dtype(*[*NARROW, "float8_e8m0fnu", "float16"] if LONG else ["float8_e4m3fn"])
def test_every_value_is_read_and_written(dtype):
    x = every_value(dtype)[:, None]
    check_by_vecdot(np.hstack([x, x[::-1]]), cast([[1, 1, 2, 0.5, 3], [0.5, 1, 1, 0.25, 1.5]], dtype), dtype)


PAIRINGS = [("bfloat16", "bfloat16", "float32"), ("float32", "float64", "bfloat16"), ("float32", "float32", "float64")]
PAIRINGS += [(x, y, out) for x, y in (("float16", "float32"), ("float64",) * 2) for out in WIDE + NARROW] * LONG


@pytest.mark.parametrize(("first", "second", "dtype"), PAIRINGS)
def test_dtype_rounds_once(first, second, dtype):
    for kind in KINDS:
        for rounded_to in (dtype, first):
            x, y = operands(kind, 9, 40, 25, "float64", 0, rounded_to)
            assert check_by_vecdot(cast(x, first), cast(y, second), dtype).dtype == dtype


@pytest.mark.parametrize("dtype", ["int32", "int64"] + ["bool", "int4", "int8", "uint8", "int16", "uint32"] * LONG)
def test_whole_numbers_by_floats(dtype):
    random = np.random.default_rng(0)
    x = random.integers(-(2**63), 2**63, (6, 9)).astype(dtype) if dtype != "bool" else random.random((6, 9)) < 0.5
    check_by_fractions(x, operands(samples.wide_ranging, 6, 9, 7)[1], "float32")


def test_whole_numbers_give_whole_numbers_or_overflow():
    x = np.int32([[2**30, -(2**30), 3], [1, 2, 2**31 - 1]])
    assert lb.matmul(x, x.T).tolist() == (x.astype(object) @ x.T.astype(object)).tolist()
    with pytest.raises(OverflowError):
        lb.matmul(x, x.T, dtype="int32")
