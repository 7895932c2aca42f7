import pytest
import torch
import torch.nn.functional as F

from lastbit.torch import reproducible

LAYERS = {
    "rms_norm": lambda x: F.rms_norm(x, [4], x[0, 0]),
    "layer_norm": lambda x: F.layer_norm(x, [4], x[0, 0], x[0, 1]),
    "group_norm": lambda x: F.group_norm(x, 1, x[0, :, 0], x[0, :, 1]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, x[0, :, 0], x[0, :, 1], training=True),
    "gelu": F.gelu,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross_entropy": lambda x: F.cross_entropy(x[0], x[0].argmax(-1)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked": lambda x: F.scaled_dot_product_attention(x, x, x, x[0, :, :2] > 0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradient_never_make_the_host_wait(gpu, name):
    def both_ways(x):
        x = x.detach().requires_grad_()
        y = LAYERS[name](x)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    x = torch.randn(1, 2, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    moved = gpu.move(x)
    with reproducible():
        expected = both_ways(x)
        with gpu.engine(), gpu.never_waiting():
            actual = both_ways(moved)
    assert gpu.launches
    for own, other in zip(actual, expected, strict=True):
        gpu.same(own, other)


def test_a_wait_would_be_seen(gpu):
    x = gpu.move(torch.ones(3))
    seen = pytest.raises((AssertionError, RuntimeError), match=r"nonzero|synchronizing")
    with gpu.engine(), reproducible(), seen, gpu.never_waiting():
        x.logsumexp(0)
