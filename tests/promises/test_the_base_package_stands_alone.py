"""What each dependency is needed for. `make test-lowest` runs this at their lower bounds, with no framework."""

import json

import autograd
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.main import get_command
from typer.testing import CliRunner

import lastbit as lb
from lastbit._cli import app


def lastbit(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("command", get_command(app).commands)
def test_each_command_has_help(command):
    assert command in lastbit("--help")
    assert ("--no-strict" if command == "run" else "--json") in lastbit(command, "--help")


def test_bad_usage_is_explained():
    assert "Missing argument" in lastbit("diff", status=2)
    assert "--to" in lastbit("cast", "a", "b", status=2)
    assert lb.__version__ in lastbit("--version")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_diff_and_cast_read_what_cast_writes(dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"w": np.float32([1.001, -0.5, 3])}, "in.safetensors")
    np.savez("other.npz", w=np.float32([2, -0.5, 3]))
    lastbit("cast", "in.safetensors", "narrow.safetensors", "--to", dtype)
    lastbit("cast", "narrow.safetensors", "wide.npz", "--to", "float32")
    assert np.load("wide.npz")["w"].tolist() == [1, -0.5, 3]
    assert "Match" in lastbit("diff", "narrow.safetensors", "wide.npz", "--max-ulps", "0")
    assert json.loads(lastbit("diff", "narrow.safetensors", "other.npz", "--json", status=1))


def test_autograd_differentiates_a_python_number():
    assert autograd.value_and_grad(lambda s: lb.quantize(s, "bfloat16") ** 2)(1.5) == (2.25, 3)
