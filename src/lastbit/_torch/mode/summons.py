"""Makes threads that are already running do an errand, as torch's modes can be changed by their own thread alone.

A thread does it before its next instruction. One that sleeps costs the others nothing meanwhile.
"""

import os
import sys
import threading
import time
from collections.abc import Callable

from . import summons_compat

Errand = Callable[[], bool]
"""Returns False if this is a bad moment. It is then called again at the next instruction."""

_ERRANDS: dict[int, set[Errand]] = {}
_START_TIMEOUT = 1.0
_lock = threading.RLock()
_FAREWELLS = threading.local()


def summon(errand: Errand) -> None:
    """Give an errand to every other thread."""
    _wait_for_starting_threads()
    others = summons_compat.running_frames().keys() - {threading.get_ident()}
    for thread in others:
        _ERRANDS.setdefault(thread, set()).add(errand)
    if others:
        _watch()


def at_thread_end(name: str, work: Callable[[], None]) -> None:
    """Have this thread undo an errand as it ends, or as soon as other work takes the name."""
    setattr(_FAREWELLS, name, _Farewell(work))


class _Farewell:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._thread = threading.get_ident()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # After a fork, the one thread that lives on drops those of the others.
        if not finalizing() and self._thread == threading.get_ident():
            self._work()


def _wait_for_starting_threads() -> None:
    """A thread has no frames until it first runs."""
    deadline = time.monotonic() + _START_TIMEOUT
    for thread in threading.enumerate():
        while thread.ident is None and time.monotonic() < deadline:
            time.sleep(0.001)


def _answer() -> bool:
    """Do this thread's errands, and tell whether none is left."""
    errands = _ERRANDS.get(threading.get_ident(), set())
    for errand in errands.copy():
        errands.discard(errand)  # first, so that a new summons is not lost
        if not errand():
            errands.add(errand)
    return not errands


if sys.version_info >= (3, 12):
    # Tracing one thread would slow them all. So only the code that the summoned threads stand in is monitored.
    import traceback
    from types import CodeType

    _MONITORED: set[CodeType] = set()
    _TOOLS = 4, 3  # Python reserves the others for debuggers, coverage, profilers and optimizers
    _NAME = "lastbit"

    def _tool() -> int:
        for tool in _TOOLS:
            if sys.monitoring.get_tool(tool) is None:
                sys.monitoring.use_tool_id(tool, _NAME)
                sys.monitoring.register_callback(tool, sys.monitoring.events.INSTRUCTION, _on_instruction)
            if sys.monitoring.get_tool(tool) == _NAME:
                return tool
        raise RuntimeError("other tools hold every free slot of sys.monitoring; call enable() before starting threads")

    def _code_of_summoned_threads() -> set[CodeType]:
        tops = [top for thread, top in summons_compat.running_frames().items() if _ERRANDS.get(thread)]
        return {frame.f_code for top in tops for frame, _ in traceback.walk_stack(top)}

    def _watch() -> None:
        with _lock:
            while (wanted := _code_of_summoned_threads()) != _MONITORED:  # a thread may move on meanwhile
                for code in wanted ^ _MONITORED:
                    events = sys.monitoring.events.INSTRUCTION if code in wanted else 0
                    sys.monitoring.set_local_events(_tool(), code, events)
                    _MONITORED.symmetric_difference_update([code])

    def _on_instruction(*_: object) -> None:
        if _ERRANDS.get(threading.get_ident()) and _answer():
            _watch()

else:

    def _watch() -> None:
        summons_compat.call_on_every_thread(_answer)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _ERRANDS.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
