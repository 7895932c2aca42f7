"""Where casts round twice, flush small values, or overflow differently."""

import math

import numpy as np

from ..wording import join_with_and
from .exact import Grid
from .implementations import UNSUPPORTED, as_float64, compute, our_fault
from .section import OURS, Audit, Cell, Finding, Section

_PAIRS = [
    ("float64", "float32"),
    ("float64", "float16"),
    ("float64", "bfloat16"),
    ("float64", "float8_e4m3fn"),
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("float32", "float8_e4m3fn"),
    ("float32", "float8_e5m2"),
]
# A float32 input, a target, and the result that lastbit documents.
_OUT_OF_RANGE = [
    (70000.0, "float16", math.inf),
    (465.0, "float8_e4m3fn", math.nan),
    (math.inf, "float8_e4m3fn", math.nan),
    (1e5, "float8_e5m2", math.inf),
    (300.0, "int8", 127),
    (3e9, "int32", 2**31 - 1),
    (math.nan, "int32", 0),
]


def _near_ties(source: str, grid: Grid, subnormal: bool) -> np.ndarray:
    """Midpoints between neighbours on the grid, and the source's values on each side of them, in both signs."""
    binade = 1 << (grid.precision - 1)
    steps = np.arange(min(binade, 64)) + 0.5
    ties = np.ldexp(steps, grid.least) if subnormal else np.ldexp(binade + steps, 1 - grid.precision)
    ties = ties.astype(source)
    probes = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
    return np.concatenate([probes, -probes])


def _rounding(name: str, x: np.ndarray, target: str) -> Cell:
    result = compute(name, "cast", [x], dtype=target)
    if result is None:
        return UNSUPPORTED
    grid, values = Grid.of(np.dtype(target)), as_float64(result)
    wrong = values != grid.nearest(as_float64(x))
    if not wrong.any():
        return Cell("right", 0, True)
    if not values.any():
        text = "flushes"
    elif any(np.array_equal(values, grid.nearest(Grid.of(np.dtype(by)).nearest(as_float64(x)))) for by in ("f4", "f2")):
        text = "twice"
    else:
        text = "wrong"
    return Cell(text, int(np.count_nonzero(wrong)), False)


def _overflow(name: str, value: float, target: str, documented: float) -> Cell:
    result = compute(name, "cast", [np.array([value], np.float32)], dtype=target)
    if result is None:
        return UNSUPPORTED
    got = float(as_float64(result)[0])
    same = got == documented or (math.isnan(got) and math.isnan(documented))
    return Cell(f"{got:.10g}", got, same or (False if name == OURS else None))


def run(audit: Audit) -> Section:
    names = audit.implementations
    rounding: dict[tuple[str, str], dict[str, Cell]] = {}
    for source, target in _PAIRS:
        audit.progress(label := f"{source} to {target}")
        for subnormal in (False, True):
            x = _near_ties(source, Grid.of(np.dtype(target)), subnormal)
            row = {name: _rounding(name, x, target) for name in names}
            rounding[label, "subnormals" if subnormal else "near ties"] = row
    overflow = {
        (f"float32 to {target}", f"{value:g}"): {name: _overflow(name, value, target, documented) for name in names}
        for value, target, documented in _OUT_OF_RANGE
    }
    table = rounding | overflow
    faults = [our_fault(f"{cast} on {probe}") for (cast, probe), row in table.items() if not row[OURS].ok]

    findings = []
    verbs = {"twice": "Rounds twice", "flushes": "Flushes subnormals to zero", "wrong": "Misrounds"}
    for text, verb in verbs.items():
        places = []
        for name in audit.frameworks:
            if casts := list(dict.fromkeys(cast for (cast, _), row in rounding.items() if row[name].text == text)):
                places.append(f"{name} in {join_with_and(casts)}")
        if places:
            findings.append(Finding(f"{verb}: {'; '.join(places)}.", "Call lastbit.cast instead."))
    if split := [
        f"{value} to {cast.split()[-1]}"
        for (cast, value), row in overflow.items()
        if len({cell.text for cell in row.values() if cell is not UNSUPPORTED}) > 1
    ]:
        advice = "Call lastbit.cast, with saturate=True to clamp: it gives one answer in every framework."
        findings.append(Finding(f"Out of range, the libraries disagree on {join_with_and(split)}.", advice))
    note = (
        "Casts of values on and beside the midpoints between neighbours, where rounding twice shows, "
        "and then the result for one value that is out of range."
    )
    rows: list[list[str | Cell]] = [[*key, *row.values()] for key, row in table.items()]
    return Section("Casts", note, ["cast", "input", *names], rows, faults + findings, failed=bool(faults))
