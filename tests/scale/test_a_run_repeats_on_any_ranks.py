"""`exact_gradients` with real gloo processes on loopback. The checks are in gradient_ranks.py."""

import ast
import re
from functools import partial
from pathlib import Path

from reproducible.conftest import OLDER_CPU
from sampling import LONG
from scale.processes import run_python

SIZES = [1, 2, 3, 4] if LONG else [1, 3]
CHECKS = [
    node.name
    for node in ast.parse(Path(__file__).with_name("gradient_ranks.py").read_text(encoding="utf-8")).body
    if isinstance(node, ast.FunctionDef) and node.decorator_list
]
# Never edit these to make a test pass: users hold fingerprints like them.
STEPS, FINGERPRINT = (20, "fe3517a7b96c6289") if LONG else (3, "8ae503520b0403df")


def run(job, folder, *cases, **environment):
    status, output = run_python("-m", "scale.gradient_ranks", job, folder, *cases, **environment)
    assert status == 0, output
    return output


def test_each_rank_of_each_world(tmp_path):
    output = run("checks", tmp_path, *SIZES)
    for size in SIZES:
        for rank in range(size):
            assert (tmp_path / f"passed-{size}-{rank}").read_text().split() == CHECKS, output


def test_a_lost_rank_is_an_error_on_the_others(tmp_path):
    """With three ranks, one may be left waiting for another that has already raised, until the timeout."""
    cases = ["3 hand dies", "2 ddp dies", "2 fsdp dies"]
    assert run("losses", tmp_path, *cases).count("outlived") == 4
    if LONG:
        (again := tmp_path / "stalls").mkdir()
        assert run("losses", again, *(case.replace("dies", "stalls") for case in cases)).count("outlived") == 4


def test_the_example_ends_with_one_fingerprint_where_stock_torch_has_several(tmp_path):
    train, steps = partial(run, "example", tmp_path), f"--steps={STEPS}"
    ways = ["1", "2", "3", "2 --parallel=ddp", "3 --parallel=fsdp"]
    ours, stock = [f"{way} {steps}" for way in ways], [f"{way} {steps} --stock" for way in ways[:: 1 if LONG else 2]]
    output = train(*stock, *ours, f"2 --steps={STEPS * 2 // 3} --checkpoint=run")
    output += train(f"3 {steps} --checkpoint=run", **OLDER_CPU)
    found = re.findall(rf"fingerprint after step {STEPS}: (\w+)", output)
    assert found[len(stock) :] == [FINGERPRINT] * 6
    assert len(set(found[: len(stock)])) >= 3
