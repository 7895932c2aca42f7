"""The reductions that JAX and TensorFlow compile, run here in NumPy's operations, which need no compiling."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import assert_same, grid, random_codes, round_value
from oracles.reductions import exact, reduced, segment_sums
from reductions.samples import hard_rows, hard_segments
from sampling import one_in

from lastbit._arithmetic.formats import FLOATS
from lastbit._arithmetic.symbolic import Value
from lastbit._engines.array.reduction_ops import ReductionOps
from lastbit._operations.joint_norm import JointNorm
from lastbit._operations.masked_reductions import MaskedReduce
from lastbit._operations.reductions import Reduce
from lastbit._operations.segments import SegmentSum

NAMES = ["sum", "mean", "var", "std", "norm", "vecdot"]
NARROW = [name for name, format in FLOATS.items() if format.bits <= 32]


class NumPyOps(ReductionOps):
    def _scatter(self, function, x, ids, segments):
        out = np.zeros((segments, *x.raw.shape[1:]), x.raw.dtype)
        function.at(out, ids, x.raw)
        return Value(self, out)

    def sum_segments(self, x, ids, segments):
        return self._scatter(np.add, x, ids, segments)

    def largest_of_segments(self, x, ids, segments):
        return self._scatter(np.maximum, x, ids, segments)

    def gather(self, x, ids):
        return Value(self, x.raw[ids])

    def in_slices(self, function, arrays, axis, size):
        raise AssertionError("slices were not asked for")


class UnknownShapes(NumPyOps):
    def known_length(self, raw, axis):
        return None


class Repeated(NumPyOps):
    """As if each row were repeated many times over."""

    def __init__(self, times, known=True):
        super().__init__()
        self.times, self.known = times, known

    def known_length(self, raw, axis):
        return raw.shape[axis] * self.times if self.known else None

    def length(self, raw, axis):
        return super().length(raw, axis) * self.times

    def sum_limbs(self, x, axes):
        return super().sum_limbs(x, axes) * self.times


def lowered(operation, *arrays, ops=None):
    assert operation.lowers(*(x.dtype.name for x in arrays))
    with np.errstate(over="ignore"):
        result = np.asarray(operation.lower(ops or NumPyOps(), *arrays))
    assert result.dtype == operation.dtype
    return result


def check(name, x, dtype, correction=0, y=None, ops=None):
    y = x[::-1] if y is None else y
    result = lowered(Reduce(dtype, name, (-1,), False, correction), *[x, y][: 1 + (name == "vecdot")], ops=ops)
    assert_same(result, reduced(name, x, dtype, -1, y if name == "vecdot" else None, correction))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("ops", [NumPyOps(grouped=True), UnknownShapes()], ids=["known", "unknown"])
def test_hard_rows(name, dtype, ops):
    for length in (1, 2, 3, 37):
        check(name, hard_rows(dtype, length), dtype, ops=ops)
    for row in hard_rows(dtype, 5):  # alone, so that each sets the places itself
        check(name, row[None], dtype, ops=ops)
    check(name, np.zeros((2, 0), dtype), dtype, ops=ops)
    check(name, np.zeros((0, 2), dtype), dtype, ops=ops)


@pytest.mark.parametrize(
    ("source", "target"), one_in(7, list(itertools.product([*NARROW, "int32", "uint32", "int8", "bool"], NARROW)))
)
def test_any_dtypes(source, target):
    x = np.arange(60) % 7 < 3 if source == "bool" else random_codes(source, 60)
    for name in NAMES:
        if FLOATS[target].signed:  # the oracle has no others
            check(name, x.reshape(20, 3), target)
        operation, arrays = Reduce(target, name, (-1,)), [x.reshape(20, 3), x[::-1].reshape(20, 3)]
        arrays = arrays[: 1 + (name == "vecdot")]
        assert_same(lowered(operation, *arrays), operation(*arrays))


@pytest.mark.parametrize("correction", [1, 1.5, -3, 2.99609375, 3, 4, 2**37, -(2**37)])
@pytest.mark.parametrize("ops", [NumPyOps(), UnknownShapes()], ids=["known", "unknown"])
def test_corrections(correction, ops):
    for name in ("var", "std"):
        check(name, hard_rows("float32", 3), "float32", correction, ops=ops)


@given(st.sampled_from(NAMES), st.integers(-149, 100), st.lists(st.integers(0, 140), max_size=7), st.randoms())
def test_sums_of_a_few_bits_carry_and_cancel(name, lowest, places, random):
    """Runs of ones and zeros that cross digits, at any alignment."""
    terms = [random.choice([-1, 1, 2**24 - 1, 1 - 2**24]) * 2.0 ** min(lowest + place, 103) for place in places]
    x = np.float32([terms + [-term for term in terms[::3]]])
    check(name, x, "float32", y=np.abs(x[:, ::-1]))


@pytest.mark.parametrize("length", [3, 100])
def test_roots_and_quotients_next_to_ties(length):
    """Rows whose norm, mean or deviation is a tie of bfloat16, with a far smaller term that decides it."""
    ties = np.float32(np.arange(257, 512, 2))[:, None]
    for nudge in (0, 2.0**-100, -(2.0**-100)):
        rest = np.zeros((len(ties), length - 1), np.float32)
        rest[:, 0] = nudge
        check("norm", np.hstack([ties, rest]), "bfloat16")
        check("mean", np.hstack([ties * length, rest]), "bfloat16")
        check("std", np.hstack([ties, -ties, rest[:, :1]]), "bfloat16", correction=1)


def test_every_bit_of_a_root():
    x = np.nan_to_num(random_codes("float32", 6000)).reshape(-1, 2)
    x[:, 1] = x[:, 0] * np.random.default_rng(0).random(len(x), np.float32).clip(0.01)
    check("norm", x, "float32")


@pytest.mark.parametrize(("times", "known"), [(2**27 - 1, True), (2**29 + 1, True), (3**25, True), (2**36 - 1, False)])
def test_rows_of_billions(times, known):
    x = hard_rows("float32", 4)
    x = np.vstack([x[np.isfinite(x).all(1) & x.any(1)], np.full((2, 4), np.float32([[2**24 - 1], [1 - 2**24]]))])
    for name in NAMES[:5]:
        result = lowered(Reduce("float32", name, (-1,)), x, ops=Repeated(times, known))
        for row, found in zip(x.tolist(), result, strict=True):
            if name == "norm":
                whole = math.isqrt(int(sum(Fraction(v) ** 2 for v in row) * times * 4**300))
                expected = Fraction(2 * whole + 1, 2**301)
            else:
                expected = exact(name, row) * (times if name == "sum" else 1)
            assert found == round_value(expected, grid("float32")), (name, row)


def test_more_terms_than_a_graph_allows_for_give_nan():
    x = np.ones(4, np.float32)
    assert np.isnan(lowered(Reduce("float32", "sum", (-1,)), x, ops=Repeated(2**36, known=False)))


@pytest.mark.parametrize("name", NAMES[:5])
def test_masks(name):
    x = hard_rows("float32", 6)
    mask = np.random.default_rng(0).random(x.shape) < np.linspace(0, 1, len(x))[::-1, None]
    result = lowered(MaskedReduce("float32", name, (-1,), True, int(name == "std")), x, mask)
    expected = [reduced(name, row[m], "float32", correction=int(name == "std")) for row, m in zip(x, mask, strict=True)]
    assert_same(result, np.array(expected)[:, None])


def test_joint_norms_of_mixed_dtypes():
    for a, b in zip(hard_rows("bfloat16", 6), hard_rows("float32", 5)[::-1], strict=True):
        arrays = a.reshape(2, 3), b, np.float16(3).reshape(()), np.zeros((0, 2), np.float32)
        everything = np.concatenate([x.astype(np.float32).ravel() for x in arrays])
        assert_same(lowered(JointNorm("float32", (2, 1, 0, 2)), *arrays), reduced("norm", everything, "float32"))


def test_segments():
    x, ids = hard_segments("float32", 7)
    operation = SegmentSum("float32", int(ids.max()) + 2, -1)
    assert_same(lowered(operation, x, ids), segment_sums(x, ids, operation.segments, "float32"))
    for wrong in (-1, operation.segments, 2**32):
        assert np.isnan(lowered(operation, x, np.append(ids[1:], wrong))).all()
