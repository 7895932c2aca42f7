"""Loops that run as machine code. The first call of each compiles it, or reads it from the disk."""

import ctypes
from functools import partial

import numpy as np

from .._engines.cpu.interrupts import defer_signals
from .callbacks import callback, give_errors
from .compat import KEY, LoopFunction, address_of, forever, read_key, take_errors
from .loops import Call, Loop, outside, view_at

_Settle = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_GiveErrors = ctypes.CFUNCTYPE(None, ctypes.c_int)


class CompiledLoop(Loop):
    def __init__(self, ufunc: np.ufunc, types: str, rule: str) -> None:
        super().__init__(ufunc, types)
        self._rule = rule
        self._compiled = 0

    @property
    def address(self) -> int:
        return self._compiled or self.in_python

    def load(self) -> None:
        with defer_signals():  # Numba cannot be imported again once that was cut short
            from .._arithmetic.formats import FLOATS
            from .._engines.cpu import functions
            from .._engines.cpu.ufunc_loops import Hosts, Spec, link_loop

        self._in_two_words = functions.in_two_words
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
            FLOATS[np.zeros((), self.dtypes[-1]).real.dtype.name],
            tuple(2 if dtype.kind == "c" else 1 for dtype in self.dtypes),
            self._rule == "pow" and self._half_is_root(),
        )
        words = forever((ctypes.c_size_t * len(hosts))(*hosts))
        self._compiled = link_loop(self.ufunc.__name__, spec)(ctypes.addressof(words))
        if self.installed:
            self.install()

    def _half_is_root(self) -> bool:
        """That depends on NumPy's version."""
        return bool(np.isnan(self.ufunc(np.full(2, -np.inf, self.dtypes[0]), 0.5)[0]))

    def run(self, call: Call) -> int:
        LoopFunction(self._compiled)(*call)
        return int(take_errors())

    def _doubts(self, address: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The listed results as an array and the places in it, and then the two rows of their arguments."""
        table = view_at(address, (3, count), (8, 24), np.dtype(np.int64))
        first, last = int(table[0].min()), int(table[0].max())
        results = view_at(first, [last - first + 1], [1], self.dtypes[-1])
        return results, table[0] - first, table[1:].view(np.float64)

    def _settle(self, address: int, count: int) -> None:
        results, places, arguments = self._doubts(address, count)
        found = np.empty(count, results.dtype)
        given = list(arguments[: sum(2 if dtype.kind == "c" else 1 for dtype in self.dtypes[:-1])])
        with np.errstate(all="ignore"):
            outside(partial(self._in_two_words, self._rule, given, found))
        results[places] = found

    def _spoil_doubts(self, address: int, count: int) -> None:
        results, places, _ = self._doubts(address, count)
        results[places] = np.nan
