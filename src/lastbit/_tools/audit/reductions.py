"""The worst error of each reduction, by dtype and axis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from . import exact
from .implementations import DTYPES, UNSUPPORTED, advice, as_float64, compute, matrices, misses, our_fault, source, ulps
from .section import OURS, Audit, Cell, Finding, Section

_ALONG_AXES = ("sum", "mean", "var", "norm")
_OPERATIONS = (*_ALONG_AXES, "dot", "cumsum")
_AXES = (None, 0, 1)
_PREFIXES = 1024


@dataclass
class Worst:
    """The worst error so far, the tensor that gave it, and whether every result was correctly rounded."""

    error: float = -1.0
    tensor: str = ""
    right: bool = True
    wider: bool = False

    def add(self, result: np.ndarray | None, truth: exact.Exact, tensor: str = "") -> None:
        if result is None:
            return
        values = as_float64(result)
        self.wider |= exact.Grid.of(result.dtype) != truth.grid
        self.right &= bool(np.array_equal(values, truth.rounded)) and not self.wider
        error = float(truth.errors(values).max())
        if error > self.error:
            self.error, self.tensor = error, tensor

    def cell(self, strict: bool) -> Cell:
        """A framework may miss by a few ULPs without alarm."""
        if self.error < 0:
            return UNSUPPORTED
        ok = self.right or (False if strict or self.error >= 4 else None)
        return Cell(ulps(self.error) + "*" * self.wider, self.error, ok)


def _cases(x: np.ndarray) -> Iterator[tuple[str, int | None, list[np.ndarray], exact.Exact, slice]]:
    """Each operation and axis, with its operands, its true results, and which results those are."""
    rows = exact.Moments.of(x.reshape(-1, x.shape[-1]))
    moments = {None: rows.of_all_rows()} | ({0: exact.Moments.of(x.T), 1: rows} if x.ndim == 2 else {})
    for axis, along in moments.items():
        for operation in _ALONG_AXES:
            yield operation, axis, [x], along.exact(operation), slice(None)
    flat = x.reshape(-1)
    if half := len(flat) // 2:
        halves = [flat[:half], flat[half : 2 * half]]
        yield "dot", None, halves, exact.dot(*halves), slice(None)
    stride = -(-len(flat) // _PREFIXES)
    yield "cumsum", None, [flat], exact.prefixes(flat, stride), slice(stride - 1, None, stride)


def run(audit: Audit) -> Section:
    names = audit.implementations
    table: dict[tuple[str, str, int | None], dict[str, Worst]] = {}
    for tensor, x in matrices(audit):
        for operation, axis, operands, truth, checked in _cases(x):
            row = table.setdefault((operation, x.dtype.name, axis), {name: Worst() for name in names})
            for name in names:
                result = compute(name, operation, operands, **({} if axis is None else {"axis": axis}))
                row[name].add(None if result is None else result.reshape(-1)[checked], truth, tensor)
                del result

    keys = sorted(table, key=lambda k: (_OPERATIONS.index(k[0]), DTYPES.index(k[1]), _AXES.index(k[2])))
    rows: list[list[str | Cell]] = [
        [key[0], key[1], _axis(key[2]), *(table[key][name].cell(name == OURS) for name in names)] for key in keys
    ]
    wrong = [key for key in keys if not table[key][OURS].right]
    findings = [our_fault(f"{op} of {dtype}, axis {_axis(axis)}") for op, dtype, axis in wrong]
    for operation in _OPERATIONS:
        problems, wrong_in = [], dict[tuple[str, str], bool]()
        for name in audit.frameworks:
            measured = [key for key in keys if key[0] == operation and table[key][name].error >= 0]
            missed = [key for key in measured if misses(table[key][name].error)]
            wrong_in |= {(name, key[1]): False for key in measured} | {(name, key[1]): True for key in missed}
            key = max(missed, key=lambda key: table[key][name].error, default=None)
            if key is not None:
                worst = table[key][name]
                size = "gives inf or NaN" if worst.error == math.inf else f"is {ulps(worst.error)} ULPs off"
                place = [key[1], *([] if key[2] is None else [f"axis {key[2]}"]), *[worst.tensor] * bool(audit.tensors)]
                problems.append(f"{name} {size} ({', '.join(place)})")
        if problems:
            findings.append(Finding(f"{operation}: {'; '.join(problems)}.", advice(operation, wrong_in)))
    note = (
        f"The worst error on {source(audit)}, in ULPs of the exact result. Correct rounding is at most 0.50. "
        "Terms that cancel make a sum's ULP small, and so its error large."
    )
    if any(worst.wider for row in table.values() for worst in row.values()):
        note += " A * marks a result in a wider dtype than the input's."
    columns = ["operation", "dtype", "axis", *names]
    return Section("Error of reductions", note, columns, rows, findings, failed=bool(wrong))


def _axis(axis: int | None) -> str:
    return "all" if axis is None else str(axis)
