import json

import pytest
import torch
import torch.nn.functional as F
from scale.processes import run_python

from lastbit._torch.mode.operators.random import rows_of_words
from lastbit.torch import reproducible


def test_random_words(gpu):
    starts = torch.tensor([0, 3, 2**34 - 5, 2**45 + 2])
    gpu.agrees(lambda starts: rows_of_words(0xFEDCBA9876543210, starts, gpu.size(150, 100_003)), starts)


def test_a_small_model_and_its_gradient(gpu):
    @reproducible()
    def gradient(ids):
        torch.manual_seed(0)
        table = torch.randn(5, 4, device=ids.device, requires_grad=True)
        x = F.layer_norm(F.embedding(ids, table), [4])[None]
        y = F.gelu(F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, is_causal=True))
        return torch.autograd.grad(F.cross_entropy(F.linear(y[0], table) / 3, ids), table)[0]

    gpu.agrees(gradient, torch.tensor([1, 4, 1]))


def test_a_recurrent_layer_and_its_gradient(gpu):
    @reproducible()
    def gradient(x):
        torch.manual_seed(0)
        layer = torch.nn.GRU(3, 2, device=x.device)
        return torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]

    gpu.agrees(gradient, torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(0)))


def test_attention_sets_aside_what_has_no_weight_without_looking(gpu, monkeypatch):
    def attend(q, k, v, mask):
        with reproducible():
            return F.scaled_dot_product_attention(q, k, v, mask)

    q, k, v = torch.randn(3, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    v[0, 1:, :3] = torch.tensor([[torch.inf, torch.inf, 1], [-torch.inf, 1, 1], [1, 1, torch.nan]])
    mask = torch.ones(4, 4, dtype=torch.bool).tril()
    mask[0] = False
    expected = attend(q, k, v, mask)
    assert not expected[0, 0].any() and expected[0, 1, 0].isposinf() and expected[0, 2, 0].isnan()
    moved = [gpu.move(x) for x in (q, k, v, mask)]
    with gpu.engine(), monkeypatch.context() as patch:
        patch.delattr(torch, "equal")
        found = attend(*moved)
    gpu.same(found, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take days")
@pytest.mark.filterwarnings("ignore:lastbit has no")
def test_models_train_to_the_cpus_fingerprints():
    pytest.importorskip("transformers", reason="these models come from transformers")
    from reproducible import models

    stored = {name: x for name, x in json.loads(models.STORED.read_bytes()).items() if "CPU's autocast" not in name}
    with reproducible():
        assert {name: models.RUNS[name](device="cuda")[1] for name in stored} == stored


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take days")
def test_each_operator_has_the_cpus_bits():
    pytest.importorskip("expecttest", reason="torch's samples need it")
    start = ["-m", *["gpu.no_card"] * (torch.cuda.get_device_name() == "no card")]
    status, output = run_python(*start, "reproducible.sweep", "--cuda", PYTHONHASHSEED="0", seconds=7200)
    assert status == 0, output
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"fingerprints"')))
    assert (report["problems"], report["differing"]) == ([], [])
