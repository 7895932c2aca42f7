"""Never edit operators.json to make a test pass: each formula's bits are promised."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sampling import LONG

ROOT = Path(__file__).parents[2]
# They need a GPU. The collectives are tested in tests/scale.
NOT_RUN_HERE = ("_pin_memory", "record_stream", "_cudnn_rnn_flatten_weight", "c10d::", "_c10d_functional::")
NOT_RUN_HERE += ("_dtensor::", "fsdp::", "transformers::")
NOT_RUN_HERE += ("_upsample_lanczos2d",) * (torch.__version__ < "2.13")
NOT_RUN_HERE += ("cholesky",) * (not hasattr(torch.ops.aten, "cholesky"))


@pytest.fixture(scope="module")
def here(run_module):
    return json.loads(run_module("sweep", "--check"))


def test_each_is_as_accurate_as_torchs_in_every_form(here):
    assert here["problems"] == []


def test_the_sweep_reaches_every_entry(here):
    assert [name for name in here["unused"] if not name.startswith(NOT_RUN_HERE)] == []


def test_each_has_its_stored_bits(here):
    assert here["differing"] == []


def test_another_instruction_set_and_layout_change_nothing(run_module):
    there = json.loads(run_module("sweep", "--layout", older=True, threads=2))
    assert (there["problems"], there["differing"]) == ([], [])


@pytest.mark.skipif(not LONG, reason="`make test-long` takes up to 60 samples of each, and float64 too")
def test_many_more_samples(run_module):
    wide = json.loads(run_module("sweep", "--check", "--many"))
    there = json.loads(run_module("sweep", "--layout", "--many", older=True))
    assert (wide["problems"], there["problems"], there["fingerprints"]) == ([], [], wide["fingerprints"])


def test_the_manual_lists_the_table():
    page = subprocess.check_output([sys.executable, ROOT / "scripts" / "list_operators.py"], text=True)
    assert page == (ROOT / "docs" / "operators.md").read_text("utf-8")
