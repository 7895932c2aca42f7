import tracemalloc
from fractions import Fraction
from functools import partial
from itertools import product

import numpy as np
import pytest
from oracles import blocks, stream
from oracles.grids import MODES, WIDE, assert_same, grid, step_at
from sampling import one_in

import lastbit as lb
from lastbit._arithmetic.casts import blocks as rules
from lastbit._arithmetic.formats import BLOCKS, FLOATS
from lastbit._arithmetic.symbolic import Value
from lastbit._engines.array.reduction_ops import ReductionOps
from lastbit._engines.array.word_ops import ArrayOps
from lastbit._operations.base import Operation

NORMAL = np.random.default_rng(0).standard_normal((64, 1024)).astype(np.float32)


class NumPyOps(ArrayOps):
    largest = ReductionOps.largest


@pytest.fixture(params=["compiled", "arrays"])
def engine(request, monkeypatch):
    """The compiled kernel divides in floats. The one that JAX and TensorFlow get runs here on NumPy's integers."""

    def lowered(operation, *arrays):
        with np.errstate(all="ignore"):
            return operation.kernel_for("array")(NumPyOps(), *arrays)

    if request.param == "arrays":
        monkeypatch.setattr(Operation, "__call__", lowered)


def length_of(name):
    return 16 if name == "nvfp4" else 32


def in_float64(quotient):
    return Fraction(float(quotient)) or quotient if abs(quotient) < 99 else quotient


CASES = [
    (name, dtype, scale)
    for turn, name in enumerate(blocks.ELEMENTS)
    for dtype, scale in one_in(3 if name == "nvfp4" else 8, product(WIDE, ["standard", "up"]), turn + 2)
]


@pytest.mark.parametrize(("name", "dtype", "scale"), CASES)
def test_every_mode(engine, name, dtype, scale):
    x = blocks.sample(dtype, (8, 37))
    outers = [1.0, 0.3, 1e-42, 3e36, 1.1e-7, 2.0**-20] if name == "nvfp4" else [None] * 6
    for mode, outer in zip(MODES, outers, strict=True):
        expected = blocks.quantize(x, name, (1, length_of(name)), mode, np.float32(outer or 1), scale == "up")
        assert_same(lb.quantize(x, name, rounding=mode, scale=scale, tensor_scale=outer), expected[2], x)


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [("nvfp4", "float32", "up"), ("nvfp4", "float64", "standard"), ("mxint8", "bfloat16", "up")],
)
def test_stochastic_parts(engine, name, dtype, scale):
    x, outer = blocks.sample(dtype, (8, 37)), np.float32(0.7) if name == "nvfp4" else None
    options = {"seed": 5, "offset": 2**32 - 99, "scale": scale, "saturate": True, "tensor_scale": outer}
    parts = lb.quantize(x, name, rounding="stochastic", return_parts=True, **options)

    def mode(i):
        return stream.below("philox", 5, 2**32 - 99 + i)

    expected = blocks.quantize(x, name, (1, length_of(name)), mode, outer or 1, scale == "up", True)
    for part, right in zip(parts, expected, strict=False):
        assert part.dtype == np.float32
        assert_same(part, right)


@pytest.mark.parametrize("name", one_in(2, ["mxfp4", "mxfp8_e4m3", "mxint8"]))
def test_over_all_noise_the_mean_is_x(name):
    """In these blocks no fraction of a step has more than 10 bits."""
    rng = np.random.default_rng(1)
    x = np.ldexp(rng.integers(-255, 256, (6, 32)), [[-133], [-128], [-9], [0], [50], [118]]).astype("bfloat16")
    x[2, 0] = 255 * 2.0**-9
    noise = np.arange(1024).reshape(-1, 1, 1)
    options = {"rounding": "stochastic", "random_bits": 10, "noise": noise}
    means = [
        lb.quantize(np.broadcast_to(x, (1024, 6, 32)), name, scale=scale, **options).astype(float).mean(0)
        for scale in ("up", "standard")
    ]
    assert (means[0] == x).all()
    assert means[1][2, 0] < x[2, 0]


class Digits:
    """A stream in which all elements share some first digits, and between them have every next one."""

    def __init__(self, known):
        self.known = known

    def digit(self, ops, k):
        k, every = int(getattr(k, "raw", k)), np.arange(65536, dtype=np.uint32)
        return Value(ops, every * (k == len(self.known)) + np.uint32(self.known[k] if k < len(self.known) else 0))


@pytest.mark.parametrize("up", [True, False])
@pytest.mark.parametrize(("dtype", "value"), [("float32", 0.9), ("float32", 3e-7), ("float64", 0.31)])
def test_nvfp4_rounds_up_as_often_as_it_should(dtype, value, up):
    """Trying all 65,536 values of one digit after another finds the chance of rounding up to 96 bits. With standard
    scales it is that of the float64 quotient."""
    ops, spec = ArrayOps(), rules.BlockSpec(FLOATS[dtype], BLOCKS["nvfp4"], up, alg="philox", parts=True)
    x, outer, scale = np.full(65536, value, dtype), np.float32([0.3]), np.array([0.6875], "float8_e4m3fn")
    words = [Value(ops, a.view(f"u{a.itemsize}").astype(f"uint{spec.width}")) for a in (x, scale, outer)]
    quotient = Fraction(float(x[0])) / Fraction(0.6875) / Fraction(float(outer[0]))
    step = step_at(quotient, grid("float4_e2m1fn"))
    lower, known, chance = quotient // step * step, [], Fraction(0)
    for depth in range(1, 7):
        codes = rules.quantize(ops, spec, rules.element_constants(spec, "stochastic"), *words, Digits(known), None)
        elements = codes.raw.astype(np.uint32).view(np.float32)
        count = int((elements != float(lower)).sum())
        assert elements.tolist() == [float(lower + step)] * count + [float(lower)] * (65536 - count)
        # Later digits were 0, so the last value that rounded up is the one that they decide.
        known.append(max(count - 1, 0))
        chance += Fraction(known[-1], 65536**depth)
    mean = lower + chance * step
    assert 0 < (quotient if up else in_float64(quotient)) - mean <= step / 2**96
    assert abs(in_float64(quotient) - quotient) > step / 2**90


@pytest.mark.parametrize("scale", ["standard", "up"])
@pytest.mark.parametrize(("dtype", "digits"), [("float32", 1), ("float64", 3)])
def test_later_digits_settle_ties(engine, dtype, digits, scale):
    """Each block has one element whose fraction starts as its random number does."""
    starts = [
        sum(stream.digit("philox", 9, 16 * i + 1, k) / 65536 ** (k + 1) for k in range(digits)) for i in range(60)
    ]
    x, step = np.zeros((60, 16), dtype), 0.5 * 1.375 * float(np.float32(0.3))
    x[:, 0], x[:, 1] = 6 * 0.3 * 1.37, (np.array(starts) + 0.5 / 65536**digits) * step
    options = np.float32(0.3), scale == "up", False, Fraction if scale == "up" else in_float64
    expected = blocks.quantize(x, "nvfp4", (1, 16), partial(stream.below, "philox", 9), *options)
    assert (expected[0] == 1.375).all()
    assert 15 < np.count_nonzero(expected[1][:, 1]) < 45
    assert_same(lb.quantize(x, "nvfp4", rounding="stochastic", seed=9, tensor_scale=0.3, scale=scale), expected[2])


@pytest.mark.parametrize("target", ["int8", "int64"])
def test_later_digits_settle_the_ties_of_a_cast_too(engine, target):
    x = [-sum(stream.digit("philox", 9, i, k) / 65536 ** (k + 1) for k in range(3)) - 2.0**-49 for i in range(60)]
    expected = [-stream.below("philox", 9, i)(Fraction(-v)) for i, v in enumerate(x)]
    assert 15 < -sum(expected) < 45
    assert lb.stochastic_cast(x, target, 9).tolist() == expected


@pytest.mark.parametrize("scale", ["standard", "up"])
@pytest.mark.parametrize(("dtype", "bits"), one_in(3, [("float32", 32), ("float32", 2), ("float64", 32)]))
def test_few_bits_carry_at_the_right_noise(engine, dtype, bits, scale):
    x, outer, least = blocks.sample(dtype, (4, 32)), np.float32(0.3), np.zeros(128, np.int64)

    def least_noise_that_carries(i):
        return lambda f: least.__setitem__(i, 2**bits - round(f * 2**bits)) or False

    options = outer, scale == "up", False, Fraction if scale == "up" else in_float64
    blocks.quantize(x, "nvfp4", (1, 16), least_noise_that_carries, *options)
    for noise in np.clip([least - 1, least], 0, 2**bits - 1):
        expected = blocks.quantize(x, "nvfp4", (1, 16), lambda i, n=noise: lambda f: int(n[i] >= least[i]), *options)
        given = {"random_bits": bits, "noise": noise.reshape(x.shape), "tensor_scale": outer, "scale": scale}
        assert_same(lb.quantize(x, "nvfp4", rounding="stochastic", **given), expected[2], x)


def test_where_clipping_cannot_be_avoided_it_is_asked_for_or_seen():
    for x, name, loud, clipped in [
        (np.float32([2688]), "nvfp4", 2688, 2688),
        (np.float32([2689]), "nvfp4", np.nan, 2688),
        (np.float16([60000]), "mxfp4", np.inf, 65504),
        (np.float64([-1e40]), "mxfp4", np.nan, -6 * 2.0**127),
    ]:
        assert_same(lb.quantize(x, name, scale="up"), [loud])
        assert_same(lb.quantize(x, name, scale="up", saturate=True), [clipped])


@pytest.mark.parametrize("scale", ["standard", "up"])
@pytest.mark.parametrize("dtype", one_in(4, WIDE, 1))
def test_the_automatic_tensor_scale(engine, dtype, scale):
    for x in [*blocks.sample(dtype, (7, 20)), np.array([2688], dtype), np.array([np.nan], dtype)]:
        outer = blocks.tensor_scale(x, scale == "up")
        expected = blocks.quantize(x, "nvfp4", (16,), outer=outer, up=scale == "up")
        assert_same(lb.quantize(x, "nvfp4", tensor_scale="auto", scale=scale), expected[2], x)
        parts = lb.quantize(x, "nvfp4", tensor_scale="auto", scale=scale, return_parts=True)
        for part, right in zip(parts, [*expected[:2], np.float32(outer)], strict=True):
            assert_same(part, right)


def test_the_automatic_scale_sees_every_element_and_keeps_small_tensors():
    x = NORMAL * np.float32(1e-3)
    assert np.count_nonzero(lb.quantize(x, "nvfp4")) < 99
    assert np.linalg.norm(lb.quantize(x, "nvfp4", tensor_scale="auto") - x) < 0.1 * np.linalg.norm(x)
    for place in (0, 4095, 4096, x.size - 1):
        y = x.copy()
        y.flat[place] = -2688
        assert [lb.quantize(a, "nvfp4", tensor_scale="auto", return_parts=True)[2] for a in (y, y.T)] == [1, 1]
    assert lb.quantize(x[:0], "nvfp4", tensor_scale="auto", block=(4, 4)).shape == (0, 1024)


def test_with_both_options_a_16_bit_result_is_the_exact_product():
    x = NORMAL[:4].astype("bfloat16")
    scales, elements, outer = lb.quantize(x, "nvfp4", tensor_scale="auto", scale="up", return_parts=True)
    assert_same(lb.quantize(x, "nvfp4", tensor_scale="auto", scale="up"), np.repeat(scales, 16, 1) * elements * outer)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_any_block_on_any_shape(engine, name):
    rng = np.random.default_rng(2)
    for turn in range(24):
        shape = tuple(rng.choice([1, 2, 3, 5, 8, 17, 40], 3).tolist())
        shape = (min(shape[0], 3), *shape[1:]) if turn else (2, 1, 700)
        pair, axis = tuple(rng.choice([1, 2, 4, 7, 16, 33, 600], 2).tolist()), turn % 4
        lengths = (1, *pair) if axis == 3 else tuple(pair[0] if i == axis else 1 for i in range(3))
        options = {"block": pair} if axis == 3 else {"block": pair[0], "axis": axis}
        x = (rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 4, shape)).astype(np.float32)
        scales, _, expected = blocks.quantize(x, name, lengths)
        assert_same(lb.quantize(x, name, **options), expected)
        assert_same(lb.quantize(x, name, return_parts=True, **options)[0], scales)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_in_square_blocks_a_weight_and_its_transpose_round_alike(name):
    x = NORMAL[:41, :70]
    assert_same(lb.quantize(x.T, name, block=(16, 16)), lb.quantize(x, name, block=(16, 16)).T)
    assert (lb.quantize(x.T, name) != lb.quantize(x, name).T).any()


@pytest.mark.parametrize("options", [{"axis": 0}, {"block": (24, 24)}, {"block": 50}])
def test_threads_change_nothing(monkeypatch, options):
    x, results = np.tile(NORMAL, (13, 1))[:, :1001], []
    for threads in "13":
        monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
        results.append(lb.quantize(x, "nvfp4", rounding="stochastic", seed=1, tensor_scale="auto", **options))
    assert_same(*results)


@pytest.mark.parametrize("x", [NORMAL, NORMAL.T], ids=["plain", "transposed"])
def test_nvfp4_needs_no_large_temporary(x):
    lb.quantize(x, "nvfp4", tensor_scale="auto")
    tracemalloc.start()
    try:
        lb.quantize(x, "nvfp4", tensor_scale="auto")
        assert tracemalloc.get_traced_memory()[1] < 1.1 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": 2.0}, ValueError, "scale must be one of standard, up"),
        ({"format": "bfloat16", "scale": "up"}, ValueError, "only block formats take scale="),
        ({"format": "bfloat16", "block": 8}, ValueError, "only block formats take block="),
        ({"format": "mxfp4", "tensor_scale": "auto"}, ValueError, "belongs to the format 'nvfp4'"),
        ({"tensor_scale": "max"}, ValueError, "'auto' or one number"),
        ({"tensor_scale": 1e60}, ValueError, "positive and finite"),
        ({"block": 0}, ValueError, "from 1 to"),
        ({"block": (16, -1)}, ValueError, "from 1 to"),
        ({"block": 16.0}, TypeError, "a length, or a pair"),
        ({"block": (2, 2, 2)}, TypeError, "a length, or a pair"),
        ({"block": (16, 16), "axis": 0}, ValueError, "last two axes"),
        ({"block": (16, 16), "x": NORMAL[0]}, ValueError, "x has one"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        lb.quantize(**{"x": NORMAL, "format": "nvfp4"} | options)
