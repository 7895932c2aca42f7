"""`lastbit diff`."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from .._tools.audit.section import Cell, Finding, Plot, Section
from .._tools.checkpoints.diff import Entry, Report, diff, fails
from .._tools.checkpoints.selection import Filter, Skipped
from .._tools.wording import first_few
from . import page
from .terminal import print_json, show

_WORDS = {
    "different": "different",
    "other_shape": "of another shape",
    "other_type": "of another type",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "close": "within tolerance",
    "equal": "equal in value but not in bits",
    "identical": "identical",
}
_PLOTTED = 3
_NAMED = {"file": 30, "tensor": 6, "value": 6}


def run(
    path_a: Path, path_b: Path, tolerance: dict[str, float], wanted: Filter, as_json: bool, html: Path | None
) -> int:
    page.check(html)
    report = diff(path_a, path_b, tolerance, wanted)
    section = _section(report, bool(tolerance))
    page.write(html, "lastbit diff", f"A is {path_a}, and B is {path_b}.", [section])
    if as_json:
        fields = {"a": str(path_a), "b": str(path_b), "match": report.match, "counts": report.counts}
        skipped = [{**asdict(item), "same": same} for item, same in report.skipped.items()]
        print_json({**fields, **({"skipped": skipped} if skipped else {}), "tensors": report.entries})
    else:
        show(section)
    return 0 if report.match else 1


def _section(report: Report, tolerant: bool) -> Section:
    entries, counts, match = report.entries, report.counts, report.match
    tally = ", ".join(f"{counts[status]} {words}" for status, words in _WORDS.items() if counts[status])
    title = f"{'Match' if match else 'No match'}: {tally}.{_skipped_tally(report.skipped)}"
    measured = [entry for entry in entries if "size" in entry]
    listed = [e for e in measured if e["differing"] or e["status"] == "different" or any(e["nans"] + e["infinities"])]
    columns: dict[str, list[str | Cell]] = {
        "tensor": [e["name"] for e in listed],
        "dtype": [" / ".join(dict.fromkeys(e["dtypes"])) for e in listed],
        "differ": [Cell(f"{e['differing']:,} of {e['size']:,}") for e in listed],
        "worst": [Cell(_ulps(e["max_ulps"]), ok=e["status"] != "different") for e in listed],
        "median": [Cell(_ulps(e["median_ulps"])) for e in listed],
        "bias": [Cell(format(e["bias_ulps"], "+,.0f" if 10 <= abs(e["bias_ulps"]) < 1e6 else "+.2g")) for e in listed],
        "max |B-A|": [Cell(f"{e['max_abs']:.2g}") for e in listed],
    }
    if any(e["beyond_tolerance"] for e in listed):
        columns["too far"] = [Cell(f"{e['beyond_tolerance']:,}") for e in listed]
    for heading, key in (("NaN A/B", "nans"), ("inf A/B", "infinities")):
        if any(any(e[key]) for e in listed):
            columns[heading] = [Cell("{:,}/{:,}".format(*e[key]), ok=False if any(e[key]) else None) for e in listed]
    note = "Worst, median and bias (the mean of B minus A) are in ULPs of the narrower dtype." if listed else ""
    if len(set(columns["dtype"])) == 1:
        note = note.replace("the narrower dtype", _unit(listed[0]))
        del columns["dtype"]

    findings = _file_findings([entry for entry in entries if fails(entry, tolerant)])
    findings += [Finding(_mismatch(e)) for e in entries if "size" not in e and None not in e.get("files", ())]
    if equal := [entry for entry in entries if entry["status"] == "equal"]:
        if retyped := [entry for entry in equal if len(set(entry["dtypes"])) > 1]:
            pairs = ", ".join(sorted({" to ".join(entry["dtypes"]) for entry in retyped}))
            findings.append(Finding(f"Equal once rounded to the narrower dtype ({pairs}): {_names(retyped)}."))
        if rest := [entry for entry in equal if len(set(entry["dtypes"])) == 1]:
            findings.append(Finding(f"Equal but for the sign of a zero or the bits of a NaN: {_names(rest)}."))
        if not match and counts.keys() <= {"equal", "identical"}:
            findings[-1] = Finding(findings[-1].problem, "Pass --max-ulps 0 to accept equal values.")
    findings += _skipped_findings(report.skipped)
    plots = [_histogram("All tensors", measured)] if measured else []
    if len(measured) > 1:
        plots += [_histogram(e["name"], [e]) for e in listed[:_PLOTTED] if e["differing"]]
    return Section(title, note, list(columns), list(zip(*columns.values(), strict=True)), findings, plots)


def _unit(entry: Entry) -> str:
    a, b = entry["dtypes"]
    return a if a == b else f"the narrower of {a} and {b}"


def _names(entries: list[Entry]) -> str:
    return first_few(entry["name"] for entry in entries)


def _file_findings(failing: list[Entry]) -> list[Finding]:
    """Which of two folders' files disagree. One that a folder lacks gets a line, in place of one for each tensor."""
    by_files: dict[tuple[str | None, ...], list[Entry]] = {}
    for entry in failing:
        if "files" in entry:
            by_files.setdefault(tuple(entry["files"]), []).append(entry)
    lines = [
        f"{a or b} is missing from {'B' if a else 'A'}, or is not read there: {_names(entries)}."
        for (a, b), entries in by_files.items()
        if not (a and b)
    ]
    if paired := [a if a == b else f"{a} against {b}" for a, b in by_files if a and b]:
        lines.insert(0, f"Files whose tensors do not match: {first_few(paired, _NAMED['file'])}.")
    return [Finding(line) for line in lines]


def _skipped_tally(skipped: Iterable[Skipped]) -> str:
    counts: Counter[str] = Counter(kind for kind, _ in {(item.kind, item.name) for item in skipped})
    nouns = {"file": "file", "tensor": "tensor", "value": "other value"}
    parts = [f"{counts[kind]:,} {noun}{'s' * (counts[kind] > 1)}" for kind, noun in nouns.items() if counts[kind]]
    return f" Not compared: {', '.join(parts)}." if parts else ""


def _skipped_findings(skipped: dict[Skipped, bool | None]) -> Iterator[Finding]:
    groups: dict[tuple[str, str], dict[str, bool]] = {}
    for item, same in skipped.items():
        # A list of numbers, such as a generator's state, is named once.
        name = re.sub(r"(\.\d+)+$", "", item.name) if item.kind == "value" else item.name
        unequal = groups.setdefault((item.kind, item.reason), {})
        unequal[name] = unequal.get(name, False) or same is False
    for (kind, reason), unequal in groups.items():
        differing = first_few((name for name in unequal if unequal[name]), _NAMED[kind])
        advice = f"Of these, not the same in A and B: {differing}." if differing else ""
        yield Finding(f"Not compared: {first_few(unequal, _NAMED[kind])} ({reason}).", advice)


def _mismatch(entry: Entry) -> str:
    sides = [
        f"{dtype}{list(shape)} in {side}" if dtype else f"missing from {side}"
        for side, dtype, shape in zip("AB", entry["dtypes"], entry["shapes"], strict=True)
    ]
    return f"{entry['name']}: {', '.join(sides)}"


def _ulps(distance: float) -> str:
    return f"{distance:,.0f}" if distance < 1e6 else f"{distance:.2g}"


def _histogram(title: str, entries: list[Entry]) -> Plot:
    counts: Counter[float] = Counter()
    for entry in entries:
        counts.update(dict(entry["histogram"]))
    top = int(max((least for least in counts if least < math.inf), default=0)).bit_length()
    # At most a dozen bars of finite distances, each a whole number of doublings wide.
    edges = [0, *(2**k for k in range(0, max(top, 3), -(-top // 12) or 1)), math.inf]
    labels = ["0", *(f"{_ulps(least)}+" for least in edges[1:-1]), "NaN or inf"]
    if edges[2] == 2:
        labels[1] = "1"
    heights = [0.0] * len(edges)
    for least, count in counts.items():
        heights[sum(edge <= least for edge in edges) - 1] += count
    short = title if len(title) < 55 else "…" + title[-52:]
    return Plot(short, "distance in ULPs", "elements", labels, {"elements": heights}, "bars")
