"""torch's own threads, for lastbit's kernels.

OpenMP's threads spin for milliseconds after each of torch's operations, and would take the cores from any others.
"""

import ctypes
from collections.abc import Callable

import torch

from ...._engines.cpu.threads import Team
from . import compat

_BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What GCC compiles a parallel region into. Builds of torch by other compilers may lack it.
_parallel = getattr(ctypes.CDLL(compat.EXTENSION), "GOMP_parallel", None)


def _run(work: Callable[[], None], count: int) -> None:
    assert _parallel is not None
    _parallel(_BODY(lambda _: work()), None, ctypes.c_uint(count), ctypes.c_uint(0))


TEAM = Team(torch.get_num_threads, _parallel and _run)
