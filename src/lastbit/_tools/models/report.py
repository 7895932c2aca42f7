"""What a comparison of models returns, and how it prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal

from ..checks.verdicts import Verdict
from ..wording import first_few, printable

Status = Literal["agrees", "differs", "undone"]
_SHORT = 40  # rows, up to which a table is shown whole
_MOST_UNPAIRED = 3  # names on a line
_MOST_DIFFERING = 8

# Of a longer table, the rows at its start and its end, and those before and from the one that matters.
_HEAD = 4
_TAIL = 3
_BEFORE = 8
_AFTER = 5

_REMARKS = {"differs": "differs", "undone": "differs, but the layers after it agree", "agrees": ""}


@dataclass(frozen=True)
class LayerReport:
    """One pair of layers, or of outputs. Sizes are root mean squares, as parts of the expected layer's.

    Attributes:
        expected, actual: The two names.
        difference: The size of the difference. It is infinite if the shapes, or the NaNs and infinities, disagree.
        rounding: The size that rounding explains.
        excess: How many times its limit the difference is, by the strictest of the tests. Above 1 it is no rounding.
        status: "agrees", "differs", or "undone" if a later layer makes up for it, as for a folded scale.
        paired_by: "map", "values", "name" or "order".
        transposed: Whether the two have their axes in different orders.
    """

    expected: str
    actual: str
    difference: float
    rounding: float
    excess: float
    status: Status
    paired_by: str
    transposed: bool


@dataclass(frozen=True, repr=False)
class ModelReport:
    """The result of `compare_models`. It is true only if the verdict is "pass". `table()` gives every row.

    Attributes:
        verdict: "pass", "fail", "imprecise" (the actual model loses digits that the other keeps) or "inconclusive".
        first: The expected model's name for the earliest layer that differs by more than rounding, or None.
        hint: What that difference looks like, in words, if it has a known form.
        pattern: That form: "factor", "offset", "scales", "rows", "function", "permutation", "transposed", "shift",
            "edges", "slices", "elements", "zero", "nan", "shape", "precision" or "unstable". Else None.
        layers: A row for each pair, in the expected model's order.
        unpaired_actual, unpaired_expected: The layers and outputs that have no partner, and so were not compared.
        resolution: The smallest relative error throughout the outputs that could not have passed.
        precision: The coarsest format that either model used.
        notes: Whatever else limits the verdict.
        differing: The expected model's names for the layers that are themselves wrong. Unless the layers were
            `isolated`, only `first` is known to be.
        isolated: Whether each layer was judged on the expected model's values.
        scope: What was compared, in words: how many of the expected model's layers and outputs, and at which positions.
    """

    verdict: Verdict
    first: str | None
    hint: str | None
    pattern: str | None
    layers: tuple[LayerReport, ...]
    unpaired_actual: tuple[str, ...]
    unpaired_expected: tuple[str, ...]
    resolution: float
    precision: str
    notes: tuple[str, ...]
    differing: tuple[str, ...] = ()
    isolated: bool = False
    scope: str = ""

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        return self._text(False)

    def table(self) -> str:
        """The report as text, with every pair and every unpaired layer."""
        return self._text(True)

    def _text(self, whole: bool) -> str:
        title = f"Model comparison: {self.verdict}{f' at {self.first}' if self.first else ''} ({counts(self)})"
        lines = [title, *findings(self), *self.notes, *_table(self, whole), *unpaired(self, whole)]
        return "\n".join(map(printable, lines))


# Pickles name the public path, so that they outlive any move of this module.
ModelReport.__module__ = "lastbit"


def figure(x: float) -> str:
    return "0" if x == 0 else "inf" if x == inf else f"{x:.1e}"


def counts(report: ModelReport) -> str:
    """A report that was pickled by an earlier release has no scope."""
    return report.scope or f"{len(report.layers):,} pairs in {report.precision}"


def first_row(report: ModelReport) -> LayerReport | None:
    """The row of the layer that the report names. Its results' labels start with its name."""
    differing = [row for row in report.layers if row.status == "differs"]
    return next((row for row in differing if row.expected.startswith(report.first or "")), next(iter(differing), None))


def partner(row: LayerReport) -> str:
    """The actual layer's name, if it has another."""
    return "" if row.actual == row.expected else row.actual


def remark(row: LayerReport, first: LayerReport | None) -> str:
    words = "DIFFERS FIRST" if row is first else _REMARKS[row.status]
    return words + (" (paired by order)" if row.paired_by == "order" and row.status != "agrees" else "")


def shown_rows(report: ModelReport, whole: bool) -> Iterator[LayerReport | str]:
    """All rows of a short table. Of a long one, the ends, and those around the first difference or the nearest."""
    rows, first = report.layers, first_row(report)
    if whole or len(rows) <= _SHORT:
        yield from rows
        return
    centre = max(range(len(rows)), key=lambda k: rows[k].excess) if first is None else rows.index(first)
    around = range(max(0, centre - _BEFORE), min(len(rows), centre + _AFTER))
    kept = {*range(_HEAD), *range(len(rows) - _TAIL, len(rows)), *around}
    start = 0
    for k in sorted(kept):
        if k > start:
            yield _skipped(rows[start:k])
        yield rows[k]
        start = k + 1


def _skipped(rows: Sequence[LayerReport]) -> str:
    differing = sum(row.status != "agrees" for row in rows)
    return f"... {len(rows):,} more, " + (f"of which {differing:,} differ" if differing else "all within rounding")


def _table(report: ModelReport, whole: bool) -> Iterator[str]:
    shown, first = list(shown_rows(report, whole)), first_row(report)
    rows = [row for row in shown if not isinstance(row, str)]
    headings = ("expected", "actual") if any(map(partner, rows)) else ("layer", "")
    names = [headings, *((row.expected, partner(row)) for row in rows)]
    left, right = (max(len(printable(two[side])) for two in names) for side in (0, 1))

    def line(expected: str, actual: str, difference: str, rounding: str, words: str) -> str:
        both = f"{printable(expected):{left}}" + (f"  {printable(actual):{right}}" if right else "")
        return f"  {both}  {difference:>10}  {rounding:>8}  {words}".rstrip()

    if shown:
        yield line(*headings, "difference", "rounding", "")
    for row in shown:
        if isinstance(row, str):
            yield f"  {row}"
        else:
            yield line(row.expected, partner(row), figure(row.difference), figure(row.rounding), remark(row, first))


def findings(report: ModelReport) -> Iterator[str]:
    """What follows a title that names the first layer to differ."""
    if row := first_row(report):
        part = row.expected.removeprefix(report.first or row.expected).strip()
        other = f" from actual's {row.actual}" if partner(row) else ""
        sizes = f" by {figure(row.difference)}, where rounding explains {figure(row.rounding)}" * (row.difference < inf)
        if part or other or sizes:
            yield f"{f'Its result {part}' if part else 'It'} differs{other}{sizes}."
        if report.hint:
            yield f"{report.hint}."
    if report.isolated:
        others = [name for name in report.differing if name != report.first]
        named = first_few(others, _MOST_DIFFERING)
        found = f"{len(others):,} more {'differs' if len(others) == 1 else 'differ'}: {named}" if others else None
        found = found or ("no other differs" if row else "none differs")
        yield f"With each layer judged on expected's values, {found}."


def unpaired(report: ModelReport, whole: bool) -> Iterator[str]:
    own, theirs = set(report.unpaired_actual), set(report.unpaired_expected)
    groups = {
        "either": [name for name in report.unpaired_expected if name in own],
        "expected": [name for name in report.unpaired_expected if name not in own],
        "actual": [name for name in report.unpaired_actual if name not in theirs],
    }
    for side, names in groups.items():
        if names:
            yield f"Not paired, in {side}: {first_few(names, len(names) if whole else _MOST_UNPAIRED)}."
