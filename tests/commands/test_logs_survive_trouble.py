import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lastbit.torch import log_operators


def train(steps=3, rate=0.1, name="layer", after_backward=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(steps):
        model(torch.randn(2, 3)).square().sum().backward()
        after_backward(step)
        optimizer.step()


def logged(folder, **settings):
    with log_operators(folder):
        train(**settings)


@pytest.mark.skipif(os.name == "nt", reason="it forks")
@pytest.mark.parametrize("stop", ["kill", "raise"])
def test_a_run_that_stopped_opens_and_ends_early(lastbit, stop):
    def stop_at_2(step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGKILL) if stop == "kill" else 1 / 0

    logged("a", after_backward=lambda step: None)
    if not (child := os.fork()):
        try:
            logged("b", after_backward=stop_at_2)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    outcome = lastbit("diff", "a", "b", "--json")
    assert (outcome.status, outcome.json["first"]["step"], outcome.json["first"]["reason"]) == (1, 2, "ends early")
    assert ("was killed" if stop == "kill" else "ended with an error") in outcome.json["first"]["why"]
    assert "after 2 steps of 3" in outcome.json["first"]["why"]
    assert lastbit("diff", "b", "b").status == 0


@pytest.mark.parametrize("keeps_size", [False, True], ids=["killed", "lost power"])
def test_a_file_that_is_cut_anywhere_opens_up_to_its_last_whole_step(lastbit, tmp_path, keeps_size):
    logged("a")
    [path] = shutil.copytree(tmp_path / "a", tmp_path / "b").glob("*.operators")
    data, steps = path.read_bytes(), []
    for size in range(0, len(data) - 60, 53):
        is_padded = keeps_size and size >= 512  # a disk loses whole sectors
        path.write_bytes(data[: size - size % 512].ljust(len(data), b"\0") if is_padded else data[:size])
        outcome = lastbit("diff", "a", "b", "--json")
        steps.append(
            outcome.json["first"]["step"] if outcome.status == 1 else "no operators" in outcome.refusal() and 0
        )
    assert steps == sorted(steps)
    assert set(steps) == {0, 1, 2}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.replace(b"log 1", b"log 2", 1), "has version 2"),
        (lambda data: data[:400] + b"x" * 20 + data[420:], "damaged log"),
        (lambda data: b"\x80\x04pickle" * 9, "no part of a log"),
    ],
)
def test_a_bad_file_is_refused(lastbit, tmp_path, change, words):
    logged("a")
    [path] = shutil.copytree(tmp_path / "a", tmp_path / "b").glob("*.operators")
    path.write_bytes(change(path.read_bytes()))
    assert words in lastbit("diff", "a", "b").refusal()


def test_a_log_is_compared_only_with_a_log(lastbit, save, weights):
    logged("a")
    assert "does not exist" in lastbit("diff", "a", "b").refusal()
    assert "is not one" in lastbit("diff", save("w.safetensors", weights), "a").refusal()
    [file] = Path("a").glob("*.operators")
    assert "pass its folder, a" in lastbit("diff", file, file).refusal()
    logged("suite/test_one")
    assert f"such as {Path('suite/test_one')}" in lastbit("diff", "suite", "suite").refusal()
    assert "no tolerance" in lastbit("diff", "a", "a", "--rtol", 1).refusal()


def test_one_more_process_that_trains_is_a_difference(lastbit, tmp_path):
    logged("a")
    logged("b")
    logged("more", rate=0.2)
    shutil.copy(*(tmp_path / "more").glob("*.operators"), tmp_path / "b")
    assert lastbit("diff", "a", "b", "--json").json["first"]["reason"] == "ends early"


def test_an_existing_folder_is_refused_and_kept(tmp_path):
    logged(tmp_path / "a")
    (tmp_path / "notes").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder in (tmp_path, tmp_path / "a", tmp_path / "notes"):
        with pytest.raises(FileExistsError, match="name a new one"):
            logged(folder)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_full_disk_is_an_error_once_and_the_log_still_opens(lastbit):
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    logged("a", steps=30)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with log_operators("b"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        try:
            with pytest.raises(OSError, match="cannot write the log of operators"):
                train(30)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        train()
    first = lastbit("diff", "a", "b", "--json").json["first"]
    assert first["reason"] == "ends early"
    assert 0 < first["step"] < 30


def test_names_stay_text_and_the_first_lines_say_where(lastbit, tmp_path):
    name = "<script>[red]\x1b[2J"
    logged("a", name=name)
    logged("b", name=name, rate=0.2)
    outcome = lastbit("diff", "a", "b", "--html", "page.html")
    title, line, cause, *_ = outcome.out.splitlines()
    assert (outcome.status, title) == (1, "The runs part at step 0: aten.add_, in the optimizer.")
    assert f"{__file__}:22, by way of {Path('torch/optim/sgd.py')}" in line
    assert "program. It has the same inputs but other settings: alpha is -0.1 in A and -0.2 in B." in cause
    assert "<script>[red]\\x1b[2J" in outcome.out
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;[red]\\x1b[2J" in page
    assert "<script" not in page
    assert page.count("<img") == 2


def test_a_log_is_small_and_diff_needs_no_torch(tmp_path):
    logged(tmp_path, steps=50)
    check = "import sys; sys.modules['torch'] = sys.modules['numba'] = None; from lastbit._cli import main; main()"
    out = subprocess.check_output([sys.executable, "-c", check, "diff", tmp_path, tmp_path], text=True)
    operators = int(out.split()[1].replace(",", ""))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100 * operators
