"""Whether a sum changes when the same numbers come in another order or layout."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..wording import join_with_and
from .implementations import DTYPES, UNSUPPORTED, advice, as_float64, compute, matrices, our_fault, source
from .section import OURS, Audit, Cell, Finding, Section

_CHANGES = ("rows shuffled", "stored transposed")


def _rearrangements(x: np.ndarray) -> Iterator[tuple[str, np.ndarray, int]]:
    """Arrays whose sums, over the given axis, have the terms of `x`'s over axis 0."""
    yield _CHANGES[0], x[np.random.default_rng(2).permutation(len(x))], 0
    if x.ndim == 2:
        yield _CHANGES[1], np.ascontiguousarray(x.T), 1


def changed_share(share: float) -> Cell:
    return Cell("same" if not share else f"{share:.0%}" if share >= 0.01 else "<1%", share, not share)


def run(audit: Audit) -> Section:
    names = audit.implementations
    changed: Counter[tuple[str, str, str]] = Counter()
    counted: Counter[tuple[str, str, str]] = Counter()
    for _, x in matrices(audit):
        plain = {name: compute(name, "sum", [x], axis=0) for name in names}
        for change, other, axis in _rearrangements(x):
            for name in names:
                before, after = plain[name], compute(name, "sum", [other], axis=axis)
                if before is not None and after is not None:
                    a, b = as_float64(before), as_float64(after)
                    changed[x.dtype.name, change, name] += int(np.count_nonzero((a != b) & ((a == a) | (b == b))))
                    counted[x.dtype.name, change, name] += a.size
            del other

    def cell(key: tuple[str, str, str]) -> Cell:
        return changed_share(changed[key] / counted[key]) if counted[key] else UNSUPPORTED

    rows: list[list[str | Cell]] = [
        [dtype, change, *(cell((dtype, change, name)) for name in names)]
        for dtype in DTYPES
        for change in _CHANGES
        if counted[dtype, change, OURS]
    ]
    unstable = {name for (_, _, name), count in changed.items() if count}
    findings = [our_fault("its sums change with order or layout")] if OURS in unstable else []
    if others := [name for name in audit.frameworks if name in unstable]:
        problem = f"In {join_with_and(others)}, the same numbers give another sum when they are arranged differently."
        measured = [(name, dtype) for name in audit.frameworks for dtype in DTYPES if counted[dtype, _CHANGES[0], name]]
        wrong = {(name, dtype): any(changed[dtype, change, name] for change in _CHANGES) for name, dtype in measured}
        findings.append(Finding(f"{problem} An exact result can't change so.", advice("sum", wrong)))
    note = f"The share of column sums that change, on {source(audit)}."
    return Section("Order and layout", note, ["dtype", "change", *names], rows, findings, failed=OURS in unstable)
