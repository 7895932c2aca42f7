"""The names of `_engines/cpu/linalg`. It is imported at the first use of one, since that imports Numba."""

from typing import TYPE_CHECKING

from ....._engines.cpu.interrupts import defer_signals

if TYPE_CHECKING:
    from ....._engines.cpu.linalg import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_"):  # which tools ask of every module
            raise AttributeError(name)
        with defer_signals():
            from ....._engines.cpu import linalg
        globals()[name] = getattr(linalg, name)
        return globals()[name]
