"""The reductions of a graph, for float32 terms. A sum is a float64 one, with what it takes to certify its rounding.

Terms go into a short `Run`, and runs into a `Tally`, which keeps the error of each of those additions and of each
`join`.

Proof of the bound. Write u = 2**-53, and M for the sum of the terms' sizes. A term meets at most `LONGEST_RUN`
additions in its run, and at most 12 when lanes are joined, each of which errs by u times its result. The errors that
`low` makes are under 2**28 * 2**28 * u**2 M = 8uM. A run adds up its sizes in float32, and so loses under 2**-15 of
them. So `_ADDITIONS` * uM covers the error, and the rounding of each end.

Proof of exactness. Each term is a multiple of the last place of the least one that is not zero. While M is under 2**53
of those, float64 holds every partial sum. That settles ties, which are common in short rows and in 16 bits.

A mean divides each end by the length n, and so rounds twice. That is harmless: a tie t of the result's format has at
most 25 bits, so nt is a float64, and any other float64 is too far from nt for its quotient to round to t.
"""

from typing import NamedTuple

from ..casts.sixteen_bits import round_float64
from ..formats import FLOATS
from ..ops import KernelOps, Real, Word
from ..products.plain_sum import is_exact
from ..summation.error_bounds import U, two_sum
from .graph import FLOAT32, FLOAT64
from .steps import Result, from_code

LONGEST_ROW = 1 << 28
LONGEST_RUN = 256
_ADDITIONS = LONGEST_RUN + 32
NO_TERMS = 0xFFFFFFFF
"""The key of zero. Any other term's is smaller, the smaller it is."""


class Run(NamedTuple):
    """It starts with a float64 and a float32 of zero, and the tally's key."""

    total: Real
    size: Real
    key: Word

    def add(self, ops: KernelOps, term: Real) -> "Run":
        size = ops.abs(term)
        return Run(self.total + ops.to_float64(term), self.size + size, ops.minimum(self.key, ops.bits_of(size) - 1))


class Tally(NamedTuple):
    """It starts with three float64s of zero, and `NO_TERMS`."""

    high: Real
    low: Real
    size: Real
    key: Word

    def add(self, ops: KernelOps, run: Run) -> "Tally":
        high, error = two_sum(self.high, run.total)
        return Tally(high, self.low + error, self.size + ops.to_float64(run.size), run.key)

    def join(self, ops: KernelOps, other: "Tally") -> "Tally":
        high, error = two_sum(self.high, other.high)
        return Tally(high, self.low + other.low + error, self.size + other.size, ops.minimum(self.key, other.key))

    def total(self, ops: KernelOps) -> Real:
        """Beside an infinity, `low` is NaN."""
        return ops.select(ops.abs(self.high) < float("inf"), self.high + self.low, self.high)


def _nearest(ops: KernelOps, dtype: str, x: Real) -> Real:
    if dtype == FLOAT32:
        return ops.to_float32(x)
    return ops.select(x != x, float("nan"), from_code(ops, dtype, round_float64(ops, dtype, x)))


def round_sum(
    ops: KernelOps, total: Real, size: Real, key: Word, terms_dtype: str, dtype: str, divisor: Real | None
) -> Result:
    """A sum or a mean, in float32 or 16 bits. A sum that is not finite is right as it is."""
    assert dtype != FLOAT64
    exponent = ops.resize(key >> 23, 64)
    unit = ops.from_bits((exponent + (1023 - 127 - FLOATS[terms_dtype].mantissa_bits)) << 52)
    finite = ops.abs(total) < float("inf")
    radius = ops.select(is_exact(size, unit) | ~finite, 0, size * (_ADDITIONS * U))
    ends = total - radius, total + radius
    below, above = (_nearest(ops, dtype, end if divisor is None else end / divisor) for end in ends)
    return Result(below + 0, finite & (below != above))


def larger(ops: KernelOps, a: Real, b: Real) -> Real:
    """NaN, if either is."""
    return ops.select((a > b) | (a != a), a, b)
