"""Small inputs whose results fit the dtype, though a step on the way may not."""

import numpy as np

from ..wording import join_with_and
from .exact import Moments
from .implementations import UNSUPPORTED, as_float64, compute, our_fault
from .section import OURS, Audit, Cell, Finding, Section

# An operation, a dtype, the input in words, and its values.
_CASES = [
    ("sum", "float32", "[1e8, 1, -1e8]", [1e8, 1, -1e8]),
    ("sum", "float32", "[1e-40, 1e-40]", [1e-40, 1e-40]),
    ("sum", "bfloat16", "258 ones", [1] * 258),
    ("mean", "float32", "[3e38, 3e38]", [3e38, 3e38]),
    ("mean", "float16", "65536 x 0.25", [0.25] * 65536),
    ("var", "float16", "[-300, 0, 0, 300]", [-300, 0, 0, 300]),
    ("norm", "float32", "[3e20, 4e20]", [3e20, 4e20]),
    ("norm", "float32", "[3e-30, 4e-30]", [3e-30, 4e-30]),
    ("norm", "float16", "[300, 400]", [300, 400]),
]


def run(audit: Audit) -> Section:
    names = audit.implementations
    rows: list[list[str | Cell]] = []
    faults = []
    missed: dict[str, dict[str, None]] = {}
    for operation, dtype, words, values in _CASES:
        x = np.array(values, np.float64).astype(dtype)
        truth = Moments.of(x[None]).exact(operation)
        row: list[str | Cell] = [operation, dtype, words]
        for name in names:
            result = compute(name, operation, [x])
            if result is None:
                row.append(UNSUPPORTED)
                continue
            got = as_float64(result)
            right = bool(got[0] == truth.rounded[0] or (name != OURS and truth.errors(got)[0] < 2))
            row.append(Cell(f"{got[0]:.5g}", float(got[0]), right))
            if not right and name == OURS:
                faults.append(our_fault(f"{operation} of {words} in {dtype}"))
            elif not right:
                missed.setdefault(operation, {})[name] = None
        rows.append(row)
    findings = [
        Finding(f"{op} loses a result that fits, in {join_with_and(list(who))}.", f"Call lastbit.{op} instead.")
        for op, who in missed.items()
    ]
    note = "Results that fit the dtype, though a step on the way may cancel, overflow or underflow."
    columns = ["operation", "dtype", "input", *names]
    return Section("Hard cases", note, columns, rows, faults + findings, failed=bool(faults))
