"""Arithmetic on numbers held as sums of one, two or three float64 words, so that each function is written once.

Write u = 2**-53, and w for the number of words. With one word these are the plain float64 operations. With more, the
terms of a result are sorted by size into levels, level k being about u**k of the operands. Each level but the last is
added exactly, and hands its errors on to the next. So `add`, `multiply` and `divide` err by under 32 u**w of the sum of
their terms' sizes, if each operand's words fall by a factor of 4u or less, and nothing underflows.

In Horner's rule the words are not tidied between steps, and a term's share of the second word grows by up to 4u of its
size at each. A step rounds or drops at most 7u of the last word of two, or 12u of the last of three. Summed over the
steps, the term of power i errs by under (4 (i + 2) u)**w of its size; and by (i + 1) u if the argument is one word.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

from ..ops import KernelOps, Mask, Real, Word
from ..summation.error_bounds import two_product, two_sum

Number = tuple[Real, ...]
"""Largest word first. Words that are left out are zero, and a word may be a Python float."""

# Adding this rounds a float to a whole number, and leaves that plus float64's exponent bias in the low bits.
ROUNDER = 1.5 * 2.0**52 + 1023
_ROUNDER_BITS = (0x4338 << 48) + 1023
SIGN = 1 << 63


class Multiword:
    def __init__(self, ops: KernelOps, words: int, branches: bool = False) -> None:
        """`branches` says that the engine gains by skipping work which none of its elements needs."""
        self.ops = ops
        self.words = words
        self._branches = branches

    def mend(self, x: Number, unusual: Callable[[], Mask], mended: Callable[[], Number]) -> Number:
        """`mended()`, which must equal x wherever `unusual()` does not hold."""
        return tuple(self.ops.branch(self.ops.any(unusual()), mended, lambda: x)) if self._branches else mended()

    def sum_levels(self, *given: Sequence[Real]) -> Number:
        """The sum of all the terms, which come level by level. Its words may overlap."""
        levels = [list(given[depth]) if depth < len(given) else [] for depth in range(self.words)]
        words = []
        for depth, level in enumerate(levels):
            if not level:
                break
            total = level[0]
            for term in level[1:]:
                if depth + 1 == self.words:
                    total = total + term
                else:
                    total, error = two_sum(total, term)
                    levels[depth + 1].append(error)
            words.append(total)
        return tuple(words)

    def tidy(self, a: Number) -> Number:
        """The same number, in words that fall by a factor of u even if they cancelled."""
        if len(a) < 3:
            return a if len(a) == 1 else two_sum(*a)
        high, middle = two_sum(a[0], a[1])
        middle, low = two_sum(middle, a[2])
        high, middle = two_sum(high, middle)
        return high, *two_sum(middle, low)

    def add(self, a: Number, b: Number) -> Number:
        return self.tidy(self.sum_levels(*([*a[k : k + 1], *b[k : k + 1]] for k in range(self.words))))

    def multiply(self, a: Number, b: Number, plus: Number = ()) -> Number:
        """a * b + plus, not tidied."""
        levels, last = [list(plus[k : k + 1]) for k in range(self.words)], []
        for (i, x), (j, y) in product(enumerate(a), enumerate(b)):
            if i + j + 1 == self.words:
                last.append((x, y))
            elif i + j < self.words:
                high, low = two_product(self.ops, x, y)
                levels[i + j].append(high)
                levels[i + j + 1].append(low)
        words = list(self.sum_levels(*levels))
        for x, y in last:
            words[self.words - 1 :] = [self.ops.fma(x, y, words[-1]) if len(words) == self.words else x * y]
        return tuple(words)

    def divide(self, a: Number, b: Number) -> Number:
        """In one word or two. The remainder of a rounded quotient is exact in one fma."""
        quotient = a[0] / b[0]
        if self.words == 1:
            return (quotient,)
        rest = self.ops.fma(-quotient, b[0], a[0])
        rest = rest + a[1] if a[1:] else rest
        return quotient, (self.ops.fma(-quotient, b[1], rest) if b[1:] else rest) / b[0]

    def sqrt(self, a: Number) -> Number:
        """In one word or two, of a tidy number. What a rounded root leaves over is exact in one fma too."""
        root = self.ops.sqrt(a[0])
        if self.words == 1:
            return (root,)
        rest = self.ops.fma(-root, root, a[0])
        return root, self.ops.select(root == 0, 0.0, (rest + a[1] if a[1:] else rest) / (root + root))

    def polynomial(self, coefficients: dict[int, list[tuple[float, ...]]], x: Number) -> Number:
        """Each step of Horner's rule works in as many words as its coefficient has."""
        *lower, total = coefficients[self.words]
        for coefficient in reversed(lower):
            total = Multiword(self.ops, len(coefficient)).multiply(total, x, coefficient)
        return self.tidy(total)

    def remainder(self, x: Number, count: Real, step: Sequence[float]) -> Number:
        """r = x - count * step, to within 64 u**w (|r| + 8u |count|), for a step under 4 that has a word more.

        The leading words cancel, so the second ones join them on the first level."""
        if self.words == 1:
            return (self.ops.fma(count, -step[1], self.ops.fma(count, -step[0], x[0])),)
        products = [two_product(self.ops, count, -word) for word in step[: self.words + 1]]
        levels = [[products[k][1], products[k + 1][0]] for k in range(self.words)]
        return self.tidy(self.sum_levels([x[0], products[0][0], *x[1:], *levels[0]], *levels[1:]))

    def select(self, condition: Mask, a: Number, b: Number) -> Number:
        pairs = ((a[k] if a[k:] else 0.0, b[k] if b[k:] else 0.0) for k in range(max(len(a), len(b))))
        return tuple(self.ops.select(condition, *pair) for pair in pairs)

    def clamp(self, x: Number, low: Real = None, high: Real = None) -> Number:
        """NaN stays NaN."""
        x = x if low is None else self.select(x[0] < low, (low,), x)
        return x if high is None else self.select(x[0] > high, (high,), x)

    def flip_sign(self, x: Number, sign: Word) -> Number:
        return tuple(self.ops.from_bits(self.ops.bits_of(word) ^ sign) for word in x)

    def times_sign(self, x: Number, of: Real) -> Number:
        return self.flip_sign(x, self.ops.bits_of(of) & SIGN)


def horner(ops: KernelOps, coefficients: Sequence[float], x: Real) -> Real:
    """A polynomial in one word. It starts at power 0."""
    return reduce(lambda total, coefficient: ops.fma(total, x, coefficient), reversed(coefficients))


def scale(x: Number, factor: Real) -> Number:
    """Multiply by a power of two, or by its negative."""
    return tuple(word * factor for word in x)


def whole_word(ops: KernelOps, rounded: Real) -> Word:
    """The whole number in a sum with ROUNDER, in two's complement."""
    return ops.bits_of(rounded) - _ROUNDER_BITS


def whole_float(ops: KernelOps, word: Word) -> Real:
    """A number under 2**50 in size, from two's complement."""
    return ops.from_bits(word + _ROUNDER_BITS) - ROUNDER


def power_of_two(ops: KernelOps, exponent: Word) -> Real:
    """For an exponent from -1022 to 1023."""
    return ops.from_bits((exponent + 1023) << 52)
