"""Switches each library that a process has imported. It imports no other, so NumPy alone never loads torch."""

import threading
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .startup import LENIENT, LOG, MODE, STRICT


def switch(library: str, variables: Mapping[str, str]) -> None:
    mode = variables.get(MODE)
    if mode not in (None, STRICT, LENIENT):
        raise ValueError(f"{MODE} is {mode!r}; unset it, and use `lastbit run`")
    if mode and not find_spec("numba"):  # which would not be missed until the first result
        raise ModuleNotFoundError("No module named 'numba'")
    if library == "torch":
        if LOG in variables:
            _start_log(Path(variables[LOG]))
        _switch_torch(mode)
    else:
        _switch_numpy(mode)


def _switch_numpy(mode: str | None) -> None:
    from .. import _numpy

    if mode is None:
        _numpy.uninstall()
    else:
        _numpy.install()


@cache
def _start_log(folder: Path) -> None:
    """A log follows new threads by itself. Those that are older than the import of torch are called to it."""
    from .._torch.logs import compat, session
    from .._torch.mode import summons

    log = session.begin(folder)
    older = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    numbers = {thread.ident: log.next_thread() for thread in older}

    def join() -> bool:
        if number := numbers.get(threading.get_ident()):
            log.join(number)
            compat.set_tapped(True)
            summons.at_thread_end(__name__, log.leave)  # since a later thread may get its identifier
        return True

    summons.at_thread_end(__name__, log.leave)
    summons.summon(join)


def _switch_torch(mode: str | None) -> None:
    from .._torch.mode import statement

    statement.set_process(None if mode is None else mode == STRICT)
