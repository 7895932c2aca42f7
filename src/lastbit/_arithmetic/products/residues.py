"""A first pass in whole numbers: products of bytes, joined by the Chinese remainder theorem (Ozaki's second scheme).

The width is the number of moduli in use, and P is their product. Write |a| for the 2-norm of a line, and u = 2**-53.

Cutting. A line a is multiplied by a power of two s, so that s|a| is between half of `limit` and all of it. Each element
is rounded to a whole number: sa = A + e. Both steps are exact in float64, and so is e. The line's cut is |e|/s. With at
most `LONGEST` elements, |e| < 91, so |A| is under (1 - 2**-11) sqrt(P/2), whatever the rounding in |a|. Likewise
tb = B + f. By Cauchy and Schwarz, the dot product C = A.B is under (1 - 2**-11) P/2 in size, so its residues fix it.

Residues. Each is held from -128 to 127. So a sum of `LONGEST` products is at most 2**29 in size, and exact in int32.

Joining. Let r be the residue of C modulo p, from 0 to p - 1, and w the inverse of P/p modulo p. Then C/P differs from
the sum of the rw/p by a whole number. `weights` holds each w/p in units of 2**-64, and their sum wraps around, which
drops that whole number. Each weight errs by half a unit, so the sum errs by under 13 * 128 units. It is at most 2**63
in size, so each of four roundings adds at most 2**10 more: its conversion to float64, P's, their product, and each end
of the interval. That is under 5,800 units of P/2**64. Since P/2 < 4.02 st|a||b|, it is under 2**-48 st|a||b|.

The bound. st a.b - C = e.(tb) + A.f, and |A| <= s|a| + |e|. So beyond the error of joining, C/st errs by at most
cut(a)|b| + (|a| + cut(a)) cut(b). A factor of 1 + 2**-9 covers the roundings in the norms and in the bound itself.
Nothing overflows or underflows, since the elements lie between 2**-149 and 2**128.

Exactness. a.b is a multiple of q, the product of the lines' units (see `plain_sum`). If the radius is under q/4, then
a.b is the multiple nearest the centre. That is under 2**47 q in size, as the radius is at least 2**-48 |a||b|.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..formats import Format
from ..ops import KernelOps, Real, Word
from .estimates import Estimate

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211)
# At the last, the bound is about as tight as that of a float64 sum, and a whole number is still under 2**51.
WIDTHS = range(6, len(MODULI) + 1)
LONGEST = 1 << 15
# Adding this rounds to a whole number. The last 52 bits of the sum's code are that number plus 2**51.
_ROUNDER = 1.5 * 2.0**52
_PIECE_BITS = 18


def limit(width: int) -> float:
    """The largest norm of a scaled line."""
    return math.sqrt(math.prod(MODULI[:width]) / 2) * (1 - 2.0**-10) - 128


def weights(width: int) -> list[int]:
    product = math.prod(MODULI[:width])
    return [_nearest(pow(product // modulus, -1, modulus) << 64, modulus) for modulus in MODULI[:width]]


def step(width: int) -> float:
    """What one unit of the weighted sum is worth."""
    return math.prod(MODULI[:width]) / 2**64


def _nearest(numerator: int, denominator: int) -> int:
    return (2 * numerator + denominator) // (2 * denominator)


def scale_for(ops: KernelOps, norm: Real, most: Real) -> Real:
    """The largest power of two that keeps a norm within a limit. Any will do for zero, an infinity or NaN."""
    ratio = most / ops.select((norm > 0) & (norm < math.inf), norm, 1)
    return ops.from_bits(ops.bits_of(ratio) & (0x7FF << 52))


def cut(ops: KernelOps, x: Real, scale: Real) -> tuple[Word, Real]:
    """A code for the whole number nearest an element times its line's scale, and what is left over."""
    rounded = ops.fma(x, scale, _ROUNDER)
    return ops.bits_of(rounded), ops.fma(x, scale, _ROUNDER - rounded)


def pieces_of(ops: KernelOps, code: Word) -> list[Word]:
    """The last 52 bits of a code, in three 32-bit words."""
    low, middle, high = (ops.resize(code >> (place * _PIECE_BITS), 32) for place in range(3))
    mask = (1 << _PIECE_BITS) - 1
    return [low & mask, middle & mask, high & (mask >> 2)]


def residue(ops: KernelOps, pieces: Sequence[Word], modulus: int) -> Word:
    """A word whose last byte, read as signed, is congruent to the whole number A.

    `fraction` is the fractional part of (A + 128.5)/modulus, in units of 2**-32. It errs by under 2**19 of those, and
    the half keeps it 2**23 from each multiple of 1/modulus. So the product's upper word is (A + 128) % modulus.
    """
    fraction = _nearest((2 * ((128 - 2**51) % modulus) + 1) << 31, modulus)
    for place, piece in enumerate(pieces):
        fraction = piece * _nearest(pow(2, place * _PIECE_BITS, modulus) << 32, modulus) + fraction
    return ops.multiply_wide(fraction, modulus)[0] - 128


class Line(NamedTuple):
    """What is known of a line once it has been cut."""

    norm: Real
    unit: Real
    cut: Real
    spacing: Real  # of its grid: 1/s. It is zero if the line has an infinity, and NaN if it has NaN

    @classmethod
    def of(cls, ops: KernelOps, norm: Real, unit: Real, scale: Real, left_over: Real) -> "Line":
        """`left_over` is the sum of the squares of what `cut` left."""
        spacing = ops.select(norm < math.inf, 1 / scale, ops.select(norm == norm, 0, norm))
        return cls(norm, unit, ops.sqrt(left_over) * spacing, spacing)


def radius_of(a: Line, b: Line) -> Real:
    """It is infinite or NaN if an element is."""
    slack = 1 + 2.0**-9
    return (a.cut + a.norm * 2.0**-48) * slack * b.norm + (a.norm + a.cut) * slack * b.cut


def join(ops: KernelOps, weighted: Word, worth: Real, a: Line, b: Line) -> Estimate:
    """The dot product, from the 64-bit sum of its residues times their `weights`. `worth` is the width's `step`."""
    signed = ops.to_float64(weighted ^ (1 << 63)) - 2.0**63
    total = signed * (a.spacing * worth) * b.spacing
    radius = radius_of(a, b)
    quarter = a.unit * 0.25 * b.unit
    multiple = ops.fma(quarter, -4 * _ROUNDER, ops.fma(quarter, 4 * _ROUNDER, total))
    exact = radius < quarter
    return Estimate(ops.select(exact, multiple, total), ops.select(exact, 0, radius))


def chance_of_doubt(ops: KernelOps, total: Real, radius: Real, target: Format) -> Real:
    """About what share of the results with this size and radius are in doubt. It steers the width, and so no bit."""
    gap = ops.abs(total) * 2.0 ** -(target.mantissa_bits + 0.5)
    chance = ops.select(radius + radius < gap, (radius + radius) / gap, 1)
    return ops.select((radius > 0) & (radius < math.inf), chance, 0)
