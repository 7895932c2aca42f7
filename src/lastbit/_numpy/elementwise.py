"""Element-wise loops, which run as machine code. The first call of each compiles it, or reads it from the disk."""

import ctypes
from functools import partial

import numpy as np

from .callbacks import callback
from .calls import Call, real_dtype, run_at, view_at
from .loops import Loop, outside, unless_torn_down

_Settle = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)


class ElementwiseLoop(Loop):
    def __init__(self, ufunc: np.ufunc, types: str, rule: str) -> None:
        super().__init__(ufunc, types)
        self._rule = rule
        self._parts = tuple(2 if dtype.kind == "c" else 1 for dtype in self.dtypes)

    def load(self) -> None:
        from .._arithmetic.formats import FLOATS
        from .._engines.cpu.functions import in_two_words
        from .._engines.cpu.ufuncs.elementwise import DOUBT_WORDS, Spec, link_elementwise

        self._in_two_words = in_two_words
        self._doubt_words = DOUBT_WORDS
        format = FLOATS[real_dtype(self.dtypes[-1]).name]
        spec = Spec(self._rule, format, self._parts, half_is_root=self._rule == "pow" and self._half_is_root())
        self.link(link_elementwise(self.ufunc.__name__, spec), callback(_Settle, self._settle, self._spoil_doubts))

    def _half_is_root(self) -> bool:
        """That depends on NumPy's version."""
        return bool(np.isnan(self.ufunc(np.full(2, -np.inf, self.dtypes[0]), 0.5)[0]))

    def run(self, call: Call) -> int:
        return run_at(self.compiled, call)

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
        stock = partial(np.hypot if self.ufunc is np.absolute else self.ufunc, *given)
        with np.errstate(all="ignore"):
            results[places] = outside(partial(unless_torn_down, ours, stock))

    def _spoil_doubts(self, address: int, count: int) -> None:
        results, places, _ = self._doubts(address, count)
        results[places] = np.nan
