"""Shows how far long work has got."""

import sys
import time
from typing import TYPE_CHECKING, Self

from .wording import printable

if TYPE_CHECKING:
    from rich import progress


class Progress:
    """A bar on standard error, if that is a terminal, for the length of a `with` block. It leaves no trace.

    A `delay` suits work that calls the user's code: the bar waits that many seconds, and has no thread to draw it.
    """

    def __init__(self, total: int | None = None, *, delay: float | None = None) -> None:
        self.total, self.done, self.enabled = total, 0, sys.stderr is not None and sys.stderr.isatty()
        self._threaded, self._due, self._text = delay is None, time.monotonic() + (delay or 0), ""
        self._bar: progress.Progress | None = None

    def __enter__(self) -> Self:
        if self._threaded:  # with a delay, the bar waits for its first name
            self.advance(0)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def name(self, text: str) -> None:
        self._text = text
        self.advance(0)

    def advance(self, amount: int) -> None:
        self.done += amount
        if not self.enabled or time.monotonic() < self._due:
            return
        bar = self._bar = self._bar or self._start()
        # The end of a tensor's name tells the most.
        text = printable(self._text)[-max(bar.console.width - 38, 10) if self._threaded else 0 :]
        bar.update(bar.task_ids[0], description=text, completed=self.done, total=self.total, refresh=not self._threaded)
        self._due = 0 if self._threaded else time.monotonic() + 0.2

    def _start(self) -> "progress.Progress":
        from rich import console, progress

        label = progress.TextColumn("{task.description}", markup=False)
        figures = progress.BarColumn(20), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
        bar = progress.Progress(
            *(progress.SpinnerColumn(), *figures, label),
            console=console.Console(stderr=True),
            auto_refresh=self._threaded,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=self._threaded,
        )
        bar.add_task("", total=self.total)
        bar.start()
        return bar
