from fractions import Fraction

import numpy as np
import pytest
from numpy_loops.stock import errors_of
from oracles.bits import assert_same_bits
from oracles.grids import grid, round_value

RNG = np.random.default_rng(0)


def normal(shape, dtype):
    return RNG.standard_normal(shape).astype(dtype)


def exactly(x):
    return np.frompyfunc(lambda value: Fraction(float(value)), 1, 1)(x)


def rounded(x, dtype):
    return np.array([round_value(Fraction(value), grid(dtype)) for value in np.ravel(x)], dtype).reshape(np.shape(x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("matmul", (5, 9), (9, 4)),
        ("matmul", (9,), (9,)),
        ("matmul", (2, 1, 3, 9), (4, 9, 2)),
        ("matmul", (3, 5, 9), (9,)),
        ("matmul", (3, 0), (0, 2)),
        ("matmul", (0, 3), (3, 2)),
        ("vecdot", (4, 1, 30), (3, 30)),
        ("matvec", (2, 5, 9), (9,)),
        ("vecmat", (3, 9), (9, 4)),
        # These are too large for the loop in machine code.
        ("matmul", (2, 20, 3), (3, 20)),
        ("vecdot", (2, 300), (2, 300)),
        ("matvec", (2, 2, 300), (300,)),
        ("vecmat", (300,), (2, 300, 2)),
    ],
)
def test_real_products(name, first, second, dtype):
    ufunc, x, y = getattr(np, name), normal(first, dtype), normal(second, dtype)
    assert_same_bits(ufunc(x, y), rounded(ufunc(exactly(x), exactly(y)), dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_products_that_cancel_or_tie(dtype):
    info = np.finfo(dtype)
    sizes = [0, 1, 3, info.eps / 2, info.eps**2, info.eps**3, info.smallest_subnormal, info.max**0.49]
    for _ in range(300):
        x, y = (RNG.choice(sizes, 6).astype(dtype) * RNG.choice(np.int8([-1, 1]), 6) for _ in range(2))
        assert_same_bits(x @ y, rounded(exactly(x) @ exactly(y), dtype) + 0)


@pytest.mark.parametrize("side", [6, 16])
def test_layouts_and_outputs(side):
    x, y = normal((3, side, side), "float32"), normal((side, side), "float32")
    wanted = rounded(exactly(x) @ exactly(y), "float32")
    assert_same_bits(x[::-1, ::-1, ::-1] @ np.asfortranarray(y)[::-1], wanted[::-1, ::-1])
    assert_same_bits(np.matmul(x, y, out=np.empty((side, 2 * side, 3), "float32").T[:, ::-2]), wanted)
    assert_same_bits(np.broadcast_to(x[0], x.shape) @ y, np.stack([wanted[0]] * 3))
    x @= y
    assert_same_bits(x, wanted)


@pytest.mark.parametrize(("name", "sign"), [("matmul", 1), ("vecmat", -1)])
def test_complex_products(name, sign):
    x, y = normal((3, 14), "float32").view("complex64"), normal((7, 8), "float32").view("complex64")
    a, b, c, d = map(exactly, (x.real, sign * x.imag, y.real, y.imag))
    found = getattr(np, name)(x, y)
    assert_same_bits(found.real, rounded(a @ c - b @ d, "float32"))
    assert_same_bits(found.imag, rounded(a @ d + b @ c, "float32"))


def test_zeros_and_errors_are_numpys():
    for length in (1, 300):
        assert not np.signbit(np.full(length, -0.0) @ np.ones(length))
    ones = np.ones((2, 2))
    assert errors_of(np.matmul, ones * 1e200, ones * 1e200) == {"overflow"}
    assert errors_of(np.matmul, [[np.inf, -np.inf], [np.nan, 1]], ones) == {"invalid value"}
    assert errors_of(np.matmul, [[np.inf, 1], [np.nan, 1]], ones) == set()
