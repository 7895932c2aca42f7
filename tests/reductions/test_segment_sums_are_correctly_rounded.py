import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import NARROW, WIDE, assert_same, every_value, random_codes, values
from oracles.reductions import segment_sums
from reductions.samples import hard_rows, hard_segments
from sampling import LONG

import lastbit as lb
from lastbit._engines.cpu import threads


def check(x, ids, count, dtype=None):
    result = lb.segment_sum(x, ids, count, dtype=dtype)
    assert_same(result, segment_sums(x, ids, count, result.dtype.name))
    return result


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("spread", [1, 400])
def test_hard_segments_of_scalars(dtype, spread):
    """Spread out, the segments fill several tiles, and most are empty."""
    for length in (3, 77):
        x, ids = hard_segments(dtype, length)
        assert check(x, ids * spread, 29 * spread).dtype == dtype


@pytest.mark.parametrize("dtype", WIDE)
def test_hard_columns(dtype):
    x = np.ascontiguousarray(hard_rows(dtype, 21).T)
    for count, last in ((2, 1), (500, 300)):
        check(np.concatenate([x, x[::-1]]), np.repeat([last, 0], 21), count)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(("rows", "columns", "count"), [(900, 1, 400), (90, 3, 9), (60, 17, 70), (5, 1031, 3)])
def test_short_segments_where_ties_are_common(dtype, rows, columns, count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)) * 2.0 ** rng.integers(-2, 2, (rows, columns))
    check(x.astype(dtype), rng.integers(0, count, rows), count)


@given(st.lists(st.tuples(st.floats(), st.integers(0, 3)), max_size=40), st.sampled_from(WIDE[:2]))
def test_any_floats(pairs, dtype):
    with np.errstate(over="ignore"):
        x = np.array([x for x, _ in pairs], dtype)
    check(x, [i for _, i in pairs], 4)


@pytest.mark.parametrize(
    ("source", "target"), [("float64", "bfloat16"), ("float32", "float64"), ("bfloat16", "float32")]
)
def test_another_result_dtype_rounds_once(source, target):
    assert check(*hard_segments(source, 77), 29, target).dtype == target
    assert lb.segment_sum([1, 2**-8, 2**-70], [0, 0, 0], 1, dtype="bfloat16") == 1.0078125


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", *(NARROW if LONG else ["float8_e4m3fnuz"])])
def test_narrow_formats_as_data_and_as_results(dtype):
    x = np.tile(every_value(dtype), 3)
    assert check(x, np.random.default_rng(0).integers(0, 200, len(x)), 200).dtype == np.float32
    x, ids = hard_segments("float32", 9)
    result = lb.segment_sum(x, ids * 400, 12_000, dtype=dtype)
    assert_same(result[::400], np.stack([lb.sum(x[ids == i], dtype=dtype) for i in range(30)]))
    assert_same(result[1::400], np.repeat(lb.sum(x[:0], dtype=dtype), 30))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", *(["int4", "uint16", "int32", "int64"] if LONG else [])])
def test_integers(dtype):
    x, ids = random_codes(dtype, 200) if dtype != "bool" else np.arange(200) % 3 == 0, np.arange(200) % 7
    check(x, ids, 8, "float64")
    x = x >> 7 if x.itemsize == 8 else x
    result = lb.segment_sum(x, ids, 8)
    assert result.dtype == np.int64
    assert result.tolist() == [sum(values(x[ids == i])) for i in range(8)]


def test_integer_sums_are_exact_or_refused():
    big = np.array([2**63 - 1, 2**63 - 1, -(2**63), -(2**62) + 1])
    assert lb.segment_sum(big, [1] * 4, 2).tolist() == [0, 2**62 - 1]
    with pytest.raises(OverflowError, match="float dtype"):
        lb.segment_sum(big, [0, 0, 1, 2], 3)


def test_complex_numbers_sum_part_by_part():
    x = np.array([1e8 + 1j, 2j, 1 + 1e8j, -1e8 - 1e8j], np.complex64)
    for view in (x, x.astype(">c8"), np.repeat(x, 2)[::2]):
        assert lb.segment_sum(view, [0, 1, 0, 0], 2).tolist() == [1 + 1j, 2j]


def test_every_layout_of_data_and_ids():
    x = np.random.default_rng(0).standard_normal((12, 4, 5)).astype(np.float32)
    x.flags.writeable = False
    views = [x, x.T, x[::-2, :, 1:], x[:, 0, 0], x[:, :, 0], x[:, 1], x.astype(">f4")]
    for view in [*views, *(np.broadcast_to(part, x.shape) for part in (x[:1], x[:, :1, :1], x[0, 0, 0]))]:
        ids = np.arange(len(view)) % 3
        expected = check(view, ids, 4)
        for other in (ids.astype("u1"), ids.astype(">i4"), ids.astype("u8"), np.repeat(ids, 2)[::2], ids.tolist()):
            assert_same(lb.segment_sum(view, other, np.int8(4)), expected)


def test_empty_input_and_empty_segments():
    assert_same(lb.segment_sum(np.empty((0, 2)), [], 3), np.zeros((3, 2)))
    assert lb.segment_sum([], [], 0).shape == (0,)
    assert lb.segment_sum(np.empty((2, 0)), [0, 1], 3).shape == (3, 0)
    assert_same(lb.segment_sum([-0.0, -0.0, 0.0], [0, 2, 2], 3), [-0.0, 0, 0])


@pytest.mark.parametrize("dtype", WIDE[:2])
@pytest.mark.parametrize(("columns", "count", "crowded"), [(1, 40, 0), (1, 20_000, 0), (9, 2000, 0), (1100, 40, 1)])
def test_threads_and_order_change_nothing(dtype, columns, count, crowded, monkeypatch):
    """Threads share out the rows of one tile, the tiles, or the columns of a crowded segment."""
    monkeypatch.setattr(threads, "GRAIN", 64)
    x, ids = hard_segments(dtype, 9)
    expected = segment_sums(x, ids, 40, dtype)
    if crowded:
        x, ids = np.append(x, np.zeros(300, dtype)), np.append(ids, [39] * 300)
    spread, x = count // 40, np.repeat(x[:, None], columns, 1)
    for number, order in (("2", slice(None)), ("3", np.argsort(ids)), ("5", slice(None, None, -1))):
        monkeypatch.setenv("LASTBIT_NUM_THREADS", number)
        result = lb.segment_sum(x[order], ids[order] * spread, count)
        assert_same(result[::spread], np.repeat(expected[:, None], columns, 1))


def test_flush_to_zero_changes_nothing():
    import torch

    x, ids = hard_segments("float32", 9)
    assert torch.set_flush_denormal(True)
    try:
        result = lb.segment_sum(x, ids, 29)
    finally:
        torch.set_flush_denormal(False)
    assert_same(result, segment_sums(x, ids, 29, "float32"))
    assert ((result != 0) & (np.abs(result) < 2.0**-126)).any()


@pytest.mark.parametrize("seed", range(400 if LONG else 8))
def test_random_shapes_give_the_bits_of_sum(seed, monkeypatch):
    monkeypatch.setattr(threads, "GRAIN", 256)
    monkeypatch.setenv("LASTBIT_NUM_THREADS", str(1 + seed % 3))
    rng, dtype = np.random.default_rng(seed), WIDE[seed % 4]
    rows, columns, count = (int(2 ** rng.uniform(0, top)) for top in (11, 11, 13))
    with np.errstate(over="ignore"):
        x = (rng.standard_normal((rows, columns)) * 2.0 ** rng.integers(-(seed * 13 % 90), 9, (rows, columns))).astype(
            dtype
        )
    ids = rng.choice(rng.integers(0, count, 60), rows)
    x, ids = np.concatenate([x, -x[rows // 9 :]]), np.concatenate([ids, ids[rows // 9 :]])
    result = lb.segment_sum(x, ids, count)
    for segment in np.unique(ids):
        assert_same(result[segment], lb.sum(x[ids == segment], 0))
        result[segment] = 0
    assert not result.view(np.uint8).any()


@pytest.mark.parametrize(
    ("data", "ids", "count", "error", "message"),
    [
        ([1.0, 2.0], [0, 3], 3, ValueError, "less than num_segments=3, but 3 is among them; raise"),
        ([1.0, 2.0], [-1, -2], 3, ValueError, "-1 is among them, with 1 more"),
        ([1.0], np.uint64([2**64 - 1]), 3, ValueError, str(2**64 - 1)),
        (np.empty((1, 0)), [0], 0, ValueError, "num_segments=0"),
        ([1.0, 2.0], [0], 3, ValueError, r"shape \(1,\), but data of shape \(2,\)"),
        ([[1.0]], [[0]], 3, ValueError, "flatten the ids"),
        ([1.0], 0, 3, ValueError, r"shape \(\)"),
        (1.0, [0], 3, ValueError, "not a scalar"),
        ([1.0], [0.0], 3, TypeError, "not float64; convert"),
        ([1.0], [True], 3, TypeError, "not bool"),
        (["a"], [0], 3, TypeError, "U1"),
        ([1.0], [0], 3.0, TypeError, "must be an integer, not 3.0"),
        ([1.0], [0], True, TypeError, "not True"),
        ([1.0], [0], -1, ValueError, "0 or more, not -1"),
    ],
)
def test_bad_arguments_are_named(data, ids, count, error, message):
    with pytest.raises(error, match=message):
        lb.segment_sum(data, ids, count)
