"""What a section of the audit is given, and what it gives back. The terminal, JSON and HTML all render the latter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

OURS = "lastbit"
Tensors = Callable[[], Iterable[tuple[str, np.ndarray]]]


@dataclass(frozen=True)
class Audit:
    """The input of a section.

    Attributes:
        frameworks: Those of "numpy", "torch", "jax" and "tensorflow" that imported, in that order.
        tensors: Reads the user's file afresh, one named tensor at a time; None if no file was given.
        progress: Takes a few words on what is being measured now.
    """

    frameworks: Sequence[str]
    tensors: Tensors | None = None
    progress: Callable[[str], None] = lambda _: None

    @property
    def implementations(self) -> list[str]:
        return [*self.frameworks, OURS]


@dataclass(frozen=True)
class Cell:
    """A measurement: people read `text`, and JSON holds `value` beside it. `ok` colours it; None is neutral."""

    text: str
    value: float | int | str | bool | None = None
    ok: bool | None = None


@dataclass(frozen=True)
class Finding:
    """One sentence on what is wrong, and one on what to call instead."""

    problem: str
    instead: str = ""


@dataclass(frozen=True)
class Plot:
    """Named series over shared x values, drawn in the HTML report."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[float] | Sequence[str]
    series: Mapping[str, Sequence[float]]
    kind: Literal["lines", "log_lines", "bars", "steps", "log_steps"] = "lines"


@dataclass(frozen=True)
class Section:
    """A titled table. A row has an entry for each column: strings for its labels, cells for its measurements.

    `note` says how to read the table. `failed` means that lastbit itself was wrong, and makes the command exit with 1.
    `incomplete` means that some of it could not be measured, which is no pass, and makes it exit with 2 otherwise.
    With `tall_headings`, each heading's last word goes on a second line.
    """

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    findings: Sequence[Finding] = ()
    plots: Sequence[Plot] = ()
    failed: bool = False
    tall_headings: bool = False
    incomplete: bool = False
