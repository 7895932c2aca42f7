"""Bit for bit, against the formulas written in fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from oracles.bits import assert_same_bits
from oracles.grids import assert_same, grid, round_value
from oracles.reductions import reduced
from reproducible.matrices import uniform
from torch import linalg

from lastbit._engines.cpu.linalg import inner_products

BY_LENGTH = [0, 1, 2, 3, 7, 8, 9, 16, 41]


def _hard_lines(length, rng):
    """Pairs of stacks of lines, by what is hard about their sums."""
    shape = 60, 1, length
    x, y = rng.standard_normal((2, *shape))
    signs = rng.choice([-1.0, 1.0], shape)
    yield x, y
    yield signs * 2.0 ** rng.choice([0, -53, -54, -106, -160, -400], shape), np.ones(shape)  # ties, and just off them
    yield x.astype(np.float32).astype(float), y.astype(np.float32).astype(float)
    yield np.ldexp(x, rng.integers(-1074, 1000, shape)), np.ldexp(y, rng.integers(-1074, 1000, shape))
    yield np.ldexp(x, -540), np.ldexp(y, -530)
    yield np.ldexp(x, 512), np.ldexp(y, 511)
    yield np.ldexp(signs, -538), np.ldexp(rng.integers(0, 4, shape).astype(float), -537)
    yield x * (rng.random(shape) < 0.2), y * (rng.random(shape) < 0.2)
    yield np.where(rng.random(shape) < 0.1, rng.choice([np.inf, -np.inf, np.nan], shape), x), y * (y < 1)
    for scale in (0, 700, -500):  # all but the last term cancel
        half = length // 2
        a, b = np.ldexp(x, scale), np.ldexp(y, scale)
        a[..., half : 2 * half], b[..., half : 2 * half] = -a[..., :half], b[..., :half]
        a[..., 2 * half :] = 1e-40
        yield a, b


@pytest.mark.parametrize("length", BY_LENGTH)
def test_each_sum_is_correctly_rounded(length):
    for x, y in _hard_lines(length, np.random.default_rng(length)):
        assert_same(inner_products(x, y)[:, 0] + 0.0, reduced("vecdot", x, "float64", -1, y) + 0.0)


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize("length", [2, 8, 10])
def test_each_part_of_a_complex_sum_is_too(length, conjugate):
    sign = np.tile([1.0, -1.0], length // 2)
    for x, y in _hard_lines(length, np.random.default_rng(length)):
        found = inner_products(x.view(complex), y.view(complex), conjugate)[:, 0]
        own = x * sign if conjugate else x
        assert_same(found.real + 0.0, reduced("vecdot", own * sign, "float64", -1, y) + 0.0)
        assert_same(found.imag + 0.0, reduced("vecdot", own, "float64", -1, y[..., np.arange(length) ^ 1]) + 0.0)


def exact(start, xs, ys, sign=1):
    return Fraction(start) + sign * sum(Fraction(x) * Fraction(y) for x, y in zip(xs, ys, strict=True))


def crout(a):
    pivots = []
    for j in range(len(a[0])):
        for i in range(len(a)):
            a[i][j] = float(exact(a[i][j], a[i][: min(i, j)], [row[j] for row in a[: min(i, j)]], -1))
        if j < len(a):
            pivots.append(max(range(j, len(a)), key=lambda i, j=j: abs(a[i][j])))
            a[j], a[pivots[j]] = a[pivots[j]], a[j]
            for row in a[j + 1 :]:
                row[j] /= a[j][j]
    return a, [pivot + 1 for pivot in pivots]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(19, 19), (12, 5), (5, 12)])
def test_lu(mode, shape, dtype):
    x = uniform(*shape, dtype=dtype)
    factors, pivots = crout(x.tolist())
    assert_same_bits(linalg.lu_factor(x).LU, torch.tensor(factors, dtype=dtype))
    assert linalg.lu_factor(x).pivots.tolist() == pivots


def test_cholesky(mode):
    x = uniform(35, 40) @ uniform(35, 40).T
    rows = x.tril().tolist()
    for i, row in enumerate(rows):
        for j in range(i + 1):
            rest = float(exact(row[j], row[:j], rows[j][:j], -1))
            row[j] = rest / rows[j][j] if j < i else math.sqrt(rest)
    assert_same_bits(linalg.cholesky(x), torch.tensor(rows, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(13, 9), (6, 11), (51, 50)])
def test_qr(mode, shape):
    x = uniform(*shape)
    columns, taus = x.T.tolist(), []
    for k, own in enumerate(columns[: min(shape)]):
        if k + 1 == len(own):
            taus.append(0.0)
            break
        beta = -math.copysign(math.sqrt(exact(0, own[k:], own[k:])), own[k])
        v = [element / (own[k] - beta) for element in own[k + 1 :]]
        taus.append((beta - own[k]) / beta)
        own[k:] = [beta, *v]
        for y in columns[k + 1 :]:
            multiple = taus[k] * float(exact(y[k], v, y[k + 1 :]))
            y[k:] = [float(exact(old, [multiple], [part], -1)) for old, part in zip(y[k:], [1, *v], strict=True)]
    assert_same_bits(torch.geqrf(x).a, torch.tensor(columns, dtype=torch.float64).T)
    assert torch.geqrf(x).tau.tolist() == taus


def substituted(triangle, side, name):
    def rounded(number):
        return Fraction(round_value(number, grid(name)))

    known = []
    for i, row in enumerate(triangle.tolist()):
        known.append(rounded(rounded(Fraction(side[i]) - rounded(exact(0, row[:i], known))) / Fraction(row[i])))
    return [float(x) for x in known]


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_a_triangular_system_rounds_each_step_to_its_dtype(mode, name):
    dtype = getattr(torch, name)
    triangle, sides = uniform(12, 12, dtype=dtype), uniform(12, 20, dtype=dtype, seed=1).tril(3)
    expected = torch.tensor([substituted(triangle, side, name) for side in sides.T.tolist()], dtype=dtype).T
    assert torch.equal(linalg.solve_triangular(triangle, sides, upper=False), expected)


@pytest.mark.parametrize("last", [2.0**-70, 0.0, -(2.0**-70)])
@pytest.mark.parametrize("first", [1.0, 1 + 2.0**-23])
def test_a_sum_near_a_tie_of_float32_is_rounded_once(mode, first, last):
    triangle, side = torch.eye(4), [first, 2.0**-24, last, 0.0]
    triangle[3] = 1
    found = linalg.solve_triangular(triangle, torch.tensor(side)[:, None], upper=False)
    assert found.flatten().tolist() == substituted(triangle, side, "float32")


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("odd", [1.0, 0.0, -2.0, math.inf, math.nan])
def test_many_sides_take_another_route_to_the_same_bits(mode, upper, odd):
    triangle, sides = uniform(6, 6, dtype=torch.float32), uniform(6, 9000, dtype=torch.float32)
    triangle[1, 1] = triangle[4, 0] = odd
    sides[:3, :40] *= 0
    many = linalg.solve_triangular(triangle, sides, upper=upper)
    assert_same_bits(many[:, :50], linalg.solve_triangular(triangle, sides[:, :50], upper=upper))
