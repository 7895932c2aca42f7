"""An in-place form has the plain one's bits, whether or not its kernel writes straight into the tensor."""

import pytest
import torch

from lastbit._torch.mode.fusion import fused


@fused
def scaled_sum(x, y, factor):
    return (x + y * factor).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dense_tensor_takes_the_result(dtype):
    x = torch.arange(120).to(dtype).view(4, 30).T
    y = torch.arange(4).to(dtype)
    expected = (x.double() + y.double() * 0.5).to(dtype)
    assert scaled_sum(x, y, 0.5, in_place=True) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    "choose",
    [
        lambda memory: (memory[1:], memory[:-1]),
        lambda memory: (memory, memory[3]),
        lambda memory: (memory[::2], torch.ones(50)),
        lambda memory: (memory[:1].expand(50), torch.ones(50)),
        lambda memory: (memory, torch.ones(2, 100)),
    ],
    ids=["shifted", "own element", "strided", "repeated", "broadcast"],
)
def test_any_other_is_left_as_it_was(choose):
    memory = torch.arange(100.0)
    x, y = choose(memory)
    assert torch.equal(scaled_sum(x, y, 2, in_place=True), x + y * 2)
    assert torch.equal(memory, torch.arange(100.0))


def test_an_input_is_kept_for_a_result_in_doubt():
    x = torch.zeros(5)
    assert fused(lambda x: x.exp())(x, in_place=True).tolist() == [1] * 5
    assert not x.any()
