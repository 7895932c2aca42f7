"""The sine, the cosine and the tangent, of arguments of any size.

With n the whole number nearest x / pi and r = x - n pi, sin x is (-1)**n r P(r**2). The cosine is the sine of a
quarter turn more. In one word r errs by 2u, since no float32 under 2**24 is within 2**-30 of a multiple of pi / 2, and
P by 4u (coefficients.py), so the result is within 9u. In two words it is within 2**11 u**2, plus what r lost to
cancellation, which is the slack.
"""

from math import inf

from ..ops import Real, Word
from .coefficients import INVERSE_PI, INVERSE_PI_BITS, PI, SIN
from .estimates import ERRORS, Estimate
from .multiword import ROUNDER, Multiword, Number, whole_float, whole_word

_LARGE = 2.0**24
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


def _sine(wide: Multiword, x: Real, cosine: bool) -> Estimate:
    ops, size = wide.ops, wide.ops.abs(x)
    rounded = ops.fma(size, INVERSE_PI[0], 0.5) + ROUNDER if cosine else ops.fma(size, INVERSE_PI[0], ROUNDER)
    count = (rounded - ROUNDER) - 0.5 if cosine else rounded - ROUNDER
    r, half_turns = wide.remainder((size,), count, PI), whole_word(ops, rounded)
    large, error, slack = (size >= _LARGE) & (size < inf), ERRORS[wide.words], None
    if wide.words == 1:  # leave those in doubt
        r, error = wide.select(large, (1.0,), r), ops.select(large, 0.5, ops.from_bits(half_turns & 0) + error)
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


def tan(wide: Multiword, x: Real) -> Estimate:
    """The quotient errs by 19u or 2**13 u**2, so the sine's stated error covers it."""
    above, below = sin(wide, x), cos(wide, x)
    value = wide.divide(wide.tidy(above.value), wide.tidy(below.value))
    if wide.words == 1:
        return Estimate(value, above.error)
    slack = wide.ops.fma(wide.ops.abs(value[0]), below.slack, above.slack) / wide.ops.abs(below.value[0])
    return Estimate(value, above.error, None, slack * 2)
