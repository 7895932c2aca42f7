"""Compares two models, tensor by tensor, and records whatever it does not compare.

In the JSON of `lastbit diff`, each tensor has these fields. The table's name for one is in brackets.

- `status`: `different`, `other_shape`, `other_type` (float against integer, say), `only_in_a`, `only_in_b`, `close`,
  `equal` or `identical`.
- `relative_l2` (rel. L2): ‖B − A‖ / ‖A‖, with neither side rounded first. It is null for arrays of text or dates.
- `cosine`: the cosine of the angle between A and B, or null where there is none.
- `max_abs_unrounded` (max |B-A|): the largest difference between finite elements. `max_abs` leaves out those that are
  equal once rounded to the narrower dtype.
- `differing` and `size` (differ): the elements that are at least one ULP apart. For integers a ULP is 1, and a complex
  number counts as two elements.
- `max_ulps` and `worst` (worst): the largest distance, with its index and values. NaN or infinity is infinitely far
  from a number, even from the one that overflowed to it.
- `median_ulps` (median): the median distance of the elements that differ, exact to 256 and to 1% above.
- `bias_ulps` (bias): the mean of B − A in ULPs, over all elements at a finite distance.
- `beyond_tolerance` (too far): the elements outside the tolerance.
- `zeroed`: between two float dtypes, the elements that are zero on one side only.
- `nans` and `infinities`: the counts in A and in B, given for identical tensors too.
- `histogram`: pairs of a distance (0, 1, 2, 4, 8 and so on) and the number of elements from there up to the next.
- `files`: if A or B is a folder, the file or index of each that was searched for the tensor, or null.
- `converted`: present if the tensor differs only because a dtype with more digits has less range, as a float16 copy of
  bfloat16 does.
- `stored_names` and `transposed`: after `--strip-prefix` and `--transpose`. `shapes` are then as compared.

Two lists stand beside the tensors, and each is absent if it would be empty:

- `skipped` has what was not compared, with a `kind` (`file`, `tensor` or `value`), a `name`, a `reason`, and `same`,
  which is null where that is unknown.
- `suggestions` has an `option`, all the `values` to give it, and a count of `tensors`.

It is an error if stripping a prefix gives two tensors of one file the same name. Patterns match a name with or without
the prefix. A tensor is transposed only where that gives A's shape, so `'*'` takes every square matrix, but no other
whose shape already agrees.
"""

import filecmp
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..._arithmetic.formats import FORMATS
from ..compare.matching import clash, is_named, strip_prefixes, transposable
from ..progress import Progress
from .distances import comparable, measure
from .errors import UserError
from .folders import HIDDEN, Model, TensorSet, open_model
from .layout import swap_last_axes
from .selection import Filter, Skipped
from .suggestions import Pair, Suggestion, suggest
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
    suggestions: list[Suggestion] = field(default_factory=list)


def diff(
    path_a: Path,
    path_b: Path,
    tolerance: dict[str, float],
    wanted: Filter,
    prefixes: Sequence[str] = (),
    transpose: Sequence[str] = (),
) -> Report:
    """`prefixes` are taken off both sides' names, and B's tensors that match `transpose` are transposed."""
    wanted = replace(wanted, prefixes=prefixes)
    for name, value in tolerance.items():
        if math.isnan(value):
            raise UserError(f"--{name} must be a number, not {value}")
    a, b = open_model(path_a, wanted), open_model(path_b, wanted)
    _agree_on_main(a, b)
    skipped = dict(_unread_files(a, b))
    pairs: list[Pair] = []
    for sets in _pair_sets(a, b, skipped):
        pairs += _pair_tensors((a, b), sets, wanted, skipped)
    if not pairs:
        filtered = " that pass --include and --exclude; a pattern matches the whole name, as in '*.weight'"
        raise UserError(f"{path_a} and {path_b} hold no tensors{filtered if wanted else ''}")

    pairs = [_oriented(pair, transpose) for pair in pairs]
    entries = []
    with Progress(sum(p.a.size for p in pairs if p.a and p.b and p.a.shape == p.b.shape)) as progress:
        for pair in pairs:
            entries.append(_compare(pair.name, pair.a, pair.b, tolerance, progress))
            if a.folders is not None or b.folders is not None:
                entries[-1]["files"] = pair.files
            if any(name not in (None, pair.name) for name in pair.stored_names):
                entries[-1]["stored_names"] = pair.stored_names
            if pair.transposed:
                entries[-1]["transposed"] = True
        errors = [e.get("relative_l2") if e["status"] == "different" else 0.0 for e in entries]
        suggestions = suggest(pairs, errors, prefixes)
    entries.sort(key=_rank)
    match = not any(fails(entry, bool(tolerance)) for entry in entries)
    return Report(match, Counter(entry["status"] for entry in entries), entries, skipped, suggestions)


def _rank(entry: Entry) -> tuple[Any, ...]:
    """Worst first. Of two infinite errors, that of a NaN comes before that of a reference of zeros."""
    error, cosine = entry.get("relative_l2", 0), entry.get("cosine")
    figures = -(math.inf if error is None else error), 1 if cosine is None else cosine
    return (
        STATUSES.index(entry["status"]),
        *figures,
        -entry.get("max_ulps", 0),
        -entry.get("differing", 0),
        entry["name"],
    )


def _oriented(pair: Pair, patterns: Sequence[str]) -> Pair:
    named = any(is_named(name, patterns) for name in (pair.name, *filter(None, pair.stored_names)))
    if named and pair.a and pair.b and transposable(pair.b.shape, pair.a.shape):
        return pair._replace(b=swap_last_axes(pair.b), transposed=True)
    return pair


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
) -> Iterator[Pair]:
    tensors: list[dict[str, Tensor]] = [{}, {}]
    stored: list[dict[str, str]] = [{}, {}]
    keys: dict[str, str] = {}
    values: list[dict[str, str]] = [{}, {}]
    files = [str(group.file) if group else None for group in sets]
    for side, (model, group) in enumerate(zip(models, sets, strict=True)):
        if group:
            chosen, rest = model.select(group, wanted, filter(None, files))
            skipped |= dict.fromkeys(rest)
            if both := clash(chosen, wanted.prefixes):
                raise UserError(
                    f"{group.checkpoint.path}: --strip-prefix gives {both[0]!r} and {both[1]!r} one name; "
                    "give a longer prefix, or pass the longer name to --exclude"
                )
            for key, tensor in chosen.items():
                name = model.name(group, short := strip_prefixes(key, wanted.prefixes))
                tensors[side][name], stored[side][name], keys[name] = tensor, model.name(group, key), short
            values[side] = {model.name(group, key): value for key, value in group.checkpoint.values.items()}
            if not (group.checkpoint.tensors or group.checkpoint.unreadable or values[side]):
                skipped[Skipped("file", str(group.file), "empty of tensors")] = None
    for name in values[0] | values[1]:
        reason = f"no tensor, in {files[name not in values[0]]}"
        skipped[Skipped("value", name, reason)] = values[0].get(name) == values[1].get(name)
    for name in tensors[0] | tensors[1]:
        yield Pair(name, keys[name], tensors[0].get(name), tensors[1].get(name), files, [x.get(name) for x in stored])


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
    worst, numeric = None, a.dtype.kind == "c" or a.dtype.name in FORMATS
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
        "relative_l2": found.norms.relative_l2 if numeric else None,
        "cosine": found.norms.cosine if numeric else None,
        "max_abs_unrounded": found.norms.max_abs,
        "zeroed": found.zeroed,
        **({"converted": True} if found.converted and found.differing else {}),
        "nans": found.nans,
        "infinities": found.infinities,
        "worst": worst,
        "histogram": list(found.by_doublings().items()),
    }
