"""`lastbit diff`."""

import math
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby
from pathlib import Path

from .._tools.audit.section import Cell, Finding, Plot, Section
from .._tools.checkpoints.diff import Entry, Report, diff, fails
from .._tools.checkpoints.errors import UserError
from .._tools.checkpoints.selection import Filter, Skipped
from .._tools.checkpoints.suggestions import Suggestion
from .._tools.compare.norms import figures
from .._tools.wording import first_few
from . import diff_captures, diff_logs, page
from .terminal import print_json, show

_WORDS = {
    "different": "different",
    "other_shape": "of another shape",
    "other_type": "of another type",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "close": "within tolerance",
    "rounded": "equal once rounded",
    "equal": "equal in value but not in bits",
    "identical": "identical",
}
_PLOTTED, _ROWS, _MISMATCHES = 3, 20, 5
_ALL = "Pass --all to list them."
_NAMED = {"file": 30, "tensor": 6, "value": 6}


def run(
    path_a: Path,
    path_b: Path,
    tolerance: dict[str, float],
    wanted: Filter,
    as_json: bool,
    html: Path | None,
    prefixes: Sequence[str] = (),
    transpose: Sequence[str] = (),
    whole: bool = False,
) -> int:
    if diff_logs.are_logs(path_a, path_b):
        if tolerance or wanted or prefixes or transpose:
            raise UserError("logs hold hashes, so they take no tolerance and no choice of tensors; drop that option")
        return diff_logs.run(path_a, path_b, whole, as_json, html)
    # A tolerance, a prefix or a transposition asks for the usual comparison, tensor by tensor.
    captures = diff_captures.are_captures(path_a, path_b)
    if captures and not (tolerance or prefixes or transpose):
        return diff_captures.run(path_a, path_b, wanted, whole, as_json, html)
    page.check(html)
    compare = partial(diff, path_a, path_b, tolerance, prefixes=prefixes, transpose=transpose)
    report = diff_captures.tensor_by_tensor(path_a, compare, wanted, bool(tolerance)) if captures else compare(wanted)
    section = partial(_section, report, bool(tolerance), whole, in_order=captures)
    if html is not None:
        subtitle = f"A is {path_a}, and B is {path_b}."
        page.write(html, "lastbit diff", subtitle, [section(every_row=True)])
    if as_json:
        fields = {"a": str(path_a), "b": str(path_b), "match": report.match, "counts": report.counts}
        lists = {
            "skipped": [{**asdict(item), "same": same} for item, same in report.skipped.items()],
            "suggestions": [asdict(suggestion) for suggestion in report.suggestions],
        }
        print_json({**fields, **{name: items for name, items in lists.items() if items}, "tensors": report.entries})
    else:
        show(section(every_row=whole))
    return 0 if report.match else 1


def _section(report: Report, tolerant: bool, whole: bool, every_row: bool, in_order: bool = False) -> Section:
    """`whole` lifts the limits on lists of names, and `every_row` that on the table. Layers are `in_order`."""
    entries = report.entries
    measured = [entry for entry in entries if "size" in entry]
    listed = [e for e in measured if e["differing"] or e["relative_l2"] or _has_specials(e)]
    shown = listed if every_row else listed[:_ROWS]
    columns, note = _table(shown)

    findings = _hidden_rows(listed[len(shown) :])
    findings += _file_findings([entry for entry in entries if fails(entry, tolerant)], whole)
    findings += _mismatches([e for e in entries if "size" not in e and None not in e.get("files", ())], whole)
    findings += _equal_findings(report, whole)
    findings += _skipped_findings(report.skipped, whole)
    findings += map(_suggestion, report.suggestions)
    plots = [_errors(listed)] if len(listed) > 1 else []
    plots += [_histogram("All tensors", measured)] if measured else []
    if len(measured) > 1:
        plots += [_histogram(e["name"], [e]) for e in listed[:_PLOTTED] if e["differing"]]
    first = f" The first to differ is {entries[0]['name']}." if in_order and not report.match else ""
    return Section(
        _title(report, first), note, list(columns), list(zip(*columns.values(), strict=True)), findings, plots
    )


def _title(report: Report, first: str) -> str:
    counts = Counter("rounded" if _is_rounded(entry) else entry["status"] for entry in report.entries)
    tally = ", ".join(f"{counts[status]} {words}" for status, words in _WORDS.items() if counts[status])
    title = f"{'Match' if report.match else 'No match'}: {tally}.{first}"
    if 0 < (largest := max(entry.get("relative_l2") or 0 for entry in report.entries)) < math.inf:
        title += f" Largest relative L2 error: {largest:.2e}."
    for key, words in (("stored_names", "Prefix stripped"), ("transposed", "Transposed in B")):
        if count := sum(key in entry for entry in report.entries):
            title += f" {words}: {count:,}."
    return title + _skipped_tally(report.skipped)


def _is_rounded(entry: Entry) -> bool:
    """Whether the values are equal only because the wider side was rounded."""
    return bool(entry["status"] == "equal" and entry["relative_l2"])


def _has_specials(entry: Entry) -> bool:
    return any(entry["nans"] + entry["infinities"])


def _table(shown: list[Entry]) -> tuple[dict[str, list[str | Cell]], str]:
    """The columns that have something to say, and how to read them."""
    norms = [("n/a", "n/a") if e["relative_l2"] is None else figures(e["relative_l2"], e["cosine"]) for e in shown]
    columns: dict[str, list[str | Cell]] = {
        "tensor": [e["name"] for e in shown],
        "dtype": [" / ".join(dict.fromkeys(e["dtypes"])) for e in shown],
        "rel. L2": [Cell(error, ok=e["status"] != "different") for e, (error, _) in zip(shown, norms, strict=True)],
        "cosine": [Cell(cosine) for _, cosine in norms],
        "max |B-A|": [Cell(f"{e['max_abs_unrounded']:.2g}") for e in shown],
    }
    note = "Rel. L2 is the norm of B minus A over that of A." if shown else ""
    if any(e["differing"] for e in shown):
        columns |= {
            "differ": [Cell(f"{e['differing']:,} of {e['size']:,}") for e in shown],
            "worst": [Cell(_ulps(e["max_ulps"])) for e in shown],
            "median": [Cell(_ulps(e["median_ulps"])) for e in shown],
            "bias": [Cell(format(x := e["bias_ulps"], "+,.0f" if 10 <= abs(x) < 1e6 else "+.2g")) for e in shown],
        }
        note += " Worst, median and bias (the mean of B minus A) are in ULPs of the narrower dtype."
    for heading, key in (("too far", "beyond_tolerance"), ("zeroed", "zeroed")):
        if any(e[key] for e in shown):
            columns[heading] = [Cell(f"{e[key]:,}") for e in shown]
    for heading, key in (("NaN A/B", "nans"), ("inf A/B", "infinities")):
        if any(any(e[key]) for e in shown):
            columns[heading] = [Cell("{:,}/{:,}".format(*e[key]), ok=False if any(e[key]) else None) for e in shown]
    if len(set(columns["dtype"])) == 1:
        note = note.replace("the narrower dtype", _unit(shown[0]))
        del columns["dtype"]
    return columns, note


def _hidden_rows(hidden: list[Entry]) -> list[Finding]:
    if not hidden:
        return []
    problem = f"The table leaves out {_count(len(hidden), 'more tensor')}"
    if largest := max(entry["relative_l2"] or 0 for entry in hidden):
        problem += f", with a relative L2 error of at most {largest:.2e}"
    if special := [entry for entry in hidden if _has_specials(entry)]:
        problem += f". Of these, with NaN or infinity: {_names(special, False)}"
    return [Finding(f"{problem}.", _ALL)]


def _mismatches(unmeasured: list[Entry], whole: bool) -> Iterator[Finding]:
    for status, group in groupby(unmeasured, key=lambda entry: entry["status"]):
        entries = list(group)
        shown = entries if whole or len(entries) <= _MISMATCHES + 1 else entries[:_MISMATCHES]
        yield from (Finding(_mismatch(entry)) for entry in shown)
        if len(shown) < len(entries):
            yield Finding(f"And {len(entries) - len(shown):,} more {_WORDS[status]}.", _ALL)


def _equal_findings(report: Report, whole: bool) -> list[Finding]:
    """Tensors that differ only in how they are stored."""
    equal = [entry for entry in report.entries if entry["status"] == "equal"]
    groups = {
        "Equal once rounded to the narrower dtype ({})": [e for e in equal if _is_rounded(e)],
        "Equal in value, in another dtype ({})": [e for e in equal if not _is_rounded(e) and len({*e["dtypes"]}) > 1],
        "Equal but for the sign of a zero or the bits of a NaN": [e for e in equal if len({*e["dtypes"]}) == 1],
        "Equal once rounded to the dtype that has more digits but less range ({})": [
            e for e in report.entries if "converted" in e
        ],
    }
    findings = []
    for words, entries in groups.items():
        if entries:
            pairs = ", ".join(sorted({" to ".join(entry["dtypes"]) for entry in entries}))
            zeroed = sum(entry["zeroed"] for entry in entries)
            lost = f" Rounding made {_count(zeroed, 'value')} zero." if zeroed else ""
            findings.append(Finding(f"{words.format(pairs)}: {_names(entries, whole)}.{lost}"))
    if equal and not report.match and report.counts.keys() <= {"equal", "identical"}:
        findings[-1] = Finding(findings[-1].problem, "Pass --max-ulps 0 to accept equal values.")
    return findings


def _suggestion(found: Suggestion) -> Finding:
    options = " ".join(f"{found.option} {shlex.quote(value)}" for value in found.values)
    tensors = _count(found.tensors, "tensor")
    problem = {
        "--strip-prefix": f"Only a prefix keeps the names of {tensors} apart.",
        "--transpose": f"B looks like the transpose of A in {tensors}.",
    }[found.option]
    return Finding(problem, f"Try {options}" if options else f"Try without {found.option}.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _unit(entry: Entry) -> str:
    a, b = entry["dtypes"]
    return a if a == b else f"the narrower of {a} and {b}"


def _names(entries: list[Entry], whole: bool) -> str:
    return _few((entry["name"] for entry in entries), 3, whole)


def _few(names: Iterable[str], limit: int, whole: bool) -> str:
    return first_few(names, sys.maxsize if whole else limit)


def _file_findings(failing: list[Entry], whole: bool) -> list[Finding]:
    """Which of two folders' files disagree. One that a folder lacks gets a line, in place of one for each tensor."""
    by_files: dict[tuple[str | None, ...], list[Entry]] = {}
    for entry in failing:
        if "files" in entry:
            by_files.setdefault(tuple(entry["files"]), []).append(entry)
    lines = [
        f"{a or b} is missing from {'B' if a else 'A'}, or is not read there: {_names(entries, whole)}."
        for (a, b), entries in by_files.items()
        if not (a and b)
    ]
    if paired := [a if a == b else f"{a} against {b}" for a, b in by_files if a and b]:
        lines.insert(0, f"Files whose tensors do not match: {_few(paired, _NAMED['file'], whole)}.")
    return [Finding(line) for line in lines]


def _skipped_tally(skipped: Iterable[Skipped]) -> str:
    counts: Counter[str] = Counter(kind for kind, _ in {(item.kind, item.name) for item in skipped})
    nouns = {"file": "file", "tensor": "tensor", "value": "other value"}
    parts = [_count(counts[kind], noun) for kind, noun in nouns.items() if counts[kind]]
    return f" Not compared: {', '.join(parts)}." if parts else ""


def _skipped_findings(skipped: dict[Skipped, bool | None], whole: bool) -> Iterator[Finding]:
    groups: dict[tuple[str, str], dict[str, bool]] = {}
    for item, same in skipped.items():
        # A list of numbers, such as a generator's state, is named once.
        name = re.sub(r"(\.\d+)+$", "", item.name) if item.kind == "value" else item.name
        unequal = groups.setdefault((item.kind, item.reason), {})
        unequal[name] = unequal.get(name, False) or same is False
    for (kind, reason), unequal in groups.items():
        differing = _few((name for name in unequal if unequal[name]), _NAMED[kind], whole)
        advice = f"Of these, not the same in A and B: {differing}." if differing else ""
        yield Finding(f"Not compared: {_few(unequal, _NAMED[kind], whole)} ({reason}).", advice)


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


def _errors(entries: list[Entry]) -> Plot:
    """How many tensors have a relative L2 error in each power of ten."""
    errors = [entry["relative_l2"] for entry in entries if entry["relative_l2"]]
    powers = Counter(min(max(math.floor(math.log10(x)), -17), 3) for x in errors if x < math.inf)
    span = range(min(powers, default=0), max(powers, default=0) + 1)
    labels = [*("smaller" if power == -17 else f"1e{power}+" for power in span), "inf"]
    heights = [*(powers[power] for power in span), errors.count(math.inf)]
    return Plot("Tensors that differ", "relative L2 error", "tensors", labels, {"tensors": heights}, "bars")
