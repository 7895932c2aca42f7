"""What a first pass knows of a dot product, or of one segment of it, and how that is rounded. Write u = 2**-53."""

import math
from typing import NamedTuple

from ..formats import Format
from ..ops import KernelOps, Mask, Real, Word
from ..summation.error_bounds import U, two_sum
from . import plain_sum

_NEGATIVE_ZERO = 1 << 63


class Estimate(NamedTuple):
    """A number within `radius` of `total`. Unless it is zero, the radius has room for the rounding of each end, and a
    factor of 1 + 2**-10 to spare.

    A total of −0 says that every product may be −0. One that is infinite or NaN is the result. Otherwise a radius that
    is infinite or NaN says that the result is one of those, but not which.
    """

    total: Real
    radius: Real

    def signed(self, ops: KernelOps, some_positive: Mask) -> "Estimate":
        """From a total whose zero may have either sign, given whether some product is known to have no minus sign."""
        zero = ops.from_bits(ops.resize(~some_positive, 64) << 63)
        return Estimate(ops.select(ops.bits_of(self.total) << 1 == 0, zero, self.total), self.radius)

    def plus(self, ops: KernelOps, other: "Estimate") -> "Estimate":
        """The addition errs by at most u times the new total, and so does the rounding of each end."""
        total, error = two_sum(self.total, other.total)
        radius = self.radius + other.radius
        return Estimate(total, ops.select((radius == 0) & (error == 0), 0, ops.fma(ops.abs(total), 4 * U, radius)))

    def is_unknown_special(self, ops: KernelOps) -> Mask:
        return (ops.abs(self.total) < math.inf) & ~(self.radius < math.inf)

    def round(self, ops: KernelOps, target: Format, wanted: Mask) -> tuple[Word, Mask]:
        """The code, and whether it is certain. Each end is rounded alone, as they may be many float32 steps apart."""
        total, radius = self
        below = total - radius
        above = total + radius
        code, clear_below = plain_sum.round_quickly(ops, below, below, below, target)
        other, clear_above = plain_sum.round_quickly(ops, above, above, above, target)
        clear = clear_below & clear_above & (code == other)

        def with_care() -> list[Word]:
            careful, certain = plain_sum.round_with_care(ops, total, radius, target)
            return [ops.select(clear, code, careful), clear | certain]

        code, certain = ops.branch(ops.any(wanted & ~clear), with_care, lambda: [code, clear])
        return code, certain & (ops.bits_of(total) != _NEGATIVE_ZERO)
