"""Shows on a terminal how far a long check has got."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich import progress

_DELAY = 2.0
"""Seconds before anything is shown."""


class Progress:
    """A bar on standard error that leaves no trace. It is drawn between calls of the function, by no other thread."""

    def __init__(self) -> None:
        self.enabled = sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + _DELAY
        self._label, self._done, self._total, self._calls = "first gradients", 0, 1, 0
        self._bar: progress.Progress | None = None

    def stage(self, label: str, done: int, total: int) -> None:
        self._label, self._done, self._total = label, done, total

    def count_call(self) -> None:
        self._calls += 1
        if self.enabled and time.monotonic() >= self._due:
            self._draw()
            self._due = time.monotonic() + 0.2

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _draw(self) -> None:
        from rich import console, progress

        if self._bar is None:
            self._bar = progress.Progress(
                progress.BarColumn(20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("")
            self._bar.start()
        label = "".join(c if c.isprintable() else "?" for c in self._label)
        text = f"Checking gradients, {self._calls:,} calls: {label}"
        self._bar.update(self._bar.task_ids[0], description=text, completed=self._done, total=self._total, refresh=True)
