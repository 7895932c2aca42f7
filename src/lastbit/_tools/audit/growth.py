"""How the error of a sum grows with its length."""

import math

import numpy as np

from .exact import Moments
from .implementations import DTYPES, compute, matrices, our_fault, ulps
from .reductions import Worst
from .section import OURS, Audit, Cell, Finding, Plot, Section

_LENGTHS = (16, 128, 1024, 8192, 65536)
_COLUMNS = 8


def _pools(audit: Audit) -> dict[str, np.ndarray]:
    """Enough values of each dtype for the longest sum, or as many as the file has."""
    needed = _LENGTHS[-1] * _COLUMNS
    if audit.tensors is None:
        values = np.random.default_rng(1).random(needed)
        return {dtype: values.astype(dtype) for dtype in ("float32", "bfloat16")}
    pools: dict[str, np.ndarray] = {}
    for _, x in matrices(audit):
        pool = pools.get(x.dtype.name, np.empty(0, x.dtype))
        pools[x.dtype.name] = np.concatenate([pool, np.abs(x.reshape(-1)[: needed - len(pool)])])
    return {dtype: pools[dtype] for dtype in DTYPES if dtype in pools}


def run(audit: Audit) -> Section | None:
    names = audit.implementations
    rows: list[list[str | Cell]] = []
    plots, findings, faults = [], [], []
    for dtype, pool in _pools(audit).items():
        lengths = [length for length in _LENGTHS if length * _COLUMNS <= len(pool)]
        if not lengths:
            continue
        series = {name: [Worst() for _ in lengths] for name in names}
        for index, length in enumerate(lengths):
            x = pool[: length * _COLUMNS].reshape(length, _COLUMNS)
            truth = Moments.of(x.T).exact("sum")
            for name in names:
                series[name][index].add(compute(name, "sum", [x], axis=0), truth)
            rows.append([dtype, f"{length:,}", *(series[name][index].cell(name == OURS) for name in names)])
        errors = {name: [w.error if w.error >= 0 else math.nan for w in series[name]] for name in names}
        plots.append(Plot(f"Sum of {dtype}", "terms", "worst error in ULPs", lengths, dict(errors), "log_lines"))
        if not all(worst.right for worst in series[OURS]):
            faults.append(our_fault(f"long sums of {dtype}"))
        if grown := [f"{ulps(errors[name][-1])} in {name}" for name in audit.frameworks if errors[name][-1] >= 4]:
            problem = f"At {lengths[-1]:,} terms of {dtype}, the error in ULPs reaches {', '.join(grown)}."
            findings.append(Finding(problem, "Call lastbit.sum instead: its error does not grow."))
    if not rows:
        return None
    values = "the magnitudes of the file's first values" if audit.tensors else "uniform values in [0, 1)"
    note = f"The worst error in ULPs of sums over axis 0 of {_COLUMNS} columns, on {values}."
    columns = ["dtype", "terms", *names]
    return Section("Error against size", note, columns, rows, faults + findings, plots, failed=bool(faults))
