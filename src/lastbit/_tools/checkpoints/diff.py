"""Compares two checkpoints, tensor by tensor."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .distances import comparable, measure
from .errors import UserError
from .formats import open_checkpoint
from .progress import Meter, Progress
from .tensor import Tensor

Entry = dict[str, Any]
"""One name's part of the JSON report."""

# Worst first, with the words that count them.
STATUSES = {
    "different": "different",
    "other_shape": "of another shape",
    "other_type": "of another type",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "close": "within tolerance",
    "equal": "equal in value but not in bits",
    "identical": "identical",
}


@dataclass
class Report:
    match: bool
    counts: Counter[str]
    entries: list[Entry]


def diff(
    path_a: Path,
    path_b: Path,
    tolerance: dict[str, Any],
    include: Sequence[str],
    exclude: Sequence[str],
    progress: Progress,
) -> Report:
    for name, value in tolerance.items():
        if math.isnan(value):
            raise UserError(f"--{name} must be a number, not {value}")
    a, b = (open_checkpoint(path).select(include, exclude) for path in (path_a, path_b))
    if not a and not b:
        filtered = " that pass --include and --exclude; a pattern matches the whole name, as in '*.weight'"
        raise UserError(f"{path_a} and {path_b} hold no tensors{filtered if include or exclude else ''}")
    with progress(sum(a[name].size for name in a if name in b and a[name].shape == b[name].shape)) as meter:
        entries = [_compare(name, a.get(name), b.get(name), tolerance, meter) for name in a | b]
    order = list(STATUSES)
    entries.sort(key=lambda e: (order.index(e["status"]), -e.get("max_ulps", 0), -e.get("differing", 0), e["name"]))
    passing = {"identical", "equal", "close"} if tolerance else {"identical"}
    match = all(entry["status"] in passing for entry in entries)
    counts = Counter(entry["status"] for entry in entries)
    return Report(match, counts, entries)


def _compare(name: str, a: Tensor | None, b: Tensor | None, tolerance: dict[str, Any], meter: Meter) -> Entry:
    sides = {"dtypes": [t and t.dtype.name for t in (a, b)], "shapes": [t and t.shape for t in (a, b)]}
    if a is None or b is None:
        return {"name": name, "status": "only_in_a" if b is None else "only_in_b", **sides}
    if a.shape != b.shape or not comparable(a.dtype, b.dtype):
        return {"name": name, "status": "other_shape" if a.shape != b.shape else "other_type", **sides}
    meter.name(name)
    found = measure(a, b, tolerance, meter.advance)
    if found.identical:
        status = "identical"
    elif found.beyond or (found.differing and not tolerance):
        status = "different"
    else:
        status = "close" if found.differing else "equal"
    worst = None
    if found.worst:
        position, x, y = found.worst
        index = np.unravel_index(position // (found.size // a.size), a.shape)
        worst = {"index": [int(i) for i in index], "a": x, "b": y}
    return {
        "name": name,
        "status": status,
        **sides,
        "size": found.size,
        "differing": found.differing,
        "beyond_tolerance": found.beyond if tolerance else None,
        "max_ulps": found.max_ulps,
        "median_ulps": found.median_ulps,
        "bias_ulps": found.bias_ulps,
        "max_abs": found.max_abs,
        "nans": found.nans,
        "infinities": found.infinities,
        "worst": worst,
        "histogram": list(found.histogram().items()),
    }
