"""Multiplies float64 values by powers of two, to bring rows that are tiny or huge into the range where balls work.

It is done on the codes, since many CPUs take a hundred times as long over arithmetic on subnormals.
"""

from typing import NamedTuple

from ..ops import KernelOps, Real, Word

_SIGN = 1 << 63
_SMALLEST_NORMAL = 1 << 52
_INFINITY = 0x7FF << 52


class Window(NamedTuple):
    """A row's largest element is scaled to 2**top or a little over. Elements under 2**floor are raised to that."""

    top: int
    floor: int

    def error(self, quadratic: bool) -> float:
        """The most that raising elements can change a term. A deviation is under 2**(top + 2), and moves by under
        2**(floor + 1)."""
        return 2.0 ** (self.floor + (self.top + 5 if quadratic else 1))


# Nothing overflows in sums of 2**63 terms, or in their squares, and no term's last bit is too small for a ball.
LINEAR = Window(900, -300)
QUADRATIC = Window(400, -100)


def window(term: str) -> Window:
    return LINEAR if term == "sum" else QUADRATIC


def normal_code(ops: KernelOps, x: Real) -> Word:
    """The code of |x| in a format with no subnormals, where the exponent field can be negative."""
    code = ops.bits_of(ops.abs(x))
    whole_number = ops.from_bits(code | (0x433 << 52)) - 2.0**52
    return ops.select(code < _SMALLEST_NORMAL, ops.bits_of(whole_number) - (1074 << 52), code)


def scale(ops: KernelOps, x: Real, shift: Word, floor: int) -> Real:
    """x * 2**shift, which must not overflow, but at least 2**floor in size. Zeros, infinities and NaN stay."""
    size = ops.from_bits(normal_code(ops, x) + (shift << 52))
    size = ops.select(size > 2.0**floor, size, 2.0**floor)
    ordinary = ops.bits_of(ops.abs(x)) - 1 < _INFINITY - 1
    return ops.select(ordinary, ops.from_bits(ops.bits_of(size) | (ops.bits_of(x) & _SIGN)), x)
