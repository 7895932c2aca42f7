"""`lastbit cast`."""

from dataclasses import asdict
from pathlib import Path

from .._tools.audit.section import Cell, Finding, Section
from .._tools.checkpoints.cast import Losses, Rounding, cast, target_named
from .._tools.checkpoints.selection import Filter
from .terminal import print_json, show


def run(
    source: Path, target: Path, to: str, seed: int | None, saturate: bool, wanted: Filter, force: bool, as_json: bool
) -> int:
    dtype = target_named(to, "--to")
    report = cast(source, target, Rounding(dtype, seed, saturate), wanted, force)
    rows, copied = report.converted, report.copied
    if as_json:
        settings = {"input": str(source), "output": str(target), "dtype": dtype.name, "seed": seed}
        print_json(settings | asdict(report))
    else:
        rounding = "to nearest" if seed is None else f"stochastically with seed {seed}"
        title = f"Wrote {target}: {len(rows)} converted to {dtype.name} {rounding}, {len(copied)} copied unchanged."
        show(_section(title, rows, report.notes))
    return 0


def _section(title: str, losses: list[Losses], notes: list[str]) -> Section:
    rows: list[list[str | Cell]] = []
    for row in losses:
        counts = row.overflowed, row.clamped, row.zeroed
        if any(counts):
            rows.append([row.name, Cell(f"{row.size:,}"), *(Cell(f"{n:,}", ok=False if n else None) for n in counts)])
    findings = [Finding(note) for note in notes]
    if overflowed := sum(row.overflowed for row in losses):
        problem = f"Values that became infinite or NaN: {overflowed:,}."
        findings.append(Finding(problem, "Pass --saturate to clamp them, or keep their tensors with --exclude."))
    note = "" if rows else "Nothing overflowed or went to zero."
    return Section(title, note, ["tensor", "elements", "overflowed", "clamped", "to zero"], rows, findings)
