"""Tables and JSON. Names from users' files are shown as text: never as markup or control codes."""

import json
import math
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from .._tools.audit.section import Cell, Section
from .._tools.wording import printable
from .._tree import map_leaves

_STYLES = {True: "green", False: "bold red", None: ""}
_LABEL_WIDTH = 15
JSON_VERSION = 1


def _print(text: Text) -> None:
    # Rich would exit with 1 on a closed pipe, and that status means a difference.
    console = Console(highlight=False)
    with console.capture() as captured:
        console.print(text, soft_wrap=not sys.stdout.isatty())
    sys.stdout.write(captured.get())


def say(text: str, style: str = "") -> None:
    _print(Text(printable(text), style))


def say_labelled(label: str, text: str) -> None:
    """In a terminal, a long text goes on beneath itself, and not beneath the label."""
    lines = [printable(text)]
    if sys.stdout.isatty():
        lines = textwrap.wrap(lines[0], max(Console().width - _LABEL_WIDTH, 20), break_on_hyphens=False)
    _print(Text(f"  {label}".ljust(_LABEL_WIDTH) + f"\n{' ' * _LABEL_WIDTH}".join(lines)))


def show(section: Section) -> None:
    say(section.title, "bold")
    if section.note:
        say(section.note, "dim")
    if section.rows:
        print()
        _print(Text("\n").join(_lines(section)))
    if section.findings:
        print()
    for finding in section.findings:
        say(f"* {finding.problem}")
        if finding.instead:
            say(f"  {finding.instead}", "cyan")
    print(flush=True)


def _lines(section: Section) -> Iterator[Text]:
    """A table's lines. Where the terminal is too narrow, each row's name gets a line of its own."""
    headings = [list(section.columns)]
    if section.tall_headings:
        headings = [[title.rpartition(" ")[part] for title in section.columns] for part in (0, 2)]
        headings[0][0], headings[1][0] = section.columns[0], ""
    rows = [[Text(printable(title), "bold") for title in line] for line in headings]
    rows += ([*map(_text, row)] for row in section.rows)
    widths = [max(text.cell_len for text in column) for column in zip(*rows, strict=True)]
    stacked = sys.stdout.isatty() and sum(widths) + 2 * (len(widths) - 1) > Console().width
    for row in rows:
        for text, width, entry in list(zip(row, widths, section.rows[0], strict=True))[stacked:]:
            text.align("right" if is_figure(entry) else "left", width)
        if stacked and row[0]:
            yield row[0]
        line = Text("  ").join([Text(), *row[1:]] if stacked else row)
        line.rstrip()
        yield line


def is_figure(entry: str | Cell) -> bool:
    return isinstance(entry, Cell) and len(entry.text) < 30


def _text(entry: str | Cell) -> Text:
    return Text(printable(entry.text), _STYLES[entry.ok]) if isinstance(entry, Cell) else Text(printable(entry))


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(map_leaves(_strict, {"version": JSON_VERSION, **report}), indent=2))


def _strict(value: object) -> object:
    """JSON has no infinity or NaN, so they become the strings "Infinity", "-Infinity" and "NaN"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
        return map_leaves(_strict, value) if isinstance(value, list | float) else value
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
