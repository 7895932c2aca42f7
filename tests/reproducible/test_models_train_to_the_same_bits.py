"""Never edit models.json to make a test pass: users hold fingerprints like these."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from reproducible import models

import lastbit as lb
from lastbit.torch import reproducible

STORED = json.loads(models.STORED.read_bytes())


@pytest.mark.parametrize("name", models.RUNS | STORED)
def test_on_this_cpu(name):
    with reproducible():
        losses, fingerprint = models.RUNS[name]()
    assert fingerprint == STORED[name]
    assert len(set(losses)) > models.STEPS / 2 and torch.tensor(losses).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", [models.llama, models.bert, models.resnet])
def test_results_and_gradients_are_as_accurate_as_torchs(build, dtype):
    def results(dtype):
        model.to(dtype).zero_grad()
        out = model(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()})
        out.loss.backward()
        return out.logits.detach().double(), torch.cat([x.grad.flatten() for x in model.parameters()]).double()

    with reproducible():
        torch.manual_seed(0)
        model = build().to(dtype).eval()
        batch = models.batch_for(model, "cpu")
        ours = results(dtype)
    for found, stock, truth in zip(ours, results(dtype), results(torch.float64), strict=True):
        # In 16 bits a layer with a bias rounds twice, which makes its error √2 times as large.
        assert 0 < (found - truth).norm() < (1.5 if dtype.itemsize == 2 else 1.2) * (stock - truth).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_two_forms_of_experts_that_transformers_picks_by_the_card_agree(dtype):
    found = set()
    with reproducible(), torch.no_grad():
        model, ids = models.mixtral().to(dtype).eval(), torch.randint(models.WORDS, (2, 9))
        for form in ("grouped_mm", "batched_mm"):
            model.set_experts_implementation(form)
            found.add(lb.fingerprint(model(ids).logits))
    assert len(found) == 1


def test_the_real_smollm2_scores_its_samples_as_it_drew_them(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "--tokens", "6"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sample_and_score.py"), run_name="__main__")
    (stock, _), (ours, fingerprint) = (line.split()[-3::2] for line in capsys.readouterr().out.splitlines()[-2:])
    assert (float(stock) > 0, ours, fingerprint) == (True, "0", "65a23041dbf53685")


def test_on_an_older_cpu_where_stock_torch_fails(run_module):
    older = json.loads(run_module("models", older=True, threads=2))
    assert older["reproducible"] == STORED
    if torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        here = models.fingerprints(models.PLAIN, stock=True)
        assert all(here[name] != older["stock"][name] for name in models.PLAIN)
