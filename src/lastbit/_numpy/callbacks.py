"""Python functions that NumPy's loops call from C, where nothing can be raised and errors are the processor's flags."""

import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from .._engines.cpu.ufuncs.errors import DIVIDE, INVALID, OVERFLOW, UNDERFLOW
from .compat import address_of, forever, take_errors, without_check_on_entry


class _Thread(threading.local):
    failed: FrameType | None = None
    """The frame that is about to raise."""


_THREAD = _Thread()


def _raise_in(frame: FrameType, error: BaseException) -> None:
    """Raise at the frame's next instruction, which follows the ufunc's call. Only a trace function can do that."""

    def trace(frame: FrameType, event: str, argument: object) -> NoReturn:
        _THREAD.failed = None
        frame.f_trace_opcodes = False
        raise error  # and Python stops tracing

    _THREAD.failed = frame
    frame.f_trace = trace
    frame.f_trace_opcodes = True
    sys.settrace(lambda *_: None)


def callback(prototype: Any, function: Callable[..., None], spoil: Callable[..., None]) -> int:
    """The address of a C function. If it fails, the ufunc's caller gets the error, and `spoil` writes NaN instead."""

    @without_check_on_entry
    def guarded(*arguments: Any) -> None:
        try:
            if _THREAD.failed and _THREAD.failed is sys._getframe().f_back:  # NumPy goes on to the rest of the array
                spoil(*arguments)
            else:
                function(*arguments)
        except BaseException as error:
            caller = sys._getframe().f_back
            if caller is not None:
                _raise_in(caller, error)
            spoil(*arguments)
            take_errors()  # they are not the results'
            if caller is None:
                raise  # and ctypes prints it

    return address_of(forever(prototype(guarded)))


_HUGE, _TINY = sys.float_info.max, sys.float_info.min
_QUOTIENTS = {DIVIDE: (1.0, 0.0), OVERFLOW: (_HUGE, _TINY), UNDERFLOW: (_TINY, _HUGE), INVALID: (0.0, 0.0)}


def give_errors(errors: int) -> None:
    """Set the thread's flags for some errors, by making them. A ufunc that ignores its errors leaves them set."""
    if errors:
        with np.errstate(all="ignore"):
            np.divide(*_operands(errors))


@cache
def _operands(errors: int) -> tuple[np.ndarray, ...]:
    return tuple(np.transpose([pair for error, pair in _QUOTIENTS.items() if errors & error]))
