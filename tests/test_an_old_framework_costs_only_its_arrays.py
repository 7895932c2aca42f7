"""Stand-ins for old releases have the names that those had, and no others."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lastbit._frameworks.versions import OLDEST, too_old

OLD = {
    "torch/__init__.py": "from . import compiler\nfrom ._C._dynamo import eval_frame\n"
    "__version__ = '2.2.2+cu121'\nclass Tensor: ...",
    "torch/compiler.py": "",
    "torch/_C/_dynamo/eval_frame.py": "",
    "jax/__init__.py": "__version__ = '0.9.2'\nclass Array: ...",
    "tensorflow/__init__.py": "__version__ = '2.9.0'\nclass Tensor: ...",
}


def test_numpy_works_and_the_others_name_the_version(tmp_path):
    for name, text in OLD.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    code = """
import jax, tensorflow, torch, pytest, lastbit as lb
assert lb.sum([1e16, 1, -1e16]) == 1
assert lb.Generator(0).stochastic_cast([2.0], "int8") == 2
lb.testing.assert_close([1.0], [1.0])
for x in torch.Tensor(), jax.Array(), tensorflow.Tensor():
    print(pytest.raises(ImportError, lb.sum, x).value)
"""
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.partition(";")[0] for line in done.stdout.splitlines()] == [
        f"lastbit needs {name} {OLDEST[name]} or later, not {found}"
        for name, found in (("torch", "2.2.2+cu121"), ("jax", "0.9.2"), ("tensorflow", "2.9.0"))
    ]


@pytest.mark.parametrize(
    ("version", "old"), [("2.9.1", True), ("2.10.12", True), ("2.11.0a0+git1f2e", False), ("3.0.0.dev2027", False)]
)
def test_versions_compare_as_numbers(version, old, monkeypatch):
    monkeypatch.setitem(OLDEST, "pytest", "2.11")
    monkeypatch.setattr(pytest, "__version__", version)
    assert too_old("pytest") == old


def test_the_extras_declare_the_same_bounds():
    extras = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
    declared = {requirement for extra in extras["optional-dependencies"].values() for requirement in extra}
    assert {f"{name}>={version}" for name, version in OLDEST.items()} <= declared
