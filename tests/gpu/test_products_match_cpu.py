from functools import partial

import numpy as np
import pytest
import torch
from products import samples
from products.samples import KINDS, LONG, operands

import lastbit as lb
from lastbit._frameworks import framework_named

tensor = framework_named("torch").from_numpy
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def size(gpu, quick, long, real):
    return gpu.size(long if LONG else quick, real)


@each_kind
@pytest.mark.parametrize("dtype", ["float32", "float64"] + ["bfloat16", "float16"] * LONG)
def test_values_of_every_kind(gpu, kind, dtype):
    for shape in size(
        gpu, [(2, 7, 5)], [(1, 1, 1), (6, 21, 3), (4, 30, 9)], [(2, 7, 5), (9, 3000, 3), (1300, 700, 1400)]
    ):
        gpu.agrees(lb.matmul, *map(tensor, operands(kind, *shape, dtype)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", [samples.a_few_near_ties, samples.near_ties, samples.signed_zeros])
def test_sums_of_several_blocks_and_results_redone_singly(gpu, kind, dtype):
    length = size(gpu, 530 if dtype == "float32" else 9, 530, 5000)
    gpu.agrees(lb.matmul, *map(tensor, operands(kind, 2, length, 2, dtype)))


def test_doubts_beyond_the_first_tile(gpu):
    gpu.agrees(lb.matmul, *map(tensor, operands(samples.sparse, 33, 9, 35)))
    gpu.agrees(lb.matmul, *(tensor(z[None].repeat(2, 0)) for z in operands(samples.a_few_near_ties, 1, 7, 515)))


def test_the_bound_allows_for_a_large_running_sum(gpu):
    """No 16 later products can move the sum, which stays far under a tie. The true sum is over it."""
    x, y = torch.full((1, 17600), 2.0**-30), torch.full((17600, 1), 2.0**-27 - 2.0**-40)
    x[0, :3], y[:3, 0] = torch.tensor([1, 2.0**-12, 2.0**-27]), torch.tensor([1, 2.0**-12, -1060 * 2.0**-26])
    assert gpu.agrees(lb.matmul, x, y).item() == 1 + 2.0**-23


@pytest.mark.parametrize("side", [32, 64, 128])
def test_tiles_of_each_size(gpu, monkeypatch, side):
    monkeypatch.setattr("lastbit._engines.gpu.products._side", lambda *sizes: side)
    gpu.agrees(lb.matmul, *map(tensor, operands(samples.normal, side // 2 + 3, 20, side + 1)))


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [("bfloat16", "bfloat16", None), ("float16", "float8_e4m3fn", "float8_e5m2"), ("bfloat16", "float32", "float64")],
)
def test_dtypes(gpu, first, second, dtype):
    x, y = operands(samples.whole, 3, 9, 5, "float64", rounded_to="bfloat16")
    gpu.agrees(partial(lb.matmul, dtype=dtype), tensor(x.astype(first)), tensor(y.astype(second)))


def test_batches_vectors_and_strides(gpu):
    x = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    pairs = [(x[0], x[1].mT), (x[0].mT, x[1, 0]), (x[0, 0], x[1]), (x[:, :1, ::2], x[0, :2]), (x[0, 0, 0], x[0, 1, 0])]
    for pair in [*pairs, (x[0, :, :, :0], x[0, 0, :0]), (x[0, :0], x[0, 0]), (x[0, 0, :1].expand(3, 4), x[0, 0, 1])]:
        gpu.agrees(lb.matmul, *pair)


@pytest.mark.parametrize("most", [10, 40])
def test_results_that_take_several_launches(gpu, monkeypatch, most):
    monkeypatch.setattr("lastbit._engines.gpu.products._RESULTS", most)
    x, y = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    gpu.agrees(lb.matmul, x, y)


def test_a_shared_weights_gradient(gpu):
    def gradient(x, weight):
        weight = weight.detach().requires_grad_()
        return torch.autograd.grad(lb.matmul(x[:, :2], weight), weight, x[:, 1:])[0]

    x = torch.randn(3, 3, 4, generator=torch.Generator().manual_seed(0))
    gpu.agrees(gradient, x, torch.eye(4))


def test_whole_numbers_go_by_way_of_the_host(gpu):
    x = gpu.move(torch.arange(4).view(2, 2))
    with gpu.engine(warns="always"), pytest.warns(UserWarning, match="kernel for this matmul of torch.int64"):
        assert np.array_equal(lb.matmul(x, x).cpu(), [[2, 3], [6, 11]])
