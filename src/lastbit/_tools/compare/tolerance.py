"""Which elements pass, for `compare` and `lastbit diff` alike."""

from typing import NamedTuple

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._engines.cpu.float_mode import ieee_mode
from .ulps import FAR, as_floats, chunks, narrower, steps_between, to_double

_DEFAULTS = {"float64": 1e-6, "float32": 1e-6, "float16": 1e-3, "bfloat16": 1e-2}


class Tolerance(NamedTuple):
    max_ulps: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def for_dtype(self, name: str) -> "Tolerance":
        if self != (None, None, None):
            return self
        if name in _DEFAULTS:
            return Tolerance(None, _DEFAULTS[name], _DEFAULTS[name])
        return Tolerance(int(name in FLOATS), None, None)

    def excess(self, actual: np.ndarray, expected: np.ndarray, steps: np.ndarray, ulps: np.ndarray) -> np.ndarray:
        """Zero for each element that passes, or else how many times too far off it is. `ulps` is `steps` as floats."""
        excess = np.full(steps.shape, np.inf)
        if self.max_ulps is not None:
            allowed = np.uint64(min(self.max_ulps, int(FAR) - 1))
            excess = np.where(steps <= allowed, 0, ulps / max(self.max_ulps, 1))
        if self.rtol is not None or self.atol is not None:
            a, e = to_double(actual), to_double(expected)
            whole = narrower(actual.dtype, expected.dtype) not in FLOATS
            error = ulps if whole else np.abs(a - e)
            bound = (self.atol or 0) + (self.rtol or 0) * np.abs(e)
            finite = np.isfinite(a) & np.isfinite(e)
            passes = np.where(finite, error <= bound, (steps == 0) & ~np.isfinite(a) & ~np.isfinite(e))
            times = np.where(bound > 0, error / bound, np.maximum(ulps, 1))
            excess = np.minimum(excess, np.where(passes, 0, np.where(finite, np.fmax(times, 1), np.inf)))
        return excess

    def count_beyond(self, actual: np.ndarray, expected: np.ndarray) -> int:
        """How many elements of two arrays of one shape do not pass."""
        count = 0
        with ieee_mode(), np.errstate(all="ignore"):
            for _, a, e in chunks(actual, expected):
                steps = steps_between(a, e)
                count += int(np.count_nonzero(self.excess(a, e, steps, as_floats(steps))))
        return count

    def passes_zeros(self, expected: np.ndarray) -> bool:
        """Whether zeros would pass for the finite values of `expected`, though these aren't all zero."""
        if not self.atol:
            return False
        nonzero = False
        for _, values, _ in chunks(expected, expected):
            sizes = np.abs(to_double(values))
            largest = sizes.max(initial=0.0, where=np.isfinite(sizes))
            if largest > self.atol + (self.rtol or 0) * largest:
                return False
            nonzero |= bool(largest)
        return nonzero

    def __str__(self) -> str:
        limits = [] if self.max_ulps is None else [f"max_ulps={self.max_ulps}"]
        if self.rtol is not None or self.atol is not None:
            limits.append(f"rtol={self.rtol or 0:g}, atol={self.atol or 0:g}")
        return " and ".join(limits)
