"""Enters and leaves the mode on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ...._engines.cpu.threads import borrowing
from . import compat, process
from .dispatcher import Dispatcher
from .team import TEAM


@contextmanager
def _first_level(dispatcher: Dispatcher) -> Iterator[None]:
    with process.settings(), compat.including_key(compat.ROUTING_KEY), borrowing(TEAM):
        compat.push_mode(dispatcher)
        try:
            yield
        finally:
            compat.pop_mode(None)


@contextmanager
def scope(strict: bool, uncovered: dict[str, str]) -> Iterator[None]:
    """An inner scope only changes the settings of the outer one's dispatcher."""
    outer = process.current()
    dispatcher = outer or Dispatcher()
    before, dispatcher.strict = dispatcher.strict, strict
    dispatcher.uncovered.append(uncovered)
    try:
        with nullcontext() if outer else _first_level(dispatcher):
            yield
    finally:
        dispatcher.strict = before
        dispatcher.uncovered.pop()
