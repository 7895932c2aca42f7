"""`lastbit diff`, for two files that `capture` wrote."""

from collections.abc import Callable
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

from .._tools.audit.section import Cell, Finding, Plot, Section
from .._tools.checkpoints.diff import Entry, Report, fails
from .._tools.checkpoints.errors import UserError
from .._tools.checkpoints.selection import Filter
from .._tools.models import report as text
from .._tools.models.layer import unit
from .._tools.models.precision import read_precision
from .._tools.models.report import LayerReport, ModelReport
from .._tools.models.storage import NOISE_KEYS, is_capture, keys_in_order
from . import page
from .terminal import print_json, show

_TITLES = {"pass": "Match", "fail": "No match", "imprecise": "No match (imprecise)", "inconclusive": "Inconclusive"}
_NOTE = (
    "A is taken as expected, and B as actual. Sizes are root mean squares, as parts of the layer's own. "
    "A layer differs if its difference is several times what rounding explains, in the whole or in a part."
)


def are_captures(a: Path, b: Path) -> bool:
    return is_capture(a) and is_capture(b)


def run(a: Path, b: Path, selection: Filter, show_all: bool, json: bool, html: Path | None) -> int:
    from .._tools.models.capture import load
    from .._tools.models.judge import judge
    from .._tools.models.pairing import pair_layers

    page.check(html)
    expected, actual = load(a), load(b)
    report = judge(actual, expected, pair_layers(actual._layers, expected._layers, {}), selection)
    if selection and not report.layers:
        raise UserError("--include and --exclude leave no layer to compare; run with --all to see their names")
    page.write(html, "lastbit diff", f"A is {a}, and B is {b}.", [_section(report, True)])
    if json:
        print_json({"a": str(a), "b": str(b), "match": bool(report), **asdict(report)})
    else:
        section = _section(report, show_all)
        show(replace(section, note="", rows=[]))
        show(replace(section, title="Layers", findings=[]))
    return 0 if report else 1


def tensor_by_tensor(a: Path, compare: Callable[[Filter], Report], wanted: Filter, tolerant: bool) -> Report:
    """The usual comparison, of the layers alone. Those that fail come first, in the order in which they ran."""
    report = compare(replace(wanted, exclude=[*wanted.exclude, NOISE_KEYS]))
    layers = (item for item in report.skipped if item.kind == "tensor" and not fnmatchcase(item.name, NOISE_KEYS))
    report.skipped = dict.fromkeys(layers)
    places = {key: k for k, key in enumerate(keys_in_order(a))}

    def rank(entry: Entry) -> tuple[bool, int]:
        stored = entry.get("stored_names", [entry["name"]])[0]
        return not fails(entry, tolerant), places.get(stored, len(places))

    report.entries.sort(key=rank)
    return report


def _section(report: ModelReport, whole: bool) -> Section:
    named = f" The first to differ is {report.first}." if report.first else ""
    title = f"{_TITLES[report.verdict]}.{named} Compared {text.counts(report)}."
    first = text.first_row(report)
    shown = list(text.shown_rows(report, whole))
    findings = [Finding(line) for line in (*text.findings(report), *report.notes, *text.unpaired(report, whole))]
    if any(isinstance(row, str) for row in shown):
        findings.append(Finding("Some rows are not shown.", "Pass --all to see them."))
    numbers = {id(row): k + 1 for k, row in enumerate(report.layers)}

    def cells(row: LayerReport | str) -> list[str | Cell]:
        if isinstance(row, str):
            return [row, "", Cell(""), Cell(""), Cell(""), ""]
        difference = Cell(text.figure(row.difference), ok=None if row.status == "undone" else row.status == "agrees")
        sizes = [difference, Cell(text.figure(row.rounding))]
        return [row.expected, text.partner(row), Cell(str(numbers[id(row)])), *sizes, text.remark(row, first)]

    columns = ["layer in A", "in B, if named otherwise", "pair", "difference", "rounding", ""]
    return Section(title, _NOTE, columns, list(map(cells, shown)), findings, [_plot(report)] if shown else [])


def _plot(report: ModelReport) -> Plot:
    is_quantised = read_precision(report.precision).quantised
    rounding, name = (0.01, "percent") if is_quantised else (unit(report.precision), f"roundings of {report.precision}")
    series = {
        "difference": [row.difference / rounding for row in report.layers],
        "what rounding explains": [row.rounding / rounding for row in report.layers],
    }
    places = range(1, len(report.layers) + 1)
    return Plot("Divergence by layer", "pair, in order", f"size, in {name}", places, dict(series))
