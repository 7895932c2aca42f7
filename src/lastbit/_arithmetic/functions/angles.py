"""The inverse circular functions, each as the angle of a point.

A reflection brings the angle within pi / 8 of a multiple of pi / 4, and the tangent t of what is left is one quotient.
The angle is then that multiple, plus or minus t P(t**2). In one word t errs by 3u and P by 2u (coefficients.py), and
the multiple is at most twice the result. So that is within 16u, and in two words within 2**11 u**2.
"""

from math import inf

from ..ops import Mask, Real, Word
from .coefficients import ASIN, ATAN, PI
from .estimates import Estimate, estimate
from .logarithms import take_apart
from .multiword import Multiword, Number, power_of_two, scale

_TAN_OF_EIGHTH = 0.41422
# A slope under 2**-_FLAT is its own angle, and nothing beside any other.
_FLAT = 200


def _angle(wide: Multiword, rise: Number, run: Number, backwards: Mask = None) -> Number:
    """From 0 to pi, for sides that are finite, not negative and not both zero. `backwards` negates the run."""
    ops, steep = wide.ops, rise[0] > run[0]
    short, long = wide.select(steep, run, rise), wide.select(steep, rise, run)
    diagonal = short[0] > long[0] * _TAN_OF_EIGHTH
    above = wide.select(diagonal, wide.add(short, tuple(-word for word in long)), short)
    t = wide.divide(above, wide.select(diagonal, wide.add(short, long), long))
    pi = PI[: wide.words]
    zero = (ops.from_bits(ops.bits_of(t[0]) & 0),) * wide.words
    turn = wide.select(diagonal, scale(pi, 0.25), wide.select(steep, scale(pi, 0.5), zero))
    subtracted = steep
    if backwards is not None:
        turn = wide.select(backwards, wide.add(pi, scale(turn, -1.0)), turn)
        subtracted = steep ^ backwards
    slope = wide.polynomial(ATAN, wide.tidy(wide.multiply(t, t)))
    signed = wide.select(subtracted, tuple(-word for word in t), t)
    return wide.tidy(wide.multiply(signed, slope, turn))


def _other_side(wide: Multiword, x: Real) -> Number:
    return wide.sqrt(wide.tidy(wide.multiply((-x,), (x,), (1.0,))))


def _short_arcsine(wide: Multiword, x: Real) -> tuple[Mask, Real]:
    """In one word, with no division: whether |x| is over a half, and then asin |x| if not, or else half of acos |x|.

    That is within 9u, and the functions take it, or twice it, from an angle that is at most three times the result.
    """
    ops, size = wide.ops, wide.ops.abs(x)
    far = size > 0.5
    square = ops.select(far, ops.fma(size, -0.5, 0.5), x * x)
    return far, ops.select(far, ops.sqrt(square), size) * wide.polynomial(ASIN, (square,))[0]


def asin(wide: Multiword, x: Real) -> Estimate:
    if wide.words == 1:
        far, angle = _short_arcsine(wide, x)
        size: Number = (wide.ops.select(far, wide.ops.fma(angle, -2.0, PI[0] / 2), angle),)
    else:
        size = _angle(wide, (wide.ops.abs(x),), _other_side(wide, x))
    return estimate(wide, wide.times_sign(size, x))


def acos(wide: Multiword, x: Real) -> Estimate:
    ops = wide.ops
    if wide.words > 1:
        return estimate(wide, _angle(wide, _other_side(wide, x), (ops.abs(x),), x < 0))
    far, angle = _short_arcsine(wide, x)
    (signed,) = wide.times_sign((angle,), x)
    return estimate(wide, (ops.select(far, ops.fma(signed, 2.0, ops.select(x < 0, PI[0], x * 0)), PI[0] / 2 - signed),))


def atan(wide: Multiword, x: Real) -> Estimate:
    rise = wide.clamp((wide.ops.abs(x),), high=2.0**_FLAT)
    return estimate(wide, wide.times_sign(_angle(wide, rise, (1.0,)), x))


def _comparable(wide: Multiword, side: Real, other: Real) -> tuple[Real, Word]:
    """A side, scaled so that the longer is near 1 and the shorter no subnormal; and by how many binades it was lifted
    to keep it so."""
    ops = wide.ops
    significand, own = take_apart(ops, side, True)
    shortfall = ops.maximum(take_apart(ops, other, True)[1] - own + 4096, 4096) - 4096
    kept = ops.minimum(shortfall, _FLAT)
    ordinary = (side > 0) & (side < inf)
    return ops.select(ordinary, significand * power_of_two(ops, 0 - kept), side), shortfall - kept


def atan2(wide: Multiword, y: Real, x: Real) -> Estimate:
    """The zeros and infinities point along an axis or a diagonal, as their signs say."""
    ops, backwards, exponent = wide.ops, wide.ops.bits_of(x) >> 63 != 0, None
    rise, run = ops.abs(y), ops.abs(x)
    if wide.words > 1:
        (rise, lifted), (run, _) = _comparable(wide, rise, run), _comparable(wide, run, rise)
        exponent = ops.select(backwards, 0, 0 - lifted)
    far = (rise == inf) | (run == inf)
    rise, run = (ops.select(side == inf, 1.0, ops.select(far, side * 0, side)) for side in (rise, run))
    run = ops.select((rise == 0) & (run == 0), 1.0, run)
    return estimate(wide, wide.times_sign(_angle(wide, (rise,), (run,), backwards), y), exponent)
