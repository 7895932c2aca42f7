"""Runs the commands that the README and docs/logs.md show, and compares their output with the pages'."""

import re
import sys
from pathlib import Path

from programs.running import OLDER_CPU, finished

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"^\$ lastbit (.*)\n((?:[^$`].*\n)*)", re.MULTILINE)


def test_the_pages_show_how_each_output_starts(tmp_path):
    shown = COMMAND.findall("".join((ROOT / page).read_text("utf-8") for page in ("README.md", "docs/logs.md")))
    assert [command.split()[0] for command, _ in shown] == ["run", "run", "diff", "run", "diff"]
    for command, expected in shown:
        words = [tmp_path / word if word in ("a", "b", "c") else word for word in command.split()]
        # The last run must match the first, so it also shows that the processor does not matter.
        variables = OLDER_CPU if "--own-generator" in words else {}
        done = finished(sys.executable, "-m", "lastbit", *words, variables=variables, cwd=ROOT)
        assert expected
        assert done.stdout.startswith(expected), done.stdout + done.stderr
