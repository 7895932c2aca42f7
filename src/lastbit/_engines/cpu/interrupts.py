"""Cleaning up when Ctrl-C may raise between any two steps, even those of a `finally`."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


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
