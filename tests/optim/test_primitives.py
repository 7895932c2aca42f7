import ctypes
import ctypes.util
from fractions import Fraction

import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_binary32
from hypothesis import given
from hypothesis import strategies as st

from lastbit._arithmetic.optimizers.powers import pow_single
from lastbit._engines.array.float_ops import fma


def nearest(exact, width):
    if abs(exact) >= 2**1024 - 2**970:
        return np.inf if exact > 0 else -np.inf
    double = float(exact)
    if width == 64:
        return double
    if Fraction(double) != exact and not np.float64(double).view(np.int64) & 1:
        double = float(np.nextafter(double, np.inf if exact > double else -np.inf))
    return gfloat.round_float(format_info_binary32, double)


@pytest.mark.parametrize("width", [32, 64])
@given(data=st.data())
def test_fma_rounds_once(width, data):
    finite = st.floats(width=width, allow_nan=False, allow_infinity=False)
    a, b, c = np.array(data.draw(st.lists(st.tuples(finite, finite, finite), min_size=1)), f"float{width}").T
    with np.errstate(all="ignore"):
        for addend in (c, np.nan_to_num(-a * b)):
            rows = zip(a.tolist(), b.tolist(), addend.tolist(), strict=True)
            assert fma(a, b, addend).tolist() == [
                nearest(Fraction(x) * Fraction(y) + Fraction(z), width) for x, y, z in rows
            ]


@pytest.mark.parametrize(("addend", "half_step"), [(1 + 2**-23, -24), (2**-127 + 2**-149, -150)])
def test_fma_is_not_misled_by_a_float64_that_is_halfway(addend, half_step):
    scale = 2.0 ** (half_step // 2)
    a, b, c = np.float32([[(1 + 2**-23) * scale], [(1 - 2**-23) * scale], [addend]])
    assert fma(a, b, c).tolist() == [addend] != (a.astype(float) * b + c).astype(np.float32).tolist()


def test_the_power_is_that_of_linux():
    powf = ctypes.CDLL(ctypes.util.find_library("m")).powf
    powf.restype, powf.argtypes = ctypes.c_float, [ctypes.c_float] * 2
    for x in np.float32([0.9, 0.96, 0.999, *np.random.default_rng(0).random(40)]).tolist():
        assert [float(np.float32(pow_single(x, t))) for t in range(900)] == [powf(x, t) for t in range(900)]
