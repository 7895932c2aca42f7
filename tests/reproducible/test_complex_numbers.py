import cmath
import math
from fractions import Fraction

import mpmath
import pytest
import torch
from oracles.bits import assert_same_bits
from oracles.grids import grid, round_value

from lastbit.torch import reproducible

DTYPES = [torch.complex64, torch.complex128]
FUNCTIONS = {
    **{name: (getattr(torch, name), getattr(mpmath, name)) for name in ("exp", "expm1", "log", "log1p", "log10")},
    **{name: (getattr(torch, name), getattr(mpmath, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "sqrt": (torch.sqrt, mpmath.sqrt),
    "rsqrt": (torch.rsqrt, lambda z: 1 / mpmath.sqrt(z)),
    "log2": (torch.log2, lambda z: mpmath.log(z, 2)),
    "exp2": (torch.exp2, lambda z: 2**z),
    "sigmoid": (torch.sigmoid, lambda z: 1 / (1 + mpmath.exp(-z))),
    "cube": (lambda z: z**3, lambda z: z**3),
    "inverse square": (lambda z: z**-2, lambda z: z**-2),
    "power": (lambda z: z ** (0.25 - 0.5j), lambda z: z ** (0.25 - 0.5j)),
    "exponent": (lambda z: 1.5**z, lambda z: 1.5**z),
}


def scattered(*shape, dtype, spread=4):
    """Each part has a size of its own."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    parts = torch.randn(*shape, 2, dtype=torch.float64, generator=generator)
    parts *= 2.0 ** torch.randint(-5 * spread, spread, parts.shape, generator=generator)
    return torch.view_as_complex(parts).to(dtype)


def exact_dot(xs, ys, dtype):
    pairs = [[Fraction(part) for z in pair for part in (z.real, z.imag)] for pair in zip(xs, ys, strict=True)]
    sums = sum(a * c - b * d for a, b, c, d in pairs), sum(a * d + b * c for a, b, c, d in pairs)
    return complex(*(round_value(total, grid(str(dtype.to_real()).removeprefix("torch."))) for total in sums))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns"), [(5, 3), (3, 5), (1, 1), (0, 2)])
def test_each_part_of_a_product_is_one_exact_sum(mode, dtype, rows, columns):
    x = scattered(rows, 9, dtype=dtype)
    y = scattered(columns, 9, dtype=dtype).flip(1)
    sums = [exact_dot(row, column, dtype) for row in x.tolist() for column in y.conj().tolist()]
    expected = torch.tensor(sums, dtype=dtype).view(rows, columns)
    assert_same_bits(x @ y.mH, expected)
    assert_same_bits((y @ x.mH).mH + 0, expected)
    assert_same_bits(torch.bmm(x.expand(2, -1, -1), y.mH.expand(2, -1, -1))[1], expected)
    assert_same_bits(torch.einsum("ik,jk", x, y.conj()), expected)
    assert_same_bits(torch.addmm(expected.conj(), x, y.mH), expected + expected.conj())
    assert_same_bits(torch.mv(x, y[0].conj()), expected[:, 0])
    for row, results in zip(x, expected, strict=True):
        assert_same_bits(torch.vdot(y[0], row), results[0])
        assert_same_bits(torch.tensordot(row, y[0].conj(), 1), results[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_element_wise_product_rounds_each_step_in_any_layout(mode, dtype, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    z = scattered(3, 5, 19, dtype=dtype)
    z[0, 0, 0] = math.inf
    long = scattered(2**19 + 2, dtype=dtype)
    pairs = [(z, z.flip(0)), (z.mT, z[0].mH), (z[..., ::2], z[:, :1, 3:4]), (z[1, 1, 1], z), (z[:0], z[0])]
    for x, y in [*pairs, (long, long.conj()), (long[1:].view(3, -1)[:, 1:], long[:3, None])]:
        expected = x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real
        assert_same_bits(torch.view_as_real(x * y), torch.stack(expected, -1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_is_that_of_all_the_parts(mode, dtype):
    z = scattered(3, 7, dtype=dtype)
    with mpmath.workprec(300):
        expected = [float(mpmath.norm(list(map(mpmath.mpc, row)))) for row in z.tolist()]
    assert_same_bits(torch.linalg.vector_norm(z, dim=1), torch.tensor(expected, dtype=dtype.to_real()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_a_few_roundings_of_its_modulus(mode, name, dtype):
    ours, truth = FUNCTIONS[name]
    z = scattered(150, dtype=dtype)
    z = torch.cat([z, z[:50] / 8 + 1])
    # An exponential magnifies the rounding of a product in its argument, and a pole that of a sum.
    roundings = 0.5 if dtype is torch.complex64 else 12 if name in ("exp2", "power", "exponent", "sigmoid") else 3
    with mpmath.workprec(200):
        for x, y in zip(z.tolist(), ours(z).tolist(), strict=True):
            expected = truth(mpmath.mpc(x))
            assert abs(y - expected) <= roundings * torch.finfo(dtype).eps * abs(expected), x


@pytest.mark.parametrize(
    ("name", "z"),
    [
        *[("sqrt", complex(x, y)) for x in (-4, -0.0, 1.7e308, -5e-324, math.inf, -math.inf) for y in (0.0, -0.0)],
        *[("log", complex(x, y)) for x in (-1, 1.7e308, 5e-324, -math.inf) for y in (0.0, -0.0, 1.7e308)],
        *[("exp", z) for z in (complex(math.inf, 0), complex(-math.inf, math.inf), 710 + 0.8j, complex(0, -0.0))],
        *[(name, z) for name in ("sinh", "cosh", "tanh") for z in (-710 + 0j, complex(math.inf, 1), 0j)],
        *[(name, z) for name in ("sin", "cos", "tan") for z in (1 + 710j, 1e-300 + 0j)],
        ("sqrt", complex(math.nan, -math.inf)),
        *[("tanh", complex(x, y)) for x in (math.inf, -math.inf) for y in (math.inf, math.nan)],
    ],
)
def test_cuts_and_extremes_are_as_in_c(mode, name, z):
    ours = getattr(torch, name)(torch.tensor(z, dtype=torch.complex128)).item()
    expected = getattr(cmath, name)(z)
    for own, other in ((ours.real, expected.real), (ours.imag, expected.imag)):
        assert own == pytest.approx(other, rel=1e-15, abs=0)
        assert math.copysign(1, own) == math.copysign(1, other)


def test_powers_of_zero_and_whole_powers_are_exact(mode):
    z = torch.tensor([0, 1j, 1 + 1j])
    assert (z**2).tolist() == [0, -1, 2j]
    assert (z[0] ** torch.tensor([0, 1, 2.5])).tolist() == [1, 0, 0]
    assert (torch.tensor([-4.0]) ** (0.5 + 0j)).tolist() == [2j]


@pytest.mark.parametrize("fill", [torch.rand, torch.randn])
def test_random_parts_are_random_real_numbers(mode, fill):
    parts, z = (
        fill(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
        for shape, dtype in (((5, 2), torch.float32), ((5,), torch.complex64))
    )
    assert_same_bits(torch.view_as_real(z), parts * (1 / math.sqrt(2)) if fill is torch.randn else parts)


def test_complex_weights_can_be_clipped_and_trained():
    start = scattered(4, 4, dtype=torch.complex128, spread=1)

    def trained():
        weight = start.clone().requires_grad_()
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (weight @ weight.mH).tanh().var().backward()
            torch.nn.utils.clip_grad_norm_([weight], 0.01, foreach=True)
            optimizer.step()
        return weight.detach()

    torch.testing.assert_close(reproducible()(trained)(), trained())


@pytest.mark.parametrize("order", [0, 1])
def test_bessel_functions_are_accurate_in_float64(mode, order):
    x = torch.cat([torch.linspace(-25, 25, 300, dtype=torch.float64), torch.tensor([1e-30, 100, 713.0]).double()])
    plain, scaled = (getattr(torch.special, f"i{order}{ending}")(x).tolist() for ending in ("", "e"))
    with mpmath.workprec(100):
        for size, *ours in zip(x.tolist(), plain, scaled, strict=True):
            truth = mpmath.besseli(order, size).real
            assert ours == pytest.approx([float(truth), float(truth * mpmath.exp(-abs(size)))], rel=2e-15, abs=0)
