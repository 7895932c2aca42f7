import gfloat
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles.grids import (
    INTEGERS,
    MODES,
    NARROW,
    WIDE,
    assert_same,
    every_value,
    grid,
    random_codes,
    round_value,
    values,
)

import lastbit as lb

GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def gfloat_format(name):
    info, on = ml_dtypes.finfo(name), grid(name)
    top_nans = 2**info.nmant - 1 if on.infinity else int(on.nan and on.negative_zero)
    return gfloat.FormatInfo(
        name,
        k=info.bits,
        precision=info.nmant + 1,
        bias=1 - info.minexp,
        is_signed=True,
        domain=gfloat.Domain.Extended if on.infinity else gfloat.Domain.Finite,
        has_nz=bool(on.negative_zero),
        num_high_nans=top_nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


def check_against_gfloat(x, target):
    on, info = grid(target), gfloat_format(target)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        if not on.nan:
            wide = np.where(np.isnan(wide), 0, wide)
        for mode, theirs in GFLOAT_MODES.items():
            for saturate in (False, True):
                expected = gfloat.round_ndarray(info, wide, theirs, saturate or not on.nan)
                result = lb.cast(x, target, rounding=mode, saturate=saturate)
                assert result.dtype == np.dtype(target)
                assert_same(result, expected, x)


@pytest.mark.parametrize("target", [*WIDE[1:], *NARROW])
@pytest.mark.parametrize("source", ["float16", "bfloat16"])
def test_every_16_bit_input_matches_gfloat(source, target):
    check_against_gfloat(every_value(source), target)


@pytest.mark.parametrize(
    ("source", "target"), [("float64", "float32"), *((s, t) for s in WIDE[:2] for t in [*WIDE[2:], *NARROW])]
)
def test_both_sides_of_every_boundary_match_gfloat(source, target):
    with np.errstate(all="ignore"):
        if target == "float32":
            edges = (np.arange(256, dtype=np.uint32) << 23)[:, None] + np.uint32([0, 1, 2, 2**23 - 2, 2**23 - 1])
            points = edges.view(np.float32).astype(np.float64).ravel()
        else:
            points = every_value(target).astype(np.float64)
        points = np.unique(np.abs(points[np.isfinite(points)]))
        points = np.append(points, 2 * points[-1] - points[-2])
        marks = np.concatenate([points, (points[1:] + points[:-1]) / 2]).astype(source)
        around = np.concatenate([np.nextafter(marks, 0), marks, np.nextafter(marks, np.inf)])
    check_against_gfloat(np.concatenate([around, -around]), target)


def awkward(source):
    """Random codes, and values near where integer and narrow targets change their behaviour."""
    codes = random_codes(source, 40)
    if "int" in source:
        info = ml_dtypes.iinfo(source)
        near = [s * (2**e + d) for e in (0, 3, 7, 8, 11, 24, 31, 53, 63) for d in (-1, 0, 1, 3) for s in (1, -1)]
        whole = [v for v in [*near, int(info.min), int(info.max)] if info.min <= v <= info.max]
        return np.concatenate([codes, np.array(whole, source)])
    near = [s * (2.0**e + d) for e in (0, 3, 7, 31, 63, 64) for d in (-1, -0.5, 0, 0.5) for s in (1, -1)]
    with np.errstate(all="ignore"):
        return np.concatenate([codes, np.array([*near, 2.5, -0.0, 1e-3, np.inf, -np.inf, np.nan]).astype(source)])


@pytest.mark.parametrize("source", [*WIDE, "float8_e4m3fn", "float8_e5m2fnuz", "int4", "int32", "int64", "uint64"])
def test_every_target_and_mode_matches_fractions(source):
    x = awkward(source)
    for target in [*WIDE, *NARROW, *INTEGERS]:
        on = grid(target)
        for mode in MODES:
            assert_same(lb.cast(x, target, rounding=mode), [round_value(v, on, mode) for v in values(x)], x)


@pytest.mark.parametrize("source", [*NARROW, "float8_e8m0fnu", "float8_e5m3fnu", "int8", "uint8", "uint4", "int16"])
def test_every_narrow_input_widens_exactly(source):
    x = every_value(source)
    assert_same(lb.cast(x, "float32"), [float(v) for v in values(x)], x)


@given(st.floats(), st.sampled_from([*WIDE, *NARROW, *INTEGERS]), st.sampled_from(MODES), st.booleans())
def test_any_float_matches_fractions(x, target, mode, saturate):
    assert_same(lb.cast([x], target, rounding=mode, saturate=saturate), [round_value(x, grid(target), mode, saturate)])


def test_cases_that_others_get_wrong():
    assert np.isnan(lb.cast(np.float32(465), "float8_e4m3fn"))
    assert lb.cast(np.float32(465), "float8_e4m3fn", saturate=True) == 448
    assert lb.cast(1 + 2**-8 + 2**-40, "bfloat16") == 1.0078125
    assert lb.cast(np.array([True, False]), "bfloat16").tolist() == [1, 0]


def test_layout_and_byte_order_change_nothing():
    x = np.random.default_rng(0).standard_normal((70, 33, 60)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    views = [x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[:, :1], x.shape), x[0, 0, 0, ...], x[:0], unaligned]
    for view in views:
        plain = np.array(view, np.float32, order="C")
        assert_same(lb.cast(view, "bfloat16"), plain.astype("bfloat16"))
        assert_same(lb.stochastic_cast(view, "float16", 3, offset=5), lb.stochastic_cast(plain, "float16", 3, offset=5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lb.cast([1.0], "float7"), TypeError, "float7 is not one of"),
        (lambda: lb.cast([1.0], "tf32"), TypeError, "quantize"),
        (lambda: lb.cast([1.0], None), TypeError, "None is not one of"),
        (lambda: lb.cast([1j], "float32"), TypeError, "complex"),
        (lambda: lb.cast(["1"], "float32"), TypeError, "floats and integers"),
        (lambda: lb.cast([1.0], "float32", rounding="nearest"), ValueError, "nearest_even"),
        (lambda: lb.cast([1.0], "float32", rounding="stochastic"), ValueError, "stochastic_cast"),
        (lambda: lb.cast(np.ma.array([1.0], mask=[1]), "float32"), TypeError, "masked"),
    ],
)
def test_bad_arguments_name_the_next_step(call, error, message):
    with pytest.raises(error, match=message):
        call()
