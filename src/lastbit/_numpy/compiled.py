"""Loops that run as machine code. The first call of each compiles it, or reads it from the disk."""

import ctypes
import weakref
from functools import partial

import numpy as np

from .callbacks import callback, give_errors
from .compat import KEY, LoopFunction, address_of, forever, read_key, take_errors
from .loops import Call, Loop, outside, real_dtype, unless_torn_down, view_at

_Settle = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_GiveErrors = ctypes.CFUNCTYPE(None, ctypes.c_int)

# This makes `weakref` watch for the exit now. Numba's finalizers fail if they are the first, and come during `atexit`.
weakref.finalize(_Settle, int)


class CompiledLoop(Loop):
    def __init__(self, ufunc: np.ufunc, types: str, rule: str) -> None:
        super().__init__(ufunc, types)
        self._rule = rule
        self._parts = tuple(2 if dtype.kind == "c" else 1 for dtype in self.dtypes)
        self._compiled = 0

    @property
    def address(self) -> int:
        return self._compiled or self.in_python

    def load(self) -> None:
        from .._arithmetic.formats import FLOATS
        from .._engines.cpu.functions import in_two_words
        from .._engines.cpu.ufunc_loops import DOUBT_WORDS, Hosts, Spec, link_loop

        self._in_two_words = in_two_words
        self._doubt_words = DOUBT_WORDS
        hosts = Hosts(
            stock=self.stock.value or 0,
            in_python=self.in_python,
            read_key=address_of(read_key),
            key=KEY,
            take_errors=address_of(take_errors),
            give_errors=callback(_GiveErrors, give_errors, lambda errors: None),
            settle=callback(_Settle, self._settle, self._spoil_doubts),
        )
        spec = Spec(
            self._rule,
            FLOATS[real_dtype(self.dtypes[-1]).name],
            self._parts,
            self._rule == "pow" and self._half_is_root(),
        )
        words = forever((ctypes.c_size_t * len(hosts))(*hosts))
        self._compiled = link_loop(self.ufunc.__name__, spec)(ctypes.addressof(words))
        self.publish()

    def _half_is_root(self) -> bool:
        """That depends on NumPy's version."""
        return bool(np.isnan(self.ufunc(np.full(2, -np.inf, self.dtypes[0]), 0.5)[0]))

    def run(self, call: Call) -> int:
        LoopFunction(self._compiled)(*call)
        return int(take_errors())

    def _doubts(self, address: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The listed results as an array and the places in it, and then the two rows of their arguments."""
        table = view_at(address, (self._doubt_words, count), (8, 8 * self._doubt_words), np.dtype(np.int64))
        first, last = (int(end.reduce(table[0])) for end in (np.minimum, np.maximum))
        results = view_at(first, [last - first + 1], [1], self.dtypes[-1])
        return results, table[0] - first, table[1:].view(np.float64)

    def _settle(self, address: int, count: int) -> None:
        results, places, arguments = self._doubts(address, count)
        given = list(arguments[: sum(self._parts[:-1])])
        ours = partial(self._in_two_words, self._rule, given, np.empty(count, results.dtype))
        stock = partial(np.hypot if self._rule == "hypot" else self.ufunc, *given)
        with np.errstate(all="ignore"):
            results[places] = outside(partial(unless_torn_down, ours, stock))

    def _spoil_doubts(self, address: int, count: int) -> None:
        results, places, _ = self._doubts(address, count)
        results[places] = np.nan
