"""The HTML report: one file, with no script and nothing fetched."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .. import __version__
from .._tools.audit.section import Cell, Plot, Section
from .._tools.checkpoints.atomic import check_destination, write_atomically
from .._tools.checkpoints.errors import UserError
from .._tools.wording import printable
from .terminal import is_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 64rem; margin: 2rem auto;
       padding: 0 1rem; }
h1, h2, p, li { overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { margin: 2.5rem 0 0; }
.note, footer { color: #566070; } footer { margin-top: 3rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1rem 0; }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #e2e6ec; text-align: left; }
th { border-bottom: 2px solid #1c2330; vertical-align: bottom; }
td:first-child { overflow-wrap: anywhere; min-width: 7rem; }
.figure { text-align: right; white-space: nowrap; }
.good { color: #116329; } .bad { color: #a40e26; background: #fff0f0; font-weight: 600; }
ul { padding: 0; list-style: none; }
li { border-left: 3px solid #d4a72c; padding: .1rem .8rem; margin: .6rem 0; }
li b { display: block; font-weight: 500; color: #0b5394; }
img { width: 31rem; max-width: 100%; }
"""
_CLASSES = {True: "good", False: "bad", None: ""}


def check(path: Path | None) -> None:
    """Refuses before the work, not after it."""
    if path is None:
        return
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path}: exists, and is no .html file; give --html the name of the page to write")
    check_destination(path, force=True)
    if find_spec("matplotlib") is None:
        raise UserError("--html draws its plots with Matplotlib; run `pip install matplotlib`")


def write(path: Path | None, title: str, subtitle: str, sections: Sequence[Section]) -> None:
    if path is None:
        return
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{_text(title)}</title>
<style>{_STYLE}</style>
<h1>{_text(title)}</h1>
<p class="note">{_text(subtitle)}</p>
{"".join(map(_section, sections))}
<footer>lastbit {__version__}</footer>
</html>
"""
    with write_atomically(path, force=True) as draft:
        draft.write_text(page, encoding="utf-8")


def _text(text: str) -> str:
    return escape(printable(text))


def _section(section: Section) -> str:
    parts = [f'<section><h2>{_text(section.title)}</h2><p class="note">{_text(section.note)}</p>']
    if section.findings:
        items = (f"<li>{_text(finding.problem)} <b>{_text(finding.instead)}</b></li>" for finding in section.findings)
        parts += ["<ul>", *items, "</ul>"]
    parts += map(_image, section.plots)
    if section.rows:
        kinds = ["figure" if is_figure(entry) else "" for entry in section.rows[0]]
        gap = "<br>" if section.tall_headings else " "
        titles = (gap.join(_text(title).rsplit(" ", 1)) for title in section.columns)
        heads = (f'<th class="{kind}">{title}</th>' for kind, title in zip(kinds, titles, strict=True))
        rows = (f"<tr>{''.join(map(_cell, row, kinds))}</tr>" for row in section.rows)
        heading = ["<tr>", *heads, "</tr>"] if any(section.columns) else []
        parts += ['<div class="table"><table>', *heading, *rows, "</table></div>"]
    return "\n".join([*parts, "</section>\n"])


def _cell(entry: str | Cell, kind: str) -> str:
    cell = entry if isinstance(entry, Cell) else Cell(entry)
    return f'<td class="{kind} {_CLASSES[cell.ok]}">{_text(cell.text)}</td>'


def _scale_from_zero(axes: "Axes", plot: Plot) -> None:
    """Logarithmic above 1 and linear below, since counts and ULPs may be zero."""
    top = max((value for values in plot.series.values() for value in values if math.isfinite(value)), default=0)
    if top > 10:
        axes.set_yscale("symlog", linthresh=1)
        if top < 1e4:
            axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(0, 2 * top if top > 10 else 1.1 * top or 1)


def _image(plot: Plot) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (name, values) in enumerate(plot.series.items()):
        shown = [value if math.isfinite(value) else math.nan for value in values]
        if plot.kind == "bars":
            width = 0.8 / len(plot.series)
            axes.bar([x - 0.4 + width * (index + 0.5) for x in range(len(shown))], shown, width, label=name)
        else:
            marker = "os^vD"[index % 5] if len(shown) < 40 else ""
            axes.plot(
                plot.x, shown, marker=marker, markersize=9 - index % 5, fillstyle="none", linewidth=1.4, label=name
            )
    if plot.kind == "bars":
        axes.set_xticks(range(len(plot.x)), plot.x, rotation=45, ha="right", rotation_mode="anchor")
    if plot.kind == "log_lines":
        axes.set_xscale("log")
    if plot.kind in ("steps", "log_steps"):
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.set_yscale("log" if plot.kind == "log_steps" else "linear")
    else:
        _scale_from_zero(axes, plot)
    axes.set_title(printable(plot.title), parse_math=False)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if len(plot.series) > 1:
        axes.legend(frameon=False)
    drawing = io.BytesIO()
    # The browser sets the text, so it doesn't matter which glyphs Matplotlib's font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lastbit"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(drawing, format="svg", metadata={"Date": None})
    source = base64.b64encode(drawing.getvalue()).decode()
    label = _text(f"{plot.title}: {plot.y_label} against {plot.x_label}")
    return f'<img alt="{label}" src="data:image/svg+xml;base64,{source}">'
