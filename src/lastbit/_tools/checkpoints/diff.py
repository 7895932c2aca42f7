"""Compares two models, tensor by tensor, and records whatever it does not compare."""

import filecmp
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ..progress import Progress
from .distances import comparable, measure
from .errors import UserError
from .folders import HIDDEN, Model, TensorSet, open_model
from .selection import Filter, Skipped
from .tensor import Tensor

Entry = dict[str, Any]
"""One name's part of the JSON report."""

STATUSES = ("different", "other_shape", "other_type", "only_in_a", "only_in_b", "close", "equal", "identical")
"""Worst first."""


@dataclass
class Report:
    """`skipped` says of each file or value whether A's and B's bytes are the same, or None where that is unknown."""

    match: bool
    counts: Counter[str]
    entries: list[Entry]
    skipped: dict[Skipped, bool | None]


class _Pair(NamedTuple):
    name: str
    a: Tensor | None
    b: Tensor | None
    files: list[str | None]


def diff(path_a: Path, path_b: Path, tolerance: dict[str, float], wanted: Filter) -> Report:
    for name, value in tolerance.items():
        if math.isnan(value):
            raise UserError(f"--{name} must be a number, not {value}")
    a, b = open_model(path_a, wanted), open_model(path_b, wanted)
    _agree_on_main(a, b)
    skipped = dict(_unread_files(a, b))
    pairs: list[_Pair] = []
    for sets in _pair_sets(a, b, skipped):
        pairs += _pair_tensors((a, b), sets, wanted, skipped)
    if not pairs:
        filtered = " that pass --include and --exclude; a pattern matches the whole name, as in '*.weight'"
        raise UserError(f"{path_a} and {path_b} hold no tensors{filtered if wanted else ''}")

    entries = []
    with Progress(sum(p.a.size for p in pairs if p.a and p.b and p.a.shape == p.b.shape)) as progress:
        for pair in pairs:
            entries.append(_compare(pair.name, pair.a, pair.b, tolerance, progress))
            if a.folders is not None or b.folders is not None:
                entries[-1]["files"] = pair.files
    entries.sort(key=lambda e: (STATUSES.index(e["status"]), -e.get("max_ulps", 0), -e.get("differing", 0), e["name"]))
    match = not any(fails(entry, bool(tolerance)) for entry in entries)
    return Report(match, Counter(entry["status"] for entry in entries), entries, skipped)


def fails(entry: Entry, tolerant: bool) -> bool:
    return entry["status"] not in (("identical", "equal", "close") if tolerant else ("identical",))


def _agree_on_main(a: Model, b: Model) -> None:
    """Main weights are paired whatever they are called, unless one folder's have a namesake in the other.

    A folder with no main weights meets a single file as all of its sets in one, which is how `cast` writes it.
    """
    for one, other in ((a, b), (b, a)):
        # Against a single file, a folder's own main weights stand.
        settled = other.main and None in (a.folders, b.folders)
        if one.main and not settled and (same_label := [s for s in other.sets if s.label == one.main.label]):
            other.main = same_label[0]
            return
    for one, other in ((a, b), (b, a)):
        if other.main is None and one.folders is None:
            merged = other.merge({group: group.checkpoint for group in other.sets})
            other.main = TensorSet(PurePosixPath(), "", merged)
            other.sets = [other.main]
        elif other.main is None:
            one.main = None


def _unread_files(a: Model, b: Model) -> Iterator[tuple[Skipped, bool | None]]:
    for model in (a, b):
        for file, reason in model.unread.items():
            paths = a.path / file, b.path / file
            same = None
            if reason != HIDDEN and a.folders is not None and b.folders is not None and (model.path / file).is_file():
                try:
                    same = filecmp.cmp(*paths, shallow=False)
                except (FileNotFoundError, NotADirectoryError):
                    same = False
                except OSError:
                    same = None
            yield Skipped("file", str(file), reason), same


def _pair_sets(
    a: Model, b: Model, skipped: dict[Skipped, bool | None]
) -> Iterator[tuple[TensorSet | None, TensorSet | None]]:
    left, right = ({None if group is model.main else group.label: group for group in model.sets} for model in (a, b))
    for label in left | right:
        pair = left.get(label), right.get(label)
        if label is not None and not all(pair):
            lone, model, other = (left[label], a, b) if label in left else (right[label], b, a)
            if other.folders is None and model.main:
                reason = f"only the folder's main weights, {model.main.file}, are set against a single file"
                skipped[Skipped("file", str(lone.file), reason)] = None
                continue
            if lone.preferred and lone.is_copy():
                skipped[Skipped("file", str(lone.file), f"a copy of {lone.preferred.file}")] = None
                continue
        yield pair


def _pair_tensors(
    models: tuple[Model, Model],
    sets: tuple[TensorSet | None, TensorSet | None],
    wanted: Filter,
    skipped: dict[Skipped, bool | None],
) -> Iterator[_Pair]:
    tensors: list[dict[str, Tensor]] = [{}, {}]
    values: list[dict[str, str]] = [{}, {}]
    files = [str(group.file) if group else None for group in sets]
    for side, (model, group) in enumerate(zip(models, sets, strict=True)):
        if group:
            chosen, rest = model.select(group, wanted, filter(None, files))
            skipped |= dict.fromkeys(rest)
            tensors[side] = {model.name(group, key): tensor for key, tensor in chosen.items()}
            values[side] = {model.name(group, key): value for key, value in group.checkpoint.values.items()}
            if not (group.checkpoint.tensors or group.checkpoint.unreadable or values[side]):
                skipped[Skipped("file", str(group.file), "empty of tensors")] = None
    for name in values[0] | values[1]:
        reason = f"no tensor, in {files[name not in values[0]]}"
        skipped[Skipped("value", name, reason)] = values[0].get(name) == values[1].get(name)
    for name in tensors[0] | tensors[1]:
        yield _Pair(name, tensors[0].get(name), tensors[1].get(name), files)


def _compare(name: str, a: Tensor | None, b: Tensor | None, tolerance: dict[str, float], progress: Progress) -> Entry:
    sides = {"dtypes": [t and t.dtype.name for t in (a, b)], "shapes": [t and t.shape for t in (a, b)]}
    if a is None or b is None:
        return {"name": name, "status": "only_in_a" if b is None else "only_in_b", **sides}
    if a.shape != b.shape or not comparable(a.dtype, b.dtype):
        return {"name": name, "status": "other_shape" if a.shape != b.shape else "other_type", **sides}
    progress.name(name)
    found = measure(a, b, tolerance, progress.advance)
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
        "histogram": list(found.by_doublings().items()),
    }
