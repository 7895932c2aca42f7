"""The first pass of a matrix product: a plain float64 sum of products that are exact, as those of float32 are.

A line is a row of the first operand or a column of the second. Write u = 2**-53, and |a| for the 2-norm of a line.

Proof of the bound. If no product passes through more than c additions, their sum errs by at most cu/(1 - cu) times the
sum of their sizes, in any order (Higham, Accuracy and Stability of Numerical Algorithms, section 4.2). By Cauchy and
Schwarz, the sizes sum to at most |a||b|. With under 2**40 elements, 1/(1 - cu) and the roundings in the norms together
make a factor under 1 + 2**-10. One more u|a||b| covers the rounding of each end of the interval. Nothing overflows or
underflows, since the elements lie between 2**-149 and 2**128.

A GPU adds blocks of c products to one running sum. Each addition errs by at most u times the size of that sum at the
block's start, plus the sizes of the block's products. So if those starting sizes add up to at most d|b|, the same bound
holds with |a| + d in place of |a|. Call d the row's drift.

Proof of exactness. A line's unit is a power of two that divides all its elements. Every product, and so every partial
sum, is a multiple of the product of two units. If |a||b| is under 2**53 of those, float64 holds each partial sum.

A sum that starts at −0 stays so just as long as every product is −0. It is infinite or NaN only if a product is, and is
then the right result.
"""

from ..formats import BFLOAT16, FLOAT32, Format, storage_bits
from ..ops import KernelOps, Mask, Real, Word
from ..summation.certificate import certify, with_special_values
from ..summation.error_bounds import Ball, U

_LARGEST_UNIT = (1023 + 400) << 52


def unit_key(ops: KernelOps, x: Real) -> Word:
    """A word that is larger the lower the last set bit of `x` is. It is zero for zero.

    Clearing that bit of the code takes just its value away. A power of two loses a bit of its exponent instead, which
    takes away between half of it and all of it.
    """
    size = ops.abs(x)
    code = ops.bits_of(size)
    return 0 - ops.bits_of(size - ops.from_bits(code & (code - 1)))


def unit_of(ops: KernelOps, key: Word) -> Real:
    """The unit of a line, from the largest `unit_key` of its elements. It is zero if it would be subnormal."""
    return ops.from_bits((0 - ops.maximum(key, (1 << 64) - _LARGEST_UNIT)) & (0x7FF << 52))


def relative_bound(additions: Real) -> Real:
    """What to multiply two norms by, for the radius of a sum in which a product meets at most this many additions."""
    return (additions + 1) * (U * (1 + 2.0**-9))


def is_exact(size: Real, units: Real) -> Mask:
    """Whether float64 holds all the multiples of `units` up to about `size`."""
    return size <= units * (2.0**53 * (1 - 2.0**-9))


def round_quickly(ops: KernelOps, total: Real, below: Real, above: Real, target: Format) -> tuple[Word, Mask]:
    """The code of a sum that lies between two ends, and whether it is certain, by way of float32.

    If both ends round to one float32, so does the sum. Each tie of a narrower format is a float32, so the sum lies on
    the same side of it as that float32 does, unless that is the tie itself.
    """
    single = ops.bits_of(ops.to_float32(below))
    clear = (single == ops.bits_of(ops.to_float32(above))) & (total == total)
    if target == FLOAT32:
        return single, clear
    dropped = 23 - target.mantissa_bits
    raised = single + (1 << (dropped - 1))
    clear = clear & (raised & ((1 << dropped) - 1) != 0)
    if target == BFLOAT16:
        return ops.resize(raised >> 16, 16), clear
    # Only normal values: their fields are float32's, but for the bias.
    size = raised & 0x7FFFFFFF if target.signed else raised
    code, lowest = (size >> dropped) - ((127 - target.bias) << target.mantissa_bits), (1 << target.mantissa_bits) + 1
    clear = clear & (code >= lowest) & (code <= target._max_code)
    if target.signed:
        code = code | ((single >> 31) << (target.bits - 1))
    return ops.resize(code, storage_bits(target)), clear


def round_with_care(ops: KernelOps, total: Real, radius: Real, target: Format) -> tuple[Word, Mask]:
    """As `round_quickly`, for any value. A radius of zero settles ties and zeros. A sum of −0 is never in doubt."""
    radius = ops.select(ops.bits_of(total) == 1 << 63, 0, radius)
    code, certain = certify(ops, Ball(total, ops.from_bits(ops.bits_of(total) & 0), radius), target)
    code, special = with_special_values(ops, code, total, target)
    return code, certain | special
