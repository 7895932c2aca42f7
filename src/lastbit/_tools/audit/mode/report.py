"""Runs every case on every device, and makes the table."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ...checkpoints.errors import brief
from ...wording import first_few, join_with_and
from ..implementations import UNSUPPORTED
from ..section import Cell, Finding, Plot, Section
from . import stored
from .case import Case
from .models import MODELS, Model
from .operators import OPERATORS
from .speed import slowdown

CASES = [*OPERATORS, *(model.case for model in MODELS)]
_REPORT = "Until this is mended, runs there may not repeat. Please report it, with the output of --json."


@dataclass
class _Tally:
    """What went wrong for one family on one device.

    Attributes:
        differing: Each case with other bits, and the part that has them.
        errors: For each error's message, the cases that raised it.
    """

    differing: list[str] = field(default_factory=list)
    errors: dict[str, list[str]] = field(default_factory=dict)

    def check(self, case: Case, device: str, expected: dict[str, str]) -> None:
        try:
            found = case.fingerprints(device)
        except Exception as error:  # the other cases may still say something
            self.errors.setdefault(f"{type(error).__name__}: {brief(error)}", []).append(case.name)
            return
        if found["result"] != expected["result"]:
            self.differing.append(case.name)
        elif found != expected:
            self.differing.append(f"the gradient of {case.name}")

    def cell(self) -> Cell:
        """Its value counts the cases that differ, and is None if that is not known."""
        if count := len(self.differing):
            return Cell(f"{count} differ" + "s" * (count == 1), count, False)
        return Cell("error", None, False) if self.errors else Cell("same", 0, True)

    def findings(self, device: str) -> list[Finding]:
        found = [
            Finding(f"On {device}, {first_few(names)} could not run: {message}")
            for message, names in self.errors.items()
        ]
        if self.differing:
            found.insert(0, Finding(f"On {device}, other bits came from {'; '.join(self.differing)}."))
        return found


def devices() -> dict[str, str]:
    """Each one's name in torch, and what it is."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(count)}
    threads = torch.get_num_threads()
    processor = f"{torch.backends.cpu.get_cpu_capability()}, {threads} thread" + "s" * (threads > 1)
    return {"cpu": processor} | cards


def _slowdown(model: Model, device: str, tally: _Tally) -> Cell:
    if tally.errors:
        return UNSUPPORTED
    try:
        ratio = slowdown(model, device)
    except RuntimeError:  # stock torch lacks some 16-bit kernels on some devices
        return UNSUPPORTED
    return Cell(f"{ratio:.1f}x", ratio)


def _plot(slowdowns: dict[str, dict[str, Cell]], places: list[str]) -> Plot:
    series = {device: [float(row[device].value or "nan") for row in slowdowns.values()] for device in places}
    return Plot("The mode's cost", "model", "time of a step, in stock torch's", list(slowdowns), series, "bars")


def measure(progress: Callable[[str], None]) -> Section:
    expected = stored.read()
    described = devices()
    places = list(described)
    tallies = {case.family: {device: _Tally() for device in places} for case in CASES}
    for device in places:
        for count, case in enumerate(CASES, 1):
            progress(f"{device}, {count} of {len(CASES)}, {case.name}")
            tallies[case.family][device].check(case, device, expected[case.name])

    slowdowns: dict[str, dict[str, Cell]] = {}
    for model in MODELS:
        family = model.case.family
        progress(f"timing {family}")
        slowdowns[family] = {device: _slowdown(model, device, tallies[family][device]) for device in places}

    rows: list[list[str | Cell]] = []
    for family, by_device in tallies.items():
        count = sum(case.family == family for case in CASES)
        row: list[str | Cell] = [family, Cell(str(count), count)]
        for device, tally in by_device.items():
            row += tally.cell(), slowdowns[family][device] if family in slowdowns else Cell("")
        rows.append(row)

    every_tally = [(device, by_device[device]) for device in places for by_device in tallies.values()]
    differs = any(tally.differing for _, tally in every_tally)
    findings = [finding for device, tally in every_tally for finding in tally.findings(device)]
    troubled = {device for device, tally in every_tally if tally.differing or tally.errors}
    for device in places:
        if device in troubled:
            findings.append(Finding(f"The mode fails its check on {device} ({described[device]}).", _REPORT))
    if right := [f"{device} ({described[device]})" for device in places if device not in troubled]:
        verdict = f"All {len(CASES)} checks give the stored bits on {join_with_and(right)}."
        findings.append(Finding(verdict, "" if troubled else "`lastbit run train.py` runs your program in this mode."))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type != "cuda":
        findings.append(Finding(f"The mode does not run on {accelerator.type}, so that was not checked."))

    return Section(
        "The same bits anywhere",
        "The reproducible mode against stored results, and a training step's time beside stock torch's, on one thread.",
        ["what", "checks", *(f"{device} {measure}" for device in places for measure in ("bits", "slowdown"))],
        rows,
        findings,
        [_plot(slowdowns, places)],
        failed=differs,
        incomplete=any(tally.errors for _, tally in every_tally),
    )
