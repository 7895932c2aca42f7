"""benchmarks/page.py, on a stand-in script whose rows give fixed figures."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
from harness import heading, measured_row
heading("Other")
measured_row("good", "a peer in another table", lambda: (1, 0.001))
heading("Wanted")
measured_row("unwanted", "peer", exit)
measured_row("broken", "peer", lambda: 1 / 0)
measured_row("good", "slow peer", lambda: (0.003, 0.006))
measured_row("good", "fast peer", lambda: (0.003, 0.002))
"""


@pytest.fixture
def page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("page")


def test_a_row_takes_its_fastest_peer_and_outlives_one_that_fails(page, tmp_path, monkeypatch):
    row = importlib.import_module("page_rows").Row
    rows = [row("Broken", "fake", "broken"), row("Good", "fake", "good", "Wanted")]
    (tmp_path / "bench_fake.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks"))
    for name, value in {"HERE": tmp_path, "RESULTS": tmp_path, "ROWS": rows}.items():
        monkeypatch.setattr(page, name, value)
    page.measure("fake", quick=False)
    assert page.table(rows).splitlines() == [
        "| Job | lastbit | Over fast peer |",
        "|---|---|---|",
        "| Broken | failed |  |",
        "| Good | 3 ms | 1.5 |",
    ]
    assert "ZeroDivisionError" in (tmp_path / "fake.log").read_text("utf-8")


def test_the_page_has_a_figure_for_each_row_and_no_other(page):
    text = (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert re.findall(r"^\| (.*?) \| \d", text, re.MULTILINE) == [row.label for row in page.ROWS]
