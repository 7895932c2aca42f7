"""`lastbit audit`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import lastbit as lb

from .._frameworks import NAMES, installed, part
from .._tools.audit.run import SECTIONS, run_section, tensor_reader
from .._tools.audit.section import Audit, Finding, Section
from .._tools.audit.summary import summarize
from .._tools.checkpoints.errors import UserError, brief
from .._tools.checkpoints.selection import Filter
from .._tools.progress import Progress
from . import page
from .terminal import print_json, say, show

# How many tensors of the formats table a terminal gets, unless the table was asked for by name.
_ROWS = 20
# These are the answer that was asked for, so the summary does not stand in for them.
_ALWAYS_SHOWN = ("mode", "formats")
_NO_TORCH = "the check of the reproducible mode needs PyTorch; run `pip install torch`"


def run(
    file: Path | None,
    frameworks: Sequence[str],
    sections: Sequence[str],
    dtype: str | None,
    wanted: Filter,
    as_json: bool,
    html: Path | None,
    whole: bool,
) -> int:
    page.check(html)
    _check_choices("--section", sections, SECTIONS)
    _check_choices("--framework", frameworks, NAMES)
    if absent := set(frameworks) - set(installed()):
        raise UserError(f"{min(absent)} is not installed; run `pip install {min(absent)}`")
    if file is None and (dtype or wanted):
        raise UserError("--dtype, --include and --exclude apply to a file's tensors; name a FILE too")
    if file is None and "formats" in sections:
        raise UserError("--section formats measures a checkpoint's tensors; name a FILE too")
    if "mode" in sections and "torch" not in installed():
        raise UserError(_NO_TORCH)
    if "mode" in sections and "torch" not in (frameworks or NAMES):
        raise UserError("--section mode checks torch; add --framework torch")
    # These use no other framework, and importing them takes seconds.
    if set(sections) == {"formats"}:
        frameworks = frameworks or ["numpy"]
    if set(sections) == {"mode"}:
        frameworks = frameworks or ["torch"]
    # The mode's check has nothing to do with a file.
    chosen = [name for name in SECTIONS if name in sections or not (sections or (file and name == "mode"))]
    in_full = whole or bool(sections)
    skipped: dict[str, str] = {}
    tensors = None if file is None else tensor_reader(file, dtype, wanted, skipped, "formats" in chosen)

    versions, problems = {}, []
    with Progress() as progress:
        for name in installed():
            if name in (frameworks or NAMES):
                progress.name(f"importing {name}")
                try:
                    versions[name] = str(part(name, "audit_ops").VERSION)
                except Exception as error:
                    problems.append(f"{name} is installed but failed to import, so it is left out: {brief(error)}")
    if not versions or ("mode" in sections and "torch" not in versions):
        raise UserError("; ".join(problems))
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    subtitle = f"lastbit {lb.__version__} beside {libraries}" + (f", on {file}." if file else ".")
    if not as_json:
        say(subtitle)
        print()

    results: dict[str, Section] = {}
    status = 0
    for name in chosen:
        try:
            with Progress() as progress, _show_labels(progress, name) as label:
                section = run_section(name, Audit(list(versions), tensors, label))
        except (UserError, MemoryError):
            raise
        except Exception as error:
            problems.append(f"The {name} table could not be measured: {type(error).__name__}: {brief(error)}")
            status = 2
            continue
        if section is not None:
            results[name] = section
            status = max(status, _status(section))
            if section.incomplete:
                problems.append(f"Part of the {name} table could not be measured; its findings say which.")
            if not as_json and (in_full or name in _ALWAYS_SHOWN):
                show(_first_rows(section) if name == "formats" and not in_full else section)
        elif sections:
            problems.append(f"The {name} table has nothing to measure with these frameworks and tensors.")
    if "mode" in chosen and not frameworks and "torch" not in installed():
        problems.append(f"Whether this machine gives the same bits as any other is not known: {_NO_TORCH}.")

    problems += [f"{name} {reason}, so it is left out." for name, reason in skipped.items()]
    notes = [Section("Not measured", "", [], [], [Finding(text) for text in problems])] if problems else []
    if as_json:
        tables = {name: _as_json(section) for name, section in results.items()}
        source = None if file is None else str(file)
        print_json(
            {"lastbit": lb.__version__, "frameworks": versions, "file": source, "sections": tables, "notes": problems}
        )
    else:
        hidden = {name: section for name, section in results.items() if not (in_full or name in _ALWAYS_SHOWN)}
        for section in [summarize(hidden, list(versions)), *notes] if hidden else notes:
            show(section)
    page.write(html, "lastbit audit", subtitle, [*results.values(), *notes])
    return status


def _status(section: Section) -> int:
    if section.failed:
        return 1
    return 2 if section.incomplete else 0


def _first_rows(section: Section) -> Section:
    if len(section.rows) <= _ROWS:
        return section
    rest = Finding(
        f"These are the first {_ROWS} of {len(section.rows):,} tensors.", "--section formats lists them all."
    )
    return replace(section, rows=section.rows[:_ROWS], findings=[rest, *section.findings])


def _check_choices(option: str, given: Sequence[str], allowed: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in allowed]:
        raise UserError(f"{option} takes one of {', '.join(allowed)}; not {unknown[0]!r}")


@contextmanager
def _show_labels(progress: Progress, section: str) -> Iterator[Callable[[str], None]]:
    """Shows what a section says it is doing, or that it waits for a kernel."""
    from numba.core.event import Listener, install_listener

    class Labels(Listener):
        text, depth = section, 0

        def set(self, text: str) -> None:
            self.text = f"{section}: {text}"
            progress.name(self.text)

        def on_start(self, event: object) -> None:
            self.depth += 1
            progress.name(f"{self.text}: compiling (first run only)")

        def on_end(self, event: object) -> None:
            self.depth -= 1
            if not self.depth:
                progress.name(self.text)

    progress.name(section)
    with install_listener("numba:compile", labels := Labels()):
        yield labels.set


def _as_json(section: Section) -> dict[str, Any]:
    fields = asdict(section)
    fields["rows"] = [dict(zip(section.columns, row, strict=True)) for row in fields["rows"]]
    del fields["plots"], fields["tall_headings"], fields["incomplete"]
    return fields
