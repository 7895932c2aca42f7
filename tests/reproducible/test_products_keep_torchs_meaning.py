"""Products and convolutions in the mode, at their edges."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles.bits import assert_same_bits
from reproducible import models

from lastbit._torch.mode.operators import products
from lastbit.torch import reproducible


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_with_an_alpha_of_zero_a_product_of_matrices_is_ignored(mode, dtype, special):
    term, x = torch.full((3,), 1.5, dtype=dtype), torch.full((2, 3, 3), special, dtype=dtype)
    for function, operands in [
        (torch.addmm, (x[0], x[1])),
        (torch.addmv, (x[0], x[1, 0])),
        (torch.baddbmm, (x, x)),
        (torch.addbmm, (x, x)),
    ]:
        assert function(term, *operands, alpha=0, beta=2).unique().tolist() == [3]
    assert torch.addr(term, x[0, 0], x[0, 0], alpha=0).isnan().all()
    assert torch.addmm(term, x[0, :, :0], x[0, :0], alpha=special).unique().tolist() == [1.5]


@pytest.mark.parametrize(
    "call",
    [
        lambda ones: F.conv1d(ones(1, 2, 5), ones(3, 2, 2), ones(1)),
        lambda ones: F.conv2d(ones(1, 2, 5, 5), ones(3, 2, 2, 2), ones(())),
        lambda ones: F.conv_transpose1d(ones(1, 2, 5), ones(2, 3, 2), ones(1)),
        lambda ones: F.conv1d(ones(1, 2, 0), ones(3, 2, 2), padding=2),
        lambda ones: torch.addmm(ones(5), ones(2, 2), ones(2, 2), beta=0),
        lambda ones: torch._int_mm(ones(2, 3).char(), ones(4, 2).char()),
        lambda ones: torch._int_mm(ones(2, 3).int(), ones(3, 2).char()),
    ],
)
def test_wrong_arguments_get_torchs_error(call):
    with pytest.raises(RuntimeError) as stock:
        call(torch.ones)
    with reproducible(), pytest.raises(RuntimeError) as ours:
        call(torch.ones)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("dtype", [torch.int8, *[torch.uint8] * (torch.__version__ >= "2.13")])
@pytest.mark.parametrize("shape", [(5, 33, 7), (0, 3, 2), (2, 0, 3), (2, 3, 0)])
def test_a_product_of_bytes_is_exact(mode, monkeypatch, dtype, shape):
    monkeypatch.setattr(products, "_WIDENED", 70)
    torch.manual_seed(0)
    x, y = torch.randint(256, shape[:2]).to(dtype), torch.randint(-128, 128, shape[1:]).char()
    expected = x.numpy().astype(np.int32) @ y.numpy().astype(np.int32)
    assert_same_bits(torch._int_mm(x, y).numpy(), expected)
    assert_same_bits(torch._int_mm(x, y, out=torch.empty(expected.shape, dtype=torch.int32)).numpy(), expected)


def test_a_product_of_bytes_does_not_saturate_on_an_older_cpu(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    code = """
import torch
from lastbit.torch import reproducible
x = torch.full((32, 32), 127, dtype=torch.int8)
with reproducible():
    print(torch._int_mm(x, x).unique().item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(32 * 127 * 127)


def test_mixtral_has_the_same_bits_on_a_device_without_grouped_products(mode, monkeypatch):
    def results():
        loss = model(**batch).loss
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    torch.manual_seed(0)
    model = models.mixtral().bfloat16().eval()
    batch = models.batch_for(model, "cpu")
    grouped = results()
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    monkeypatch.setattr(F, "grouped_mm", None)
    for found, expected in zip(results(), grouped, strict=True):
        assert_same_bits(found, expected)
