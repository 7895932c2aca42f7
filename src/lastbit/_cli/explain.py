"""`lastbit explain`."""

from collections.abc import Sequence
from pathlib import Path

from .._tools.audit.section import Cell, Finding, Plot, Section
from .._tools.checkpoints.errors import UserError
from .._tools.progress import Progress
from ..optim import Explanation, Trace, explain
from . import page
from .terminal import print_json, say

_ROWS = 12


def run(paths: list[Path], as_json: bool, html: Path | None) -> int:
    page.check(html)
    with Progress() as progress:
        try:
            progress.name("reading")
            traces = [Trace.load(path) for path in paths]
        except ValueError as error:
            raise UserError(str(error)) from error
        progress.name("replaying candidate rules")
        found = explain(*traces)
    if html is not None:
        names = f"A is {paths[0]}, and B is {paths[1]}." if paths[1:] else f"{paths[0]} against the known dialects."
        page.write(html, "lastbit explain", names, [_section(found)])
    if as_json:
        print_json(found.to_dict())
    else:
        for index, line in enumerate(str(found).splitlines()):
            say(line, "" if index else "bold")
    return 0 if found.verdict == "identical" else 1


def _section(found: Explanation) -> Section:
    verdict, *lines = str(found).splitlines()
    steps = [row.step for row in found.divergence]
    series: dict[str, Sequence[float]] = {
        "largest gap in ULPs": [row.max_ulps for row in found.divergence],
        "elements that differ": [row.differing for row in found.divergence],
    }
    plots = [Plot("Divergence", "step", name, steps, {name: values}) for name, values in series.items() if steps]
    stride = max(-(-len(steps) // _ROWS), 1)
    rows: list[list[str | Cell]] = [
        [Cell(f"{row.step:,}"), Cell(f"{row.max_ulps:,.0f}"), Cell(f"{row.differing:,}")]
        for index, row in enumerate(found.divergence, 1)
        if index % stride == 0 or row.step in (found.step, steps[-1])
    ]
    details = ". ".join(line[0].upper() + line[1:] for line in lines if not line.startswith("- "))
    causes = [Finding(cause) for cause in found.causes]
    return Section(verdict, details and f"{details}.", ["step", *series], rows, causes, plots)
