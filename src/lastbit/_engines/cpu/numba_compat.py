"""Loads Numba, which cannot be loaded again if Ctrl-C cuts that short. So the engine takes Numba's names from here.

This also has every private one that lastbit uses. Importing it checks that each exists, and tests what each does.
"""

import os
import pickle
from contextlib import suppress
from hashlib import sha256
from typing import Any

from .interrupts import defer_signals

with defer_signals():
    import numba as numba
    from llvmlite import binding as binding
    from numba import carray as carray
    from numba import int64 as int64
    from numba import types as types
    from numba import uint64 as uint64
    from numba.core import cgutils as cgutils
    from numba.core.caching import CompileResultCacheImpl, FunctionCache
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.dispatcher import Dispatcher
    from numba.core.serialize import dumps
    from numba.extending import intrinsic as intrinsic
    from numba.extending import register_jitable as register_jitable

if not all(hasattr(FunctionCache, name) for name in ("_impl_class", "_index_key", "load_overload", "save_overload")):
    raise ImportError(f"Numba {numba.__version__} has changed its cache; upgrade lastbit, or use Numba 0.68")

# A child forked in the middle of another thread's compilation would inherit the lock and wait for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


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


def keep_on_disk(dispatcher: Dispatcher) -> None:
    """Cache a function's compiled code under its name alone."""
    with suppress(RuntimeError):  # no folder is writable: compile in each process
        dispatcher._cache = _Cache(dispatcher.py_func)
