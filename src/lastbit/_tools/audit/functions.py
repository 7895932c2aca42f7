"""The worst error of each elementary function and of the softmax family, beside their values to 60 digits."""

from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache
from itertools import count

import numpy as np

from .exact import Exact, Grid
from .implementations import DTYPES, advice, as_float64, compute, misses, our_fault, ulps
from .reductions import Worst
from .section import OURS, Audit, Cell, Finding, Section

_DIGITS, _SHAPE = 60, (8, 64)
_ROWS = ("softmax", "log_softmax", "logsumexp")
_POSITIVE = ("log", "log1p", "sqrt", "rsqrt")


def _series(term: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum of a first term and of those after it, each `ratio(k)` times the one before."""
    total = term
    for k in count(1):
        term *= ratio(k)
        if total + term == total:
            break
        total += term
    return total


@cache
def _root_of_pi() -> Decimal:
    return _series(Decimal(2), lambda k: Decimal(k) / (2 * k + 1)).sqrt()


_FUNCTIONS: dict[str, Callable[[Decimal], Decimal]] = {
    "exp": Decimal.exp,
    "expm1": lambda x: x.exp() - 1,
    "log": Decimal.ln,
    "log1p": lambda x: (1 + x).ln(),
    "sin": lambda x: _series(x, lambda k: -x * x / (2 * k * (2 * k + 1))),
    "cos": lambda x: _series(Decimal(1), lambda k: -x * x / (2 * k * (2 * k - 1))),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "erf": lambda x: _series(2 * x, lambda k: 2 * x * x / (2 * k + 1)) / (x * x).exp() / _root_of_pi(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sqrt": Decimal.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
}


def _of_row(name: str, row: list[Decimal]) -> list[Decimal]:
    if name not in _ROWS:
        return list(map(_FUNCTIONS[name], row))
    powers = [x.exp() for x in row]
    total = sum(powers, Decimal(0))
    logarithm = total.ln()
    if name == "logsumexp":
        return [logarithm]
    return [power / total for power in powers] if name == "softmax" else [x - logarithm for x in row]


def _truth(name: str, x: np.ndarray) -> Exact:
    with localcontext(Context(_DIGITS)):
        values = [y for row in as_float64(x).reshape(x.shape).tolist() for y in _of_row(name, list(map(Decimal, row)))]
    return Exact.of([int(Fraction(y) * 2**256) for y in values], 2**256, Grid.of(x.dtype))


def run(audit: Audit) -> Section:
    names, values = audit.implementations, np.random.default_rng(0).standard_normal(_SHAPE) * 2
    rows: list[list[str | Cell]] = []
    faults, findings = [], []
    for function in (*_FUNCTIONS, *_ROWS):
        audit.progress(function)
        operation, options = (function, {"axis": -1}) if function in _ROWS else (f"math.{function}", {})
        largest, wrong = dict.fromkeys(audit.frameworks, (0.0, "")), {}
        for dtype in DTYPES:
            x = (np.abs(values) if function in _POSITIVE else values).astype(dtype)
            truth, row = _truth(function, x), {name: Worst() for name in names}
            for name, worst in row.items():
                worst.add(compute(name, operation, [x], **options), truth)
                if name != OURS and worst.error >= 0:
                    largest[name], wrong[name, dtype] = max(largest[name], (worst.error, dtype)), misses(worst.error)
            rows.append([function, dtype, *(row[name].cell(name == OURS) for name in names)])
            faults += [our_fault(f"{function} of {dtype}")] * (not row[OURS].right)
        if places := [f"{name} is {ulps(x)} ULPs off ({at})" for name, (x, at) in largest.items() if misses(x)]:
            findings.append(Finding(f"{function}: {'; '.join(places)}.", advice(operation, wrong)))
    note = (
        f"The worst error on {_SHAPE[0]} rows of {_SHAPE[1]} normal values with a deviation of 2, or on their sizes, "
        "in ULPs of the true result. Correct rounding is at most 0.50."
    )
    columns = ["function", "dtype", *names]
    return Section("Error of functions", note, columns, rows, faults + findings, failed=bool(faults))
