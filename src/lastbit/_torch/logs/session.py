"""Starts and ends logs, and carries them to the threads and the processes that start meanwhile."""

import atexit
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from multiprocessing import queues
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._engines.cpu.interrupts import followed_by
from ..._logs.format import Ending
from . import compat, tap
from .log import Log
from .places import frames_from
from .tap import LOGS


def begin(folder: Path) -> Log:
    """Log this thread, and those that start from now on, into a folder that has been prepared."""
    _reach()
    tap.get_ready()
    log = Log(folder)
    LOGS.append(log)
    compat.set_tapped(True)
    return log


def end(log: Log, failed: bool) -> None:
    if log in LOGS:
        LOGS.remove(log)
    compat.set_tapped(any(other.has_this_thread() for other in LOGS))
    log.end(Ending.FAILED if failed else Ending.FINISHED)


def start(folder: Path) -> None:
    """As `begin`, until the process exits. It does nothing if this process is logging there already."""
    folder = Path(folder)
    if not any(log.folder == folder for log in LOGS):
        begin(folder)


def _at_exit() -> None:
    failed = getattr(sys, "last_value", None) is not None  # Python sets it as it prints a traceback
    for log in LOGS.copy():
        end(log, failed)


def _after_step(*_: object) -> None:
    """An optimizer may step within another's step, which is then the one that counts."""
    if LOGS and sum(frame.f_code is compat.OPTIMIZER_STEP for frame in frames_from(sys._getframe())) <= 1:
        for log in LOGS.copy():
            if log.has_this_thread():
                log.after_step()


def _after_fork() -> None:
    for log in LOGS:
        log.begin_process()
    compat.set_tapped(bool(LOGS))


def _run_logged(numbers: dict[Log, int], run: Callable[[], None]) -> None:
    def logged() -> None:
        for log, number in numbers.items():
            log.join(number)
        compat.set_tapped(True)
        run()

    def leave() -> None:
        compat.set_tapped(False)
        for log in numbers:
            log.leave()

    followed_by(logged, leave)


def _starting_thread(start: Callable[[Thread], None]) -> Callable[[Thread], None]:
    @wraps(start)
    def start_logged(thread: Thread) -> None:
        if LOGS and thread.ident is None:
            numbers = {log: log.next_thread() for log in LOGS}
            run = thread.run

            def run_logged() -> None:
                vars(thread).pop("run", None)  # which would keep the thread alive
                _run_logged(numbers, run)

            vars(thread)["run"] = run_logged
        start(thread)

    return start_logged


class _Invitation:
    """A process that is spawned starts its log as it unpickles this."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Callable[[Path], None], tuple[Path]]:
        return start, (self._folder,)


def _starting_process(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    @wraps(start)
    def start_logged(process: BaseProcess) -> None:
        if LOGS:
            vars(process)["_lastbit_logs"] = [_Invitation(log.folder) for log in LOGS]
        start(process)

    return start_logged


def _handing_over(put: Callable[..., None]) -> Callable[..., None]:
    """A worker may be stopped as soon as it has handed over its results."""

    @wraps(put)
    def put_after_flush(*args: Any, **kwargs: Any) -> None:
        if LOGS and multiprocessing.current_process().daemon:
            for log in LOGS.copy():
                log.flush()
        put(*args, **kwargs)

    return put_after_flush


@cache
def _reach() -> None:
    """These changes stay, and do nothing while no log is open."""

    def patch(owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        setattr(owner, name, wrap(getattr(owner, name)))

    patch(Thread, "start", _starting_thread)
    patch(BaseProcess, "start", _starting_process)
    patch(queues.Queue, "put", _handing_over)
    patch(queues.SimpleQueue, "put", _handing_over)
    compat.never_compile(_after_step)
    register_optimizer_step_post_hook(_after_step)
    atexit.register(_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
