"""Ctrl-C may raise between any two steps, even those of a `finally`. One can clean up after it, or make it wait."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

# Ctrl-C, and the signals on which timeouts raise and preempted jobs save a checkpoint.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def followed_by(work: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """Do some work, and then clean up, wherever an interrupt lands.

    A clean-up that was cut short is run again. So it must be right after any part of the work, or of itself.
    """
    try:
        try:
            return work()
        finally:
            clean_up()
    except BaseException:
        clean_up()
        raise


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run Python's handlers for these signals only after the block. A mask would not do, as it covers one thread."""
    on_main = threading.current_thread() is threading.main_thread()  # no other thread runs handlers
    handlers = {number: handler for number in _SIGNALS if on_main and callable(handler := signal.getsignal(number))}
    received: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            signal.signal(number, received.__setitem__)
        yield
    finally:
        for number in reversed(handlers):
            signal.signal(number, handlers[number])
        for number, frame in received.items():
            handlers[number](number, frame)
