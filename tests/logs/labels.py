"""Runs a pair of programs under logs, and holds what `lastbit diff` says of them against the pair's label."""

import contextlib
import inspect
import io
import json
from pathlib import Path
from typing import NamedTuple

from lastbit._cli import diff_logs
from lastbit.torch import log_operators, reproducible


class Label(NamedTuple):
    """Where a change first shows. `mark` names a line of the program, which ends in the comment `# @mark`."""

    step: int
    mark: str
    cause: str
    module: str | None = None


def diff(a, b):
    """The command's JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = diff_logs.run(Path(a), Path(b), False, True, None)
    report = json.loads(out.getvalue())
    assert status == (report["first"] is not None) == (not report["match"])
    return report


def logged(folder, program, *args, mode=True):
    with reproducible() if mode else contextlib.nullcontext(), log_operators(folder):
        program(*args)
    return folder


def line_of(program, mark):
    file = inspect.getsourcefile(program)
    lines = Path(file).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if f"@{mark}" in line.partition("  # ")[2].split()]
    return f"{file}:{number}"


def found_and_wanted(report, program, label):
    first = report["first"]
    if label is None or first is None:
        return first, label
    lines = [each["line"] for each in (first["a"], first["b"]) if each] + [first["forward_line"]]
    wanted = line_of(program, label.mark)
    found = (
        first["step"],
        wanted if wanted in lines else first["line"],
        first["cause"],
        label.module and first["module"],
    )
    return found, (label.step, wanted, label.cause, label.module)


def found_by_text(report, label):
    """Either run's line may be the one, and for a backward pass its forward line."""
    first = report["first"]
    if label is None or first is None:
        return first, label
    places = [each[key] for each in (first["a"], first["b"]) if each for key in ("line", "forward_line") if each[key]]
    texts = []
    for file, _, number in (place.rpartition(":") for place in places):
        with open(file) as lines:
            texts.append(list(lines)[int(number) - 1].strip())
    return (first["step"], label[1] if any(x.startswith(label[1]) for x in texts) else texts, first["cause"]), label
