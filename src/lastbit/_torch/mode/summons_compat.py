"""Python's private names that reach other threads. Python 3.11 has no public way to trace one that is running."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from itertools import accumulate, chain, repeat, takewhile
from typing import Any

running_frames = sys._current_frames

_POINTER = ctypes.c_void_p
_HOOK = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_int, _POINTER)


def _function(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(_POINTER, *arguments)((name, ctypes.pythonapi))


@cache  # which also keeps the hook alive
def _hook(answer: Callable[[], bool], set_own: Callable[[None], None]) -> Any:
    def hook(*_: object) -> int:
        if answer():
            set_own(None)
            sys._getframe(1).f_trace_opcodes = False
        return 0

    return _HOOK(hook)


def call_on_every_thread(answer: Callable[[], bool]) -> None:
    """Have each thread call a function at each of its steps, until that returns True.

    A debugger or coverage keeps its tracer. The profiler's place serves then, whose steps are calls and returns.
    """
    traced = sys.gettrace() or threading.gettrace()
    hook = _hook(answer, sys.setprofile if traced else sys.settrace)
    set_hook = _function("_PyEval_SetProfile" if traced else "_PyEval_SetTrace", _POINTER, _HOOK, _POINTER)
    for thread, frame in running_frames().items():
        if not traced and thread != threading.get_ident():
            frame.f_trace_opcodes = True
    first = map(_function("PyInterpreterState_ThreadHead", _POINTER), [_function("PyInterpreterState_Get")()])
    states = takewhile(
        bool, accumulate(chain(first, repeat(None)), _function("PyThreadState_Next", _POINTER, _POINTER))
    )
    others = filter(_function("PyThreadState_Get")().__ne__, states)
    # These iterators run no Python code. So no other thread runs meanwhile, and none can end and free its state.
    list(map(set_hook, others, repeat(hook), repeat(None)))
