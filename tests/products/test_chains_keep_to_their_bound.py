"""The first pass for bfloat16: operands that reach its bound, the ways in which it gives up, and convolutions."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from products import samples
from products.routes import CHAINS, taking
from products.samples import KINDS, LONG, check_by_fractions, check_by_vecdot, operands
from sampling import one_in

import lastbit as lb
from lastbit._engines.cpu.products.chains.route import ChainRoute
from lastbit._operations.products import Product
from lastbit.torch import reproducible

BFLOAT16 = ml_dtypes.bfloat16


def errors_that_lean_one_way():
    """Each block of 64 has one large product, and small ones that are just under half a unit in its last place. So
    each addition that follows it in a chain errs all that it can, and a block's norms are no larger than they must be.
    The large ones cancel. The last block puts the exact sum just over a tie, where a row and column have the same place
    for the large element. Each place is tried with each row of a tile."""
    blocks, places, small = 8, 16, 2.0**-24 * (1 - 2.0**-8)
    x = np.full((places * 8, blocks + 1, 64), 2.0**-12)
    y = np.full((places, blocks + 1, 64), small * 2.0**12)
    for place in range(places):
        x[place * 8 :][:8, :blocks, place] = 1 + 2.0**-7
        y[place, :blocks, place] = [1, -1] * (blocks // 2)
    x[:, -1] = y[:, -1] = 0
    x[:, -1, :4] = 2.0**-4, 2.0**-8, -63 * blocks * 2.0**-12, 2.0**-14
    y[:, -1, :4] = 2.0**-4, 2.0**-8, small * 2.0**12, 2.0**-14
    return x.reshape(len(x), -1).astype(BFLOAT16), y.reshape(len(y), -1).T.astype(BFLOAT16)


@pytest.mark.parametrize("chains", CHAINS)
def test_errors_that_nearly_reach_the_bound(chains, monkeypatch):
    x, y = errors_that_lean_one_way()
    with taking(chains):
        expected = check_by_vecdot(x, y)
        check_by_fractions(x[:8], y[:, :2])
    assert expected[0, 0] == 2.0**-8 + 2.0**-15

    # With three roundings fewer allowed for, these operands must give a wrong result, or they would prove nothing.
    piece = ChainRoute._piece
    monkeypatch.setattr(ChainRoute, "_piece", lambda *args: piece(*args)._replace(extra_weight=-3))
    with taking(chains):
        assert (lb.matmul(x, y) != expected).any()


@pytest.mark.parametrize("exponents", [(-63, -63), (-66, -64), (-130, 60), (-128, 0), (-54, -54), (62, 62), (64, -64)])
def test_products_at_the_ends_of_float32s_range(exponents, route):
    pair = operands(samples.normal, 17, 150, 50, "float64")
    check_by_vecdot(*(samples.cast(z * 2.0**exponent, BFLOAT16) for z, exponent in zip(pair, exponents, strict=True)))


@pytest.fixture
def given_up(monkeypatch):
    """The sizes of the parts that the chains hand on."""
    sizes, run = [], ChainRoute.run

    def watched(*args, **kwargs):
        parts = run(*args, **kwargs)
        sizes.append([part.size for part in parts])
        return parts

    monkeypatch.setattr(ChainRoute, "run", watched)
    return sizes


def test_ordinary_operands_and_a_few_odd_lines_stay_with_the_chains(given_up):
    x, y = operands(samples.normal, 130, 1100, 100, "bfloat16")
    x[:, 7] *= 300
    x[3], x[70, 5], y[:, 50], y[9, 9] = 0, np.nan, 0, np.inf
    check_by_vecdot(x, y)
    assert given_up
    assert not any(given_up)


@pytest.mark.parametrize("shape", [(1, 200, 100, 150), (1, 70, 3000, 200), (6, 70, 40, 50)])
def test_the_chains_hand_on_the_rest_wherever_doubts_begin(shape, given_up):
    items, m, k, n = shape
    for item, row, column in [(0, 0, 0), (0, 64, 0), (items // 2, 0, n // 2), (items // 2, 64, 48)]:
        x, y = map(
            np.stack, zip(*(operands(samples.normal, m, k, n, "bfloat16", i) for i in range(items)), strict=True)
        )
        x[item:, row:, 0] = y[item:, 0, column:] = y[item:, 1, column:] = 2.0**20
        x[item:, row:, 1] = -(2.0**20)
        check_by_vecdot(x, y)
    assert any(given_up)


@pytest.mark.parametrize("length", [70, 128])
def test_a_gradient_that_sums_over_two_axes(length, route):
    for kind in KINDS:
        x, y = operands(kind, 20, 3 * length, 50, "bfloat16")
        apart = [np.pad(z.reshape(3, length, -1), [(0, 0), (0, 1), (0, 0)])[:, :-1] for z in (x.T, y)]
        assert_same_bits(Product("bfloat16", "btm", "btn", "mn")(*apart), samples.by_vecdot(x, y, BFLOAT16))


@st.composite
def convolutions(draw):
    rank, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.booleans())

    def each_axis(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(rank)]

    inputs, outputs = (draw(st.sampled_from([32, 3, 40, 64])) for _ in range(2))
    stride = each_axis(1, 2, 3)
    extra = [draw(st.integers(0, (step - 1) * transposed)) for step in stride]
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    shapes = (2, inputs * groups, *each_axis(5, 7, 8)), (*channels, *each_axis(3, 1, 2)), (outputs * groups,)
    return shapes, (stride, each_axis(0, 1), each_axis(1, 2), transposed, extra, groups)


def _values(kind, shape):
    values = torch.randn(shape)
    if kind == "whole":
        return (values * 3).round()
    if kind == "sparse":
        return values * (torch.rand(shape) < 0.1) * 2.0 ** torch.randint(-30, 2, shape)
    if kind == "infinite" and torch.rand(()) < 0.5:
        values.view(-1)[0] = torch.inf
    return values * 2.0**-66 if kind == "tiny" else values


@pytest.mark.parametrize("chains", ["the usual choice", *one_in(3, CHAINS, turn=1)])
@settings(max_examples=400 if LONG else 25)
@given(convolutions(), st.sampled_from(["normal", "whole", "sparse", "tiny", "infinite"]), st.integers(0, 99))
def test_a_convolution_and_its_gradients_are_the_float32_ones_rounded(chains, convolution, kind, seed):
    shapes, options = convolution
    torch.manual_seed(seed)
    tensors = [_values(kind, shape).bfloat16() for shape in shapes]
    gradient = _values(kind, torch.convolution(*tensors, *options).shape).bfloat16()

    @reproducible()
    def results(dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
        out = torch.convolution(*leaves, *options)
        return [x.bfloat16() for x in (out, *torch.autograd.grad(out, leaves, gradient.to(dtype)))]

    with taking(chains):
        assert list(map(lb.fingerprint, results(torch.bfloat16))) == list(map(lb.fingerprint, results(torch.float32)))


def test_a_convolution_is_rounded_twice_where_a_product_is_rounded_once(route):
    """The sum is just over a tie of bfloat16, and its float32 is the tie."""
    weight = torch.zeros(16, 32, 1, dtype=torch.bfloat16)
    weight[:, :3, 0] = torch.tensor([256, 1, 2.0**-30])
    x = torch.ones(1, 32, 20, dtype=torch.bfloat16)
    with reproducible():
        assert (torch.conv1d(x, weight) == 256).all()
        assert (weight[..., 0] @ x[0] == 258).all()
