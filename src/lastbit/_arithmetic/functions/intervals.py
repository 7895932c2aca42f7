"""Interval arithmetic at any precision, on Python's decimal module, whose exp and ln are correctly rounded."""

from collections.abc import Callable
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from itertools import count
from typing import NamedTuple


class Interval(NamedTuple):
    """A number that is both ends if they are equal, and otherwise lies strictly between them."""

    low: Decimal
    high: Decimal

    @property
    def reach(self) -> Decimal:
        return max(self.low.copy_abs(), self.high.copy_abs())


def point(x: float) -> Interval:
    return Interval(Decimal.from_float(x), Decimal.from_float(x))


def negative(a: Interval) -> Interval:
    return Interval(a.high.copy_negate(), a.low.copy_negate())


ZERO, ONE = point(0), point(1)


class Intervals:
    """The operations, to some number of decimal digits. They neither read nor change the thread's context."""

    def __init__(self, digits: int) -> None:
        self.digits = digits
        self._down, self._up = (
            Context(digits, mode, MIN_EMIN, MAX_EMAX, clamp=0, traps=[]) for mode in (ROUND_FLOOR, ROUND_CEILING)
        )

    def add(self, a: Interval, b: Interval) -> Interval:
        return Interval(self._down.add(a.low, b.low), self._up.add(a.high, b.high))

    def subtract(self, a: Interval, b: Interval) -> Interval:
        return self.add(a, negative(b))

    def _at_corners(
        self, operation: Callable[[Context, Decimal, Decimal], Decimal], a: Interval, b: Interval
    ) -> Interval:
        return Interval(
            min(operation(self._down, x, y) for x in a for y in b),
            max(operation(self._up, x, y) for x in a for y in b),
        )

    def multiply(self, a: Interval, b: Interval) -> Interval:
        return self._at_corners(Context.multiply, a, b)

    def divide(self, a: Interval, b: Interval) -> Interval:
        """By an interval that does not reach zero."""
        return self._at_corners(Context.divide, a, b)

    def _rising(self, function: Callable[[Decimal], Decimal], a: Interval, exact_at: int) -> Interval:
        """For a function that rounds to nearest in any context, and is irrational but at one argument."""
        low = function(a.low)
        high = low if a.low == a.high else function(a.high)
        return Interval(
            low if a.low == exact_at else self._down.next_minus(low),
            high if a.high == exact_at else self._up.next_plus(high),
        )

    def exp(self, a: Interval) -> Interval:
        low, high = self._rising(self._down.exp, a, 0)
        return Interval(max(low, ZERO.low), high)

    def log(self, a: Interval) -> Interval:
        return self._rising(self._down.ln, a, 1)

    def sqrt(self, a: Interval) -> Interval:
        """Of a number that is not negative. The root rounds to nearest in any context."""
        low, high = (self._down.sqrt(max(end, ZERO.low)) for end in a)
        if a.low == a.high and self.multiply(Interval(low, low), Interval(low, low)) == a:
            return Interval(low, low)
        return Interval(self._down.next_minus(low), self._up.next_plus(high))

    def series(self, first: Interval, variable: Interval, ratio: Callable[[int], tuple[int, int]]) -> Interval:
        """The sum of terms, each of which is the one before it, numbered k, times the variable times a fraction
        `ratio(k)`. Once that factor is under a half, it must stay so."""
        total, term, small = ZERO, first, self._down.scaleb(first.reach, -self.digits)
        for k in count():
            total = self.add(total, term)
            above, below = map(point, ratio(k))
            factor = self.divide(self.multiply(variable, above), below)
            if term.reach <= small and factor.reach < point(0.5).low:
                break
            term = self.multiply(term, factor)
        return self.add(total, Interval(term.reach.copy_negate(), term.reach))

    def pi(self) -> Interval:
        """Euler's series: 2 (1 + 1/3 + 1*2/(3*5) + ...)."""
        return self.series(point(2), ONE, lambda k: (k + 1, 2 * k + 3))
