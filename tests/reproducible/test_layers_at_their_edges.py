"""Normalization, resizing and attention keep torch's meaning on unusual inputs."""

import pytest
import torch
import torch.nn.functional as F
from oracles.bits import assert_same_bits

from lastbit.torch import reproducible

NORMS = {
    "layer": lambda x, eps: F.layer_norm(x, [8], eps=eps),
    "group": lambda x, eps: F.group_norm(x, 3, eps=eps),
    "instance": lambda x, eps: F.instance_norm(x, eps=eps),
    "batch": lambda x, eps: F.batch_norm(x, None, None, training=True, eps=eps),
}


def with_gradient(function, x, eps):
    x = x.clone().requires_grad_()
    y = function(x, eps)
    return y.detach(), torch.autograd.grad(y, x, (torch.arange(y.numel()) % 5).view(y.shape).to(y.dtype))[0]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 2.0**66), (torch.float32, 2.0**120), (torch.bfloat16, 2.0**66), (torch.float64, 2.0**900)],
)
def test_a_norm_of_huge_values_is_that_of_small_ones(name, dtype, size):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 8).to(dtype)
    sizes = torch.tensor([1, size, 1], dtype=dtype)[:, None]
    truths = with_gradient(NORMS[name], x.double(), 1e-30)
    with reproducible():
        values, gradient = with_gradient(NORMS[name], x * sizes, 1e-30)
        assert_same_bits(values[:, 0], NORMS[name](x, 1e-30)[:, 0])
    for found, truth in zip((values, gradient * sizes), truths, strict=True):
        torch.testing.assert_close(found, truth.to(dtype))


def test_even_a_deviation_may_overflow(mode):
    x = torch.tensor([3e38, 3e38, 3e38, -3e38])
    torch.testing.assert_close(F.layer_norm(x, [4]), torch.tensor([1, 1, 1, -3]) / 3**0.5)
    assert F.layer_norm(x * 2, [4]).isnan().all()


def test_a_running_variance_is_finite_where_one_square_is_not(mode):
    x = torch.zeros(100, 1)
    x[0] = 2e19
    variance = torch.zeros(1)
    F.batch_norm(x, torch.zeros(1), variance, training=True, momentum=1)
    torch.testing.assert_close(variance, x.double().var(0).float())


@pytest.mark.parametrize("how", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nearest_resizing_takes_torchs_neighbours(how, rank):
    x = torch.arange(4.0**rank).view(1, 1, *[4] * rank)
    for factors in ([1.1] * 3, [1.2, 1.7, 0.6], [0.9, 1.1, 3.1]):
        expected = F.interpolate(x, scale_factor=factors[:rank], mode=how)
        with reproducible():
            assert_same_bits(F.interpolate(x, scale_factor=factors[:rank], mode=how), expected)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_attention_has_torchs_strides(dropout):
    x = torch.randn(2, 3, 4, 5)
    for q in (x, x.transpose(1, 2), x.transpose(1, 3), x[0].mT, x[..., :2, :]):
        expected = F.scaled_dot_product_attention(q, q, q, dropout_p=dropout).stride()
        with reproducible():
            assert F.scaled_dot_product_attention(q, q, q, dropout_p=dropout).stride() == expected


@pytest.mark.parametrize("function", [torch.linspace, torch.logspace])
def test_evenly_spaced_integers_start_from_whole_ends(function):
    expected = function(-1.7, 4.9, 9, dtype=torch.int64)
    with reproducible():
        assert torch.equal(function(-1.7, 4.9, 9, dtype=torch.int64), expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest", "bicubic"])
def test_a_grid_samples_the_same_bits_whether_or_not_it_learns(mode, interpolation):
    torch.manual_seed(0)
    images, grid = torch.randn(2, 3, 5, 6, requires_grad=True), torch.randn(2, 4, 7, 2)
    gradient = torch.randn(2, 3, 4, 7)
    found = []
    for learns in (False, True):
        out = F.grid_sample(images, grid.requires_grad_(learns), interpolation, align_corners=False)
        found.append([out.detach(), *torch.autograd.grad(out, images, gradient)])
    for fixed, learning in zip(*found, strict=True):
        assert_same_bits(fixed, learning)
