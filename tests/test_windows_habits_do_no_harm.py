"""Faults that only Windows shows, as far as any system can check for them. `make test-windows` runs these there."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
from programs.running import finished, printed

import lastbit
from lastbit._tools.logs.wording import short

LASTBIT = sys.executable, "-m", "lastbit"


def test_a_report_can_be_printed_into_a_file():
    """There `print` encodes as cp1252, and raises for what that lacks, such as a Greek letter or a true minus sign."""
    texts = []
    for path in (Path(lastbit.__file__).parent / "_tools").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert [text for text in texts if text.encode("cp1252", "ignore").decode("cp1252") != text] == []
    assert len(texts) > 1000


def test_patterns_are_not_files_and_names_survive_a_narrow_encoding(tmp_path):
    np.savez(tmp_path / "a.npz", 重み=np.float32([1]))
    np.savez(tmp_path / "b.npz", 重み=np.float32([2]))
    narrow = {"PYTHONIOENCODING": "cp1252"}
    done = finished(*LASTBIT, "diff", "a.npz", "b.npz", "--include", "*", cwd=tmp_path, variables=narrow)
    assert (done.returncode, done.stderr) == (1, "") and "\\u91cd\\u307f" in done.stdout
    assert "--log" in printed(*LASTBIT, "run", "--help", variables=narrow)


@pytest.mark.parametrize("line", ["/env/site-packages/peft/lora.py:7", "C:\\env\\Lib\\site-packages\\peft\\lora.py:7"])
def test_either_systems_log_names_a_library_briefly(line):
    assert short(line).replace("\\", "/") == "peft/lora.py:7"
