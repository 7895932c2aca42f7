"""DTensors in the reproducible mode, with real gloo processes on loopback. The checks are in tensor_ranks.py."""

import ast
from pathlib import Path

from sampling import LONG
from scale.processes import run_python

CHECKS = [
    node.name
    for node in ast.parse(Path(__file__).with_name("tensor_ranks.py").read_text(encoding="utf-8")).body
    if isinstance(node, ast.FunctionDef) and node.decorator_list
]


def test_each_rank_of_each_mesh(tmp_path):
    """Four ranks are 2 × 2. Two also run transformers' plans, and then one of them dies."""
    sizes = [2, 3, 4] if LONG else [2, 4]
    output = ""
    for launch in [[size] for size in sizes] if LONG else [sizes]:  # each has a time limit
        status, printed = run_python("-m", "scale.tensor_ranks", tmp_path, *launch, seconds=1800 if LONG else 600)
        assert status == 0, printed
        output += printed
    for size in sizes:
        for rank in range(size):
            assert (tmp_path / f"passed-{size}-{rank}").read_text().split() == CHECKS, output
    assert "outlived the other rank" in output
