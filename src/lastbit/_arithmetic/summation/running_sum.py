"""Sums that take their terms one at a time, at any moment, as the segments of a scatter do.

Such sums are mostly short, and ties are common in short sums. So each is a ball from its first term on, whose radius
stays zero while the sum is exact.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..formats import FLOAT32, FLOAT64, Format, Integer
from ..ops import KernelOps, Mask, Real, Word
from . import error_bounds
from .certificate import certify, nearest_code, with_special_values
from .error_bounds import Ball


class RunningSum(NamedTuple):
    """The rule for one pair of formats. Its state is a ball, and for float64 terms, the sum of those not finite."""

    source: Format | Integer
    target: Format

    @property
    def empty(self) -> tuple[float, ...]:
        """The radius is −0 only until the first term, which tells a sum of nothing from a sum of −0s."""
        ball = Ball(high=-0.0, low=0.0, radius=-0.0)
        return (*ball, 0.0) if self.source == FLOAT64 else tuple(ball)

    def add(self, ops: KernelOps, state: Sequence[Real], x: Real) -> list[Real]:
        # Where `high` alone nearly always holds the sum, the rounding errors of `low` need only a bound.
        roomy = isinstance(self.source, Format) and FLOAT64 not in (self.source, self.target)
        ball = (error_bounds.add_roughly if roomy else error_bounds.add)(ops, Ball(*state[:3]), x)
        return [*ball, *(special + ops.select(ops.abs(x) < float("inf"), 0, x) for special in state[3:])]

    def round(self, ops: KernelOps, state: Sequence[Real]) -> tuple[Word, Mask]:
        """The sum's likely code, and whether that is certain."""
        ball = Ball(*state[:3])
        ball = ball._replace(high=ops.select(ops.bits_of(ball.radius) == 1 << 63, 0, ball.high))
        inexact = (ball.low != 0) | (ball.radius != 0)

        def from_ball() -> list[Word]:
            code, certain = certify(ops, ball, self.target)
            if isinstance(self.source, Integer):  # a NaN stands for an integer that float64 does not hold
                return [code, certain]
            # Narrower floats cannot overflow `high`, which is then as good as a sum of the special values.
            code, special = with_special_values(ops, code, state[3] if state[3:] else ball.high, self.target)
            return [code, certain | special]

        def from_high() -> list[Word]:
            if self.target in (FLOAT32, FLOAT64):
                return [ops.bits_of(ops.to_float32(ball.high) if self.target == FLOAT32 else ball.high), ~inexact]
            return [nearest_code(ops, ball.high, ops.from_bits(ops.bits_of(ball.high) & 0), self.target), ~inexact]

        code, certain = ops.branch(ops.any(inexact), from_ball, from_high)
        return code, certain
