"""Makes NumPy's own ufuncs give the same bits on every machine, by replacing their inner loops.

NumPy still chooses the dtypes, broadcasts, casts, masks and warns. This imports no framework, and no Numba until a loop
is first used.
"""

from . import scalars, sorting
from .compat import step_out, stepped_out
from .table import LOOPS

__all__ = ["install", "step_out", "stepped_out", "uninstall"]


def install() -> None:
    """For the whole process. It may be repeated."""
    for loop in LOOPS:
        loop.install()
    scalars.install()
    sorting.install()


def uninstall() -> None:
    """Give NumPy back all that `install` took, even if that was cut short."""
    sorting.uninstall()
    scalars.uninstall()
    for loop in LOOPS:
        loop.uninstall()
