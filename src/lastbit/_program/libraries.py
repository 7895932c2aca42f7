"""Switches each library that a process has imported. It imports no other, so NumPy alone never loads torch."""

from collections.abc import Mapping

from .startup import LENIENT, MODE, STRICT


def switch(library: str, variables: Mapping[str, str]) -> None:
    mode = variables.get(MODE)
    if mode not in (None, STRICT, LENIENT):
        raise ValueError(f"{MODE} is {mode!r}; unset it, and use `lastbit run`")
    if library == "torch":
        _switch_torch(mode)
    else:
        _switch_numpy(mode)


def _switch_numpy(mode: str | None) -> None:
    from .. import _numpy

    if mode is None:
        _numpy.uninstall()
    else:
        _numpy.install()


def _switch_torch(mode: str | None) -> None:
    from .._torch.mode import statement

    statement.set_process(None if mode is None else mode == STRICT)
