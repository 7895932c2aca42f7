"""Never edit models.json to make a test pass: users hold fingerprints like these."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from reproducible import models

from lastbit.torch import reproducible

STORED = json.loads(models.STORED.read_bytes())


@pytest.mark.parametrize("name", models.RUNS | STORED)
def test_on_this_cpu(name):
    with reproducible():
        losses, fingerprint = models.RUNS[name]()
    assert fingerprint == STORED[name]
    assert len(set(losses)) > models.STEPS / 2 and torch.tensor(losses).isfinite().all()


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
