"""The functions in interval arithmetic, at a precision that doubles until the whole interval rounds one way (Ziv).

That ends unless the result is a tie. A result is a rational number only in the cases that are worked out exactly here:
at 0 or 1, a power of a perfect power, a whole hypotenuse, and a softmax of equal elements (Lindemann and Weierstrass).
A rational cube root, or logarithm to base 2 or 10, has too few bits to be a tie. The same is believed of erf, and is
not proved; see `MOST_DIGITS`. Arguments are finite, since earlier passes settle the others.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache, reduce

from ..summation.statistics import Exact, ratio
from .intervals import ONE, ZERO, Interval, Intervals, negative, point

FIRST_DIGITS = 60
MOST_DIGITS = FIRST_DIGITS << 9
"""Where to give up with an error. The difference of two float64 values is exact in 1,400 digits."""

# No format has a boundary of its rounding beyond these, but zero.
_FAR = 400
_LEAST, _MOST = Decimal((0, (1,), -_FAR)), Decimal((0, (1,), _FAR))
_HALF, _TWO = point(0.5), point(2)


def ends(interval: Interval) -> tuple[Exact, Exact]:
    """Two numbers, such that if they round alike, the interval's number does too."""

    def inside(end: Decimal, direction: int) -> Exact:
        value = Fraction(min(max(end.copy_abs(), _LEAST), _MOST).copy_sign(end) if end else 0)
        # No boundary but the end itself is this near it.
        value += Fraction(direction, value.denominator << 1100)
        return ratio(value.numerator, value.denominator) if value else Exact(0)

    open_ended = interval.low != interval.high
    return inside(interval.low, open_ended), inside(interval.high, -open_ended)


@cache
def _pi(digits: int) -> Interval:
    return Intervals(digits).pi()


def _sine(given: Intervals, x: float, quarter_turns: int) -> Interval:
    on = Intervals(given.digits + 310 * (abs(x) > 1e9))
    pi = _pi(on.digits)
    angle = on.add(point(x), on.multiply(pi, point(quarter_turns / 2)))
    turns = point(2 * round(on.divide(angle, on.multiply(pi, _TWO)).low))
    r = on.subtract(angle, on.multiply(pi, turns))
    return given.series(r, given.multiply(r, r), lambda k: (-1, (2 * k + 2) * (2 * k + 3)))


def _erf(on: Intervals, x: float) -> Interval:
    square = on.multiply(point(x), point(x))
    total = on.series(point(x), square, lambda k: (-(2 * k + 1), (k + 1) * (2 * k + 3)))
    return on.multiply(on.multiply(total, _TWO), on.exp(on.multiply(on.log(_pi(on.digits)), negative(_HALF))))


def _rational_power(x: float, y: float) -> Fraction | None:
    """x**y for a positive x, if that is rational, and has few enough bits that it might be a tie."""
    base, exponent = Fraction(x), Fraction(y)
    while exponent.denominator > 1 and base != 1:
        root = Fraction(math.isqrt(base.numerator), math.isqrt(base.denominator))
        if root * root != base:
            return None
        base, exponent = root, exponent * 2
    bits = max(base.numerator, base.denominator).bit_length() - 1
    return base**exponent.numerator if bits * abs(exponent.numerator) <= 1200 else None


def _power(on: Intervals, x: float, y: float) -> Interval:
    if (exact := _rational_power(abs(x), y)) is not None:
        size = on.divide(point(exact.numerator), point(exact.denominator))
    else:
        size = on.exp(on.multiply(on.log(point(abs(x))), point(y)))
    return negative(size) if x < 0 and y % 2 else size


def _sigmoid(on: Intervals, x: Interval) -> Interval:
    return on.divide(ONE, on.add(ONE, on.exp(negative(x))))


def _sum_of_squares(on: Intervals, x: Interval, y: Interval) -> Interval:
    return on.add(on.multiply(x, x), on.multiply(y, y))


def _angle(on: Intervals, rise: Interval, run: Interval, backwards: bool = False) -> Interval:
    """Of a point whose run is not negative, or of its mirror image. Each step of the loop halves the angle."""
    for _ in range(2):
        run = on.add(run, on.sqrt(_sum_of_squares(on, rise, run)))
    slope = on.divide(rise, run)
    quarter = on.series(slope, on.multiply(slope, slope), lambda k: (-(2 * k + 1), 2 * k + 3))
    angle = on.multiply(quarter, point(4))
    return on.subtract(_pi(on.digits), angle) if backwards else angle


def _other_side(on: Intervals, x: float) -> Interval:
    return on.sqrt(on.multiply(on.subtract(ONE, point(x)), on.add(ONE, point(x))))


def _hyperbolic(on: Intervals, x: float, sign: int) -> Interval:
    return on.multiply(on.add(on.exp(point(x)), on.multiply(on.exp(point(-x)), point(sign))), _HALF)


def _area(on: Intervals, x: float, offset: int) -> Interval:
    return on.log(on.add(point(x), on.sqrt(on.add(on.multiply(point(x), point(x)), point(offset)))))


def _odd(function: Callable[..., Interval]) -> Callable[..., Interval]:
    """A function that is odd in its first argument, from its values where that is positive."""
    return lambda on, x, *rest: negative(function(on, -x, *rest)) if x < 0 else function(on, x, *rest)


FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "exp": lambda on, x: on.exp(point(x)),
    "expm1": lambda on, x: on.subtract(on.exp(point(x)), ONE),
    "log": lambda on, x: on.log(point(x)),
    "log1p": lambda on, x: on.log(on.add(point(x), ONE)),
    "sin": lambda on, x: _sine(on, x, 0),
    "cos": lambda on, x: _sine(on, x, 1),
    "tanh": lambda on, x: on.subtract(on.multiply(_sigmoid(on, on.multiply(point(x), _TWO)), _TWO), ONE),
    "erf": _erf,
    "sigmoid": lambda on, x: _sigmoid(on, point(x)),
    "sqrt": lambda on, x: _power(on, x, 0.5),
    "rsqrt": lambda on, x: _power(on, x, -0.5),
    "pow": _power,
    "exp2": lambda on, x: _power(on, 2, x),
    "log2": lambda on, x: on.divide(on.log(point(x)), on.log(_TWO)),
    "log10": lambda on, x: on.divide(on.log(point(x)), on.log(point(10))),
    "tan": lambda on, x: on.divide(_sine(on, x, 0), _sine(on, x, 1)),
    "asin": _odd(lambda on, x: _angle(on, point(x), _other_side(on, x))),
    "acos": lambda on, x: _angle(on, _other_side(on, x), point(abs(x)), x < 0),
    "atan": _odd(lambda on, x: _angle(on, point(x), ONE)),
    "atan2": _odd(lambda on, y, x: _angle(on, point(y), point(abs(x)), x < 0)),
    "sinh": lambda on, x: _hyperbolic(on, x, -1),
    "cosh": lambda on, x: _hyperbolic(on, x, 1),
    "asinh": _odd(lambda on, x: _area(on, x, 1)),
    "acosh": lambda on, x: _area(on, x, -1),
    "atanh": lambda on, x: on.multiply(on.log(on.divide(on.add(ONE, point(x)), on.subtract(ONE, point(x)))), _HALF),
    "cbrt": _odd(lambda on, x: on.exp(on.divide(on.log(point(x)), point(3)))),
    "hypot": lambda on, x, y: on.sqrt(_sum_of_squares(on, point(x), point(y))),
}
"""Each takes the `Intervals` to work on, and its arguments."""


def of_row(name: str, on: Intervals, row: Sequence[float], elements: Sequence[float]) -> list[Interval]:
    """softmax or log_softmax at some elements of a row whose largest is finite; or its logsumexp, for each."""
    top, counts = point(max(row)), Counter(x for x in row if x != -math.inf)
    terms = (on.multiply(on.exp(on.subtract(point(x), top)), point(count)) for x, count in counts.items())
    total = reduce(on.add, terms, ZERO)
    if name == "softmax":
        return [on.divide(on.exp(on.subtract(point(x), top)), total) for x in elements]
    logarithm = on.log(total)
    if name == "logsumexp":
        return [on.add(top, logarithm)] * len(elements)
    return [on.subtract(on.subtract(point(x), top), logarithm) for x in elements]
