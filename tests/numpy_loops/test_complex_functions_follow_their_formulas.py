import sys

import mpmath
import numpy as np
import pytest
from numpy_loops.stock import errors_of, specials, stock
from oracles.bits import assert_same_bits

from lastbit._numpy.complex_functions import FORMULAS, joined

EXACT = {
    **{name: getattr(mpmath, name.replace("arc", "a"), None) for name in FORMULAS},
    "exp2": lambda z: 2**z,
    "log2": lambda z: mpmath.log(z, 2),
    "float_power": mpmath.power,
}


def normal(seed, dtype=complex, count=100):
    return joined(*np.random.default_rng(seed).standard_normal((2, count))).astype(dtype)


def parts(z):
    return np.stack([z.real, z.imag])


@pytest.mark.parametrize("name", FORMULAS)
def test_accuracy(name):
    ufunc = getattr(np, name)
    arguments = [normal(seed) * np.repeat([1, 1e-9], 50) for seed in range(ufunc.nin)]
    with mpmath.workprec(200):
        rows = zip(*(z.tolist() for z in arguments), strict=True)
        wanted = np.array([complex(EXACT[name](*map(mpmath.mpc, row))) for row in rows])
    assert (abs(ufunc(*arguments) - wanted) <= abs(wanted) * 2.0**-50 * ufunc.nin).all()


# NumPy's own formulas for the others overflow or cancel needlessly.
@pytest.mark.skipif(sys.platform == "win32", reason="and so do those of Microsoft's C library")
@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"expm1", "log1p", "sign", "power", "float_power"}))
def test_branch_cuts_and_extremes_are_numpys(name):
    z = joined(*(plane.ravel() for plane in np.meshgrid(specials(float), specials(float))))
    with np.errstate(all="ignore"):
        found, wanted = parts(getattr(np, name)(z)), parts(stock(getattr(np, name), z))
    np.testing.assert_allclose(found, wanted, rtol=2e-15, atol=1e-322)
    assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_whole_powers_are_products():
    assert np.power(np.array([1 + 1j, 2j, 0, 0, 3]), [8, -2, 0, 2, 5]).tolist() == [16, -0.25, 1, 0, 243]
    assert np.power.accumulate(np.array([1j, 2, 3, 2])).tolist() == [1j, -1, -1, 1]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_arithmetic_rounds_each_step(dtype):
    z, w = normal(0, dtype), normal(1, dtype)
    (a, b), (c, d) = parts(z), parts(w)
    assert_same_bits(parts(z * w), np.stack([a * c - b * d, a * d + b * c]))
    assert_same_bits(np.square(z), z * z)
    assert_same_bits(abs(z), np.hypot(a, b))
    flat = abs(c) >= abs(d)
    ratio = d / c
    smith = np.stack([a + b * ratio, b - a * ratio]) * (1 / (c + d * ratio))
    assert_same_bits(parts(z / w)[:, flat], smith[:, flat])
    np.testing.assert_allclose(z / w * w, z, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(np.reciprocal(w) * w, 1, rtol=8 * np.finfo(dtype).eps)
    assert_same_bits(np.cumprod(z)[1:], np.cumprod(z)[:-1] * z[1:])


def test_errors():
    assert errors_of(np.divide, np.array([1 + 1j]), 0) == {"divide by zero"}
    assert errors_of(np.multiply, np.array([1e200j]), 1e200) == {"overflow"}
    assert errors_of(np.log, np.array([0j, 1])) == {"divide by zero"}
    assert errors_of(np.exp, np.array([1000 + 1j])) == {"overflow"}
    assert errors_of(np.tanh, normal(0)) == errors_of(np.divide, normal(0), normal(1)) == set()
