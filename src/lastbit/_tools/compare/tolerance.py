"""Which elements pass, for `compare` and `lastbit diff` alike."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._engines.cpu.float_mode import ieee_mode
from .ulps import FAR, as_floats, chunks, narrower, steps_between, to_double

_DEFAULTS = {"float64": 1e-6, "float32": 1e-6, "float16": 1e-3, "bfloat16": 1e-2}
_NEAR_ONE = -1
"""The exponent, as `frexp` gives it, from which values count as near 1. So they start at 0.25."""
_LEAST_EXPONENT = -1074
_EXPONENTS = 2100
_RESIDUE_BITS = 21
_FLOAT64_RESIDUE_BITS = 40
"""A value this many binary digits below the largest may be what rounding left of a zero."""


class Tolerance(NamedTuple):
    max_ulps: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def or_default(self, dtype: str, expected: np.ndarray) -> "Tolerance":
        """This tolerance, or if it is empty, the one that suits the dtype and the size of the expected values."""
        if self != (None, None, None):
            return self
        if dtype not in _DEFAULTS:
            return Tolerance(int(dtype in FLOATS), None, None)
        rtol = _DEFAULTS[dtype]
        residue_bits = _FLOAT64_RESIDUE_BITS if dtype == "float64" else _RESIDUE_BITS
        halvings = max(_NEAR_ONE - _typical_exponent(expected, residue_bits), 0)
        finest_step = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        return Tolerance(None, rtol, max(math.ldexp(rtol, -halvings), finest_step))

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

    def __str__(self) -> str:
        limits = [] if self.max_ulps is None else [f"max_ulps={self.max_ulps}"]
        if self.rtol is not None or self.atol is not None:
            limits.append(f"rtol={self.rtol or 0:g}, atol={self.atol or 0:g}")
        return " and ".join(limits)


def _typical_exponent(x: np.ndarray, residue_bits: int) -> int:
    """The exponent of the median magnitude, leaving out zeros, residues and what isn't finite. It is 0 if all are."""
    counts = np.zeros(_EXPONENTS, np.int64)
    for _, values, _ in chunks(x, x):
        sizes = np.abs(to_double(values))
        exponents = np.frexp(sizes[np.isfinite(sizes) & (sizes != 0)])[1]
        counts += np.bincount(exponents - _LEAST_EXPONENT, minlength=_EXPONENTS)
    if not counts.any():
        return 0
    largest = np.flatnonzero(counts)[-1]
    counts[: max(largest - residue_bits + 1, 0)] = 0
    median = np.searchsorted(counts.cumsum(), counts.sum() // 2, side="right")
    return int(median) + _LEAST_EXPONENT
