from fractions import Fraction

import gfloat
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import stream
from oracles.grids import MODES, NARROW, Grid, assert_same, every_value, grid, random_codes, round_value, values
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import lastbit as lb

RNG = np.random.default_rng(0)
BLOCKY = (RNG.standard_normal((12, 64)) * 2.0 ** RNG.integers(-6, 6, (12, 1))).astype(np.float32)
MX = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8"]


@pytest.mark.parametrize("target", ["bfloat16", "float16", *NARROW[2:4], "float4_e2m1fn", "int8"])
def test_a_dtypes_grid_gives_the_values_of_cast(target):
    x = np.concatenate([random_codes("float32", 3000), BLOCKY.ravel()])
    for mode in MODES:
        result = lb.quantize(x, target, rounding=mode)
        assert result.dtype == x.dtype
        assert_same(result, lb.cast(x, target, rounding=mode).astype(np.float32), x)
    assert_same(lb.quantize(x, target, rounding="stochastic", seed=3), lb.stochastic_cast(x, target, 3).astype("f4"))


@settings(max_examples=15)
@given(
    st.integers(2, 8),
    st.integers(1, 30),
    st.integers(-20, 150),
    st.booleans(),
    st.sampled_from(["ieee", "fn", "fnuz", "none"]),
)
def test_any_format_matches_fractions(exponent_bits, mantissa_bits, bias, subnormals, specials):
    format = lb.Format(exponent_bits, mantissa_bits, bias=bias, subnormals=subnormals, specials=specials)
    top = 2**exponent_bits - 1 - (specials == "ieee") - bias
    largest = (2 - Fraction(1 + (specials == "fn"), 2**mantissa_bits)) * Fraction(2) ** top
    on = Grid(
        mantissa_bits + 1,
        1 - bias,
        -largest,
        largest,
        specials == "ieee",
        specials != "none",
        specials != "fnuz",
        subnormals,
    )
    rng = np.random.default_rng(0)
    exponents = np.concatenate(
        [rng.integers(-bias - mantissa_bits - 3, 3 - bias, 60), rng.integers(top - 1, top + 2, 20)]
    )
    x = np.append(np.ldexp(rng.integers(-63, 64, 80) / 32, exponents), [np.nan, np.inf, -0.0, 2.0**-bias])
    assert format.max == largest
    for mode in MODES:
        assert_same(lb.quantize(x, format, rounding=mode), [round_value(v, on, mode) for v in values(x)], x)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "mxfp8", "mxint8", "nvfp4"])
def test_stochastic_rounding_to_a_block_format_is_unbiased_by_default(name):
    """The standard scales would clip 7.99 in each MX format, and 6.3 in NVFP4."""
    value = np.float32(6.3 if name == "nvfp4" else 7.99)
    draws = lb.quantize(np.full(1 << 18, value), name, rounding="stochastic", seed=0).astype(float)
    assert abs(draws.mean() - value) < 5 * draws.std() / len(draws) ** 0.5


def test_tf32_keeps_ten_bits_of_float32():
    x = random_codes("float32", 2000)
    top = (2 - Fraction(1, 1024)) * 2**127
    on = grid("float32")._replace(digits=11, lowest=-top, highest=top)
    assert_same(lb.quantize(x, "tf32"), [round_value(v, on) for v in values(x)], x)


def test_e8m0_is_powers_of_two():
    x = np.ldexp(RNG.integers(8, 16, 2000) / 8, RNG.integers(-127, 127, 2000))
    for mode, theirs in [("nearest_even", "TiesToEven"), ("up", "TowardPositive"), ("down", "TowardNegative")]:
        expected = [gfloat.round_float(formats.format_info_ocp_e8m0, v, gfloat.RoundMode[theirs]) for v in x]
        assert_same(lb.quantize(x, "e8m0", rounding=mode), expected, x)
    assert_same(lb.quantize([0, 1e-60, -1, 1e60, np.nan], "e8m0"), [2.0**-127, 2.0**-127, np.nan, np.nan, np.nan])


def test_a_grid_point_that_the_dtype_lacks_is_overflow():
    assert lb.quantize(np.float16(65504), "bfloat16") == np.inf
    assert lb.quantize(np.float16(65504), "bfloat16", saturate=True) == 65280
    assert lb.quantize(np.array(1e9, "bfloat16"), "float16", saturate=True) == 65280


@pytest.mark.parametrize("bits", [1, 3, 8, 20, 32])
def test_the_callers_noise_matches_gfloat(bits):
    x = np.concatenate([BLOCKY.ravel(), BLOCKY.astype("bfloat16").astype(np.float32).ravel() / 64])
    noise = RNG.integers(0, 2**bits, x.shape)
    result = lb.quantize(x, "float8_e5m2", rounding="stochastic", random_bits=bits, noise=noise)
    info, mode = formats.format_info_ocp_e5m2, gfloat.RoundMode.Stochastic
    assert_same(result, gfloat.round_ndarray(info, x.astype(float), mode, srbits=noise, srnumbits=bits), x)


@pytest.mark.parametrize("bits", [1, 3])
def test_few_bits_have_no_mean_error(bits):
    x = every_value("bfloat16")[0x3F80:0x4000].astype(np.float32)
    draws = [lb.quantize(x, "float8_e5m2", rounding="stochastic", random_bits=bits, noise=n) for n in range(2**bits)]
    assert np.mean(draws, dtype=float) == x.mean(dtype=float)


@pytest.mark.parametrize("bits", [3, 20])
def test_seeded_few_bits_are_the_streams_leading_bits_inverted(bits):
    x = BLOCKY.ravel()
    leading = np.array([stream.digit("philox", 7, i, 0) << 16 | stream.digit("philox", 7, i, 1) for i in range(x.size)])
    options = {"format": "float8_e5m2", "rounding": "stochastic", "random_bits": bits}
    noise = 2**bits - 1 - (leading >> (32 - bits))
    assert_same(lb.quantize(x, seed=7, **options), lb.quantize(x, noise=noise, **options))


@pytest.mark.parametrize("name", MX)
def test_mx_formats_match_gfloat(name):
    info = getattr(formats, f"format_info_{name}")
    x = np.concatenate([BLOCKY, BLOCKY[:2] * np.float32(2.0**-135), BLOCKY[:2] * 2.0**110, np.zeros((1, 64), "f4")])
    expected = [
        gfloat.quantize_block(info, block, gfloat.compute_scale_amax) for block in x.astype(float).reshape(-1, 32)
    ]
    result = lb.quantize(x, name)
    assert_same(result + 0, np.reshape(expected, x.shape) + 0, x)
    scales, elements = lb.quantize(x, name, return_parts=True)
    assert_same(np.repeat(scales, 32, -1).astype(float) * elements, result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "element"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)])
def test_mx_formats_match_torchao(name, element, dtype):
    x = torch.from_numpy(BLOCKY).to(dtype)
    assert torch.equal(lb.quantize(x, name), MXTensor.to_mx(x, element, 32).dequantize(dtype))


def test_nvfp4_matches_torchao():
    x = torch.from_numpy(BLOCKY)
    assert torch.equal(lb.quantize(x, "nvfp4"), NVFP4Tensor.to_nvfp4(x).dequantize(torch.float32))
    scale = x.abs().max() / (448 * 6)
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)
    # torchao rounds the product of the three factors twice.
    lb.testing.assert_close(lb.quantize(x, "nvfp4", tensor_scale=scale), theirs, max_ulps=1)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_stochastic_blocks_follow_the_rule_on_the_scaled_grid(name):
    x = BLOCKY[:3]
    scales, elements = lb.quantize(x, name, rounding="stochastic", seed=2, return_parts=True)
    spread = np.repeat(scales, 64 // scales.shape[1], 1)
    quotients = [Fraction(v) / Fraction(s) for v, s in zip(values(x), values(spread), strict=True)]
    assert_same(
        elements, [round_value(q, grid("float4_e2m1fn"), stream.below("philox", 2, i)) for i, q in enumerate(quotients)]
    )
    assert_same(lb.quantize(x, name, rounding="stochastic", seed=2), spread * elements)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_blocks_may_be_ragged_on_any_axis_and_keep_faults_to_themselves(name):
    padded = BLOCKY.copy()
    padded[:, 41:] = 0
    expected = lb.quantize(padded, name)[:, :41]
    assert_same(lb.quantize(BLOCKY[:, :41].astype(">f4").T, name, axis=0), expected.T)
    padded[0, 33], padded[1, 40] = np.nan, -np.inf
    expected[:2, 32:] = np.nan
    assert_same(lb.quantize(padded[:, :41], name), expected)
    assert [part.shape for part in lb.quantize(np.empty((3, 0)), name, return_parts=True)] == [(3, 0), (3, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp5"}, "format must be one of"),
        ({"seed": 1}, "would be ignored"),
        ({"rounding": "stochastic"}, "either a seed or noise"),
        ({"rounding": "stochastic", "noise": 1}, "random_bits="),
        ({"rounding": "stochastic", "noise": 4, "random_bits": 2}, "takes 0 to 3"),
        ({"rounding": "stochastic", "noise": [1, 2], "random_bits": 2}, "does not broadcast"),
        ({"rounding": "stochastic", "seed": 1, "random_bits": 33}, "from 1 to 32"),
        ({"return_parts": True}, "only block formats"),
        ({"tensor_scale": 2.0}, "nvfp4"),
        ({"format": "nvfp4", "tensor_scale": 0.0}, "positive and finite"),
        ({"format": "mxfp4", "axis": 2}, "axis 2"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lb.quantize(BLOCKY, **{"format": "float8_e5m2"} | options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [((0, 3), {}, "exponent_bits"), ((4, 0), {}, "mantissa bit"), ((11, 52), {"bias": 0}, "float64's range")],
)
def test_impossible_formats_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        lb.Format(*arguments, **options)
