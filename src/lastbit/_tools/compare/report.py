"""What a comparison found."""

from dataclasses import dataclass, field
from math import inf
from typing import Any

from ..._tree import Path, format_path
from ..wording import first_few

# The lower edge of each bin of distances, and its name.
BINS = {0: "0", 1: "1", 2: "2", 3: "3-4", 5: "5-16", 17: "17-256", 257: "257-65536", 65537: "65537+", inf: "inf"}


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
    """Where agreement means little: arrays that are all NaN or below the default tolerance, and pairs of None."""
    _doubts: list[str] = field(default_factory=list, repr=False)
    """The notes that `assert_close` warns of."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be older than some of the fields."""
        vars(self).update(vars(Comparison()), **state)

    @property
    def ok(self) -> bool:
        return not (self.count or self.mismatches)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = list(self.mismatches)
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
        return "\n".join(lines + [f"note: {note}" for note in self.notes])


def places(paths: list[Path]) -> str:
    """Words for the first few of some paths, such as ` at ['a'], ['b']`. The root needs none."""
    return f" at {first_few(map(format_path, paths))}" if any(paths) else ""
