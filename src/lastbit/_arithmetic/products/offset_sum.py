"""The deeper passes of a matrix product: sums that keep their own errors, at 4 or 13 operations a product.

A block has n products, where n <= 2**12, and M is the float64 sum of their sizes. Write u = 2**-53. The running sum s
starts at 4M, so it stays from 2.9M to 5.1M. Any two of its values then differ exactly (Sterbenz's lemma), so each step
from s to t can recover its own error, which is at most 5.1uM. At the end, s - 4M is exact too.

At depth 1, t = fma(a, b, s), and the error ab + (s - t) is rounded once and added to a plain sum. The sizes of what
enters that sum add up to at most L = 5.1nuM, and each meets at most n + 1 roundings.

At depth 2, ab is split exactly into p and e. The error of adding p to s is a float. It and e go to a second running
sum of the same kind, whose M is M' = (5.1n + 1.1)uM. Its 2n errors are floats, and go to a plain sum. So L = 10.2nuM',
and each again meets at most n + 1 roundings.

Either way the block errs by at most (n + 2)uL. If the product q of the lines' units is at least uL, it errs by nothing:
all that enters the plain sum is a multiple of q, or of the last bit of an offset, which is larger than uL too.

All this needs elements that are zero or within `WINDOW`, so that nothing overflows and no product loses a bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..formats import Format
from ..ops import KernelOps, Mask, Real, Word
from ..summation import error_bounds
from ..summation.certificate import certify, with_special_values
from ..summation.error_bounds import Ball, U, two_product
from ..summation.scaling import Window
from .plain_sum import is_exact

WINDOW = Window(400, -400)
# A line needs scaling if it has an element above the first or a unit below the second.
LARGEST, SMALLEST_UNIT = 2.0 ** (WINDOW.top + 1), 2.0 ** (WINDOW.floor - 53)


class Expansion(NamedTuple):
    """A number within `radius` of the sum of three floats. It starts at −0 and zeros.

    `high` is −0 just as long as every product is. It is infinite or NaN only if a product is, and is then the result.
    """

    high: Real
    middle: Real
    low: Real
    radius: Real

    def add(self, ops: KernelOps, parts: Sequence[Real], radius: Real) -> "Expansion":
        """Add some floats, largest first. Only the errors that were really made go into the radius."""
        sums = [self.high, self.middle, self.low]
        radius = self.radius + radius
        for level, part in enumerate(parts):
            sums[level:], error = error_bounds.hand_down(sums[level:], part)
            radius = radius + ops.abs(error)
        return Expansion(sums[0], sums[1], sums[2], radius)

    def round(self, ops: KernelOps, target: Format, exponent: Word = None) -> tuple[Word, Mask]:
        """The code nearest the number times 2**exponent, and whether it is certain."""
        ball = error_bounds.tidy(ops, Ball(self.high, self.middle, self.radius))
        code, certain = certify(ops, error_bounds.add_small(ops, ball, self.low), target, exponent)
        code, special = with_special_values(ops, code, self.high, target)
        return code, certain | special


def _is_ordinary(sizes: Real) -> Mask:
    return (sizes > 0) & (sizes < float("inf"))


def _second_sizes(sizes: Real, count: Real) -> Real:
    return sizes * ((count * 5.1 + 1.1) * U)


def start(ops: KernelOps, depth: int, sizes: Real, count: Real) -> list[Real]:
    """The running sums of a block of `count` products. If M is zero or not finite, the first is a plain sum."""
    zero = ops.from_bits(ops.bits_of(sizes) & 0)
    first = ops.select(_is_ordinary(sizes), sizes * 4, -0.0)
    return [first, zero] if depth == 1 else [first, _second_sizes(sizes, count) * 4, zero]


def _add_exactly(total: Real, term: Real) -> tuple[Real, Real]:
    new = total + term
    return new, (total - new) + term


def step(ops: KernelOps, sums: Sequence[Real], a: Real, b: Real) -> list[Real]:
    """The running sums after one more product."""
    if len(sums) == 2:
        new = ops.fma(a, b, sums[0])
        return [new, sums[1] + ops.fma(a, b, sums[0] - new)]
    product, trailing = two_product(ops, a, b)
    first, error = _add_exactly(sums[0], product)
    second, lost = _add_exactly(sums[1], error)
    second, also_lost = _add_exactly(second, trailing)
    return [first, second, sums[2] + (lost + also_lost)]


def add_block(
    ops: KernelOps, total: Expansion, sums: Sequence[Real], sizes: Real, count: Real, units: Real, raised: Mask
) -> Expansion:
    """Add a finished block. `raised` says that scaling may have raised some of its elements to the window's floor."""
    offsets = start(ops, len(sums) - 1, sizes, count)
    parts = [ops.select(_is_ordinary(sizes), sums[0] - offsets[0], sums[0])]
    parts += [value - offset for value, offset in zip(sums[1:], offsets[1:], strict=True)]
    entered = (sizes if len(sums) == 2 else _second_sizes(sizes, count) * 2) * (count * (5.1 * U))
    radius = ops.select(is_exact(entered, units), 0, entered * ((count + 2) * U))
    radius = ops.select(raised & (sizes > 0), radius + count * WINDOW.error(True), radius)
    return total.add(ops, parts, radius)
