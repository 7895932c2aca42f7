"""Real gloo processes on loopback give one process's bits. The checks are in ranks.py; each world starts once."""

import ast
import re
from pathlib import Path

from sampling import LONG
from scale.processes import run_python

HERE = Path(__file__).parent
SIZES = [1, 2, 3, 4] if LONG else [1, 3, 4]  # four make a 2 × 2 mesh
CHECKS = [
    node.name
    for node in ast.parse((HERE / "ranks.py").read_text(encoding="utf-8")).body
    if isinstance(node, ast.FunctionDef) and node.decorator_list
]


def test_each_rank_of_each_world_and_the_example(tmp_path):
    """One test, so that a parallel run does not start the worlds once for each of its workers."""
    status, output = run_python("-m", "scale.ranks", tmp_path, *SIZES)
    assert status == 0, output
    for size in SIZES:
        for rank in range(size):
            assert (tmp_path / f"passed-{size}-{rank}").read_text().split() == CHECKS, output
    alone, halfway, resumed = re.findall(r"weights after step \d+: (\w+)", output)
    assert alone == resumed != halfway
