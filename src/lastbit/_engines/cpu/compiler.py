"""Compiles each kernel at first use, and keeps it on disk for later processes."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

_PACKAGE = Path(__file__).parents[2]

# A child forked in the middle of another thread's compilation would inherit the lock and wait for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

# Numba would hash only the kernel's own file, and so run stale code after a change to a rule that it traces.
_SOURCES = sha256(
    b"".join(
        path.read_bytes() for layer in ("_arithmetic", "_engines") for path in sorted((_PACKAGE / layer).rglob("*.py"))
    )
).hexdigest()


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code would load, and then crash or give wrong bits."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        data = dumps(super().reduce(result))
        return sha256(data).digest(), data

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        digest, data = stored
        return super().rebuild(context, pickle.loads(data)) if sha256(data).digest() == digest else None


class _Cache(FunctionCache):
    """A file that cannot be read or written costs a compilation, and nothing more."""

    _impl_class = _Checksummed

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # A kernel's name says all that its code depends on, so its closure, which differs in each process, is left out.
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()  # saving reads the index too
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            super().save_overload(signature, result)


def kernel(build: Callable[..., Callable[..., Any]]) -> Callable[..., Callable[..., int]]:
    """Turn a function that builds a kernel's Python source function into one that returns it compiled.

    The builder's arguments must be hashable, with a `repr` that says all about them. Kernels take and return 64-bit
    integers only, addresses included, so that one compilation serves arrays of any rank, alignment and flags.
    They release the GIL. The caller keeps the arrays alive.
    """

    @cache
    def compiled(*spec: Any) -> Callable[..., int]:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("lastbit's kernels exist only as compiled code; unset NUMBA_DISABLE_JIT, or set it to 0")
        function = build(*spec)
        identity = sha256(repr((_SOURCES, build.__module__, spec)).encode()).hexdigest()[:24]
        function.__name__ = function.__qualname__ = f"{build.__name__}_{identity}"
        dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
        with suppress(RuntimeError):  # no folder is writable: compile in each process
            dispatcher._cache = _Cache(function)
        entry = dispatcher.compile((numba.int64,) * function.__code__.co_argcount)
        _KEEP_ALIVE.append(dispatcher)
        return entry

    return compiled


_KEEP_ALIVE: list[Any] = []
