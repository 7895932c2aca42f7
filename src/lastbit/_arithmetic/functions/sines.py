"""The sine, the cosine and the tangent, of arguments of any size.

With n the whole number nearest x / pi and r = x - n pi, sin x is (-1)**n r P(r**2). The cosine is the sine of a
quarter turn more. In one word r errs by 2u, since no float32 under 2**24 is within 2**-30 of a multiple of pi / 2, and
P by 4u (coefficients.py), so the result is within 9u. In two words it is within 2**11 u**2, plus what r lost to
cancellation, which is the slack.
"""

from math import inf

from ..ops import KernelOps, Mask, Real, Word
from .coefficients import INVERSE_PI, INVERSE_PI_BITS, PI, SIN
from .estimates import ERRORS, Estimate
from .multiword import ROUNDER, Multiword, Number, horner, scale, whole_float, whole_word

_LARGE = 2.0**24
_TAN_ABOVE = 2027025.0, -270270.0, 6930.0, -36.0
_TAN_BELOW = 2027025.0, -945945.0, 51975.0, -630.0, 1.0
_LIMBS, _LIMB = 7, 0xFFFFFFFF


def _remainder_of_large(wide: Multiword, x: Real, cosine: bool) -> tuple[Number, Word]:
    """r to within 2**-165, and n's last bit, for a positive x.

    Only 224 bits of 1 / pi matter: earlier ones add whole turns (Payne and Hanek). They are picked without a table in
    memory, by moving all the limbs down by 16 places or none, then by 8 or none, and so on."""
    ops, bits = wide.ops, wide.ops.bits_of(x)
    shift, zero = 2046 - (bits >> 52), bits & 0
    pairs = [zero + ((INVERSE_PI_BITS >> 32 * k) % 2**64) for k in range(_LIMBS + 31)]
    for step in (16, 8, 4, 2, 1):
        moved = shift & (32 * step) != 0
        pairs = [ops.select(moved, higher, lower) for lower, higher in zip(pairs, pairs[step:], strict=False)]
    low, high = bits & _LIMB, ((bits >> 32) & 0xFFFFF) | 0x100000
    limbs, carry = [], zero
    for pair in pairs:
        limb = (pair >> (shift & 31)) & _LIMB
        product = low * limb
        total = (product & _LIMB) + carry
        limbs.append(total & _LIMB)
        carry = (total >> 32) + (product >> 32) + high * limb
    top = limbs.pop() + ((1 + cosine) << 30)  # bit 31 counts half turns
    limbs.append((top & (_LIMB >> 1)) - (1 << 30))
    turns = wide.sum_levels([whole_float(ops, limb) * 2.0 ** (-31 - 32 * k) for k, limb in enumerate(limbs[::-1])])
    return wide.tidy(wide.multiply(wide.tidy(turns), PI)), top >> 31


def _error_unless(ops: KernelOps, large: Mask, x: Real) -> Real:
    """The error of a pass in one word, which leaves large arguments in doubt."""
    return ops.select(large, 0.5, ops.from_bits(ops.bits_of(x) & 0) + ERRORS[1])


def _sine(wide: Multiword, x: Real, cosine: bool) -> Estimate:
    ops, size = wide.ops, wide.ops.abs(x)
    rounded = ops.fma(size, INVERSE_PI[0], 0.5) + ROUNDER if cosine else ops.fma(size, INVERSE_PI[0], ROUNDER)
    count = (rounded - ROUNDER) - 0.5 if cosine else rounded - ROUNDER
    r, half_turns = wide.remainder((size,), count, PI), whole_word(ops, rounded)
    large, error, slack = (size >= _LARGE) & (size < inf), ERRORS[wide.words], None
    if wide.words == 1:
        r, error = wide.select(large, (1.0,), r), _error_unless(ops, large, x)
    else:

        def mended() -> list[Real]:
            far_r, far_turns = _remainder_of_large(wide, size, cosine)
            return [ops.select(large, far_turns, half_turns), *wide.select(large, far_r, r)]

        half_turns, *words = ops.branch(ops.any(large), mended, lambda: [half_turns, *r])
        r, slack = tuple(words), ops.select(large, 1.0, ops.abs(count)) * 2.0**-149
    value = wide.multiply(r, wide.polynomial(SIN, wide.tidy(wide.multiply(r, r))))
    negative = half_turns if cosine else half_turns ^ (ops.bits_of(x) >> 63)
    return Estimate(wide.flip_sign(value, negative << 63), error, None, slack)


def sin(wide: Multiword, x: Real) -> Estimate:
    return _sine(wide, x, False)


def cos(wide: Multiword, x: Real) -> Estimate:
    return _sine(wide, x, True)


def _short_tan(wide: Multiword, x: Real) -> Estimate:
    """In one word, from the nearest multiple of pi / 2. Eight steps of Lambert's continued fraction are within 5u of
    tan r, r's own error costs 4u, and the roundings 12u."""
    ops = wide.ops
    rounded = ops.fma(x, 2 * INVERSE_PI[0], ROUNDER)
    (r,) = wide.remainder((x,), rounded - ROUNDER, scale(PI, 0.5))
    above, below = (horner(ops, terms, r * r) for terms in (_TAN_ABOVE, _TAN_BELOW))
    odd = ops.bits_of(rounded) & 1 == 0  # ROUNDER is odd
    value = ops.select(odd, -below, r * above) / ops.select(odd, r * above, below)
    large = (ops.abs(x) >= _LARGE) & (ops.abs(x) < inf)
    return Estimate(wide.select(large, (1.0,), (value,)), _error_unless(ops, large, x))


def tan(wide: Multiword, x: Real) -> Estimate:
    """In two words the quotient errs by 2**13 u**2, so the sine's stated error covers it."""
    if wide.words == 1:
        return _short_tan(wide, x)
    above, below = sin(wide, x), cos(wide, x)
    value = wide.divide(wide.tidy(above.value), wide.tidy(below.value))
    slack = wide.ops.fma(wide.ops.abs(value[0]), below.slack, above.slack) / wide.ops.abs(below.value[0])
    return Estimate(value, above.error, None, slack * 2)
