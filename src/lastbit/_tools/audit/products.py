"""The error of matrix products, and whether a row's result depends on the rest of its batch."""

import numpy as np

from ..wording import join_with_and
from . import exact
from .implementations import DTYPES, UNSUPPORTED, advice, as_float64, compute, misses, our_fault
from .order import changed_share
from .reductions import Worst
from .section import OURS, Audit, Cell, Finding, Section

_ROWS, _LENGTH, _COLUMNS = 16, 1024, 32
_ERROR, _ALONE = "worst error", "changed alone"


def _cells(name: str, x: np.ndarray, y: np.ndarray, truth: exact.Exact) -> dict[str, Cell]:
    worst, together = Worst(), compute(name, "matmul", [x, y])
    alone = [row for i in range(len(x)) if (row := compute(name, "matmul", [x[i : i + 1], y])) is not None]
    if together is None or not alone:
        return dict.fromkeys((_ERROR, _ALONE), UNSUPPORTED)
    worst.add(together, truth)
    share = float(np.mean(as_float64(together) != as_float64(np.concatenate(alone))))
    return {_ERROR: worst.cell(name == OURS), _ALONE: changed_share(share)}


def run(audit: Audit) -> Section:
    # Positive, so that no error is blown up by cancellation.
    random, names = np.random.default_rng(0), audit.implementations
    operands = random.random((_ROWS, _LENGTH)), random.random((_LENGTH, _COLUMNS))
    table: dict[tuple[str, str], dict[str, Cell]] = {}
    for dtype in DTYPES:
        audit.progress(dtype)
        x, y = (operand.astype(dtype) for operand in operands)
        truth = exact.matmul(x, y)
        for name in names:
            for measure, cell in _cells(name, x, y, truth).items():
                table.setdefault((dtype, measure), {})[name] = cell

    findings = [our_fault(f"matmul of {dtype}, {what}") for (dtype, what), row in table.items() if not row[OURS].ok]
    failed = bool(findings)
    for measure, is_wrong, problem in (
        (_ERROR, misses, "matrix products are not correctly rounded"),
        (_ALONE, bool, "a row's product changes with the rest of its batch"),
    ):
        cells = {(name, dtype): table[dtype, measure][name] for name in audit.frameworks for dtype in DTYPES}
        wrong = {key: is_wrong(float(cell.value)) for key, cell in cells.items() if cell.value is not None}
        if others := list(dict.fromkeys(name for name, dtype in wrong if wrong[name, dtype])):
            findings.append(Finding(f"In {join_with_and(others)}, {problem}.", advice("matmul", wrong)))
    note = (
        f"A {_ROWS} x {_LENGTH} matrix by a {_LENGTH} x {_COLUMNS} one, of uniform values in [0, 1): the worst error "
        "in ULPs of the exact result, and the share of results that change when each row is multiplied alone."
    )
    if any(cell.text.endswith("*") for row in table.values() for cell in row.values()):
        note += " A * marks a result in a wider dtype than the input's."
    lines: list[list[str | Cell]] = [[*key, *row.values()] for key, row in table.items()]
    return Section("Matrix products", note, ["dtype", "measure", *names], lines, findings, failed=failed)
