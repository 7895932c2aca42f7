"""`lastbit diff`, for two logs of operators."""

from pathlib import Path
from typing import Any

import numpy as np

from .._logs.folder import SUFFIX, a_log_within, is_log
from .._logs.format import Ending
from .._tools.audit.section import Cell, Finding, Plot, Section
from .._tools.checkpoints.errors import UserError
from .._tools.logs import wording
from .._tools.logs.compare import Lone, Parting, RankReport, Report, Row, compare
from .._tools.logs.files import Call
from .._tools.logs.reasons import RECEIVED, cause_of
from .._tools.logs.wording import short
from . import page
from .terminal import print_json, say, say_labelled, show

_LISTED = 5
_MOST_POINTS = 400
_PLOTTED_RANKS = 8


def are_logs(a: Path, b: Path) -> bool:
    for log, other in ((a, b), (b, a)):
        if log.suffix == SUFFIX and log.is_file():
            raise UserError(f"{log} is one file of a log; pass its folder, {log.parent}")
        if is_log(log) and not is_log(other):
            what = "is not one" if other.exists() else "does not exist"
            raise UserError(f"{log} is a log of operators, but {other} {what}; pass two folders that --log wrote")
    if inner := a_log_within(a):
        raise UserError(f"{a} is a folder of logs; pass one from each run, such as {inner}")
    return is_log(a)


def run(a: Path, b: Path, show_all: bool, json: bool, html: Path | None) -> int:
    page.check(html)
    report = compare(a, b, with_sizes=html is not None)
    if html is not None:
        sections = [_verdict(report), *_details(report, True), _across_steps(report)]
        page.write(html, "lastbit diff", f"A is {a}, and B is {b}.", sections)
    if json:
        print_json({"a": str(a), "b": str(b), "match": report.first is None, **_as_json(report)})
    else:
        verdict = _verdict(report)
        say(verdict.title, "bold")
        for label, text in verdict.rows:
            say_labelled(str(label), str(text))
        print()
        for section in _details(report, show_all):
            show(section)
    return 0 if report.first is None else 1


def _explain(report: Report, parting: Parting) -> wording.Explanation:
    return wording.explain(parting, next((each.extents for each in report.ranks if each.rank == parting.rank), None))


def _has_ranks(report: Report) -> bool:
    return len(report.ranks) > 1 or bool(report.first and report.first.rank)


def _verdict(report: Report) -> Section:
    first = report.first
    if first is None:
        agreeing = sum(int(each.agreeing.sum()) for each in report.ranks)
        steps = max(each.extents[1].steps for each in report.ranks)
        ranks = f" on {len(report.ranks)} ranks" if _has_ranks(report) else ""
        title = f"Match: {agreeing:,} operators agree, over {steps:,} step{'s' * (steps != 1)}{ranks}."
        return Section(title, "", ["", ""], [("note", note) for note in _notes(report)])
    call = first.call
    rank = f" on rank {first.rank}" if _has_ranks(report) else ""
    helper = ", on a worker or another thread" if first.in_helper else ""
    title = f"The runs part at step {first.step:,}{rank}: {call.operator.name}{wording.where(call)}{helper}."
    explanation = _explain(report, first)
    rows = [("line", _with_library(call.place.line, call.place.within))]
    if first.a and first.b and first.a.place.line != call.place.line:
        rows.append(("line in A", _with_library(first.a.place.line, first.a.place.within)))
    if call.forward:
        rows.append(("forward line", _with_library(call.forward.line, call.forward.within)))
    rows.append(("cause", f"{cause_of(first.reason)}. {explanation.why}"))
    rows.append(("try", explanation.advice))
    if first.size:
        rows.append(("size", wording.size_in_words(first.size)))
    return Section(title, "", ["", ""], rows + [("note", note) for note in _notes(report)])


def _with_library(line: str, within: str | None) -> str:
    return f"{short(line)}, by way of {short(within)}" if within else short(line)


def _notes(report: Report) -> list[str]:
    notes = []
    for each in report.ranks:
        for name, other, extent in zip("AB", "BA", each.extents, strict=True):
            if extent.first_step:
                notes.append(f"{name} starts at {other}'s step {extent.first_step:,}. Steps count as in {other}.")
            if extent.merged_steps:
                notes.append(f"{name} has optimizer steps of its own ({extent.merged_steps:,}), which do not count.")
            if extent.ending == Ending.NONE:
                notes.append(f"{name}'s log has no end, so it was read up to its last whole step.")
    if report.first is None and (count := sum(int(each.differing.sum()) for each in report.ranks)):
        notes.append(f"Another {count:,} of them differed, and fed nothing that both runs keep.")
    return list(dict.fromkeys(notes))


def _details(report: Report, whole: bool) -> list[Section]:
    sections = []
    if report.first and report.first.around:
        columns = ["  operator", "module", "line", "result"]
        sections.append(Section("Around it", "", columns, list(map(_row, report.first.around))))
    if _has_ranks(report) and report.first:
        columns = ["rank", "step", "operator", "line", "cause"]
        sections.append(Section("Each rank", "", columns, [_rank_row(each, report) for each in report.ranks]))
    shown = [each for each in report.ranks if report.first is None or each.rank == report.first.rank]
    for side, name in enumerate("AB"):
        lone = [entry for each in shown for entry in each.listed[side]]
        if lone:
            sections.append(_lone_section(name, lone, report.first is not None, whole))
    return sections


def _nearest_line(call: Call) -> str:
    """A library's line tells more than the one line of the user's that runs a whole Trainer, unless it is torch's."""
    place = call.forward or call.place
    within = short(place.within or "")
    return within if within and not within.startswith(("torch/", "torch\\")) else short(place.line)


def _row(row: Row) -> list[str | Cell]:
    call = row.b or row.a
    assert call is not None
    if row.a and row.b:
        result = Cell(wording.briefly(row.size), ok=False) if row.size else Cell("same", ok=True)
    else:
        result = Cell(f"only in {'B' if row.b else 'A'}", ok=False if row.is_first else None)
    return [
        f"{'>' if row.is_first else ' '} {call.operator.name}",
        call.place.module or "",
        _nearest_line(call),
        result,
    ]


def _rank_row(each: RankReport, report: Report) -> list[str | Cell]:
    parting = each.parting
    if parting is None:
        return [str(each.rank), Cell(""), "", "", "none"]
    is_received = parting.reason in RECEIVED and parting is not report.first
    cause = "received from another rank" if is_received else cause_of(parting.reason)
    call = parting.call
    return [str(each.rank), Cell(f"{parting.step:,}"), call.operator.name, short(call.place.line), cause]


def _lone_section(name: str, lone: list[Lone], parted: bool, whole: bool) -> Section:
    shown = lone if whole else lone[:_LISTED]
    rows: list[list[str | Cell]] = [
        [call.operator.name, call.place.module or "", _nearest_line(call), Cell(f"{times:,}")] for call, times in shown
    ]
    note = "Up to that step." if parted else "They change no value that both runs have."
    more = [Finding("There are more.", "Pass --all to list them.")] if len(shown) < len(lone) else []
    return Section(f"Only in {name}", note, ["operator", "module", "line", "times"], rows, more)


def _across_steps(report: Report) -> Section:
    first_rank = report.first.rank if report.first else 0
    ranks = sorted(report.ranks, key=lambda each: each.rank != first_rank)[:_PLOTTED_RANKS]
    steps = max((len(each.agreeing) for each in ranks), default=1)
    starts = np.arange(0, steps, -(-steps // _MOST_POINTS))

    def share(each: RankReport) -> list[float]:
        differing, agreeing = (
            np.add.reduceat(np.pad(x, (0, steps - len(x))), starts) for x in (each.differing, each.agreeing)
        )
        with np.errstate(invalid="ignore"):
            return list(100 * differing / (differing + agreeing))

    series = {f"rank {each.rank}": share(each) for each in ranks}
    plots = [
        Plot("Operators that differ", "step", "% of those that both runs have", starts.tolist(), dict(series), "steps")
    ]
    if sized := sorted({step for each in ranks for step in each.sizes}):
        sizes = {f"rank {each.rank}": [each.sizes.get(step, np.nan) for step in sized] for each in ranks}
        plots.append(Plot("Typical difference", "step", "part of a result's size", sized, dict(sizes), "log_steps"))
    columns = ["rank", "steps in A", "steps in B", "agree", "differ", "only in A", "only in B"]
    rows: list[list[str | Cell]] = []
    for each in report.ranks:
        counts = [extent.steps for extent in each.extents] + [
            x.sum() for x in (each.agreeing, each.differing, *each.alone)
        ]
        rows.append([str(each.rank), *(Cell(f"{count:,}") for count in counts)])
    return Section("Across steps and ranks", "The table counts operators.", columns, rows, plots=plots)


def _call_as_json(call: Call) -> dict[str, Any]:
    return {
        "operator": call.operator.name,
        "line": call.place.line,
        "within": call.place.within,
        "forward_line": call.forward and call.forward.line,
        "module": call.place.module,
        "phase": call.place.phase,
        "step": call.step,
        "settings": call.settings,
    }


def _parting_as_json(report: Report, parting: Parting | None) -> dict[str, Any] | None:
    if parting is None:
        return None
    explanation = _explain(report, parting)
    size = parting.size
    return {
        **_call_as_json(parting.call),
        "step": parting.step,
        "rank": parting.rank,
        "cause": cause_of(parting.reason),
        "reason": parting.reason,
        "why": explanation.why,
        "advice": explanation.advice,
        "entered": wording.entered_at(parting),
        "size": size and size.relative,
        "rounding": size and wording.is_rounding(size),
        "a": parting.a and _call_as_json(parting.a),
        "b": parting.b and _call_as_json(parting.b),
    }


def _as_json(report: Report) -> dict[str, Any]:
    ranks = [
        {
            "rank": each.rank,
            "first": _parting_as_json(report, each.parting),
            "operators": [extent.operators for extent in each.extents],
            "steps": [extent.steps for extent in each.extents],
            "agreeing": int(each.agreeing.sum()),
            "differing": int(each.differing.sum()),
        }
        for each in report.ranks
    ]
    lone = {
        name: [
            {**_call_as_json(call), "rank": each.rank, "times": times}
            for each in report.ranks
            for call, times in each.listed[side]
        ]
        for side, name in enumerate(("only_in_a", "only_in_b"))
    }
    return {"first": _parting_as_json(report, report.first), "ranks": ranks, **lone, "notes": _notes(report)}
