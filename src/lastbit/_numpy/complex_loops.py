"""The loop around a function of complex numbers."""

import ctypes

import numpy as np

from .._engines.cpu.memory import address
from .calls import Call
from .complex_functions import FORMULAS, joined
from .loops import Loop

_BLOCK = 1 << 12  # elements whose many temporaries stay in the cache


class ComplexLoop(Loop):
    """NumPy's own loop runs too, for the special values and the floating-point errors."""

    def load(self) -> None:
        """The real loops load themselves."""

    def run(self, call: Call) -> int:
        *arguments, out = self.operands(call)
        first = arguments[0]
        # In `reduce` and `accumulate`, each result is the next one's first argument.
        chained = not out.strides[0] or address(out) == address(first) + first.strides[0]
        width, errors = 1 if chained else _BLOCK, 0
        for start in range(0, len(out), width):
            part = slice(start, start + width)
            errors |= self._run_block([x[part] for x in arguments], out[part], call.data)
        return errors

    def _run_block(self, arguments: list[np.ndarray], out: np.ndarray, data: int | None) -> int:
        parts = [part.astype(float) for z in arguments for part in (z.real, z.imag)]
        found = joined(*FORMULAS[self.ufunc.__name__](*parts))
        ordinary = np.isfinite(parts).all(0) & ~np.isnan(found)
        operands = [*arguments, out]
        tables = [address(x) for x in operands], [len(out)], [x.strides[0] for x in operands]
        pointers, lengths, steps = ((ctypes.c_ssize_t * len(table))(*table) for table in tables)
        errors = self.run_stock(
            Call(ctypes.addressof(pointers), ctypes.addressof(lengths), ctypes.addressof(steps), data)
        )
        np.copyto(out, found, where=ordinary)
        return errors
