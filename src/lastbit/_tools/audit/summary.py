"""One row for each table, in the place of the tables."""

from collections.abc import Mapping, Sequence

from .section import OURS, Cell, Section

# What it is that a table's red cells show. Those that measure no framework against the truth are not here.
_FAULTS = {
    "reductions": "sums and norms that miss",
    "growth": "long sums that miss",
    "order": "sums that change with order",
    "edges": "hard cases that are lost",
    "products": "products that miss or change",
    "functions": "functions that miss",
    "casts": "casts that round wrongly",
    "gradients": "derivatives that lose digits",
}


def _count(section: Section, name: str) -> Cell:
    if name not in section.columns:
        return Cell("")
    column = [row[section.columns.index(name)] for row in section.rows]
    verdicts = [cell.ok for cell in column if isinstance(cell, Cell) and cell.ok is not None]
    faults = verdicts.count(False)
    return Cell(f"{faults} of {len(verdicts)}", faults, not faults) if verdicts else Cell("n/a")


def summarize(sections: Mapping[str, Section], frameworks: Sequence[str]) -> Section:
    """Where lastbit itself is wrong, it keeps the table's findings."""
    names = [*frameworks, OURS]
    rows: list[list[str | Cell]] = [
        [key, _FAULTS[key], *(_count(section, name) for name in names)]
        for key, section in sections.items()
        if key in _FAULTS
    ]
    findings = [finding for section in sections.values() if section.failed for finding in section.findings]
    note = "--section NAME shows one table, with what to call instead, and --all shows them all."
    return Section("Beside exact results", note, ["section", "counts", *names], rows, findings)
