"""Runs the gradient checker on each framework's own derivatives, at points where formulas tend to lose digits."""

import numpy as np

from ..._frameworks import framework_named, part
from ..gradients.check import run_check
from .section import Audit, Cell, Finding, Section

_DTYPES = ("float32", "bfloat16")
_NEAR_ZERO = [-1.0, 0.0, 0.5]
# The label, the function's name, and its inputs in each dtype.
_CASES: list[tuple[str, str, dict[str, list[float]]]] = [
    ("tanh, near 0", "tanh", dict.fromkeys(_DTYPES, _NEAR_ZERO)),
    ("tanh, saturated", "tanh", {"float32": [9.0, 9.5, 10.0], "bfloat16": [4.0, 4.5, 5.0]}),
    ("expm1, far below 0", "expm1", {"float32": [-18.0, -19.0, -20.0], "bfloat16": [-7.0, -8.0, -9.0]}),
    ("abs, at its kink", "abs", dict.fromkeys(_DTYPES, _NEAR_ZERO)),
]


def _measure(name: str, function: str, values: list[float], dtype: str) -> Cell:
    fn = getattr(part(name, "autodiff").MATH, function)
    x = framework_named(name).from_numpy(np.array(values, dtype))
    verdict = run_check(fn, x, quiet=True)[0].verdict  # the audit shows progress of its own
    return Cell(verdict, verdict, None if verdict == "inconclusive" else verdict == "pass")


def run(audit: Audit) -> Section | None:
    names = [name for name in audit.frameworks if name != "numpy"] or ["numpy"]
    rows: list[list[str | Cell]] = []
    findings = []
    for label, function, points in _CASES:
        audit.progress(f"the gradient of {label}")
        cells = {dtype: [_measure(name, function, points[dtype], dtype) for name in names] for dtype in _DTYPES}
        rows += [[label, dtype, *cells[dtype]] for dtype in _DTYPES]
        lost = [(d, n) for d in _DTYPES for n, cell in zip(names, cells[d], strict=True) if cell.value == "imprecise"]
        if lost:
            places = " and ".join(dict.fromkeys(f"{points[dtype][0]:g} in {dtype}" for dtype, _ in lost))
            who = ", ".join(dict.fromkeys(name for _, name in lost))
            problem = f"The derivative of {function} loses its digits from about {places} ({who})."
            findings.append(Finding(problem, "Use a wider dtype there; lastbit.check_gradients finds such places."))
    note = "Verdicts on each framework's own derivative. Imprecise means right in form, but lost in that dtype."
    return Section("Gradients", note, ["Function", "Dtype", *names], rows, findings)
