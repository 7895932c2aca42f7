"""Real gloo processes on loopback give one process's bits. The checks are in ranks.py; each world starts once."""

import ast
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent
SIZES = [1, 2, 3, 4]  # four make a 2 × 2 mesh
CHECKS = [
    node.name
    for node in ast.parse((HERE / "ranks.py").read_text(encoding="utf-8")).body
    if isinstance(node, ast.FunctionDef) and node.decorator_list
]


def run(*arguments):
    """The exit status and output of a Python process, none of whose children outlive it."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=HERE.parent,
        env=os.environ | loopback,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=600)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


def test_each_rank_of_each_world_and_the_example(tmp_path):
    """One test, so that a parallel run does not start the worlds once for each of its workers."""
    status, output = run("-m", "scale.ranks", tmp_path, *SIZES)
    assert status == 0, output
    for size in SIZES:
        for rank in range(size):
            assert (tmp_path / f"passed-{size}-{rank}").read_text().split() == CHECKS, output
    alone, halfway, resumed = re.findall(r"weights after step \d+: (\w+)", output)
    assert alone == resumed != halfway
