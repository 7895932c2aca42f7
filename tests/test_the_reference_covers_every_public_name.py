"""The reference is built from the source's text. This holds it to what the package really exports."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = [
    "lastbit",
    *sorted(f"lastbit.{path.stem}" for path in (ROOT / "src/lastbit").glob("[!_]*") if path.name != "py.typed"),
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", site], cwd=ROOT, check=True)
    return "".join(page.read_text("utf-8") for page in (site / "reference").glob("*.html"))


def public_paths(module):
    """Each exported name, and each method or property that a class has from lastbit, its private bases included."""
    for name in module.__all__:
        thing = getattr(module, name)
        yield f"{module.__name__}.{name}"
        for base in thing.__mro__ if inspect.isclass(thing) else ():
            if base.__module__.partition(".")[0] == "lastbit":
                for member, value in vars(base).items():
                    if member[0] != "_" and (inspect.isroutine(value) or isinstance(value, property)):
                        yield f"{module.__name__}.{name}.{member}"


@pytest.mark.parametrize("name", MODULES)
def test_each_name_has_an_entry(reference, name):
    paths = set(public_paths(importlib.import_module(name)))
    assert paths
    assert not paths - set(re.findall(r'id="(lastbit[\w.]*)"', reference))


def test_no_entry_has_a_private_path(reference):
    assert not re.findall(r'id="lastbit[\w.]*\._[\w.]*"', reference)
