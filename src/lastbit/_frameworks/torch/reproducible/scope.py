"""Enters and leaves the mode on one thread. Scopes may end in any order, as those of generators and coroutines do."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...._engines.cpu.threads import borrowing
from . import compat, process
from .dispatcher import Dispatcher, Scope
from .team import TEAM


def _remove(dispatcher: Dispatcher) -> None:
    with compat.without_modes_above(dispatcher):
        compat.pop_mode(None)


def _start() -> Dispatcher:
    dispatcher = Dispatcher([])
    for setting in (process.settings(), compat.including_key(compat.ROUTING_KEY), borrowing(TEAM)):
        dispatcher.cleanup.enter_context(setting)
    compat.push_mode(dispatcher)
    dispatcher.cleanup.callback(_remove, dispatcher)
    return dispatcher


@contextmanager
def scope(strict: bool, uncovered: dict[str, str]) -> Iterator[None]:
    """A thread's scopes share one dispatcher, which stays until the last of them ends."""
    dispatcher, own = compat.current_mode() or _start(), Scope(strict, uncovered)
    dispatcher.scopes.append(own)
    try:
        yield
    finally:
        dispatcher.scopes.remove(own)
        if not dispatcher.scopes:
            dispatcher.cleanup.close()
