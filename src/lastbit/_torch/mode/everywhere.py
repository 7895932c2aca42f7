"""The block of `enable()`, which every thread is in, beneath any blocks of its own."""

import sys
import threading
from collections.abc import Callable

from . import process, scope
from .blocks import Block, Visit

_THREAD = threading.local()


class _Stay:
    """Ends a thread's visit as the thread dies. Otherwise torch would drop the mode later, when Python may be gone."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._thread = threading.get_ident()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # After a fork, the one thread that lives on drops the others' stays.
        if not finalizing() and self._thread == threading.get_ident():
            scope.leave(self._visit)


def enable(strict: bool) -> None:
    """Begin the block, or change its strictness. If this is cut short, `disable` is still right."""
    if scope.PROCESS.block is None:
        scope.PROCESS.block = Block(strict)
    scope.PROCESS.block.strict = strict
    _follow_process()
    scope.on_other_threads(_follow_process)


def disable() -> None:
    if block := scope.PROCESS.block:
        scope.end(block)
        scope.PROCESS.block = None
    process.LEAVING_GUARD.undo()
    _follow_process()
    scope.on_other_threads(_follow_process)


def _follow_process() -> None:
    """Bring this thread up to date: out of the blocks that have ended, and into that of the process."""
    scope.leave_ended_blocks()
    block = scope.PROCESS.block
    mode = scope.thread_mode()
    if block and not block.ended and not (mode and block in mode.visits.blocks()):
        visit = Visit(block, host=True, outermost=True)
        _THREAD.stay = _Stay(visit)
        process.prepare_for_inference_mode()
        scope.enter(visit)
