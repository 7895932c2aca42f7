"""Compiles each kernel at first use, and keeps it on disk for later processes."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from .interrupts import defer_signals
from .numba_compat import binding, keep_on_disk, numba

_PACKAGE = Path(__file__).parents[2]

# Numba would hash only the kernel's own file, and so run stale code after a change to a rule that it traces.
_SOURCES = sha256(
    b"".join(
        path.read_bytes() for layer in ("_arithmetic", "_engines") for path in sorted((_PACKAGE / layer).rglob("*.py"))
    )
).hexdigest()


def has_feature(name: str) -> bool:
    """Of the CPU that Numba compiles for. It keys its cache on these, so a kernel's name need not mention them."""
    features = numba.config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else ""
    return f"+{name}" in features.split(",")


def kernel(build: Callable[..., Callable[..., Any]]) -> Callable[..., Callable[..., int]]:
    """Turn a function that builds a kernel's Python source function into one that returns it compiled.

    The builder's arguments must be hashable, with a `repr` that says all about them. Kernels take and return 64-bit
    integers only, addresses included, so that one compilation serves arrays of any rank, alignment and flags.
    They release the GIL. The caller keeps the arrays alive.
    """

    @cache
    @defer_signals()  # Numba loads its parts as it compiles, and cannot load again one that was cut short
    def compiled(*spec: Any) -> Callable[..., int]:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("lastbit's kernels exist only as compiled code; unset NUMBA_DISABLE_JIT, or set it to 0")
        function = build(*spec)
        identity = sha256(repr((_SOURCES, build.__module__, spec)).encode()).hexdigest()[:24]
        function.__name__ = function.__qualname__ = f"{build.__name__}_{identity}"
        dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
        keep_on_disk(dispatcher)
        integers = (numba.int64,) * function.__code__.co_argcount
        entry = dispatcher.compile(vars(function).get("argument_types", integers))
        _KEEP_ALIVE.append(dispatcher)
        return entry

    return compiled


_KEEP_ALIVE: list[Any] = []
