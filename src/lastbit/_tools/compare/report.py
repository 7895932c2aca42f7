"""What a comparison found."""

import textwrap
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

from ..._tree import Path, format_path
from ..wording import first_few, printable
from .norms import figures

# The lower edge of each bin of distances, and its name.
BINS = {0: "0", 1: "1", 2: "2", 3: "3-4", 5: "5-16", 17: "17-256", 257: "257-65536", 65537: "65537+", inf: "inf"}
_ROWS, _MISMATCHES, _WIDTH = 40, 10, 400


@dataclass(frozen=True)
class Element:
    """One pair of elements: where it is, its values, and its distance in ULPs."""

    path: Path
    index: tuple[int, ...]
    actual: Any
    expected: Any
    ulps: float
    dtype: str
    tolerance: str


@dataclass(frozen=True)
class Leaf:
    """One pair of arrays, with `actual`'s dtype and shape first. If the shapes differ, the figures are None."""

    path: Path
    dtypes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    count: int | None = None
    """How many elements were outside the tolerance."""
    max_ulps: float | None = None
    relative_l2: float | None = None
    """‖actual − expected‖ / ‖expected‖, with neither side rounded first."""
    cosine: float | None = None
    """None if one side is all zeros, or has a NaN or an infinity that the other lacks."""

    @property
    def ok(self) -> bool:
        return self.count == 0


@dataclass
class Comparison:
    """The result of `compare`. It is true if everything matched, and prints as a report."""

    size: int = 0
    """How many elements were compared."""
    count: int = 0
    """How many of them were outside the tolerance."""
    max_ulps: float = 0
    """The largest distance, inside the tolerance or not."""
    histogram: dict[str, int] = field(default_factory=lambda: dict.fromkeys(BINS.values(), 0))
    """How many elements lie at each range of distances."""
    worst: Element | None = None
    """The element furthest outside the tolerance, if any is."""
    mismatches: list[str] = field(default_factory=list)
    """Differences of shape, keys or length."""
    notes: list[str] = field(default_factory=list)
    """Where agreement means little: arrays that are all NaN, and pairs of None."""
    _doubts: list[str] = field(default_factory=list, repr=False)
    """The notes for which `assert_close` raises, as nothing was measured there."""
    leaves: list[Leaf] = field(default_factory=list, repr=False)
    """Each pair of arrays, in the order of `actual`."""
    suggestions: list[str] = field(default_factory=list)
    """Values of `strip_prefix` or `transpose` that would help."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be older than some of the fields."""
        vars(self).update(vars(Comparison()), **state)

    @property
    def ok(self) -> bool:
        return not (self.count or self.mismatches)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def first(self) -> Leaf | None:
        """The first leaf that did not pass, if any."""
        return next((leaf for leaf in self.leaves if not leaf.ok), None)

    @property
    def relative_l2(self) -> float:
        """The largest relative L2 error of any leaf."""
        return max((leaf.relative_l2 or 0.0 for leaf in self.leaves), default=0.0)

    @property
    def cosine(self) -> float | None:
        """The least cosine of any leaf that has one."""
        return min((leaf.cosine for leaf in self.leaves if leaf.cosine is not None), default=None)

    def to_string(self) -> str:
        """The whole report, of which `str` leaves out the least telling rows if there are many."""
        return self._text(whole=True)

    def __str__(self) -> str:
        return self._text(whole=False)

    def _text(self, whole: bool) -> str:
        lines = list(self.mismatches)
        if not whole:
            lines = [x if len(x) <= _WIDTH else textwrap.shorten(x, _WIDTH, placeholder=" ...") for x in lines]
            if len(lines) > _MISMATCHES + 1:
                lines[_MISMATCHES:] = [f"... and {len(lines) - _MISMATCHES:,} more differences of form"]
        cut = lines != self.mismatches
        if worst := self.worst:
            where = f"{format_path(worst.path)} index {worst.index}".strip()
            distance = f"{worst.ulps} ULPs of {worst.dtype}"
            lines += [
                f"{self.count} of {self.size} elements differ by more than {worst.tolerance}",
                f"worst: {where}: actual {worst.actual!r}, expected {worst.expected!r}, {distance}",
            ]
        elif self.size or not lines:
            lines.append(f"all {self.size} elements compared are within the tolerance")
        if self.size:
            lines.append("spread in ULPs: " + ", ".join(f"{n} at {name}" for name, n in self.histogram.items() if n))
        if any(leaf.path for leaf in self.leaves):
            shown = list(range(len(self.leaves))) if whole else _most_telling(self.leaves)
            cut |= len(shown) < len(self.leaves)
            lines += [*self._ranking(), *_table(self.leaves, shown)]
        elif self.relative_l2:
            lines.append("relative L2 error {}, cosine {}".format(*figures(self.relative_l2, self.cosine)))
        lines += [f"suggestion: {line}" for line in self.suggestions]
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join(lines + ["print(report.to_string()) shows all that is left out here"] * cut)

    def _ranking(self) -> list[str]:
        if len(self.leaves) < 2:
            return []
        lines = [f"first to differ: {format_path(self.first.path)}"] if self.first else []
        ranked = sorted((leaf for leaf in self.leaves if leaf.relative_l2), key=lambda leaf: -(leaf.relative_l2 or 0))
        if largest := [f"{format_path(leaf.path)} ({leaf.relative_l2:.2e})" for leaf in ranked[:3]]:
            lines.append(f"largest relative L2 error: {', '.join(largest)}")
        return lines


def _most_telling(leaves: list[Leaf]) -> list[int]:
    """The places of the first leaves that fail, of the one before them, and of those with the largest errors."""
    failing = [index for index, leaf in enumerate(leaves) if not leaf.ok]
    ranked = sorted(range(len(leaves)), key=lambda index: (leaves[index].ok, -(leaves[index].relative_l2 or 0)))
    before = [max(index - 1, 0) for index in failing[:1]]
    chosen = set(list(dict.fromkeys([*before, *failing[: _ROWS // 2], *ranked]))[:_ROWS])
    # A single row takes no more room than the line that would count it.
    ends = chosen | {-1, len(leaves)}
    return [index for index in range(len(leaves)) if index in chosen or {index - 1, index + 1} <= ends]


def _table(leaves: list[Leaf], shown: list[int]) -> list[str]:
    rows = [["leaf", "dtype", "rel. L2", "cosine", "max ULPs", "outside tolerance"], *(_row(leaves[i]) for i in shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    head, *body = ("  ".join(map("{:{}{}}".format, row, "<<>>>>", widths)) for row in rows)
    lines, done = [head], 0
    for index, line in [*zip(shown, body, strict=True), (len(leaves), "")]:
        if hidden := leaves[done:index]:
            lines.append(f"... {len(hidden):,} more, of which {sum(not leaf.ok for leaf in hidden):,} failed")
        lines += [line] * bool(line)
        done = index + 1
    return lines


def _row(leaf: Leaf) -> list[str]:
    labels = [printable(format_path(leaf.path)), " / ".join(dict.fromkeys(leaf.dtypes))]
    if leaf.relative_l2 is None or leaf.max_ulps is None:
        return [*labels, "", "", "", "shapes differ"]
    ulps = f"{leaf.max_ulps:.0f}" if leaf.max_ulps < 1e6 else f"{leaf.max_ulps:.1e}"
    return [*labels, *figures(leaf.relative_l2, leaf.cosine), ulps, f"{leaf.count} of {prod(leaf.shapes[1])}"]


def places(paths: list[Path]) -> str:
    """Words for the first few of some paths, such as ` at ['a'], ['b']`. The root needs none."""
    return f" at {first_few(map(format_path, paths))}" if any(paths) else ""
