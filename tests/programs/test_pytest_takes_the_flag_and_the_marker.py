"""`pytest --reproducible` and `@pytest.mark.reproducible`, on small suites that check their own side."""

import importlib
import sys
import tomllib
from pathlib import Path

import pytest
from programs.running import NUMPY_IS_IN, finished

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["lastbit"]
WITH_NUMPY = f"import os, sys, pytest\ndef inside(): return {NUMPY_IS_IN}\n"
WITH_TORCH = "import pytest, torch\ndef inside(): return bool(torch.tensor([1e8, 1, -1e8]).sum())\n"


@pytest.fixture
def run_pytest(tmp_path):
    def run(*flags, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "--strict-markers", "-W", "error", *flags]
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_XDIST_WORKER": None}  # it is no worker of ours
        done = finished(*command, variables=variables, cwd=tmp_path)
        return done.stdout + done.stderr

    return run


def test_the_entry_point_names_the_plugin():
    assert importlib.import_module(PLUGIN).pytest_addoption


def test_with_no_flag_or_marker_it_loads_no_library(run_pytest):
    test = "import sys\ndef test(): assert not {'numpy', 'torch', 'numba', 'lastbit._numpy'} & sys.modules.keys()"
    assert "1 passed" in run_pytest(test_plain=test)


FLAGGED = """
assert inside()

@pytest.fixture(scope="session")
def shared():
    return inside()

@pytest.fixture(scope="module")
def for_stock_tests():
    return inside()

@pytest.fixture
def own():
    before = inside()
    yield before
    assert inside() == before

@pytest.mark.reproducible(False)
def test_opted_out(shared, for_stock_tests, own):
    assert shared and not (for_stock_tests or own or inside())

def test_plain(shared, own):
    assert shared and own and inside()

@pytest.mark.reproducible(enabled=False)
class TestOptedOut:
    def test_outside(self):
        assert not inside()

    @pytest.mark.reproducible
    def test_back_in(self):
        assert inside()
"""


def test_the_flag_covers_collection_and_fixtures_also_under_xdist(run_pytest):
    files = {"conftest": WITH_NUMPY + "assert inside()", "test_flagged": WITH_NUMPY + FLAGGED}
    files["test_light"] = "import sys\ndef test(): assert 'torch' not in sys.modules"
    output = run_pytest("--reproducible", **files)
    assert "5 passed" in output and "lastbit: reproducible mode" in output, output
    assert "5 passed" in run_pytest("--reproducible", "-p", "xdist.plugin", "-n", "2")


MARKED = """
assert not inside()

@pytest.fixture(scope="module")
def shared():
    return inside()

def test_before(shared):
    assert not inside()

@pytest.mark.reproducible
def test_marked(shared):
    assert shared and inside() and os.environ["LASTBIT_MODE"] == "strict"

@pytest.mark.reproducible(strict=False)
def test_lenient():
    assert inside() and os.environ["LASTBIT_MODE"] == "no-strict"

def test_after():
    assert not inside() and "LASTBIT_MODE" not in os.environ
"""


def test_the_marker_covers_a_test_and_what_it_shares(run_pytest):
    assert "4 passed" in (output := run_pytest(test_marked=WITH_NUMPY + MARKED)), output


@pytest.mark.parametrize("arguments", ["'yes'", "on=True"])
def test_a_wrong_marker_is_explained(run_pytest, arguments):
    output = run_pytest(test_wrong=f"import pytest\n@pytest.mark.reproducible({arguments})\ndef test(): pass")
    assert "test_wrong.py::test has a wrong marker" in output


SNAPSHOT = """
import lastbit as lb

def test_stored(snapshot):
    torch.manual_seed(0)
    assert lb.fingerprint(torch.randn(100).sum()) == snapshot

def test_leaves():
    from lastbit.torch import disable
    disable()
"""
STORED = "# serializer version: 1\n# name: test_stored\n  '9c1ea012d94f9876'\n# ---\n"


def test_torch_follows_with_a_stored_fingerprint_and_a_log_for_each_test(run_pytest, tmp_path):
    (tmp_path / "__snapshots__").mkdir()
    (tmp_path / "__snapshots__" / "test_torch.ambr").write_text(STORED)
    flags = "--reproducible", "--log-operators", "logs", "-p", "syrupy"
    output = run_pytest(*flags, test_torch=WITH_TORCH + SNAPSHOT + FLAGGED)
    assert "6 passed" in output and "1 snapshot passed" in output, output
    assert len(list(tmp_path.glob("logs/*"))) == 6
    assert len(list(tmp_path.glob("logs/test_torch.py-test_stored-*/*.operators"))) == 1
    assert "is not an empty folder" in run_pytest(*flags)
