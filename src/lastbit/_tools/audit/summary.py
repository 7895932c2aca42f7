"""One row for each table, in the place of the tables."""

from collections.abc import Mapping, Sequence

from .section import OURS, Cell, Section

# What it is that a table's red cells show. Those that measure no framework against the truth are not here.
_FAULTS = {
    "reductions": "sums and norms 4+ ULPs off",
    "growth": "long sums 4+ ULPs off",
    "order": "sums that change with order",
    "edges": "hard cases that are lost",
    "products": "4+ ULPs off, or changed alone",
    "functions": "functions 4+ ULPs off",
    "casts": "casts that round wrongly",
    "gradients": "derivatives that do not pass",
}


def _count(section: Section, name: str) -> Cell:
    if name not in section.columns:
        return Cell("")
    column = [row[section.columns.index(name)] for row in section.rows]
    verdicts = [cell.ok for cell in column if isinstance(cell, Cell) and cell.value is not None]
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
    note = "lastbit's column counts any miss. --section NAME or --all shows the tables, with what to call instead."
    return Section("Beside exact results", note, ["section", "faults", *names], rows, findings)
