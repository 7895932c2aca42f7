"""torch's own threads, for lastbit's kernels.

OpenMP's threads spin for milliseconds after each of torch's operations, and would take the cores from any others.
"""

import ctypes
from collections.abc import Callable

import torch

from .._engines.cpu.interrupts import followed_by
from .._engines.cpu.threads import Team
from .._frameworks.torch import compat

_BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_OPENMP = ctypes.CDLL(compat.EXTENSION)
# What GCC compiles a parallel region into. Builds of torch by other compilers may lack them.
_NEEDED = "GOMP_parallel_start", "GOMP_parallel_end", "omp_get_level"


def _run(work: Callable[[], None], count: int) -> None:
    """The caller does its share in no callback, since ctypes would swallow a Ctrl-C that arrived in one."""
    body = _BODY(lambda _: work())
    level = _OPENMP.omp_get_level()

    def region() -> None:
        _OPENMP.GOMP_parallel_start(body, None, ctypes.c_uint(count))
        work()

    def end() -> None:
        if _OPENMP.omp_get_level() > level:
            _OPENMP.GOMP_parallel_end()

    followed_by(region, end)


TEAM = Team(torch.get_num_threads, _run if all(hasattr(_OPENMP, name) for name in _NEEDED) else None)
