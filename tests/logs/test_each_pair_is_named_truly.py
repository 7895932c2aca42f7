"""The corpus: each pair of runs that parts is named at its step, line and cause, and no refactoring raises an alarm."""

import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from logs import attention_script, coder_script, labels, language_model, other_programs, ranks, tagger_script
from sampling import one_in

CASES = {
    name: (module.train, label)
    for module in (language_model, other_programs)
    for name, label in {**module.PARTINGS, **dict.fromkeys(module.HARMLESS)}.items()
}
EDITS = {
    name: (module.SCRIPT, *edit, None)[:4]
    for module in (attention_script, coder_script, tagger_script)
    for name, edit in {**module.PARTINGS, **module.HARMLESS}.items()
}


@pytest.fixture(scope="module")
def run_text(tmp_path_factory):
    def run(text):
        (path := tmp_path_factory.mktemp("script") / "train.py").write_text(text)
        runpy.run_path(str(path))

    return run


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    return cache(lambda train, name: labels.logged(tmp_path_factory.mktemp("log"), train, name))


@pytest.mark.parametrize("name", CASES)
def test_in_one_process(logged, name):
    train, label = CASES[name]
    program, colon, _ = name.rpartition(": ")
    base, changed = logged(train, f"{program}{colon}nothing"), logged(train, name)
    for a, b in ((base, changed), (changed, base)):
        found, wanted = labels.found_and_wanted(labels.diff(a, b), train, label)
        assert found == wanted


@pytest.mark.parametrize("name", one_in(3, EDITS))
def test_after_an_edit(logged, run_text, name):
    script, old, new, label = EDITS[name]
    assert old in script
    report = labels.diff(logged(run_text, script), logged(run_text, script.replace(old, new)))
    found, wanted = labels.found_by_text(report, label)
    assert found == wanted


def test_across_ranks(tmp_path):
    subprocess.run([sys.executable, "-m", "logs.ranks", tmp_path], cwd=Path(__file__).parents[1], check=True)
    for name, (rank, label) in {**ranks.PARTINGS, **dict.fromkeys(ranks.HARMLESS, (None, None))}.items():
        report = labels.diff(tmp_path / ranks.baseline(name), tmp_path / name)
        found, wanted = labels.found_and_wanted(report, ranks.train, label)
        assert (found, report["first"] and report["first"]["rank"]) == (wanted, rank), name
        assert [each["rank"] for each in report["ranks"]] == [0, 1]
