"""Changes the mode of the running program, for `enable()`, `disable()` and pytest."""

import os
import threading

from . import compat, startup
from .startup import LENIENT, MODE, STRICT

_lock = threading.RLock()


def mode_for(strict: bool) -> str:
    return STRICT if strict else LENIENT


def current_mode() -> str | None:
    return startup.variables.get(MODE)


def set_mode(mode: str | None) -> None:
    """None is stock. A change that fails, or is interrupted, is taken back."""
    with _lock:
        before = current_mode()
        try:
            _set_mode(mode)
        except BaseException:
            _set_mode(before)
            raise


def _set_mode(mode: str | None) -> None:
    if mode != current_mode():
        compat.retire_fork_server()
    if mode is None:
        startup.variables.pop(MODE, None)
    else:
        startup.variables[MODE] = mode
    _export()
    startup.follow_variables()


def _export() -> None:
    wanted = startup.with_ours(os.environ, startup.variables)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
