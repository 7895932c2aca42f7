"""softmax, log_softmax and logsumexp.

All three follow from a row's largest element, `top`, and from T, the sum of e**(x - top) over all its elements but one
of the largest. They are e**(x - top) / (1 + T), x - top - log1p(T) and top + log1p(T). Leaving the 1 out of T keeps its
relative accuracy when one element dominates, and so that of the logarithm. Only logsumexp can cancel.
"""

from collections.abc import Callable, Sequence
from math import inf, nan
from sys import float_info
from typing import Any, Protocol

from ..formats import Format
from ..ops import KernelOps, Mask, Real, Word
from ..summation.error_bounds import U, two_sum
from .estimates import ERRORS, Estimate, round_between
from .exponentials import LIMITS, exp_in_range, expm1_in_range
from .logarithms import log1p_in_range
from .multiword import Multiword, Number, power_of_two, scale

LONGEST_FAST = 1 << 26
"""In rows no longer than this, the first pass's sum errs by under u."""

# The later passes hold T and its logarithm times 2**_LIFT, so that no word of a subnormal result underflows.
_LIFT = 600
_UP, _DOWN = 2.0**_LIFT, 2.0**-_LIFT


class Rows(Protocol):
    """Some rows that an engine reads together, a tile of float64 values at a time. Tiles are padded with −∞."""

    def full(self, number: float) -> Real:
        """A tile of one number."""

    def scan(self, step: Callable[..., Sequence[Real]], *state: Real) -> Sequence[Real]:
        """Do `state = step(tile, *state)` for each tile."""

    def fold(self, combine: Callable[[Number, Number], Number], state: Number) -> Number:
        """Combine, in pairs, the lanes of a state that belong to one row."""


def largest(ops: KernelOps, rows: Rows) -> Real:
    """Of the elements that are not NaN."""

    def larger(a: Number, b: Number) -> Number:
        return (ops.select(a[0] > b[0], a[0], b[0]),)

    return rows.fold(larger, tuple(rows.scan(lambda x, top: larger((x,), (top,)), rows.full(-inf))))[0]


def merge_totals(wide: Multiword, a: Number, b: Number) -> Number:
    """A total is the count of a row's largest elements, and then the words of the sum of the others' terms."""
    return a[0] + b[0], *wide.add(a[1:], b[1:])


def _total(wide: Multiword, rows: Rows, top: Real, term: Callable[[Real], Number]) -> Number:
    """NaN counts among the others, and so reaches every result of its row."""
    ops = wide.ops

    def step(x: Real, count: Real, *others: Real) -> Number:
        is_top = x >= top
        words = wide.select(~is_top & (x != -inf), term(x), ())
        # One word for each element leaves the sum's second word so small that it needs no tidying.
        added = wide.sum_levels([others[0], *words], others[1:]) if len(words) == 1 else wide.add(others, words)
        return ops.select(is_top, count + 1, count), *added

    state = rows.scan(step, *[rows.full(0.0)] * (1 + wide.words))
    return rows.fold(lambda a, b: merge_totals(wide, a, b), tuple(state))


def _finite(wide: Multiword, top: Real) -> Real:
    return wide.clamp((top,), -float_info.max, float_info.max)[0]


class FastPass:
    """The pass in one word, for rows in one of `FAST_FORMATS`.

    x - top may be inexact, so a top of moderate size is not subtracted: e**x is far inside float64's range. Beside a
    larger one, the differences that matter are exact. An element 200 or more below the top changes no result, and
    counts as just that far below.

    Each power errs by 3u, and a sum of them by 5u. So the softmax and the ends of its interval are within 13u. T is
    within 11u, its log1p within 20u, and the ends of log_softmax within 24u.
    """

    def __init__(self, ops: KernelOps, target: Format, top: Real) -> None:
        self._ops, self._target, self._top, self._wide = ops, target, top, Multiword(ops, 1)
        top = _finite(self._wide, top)
        self._shift = ops.select(ops.abs(top) > 256, top, 0.0)
        self._shifted_top = top - self._shift
        self._floor = self._shifted_top - 200

    def _exp(self, x: Number) -> Real:
        (value,), exponent = exp_in_range(self._wide, x)
        return value * power_of_two(self._ops, exponent)

    def term(self, x: Real) -> Real:
        return self._exp(self._wide.clamp((x - self._shift,), self._floor))

    def total(self, rows: Rows, term: Callable[[Real], Real]) -> Number:
        """`term` is `self.term`, which an engine may wrap to keep its results."""
        return _total(Multiword(self._ops, 2), rows, self._top, lambda x: (term(x),))

    def _log1p(self, total: Number) -> Real:
        count, high, low = total
        others = (high + low) / self._exp((self._shifted_top,)) + (count - 1)
        return self._ops.select(others >= 0, log1p_in_range(self._wide, (others,))[0], nan)

    def softmax(self, total: Number) -> Callable[[Real], tuple[Word, Mask]]:
        """What gives an element's code, and whether that is in doubt, from its term."""
        ops, (count, high, low) = self._ops, total
        factor = ops.select(
            ops.abs(self._top) < inf, 1 / ops.fma(count, self._exp((self._shifted_top,)), high + low), nan
        )
        inner, outer = factor * (1 - 16 * U), factor * (1 + 16 * U)
        return lambda term: round_between(ops, self._target, term * inner, term * outer)

    def log_softmax(self, total: Number) -> Callable[[Real], tuple[Word, Mask]]:
        """What gives an element's code, and whether that is in doubt, from the element.

        The difference from the top is often a tie, and the logarithm too small to show beside it. But the result
        lies beyond the difference, so it rounds as the next odd float64 would. An inexact difference is near no tie."""
        ops = self._ops
        logarithm = ops.select(ops.abs(self._top) < inf, self._log1p(total), nan)

        def element(x: Real) -> tuple[Word, Mask]:
            difference = x - self._top
            value, beyond = difference - logarithm, ops.from_bits(ops.bits_of(difference) | 1)
            inner = value * (1 - 32 * U)
            return round_between(ops, self._target, ops.select(beyond < inner, beyond, inner), value * (1 + 32 * U))

        return element

    def logsumexp(self, total: Number) -> tuple[Word, Mask]:
        ops, logarithm = self._ops, self._log1p(total)
        finite = ops.abs(self._top) < inf
        value = self._top + ops.select(finite, logarithm, total[1] * 0)
        size = ops.abs(value)
        reach = ops.select(finite, ops.fma(logarithm, 32 * U, size * (4 * U)), 0.0)
        outward = ops.select(value < 0, -reach, reach)
        code, doubt = round_between(ops, self._target, value - outward, value + outward)
        return code, doubt | (reach > size)


# The passes in two and three words


def _power(wide: Multiword, x: Real, top: Real) -> tuple[Number, Word]:
    return exp_in_range(wide, wide.clamp(two_sum(x, -_finite(wide, top)), -LIMITS[wide.words], 0.0))


def total(wide: Multiword, rows: Rows, top: Real) -> Number:
    """A term under e**-900 counts as that. If this shows in T, then T is under 2**-1100, and shows in no result."""

    def term(x: Real) -> Number:
        value, exponent = _power(wide, x, top)
        return scale(value, power_of_two(wide.ops, exponent + _LIFT))

    return _total(wide, rows, top, term)


def _others(wide: Multiword, total: Number) -> Number:
    """T, lifted."""
    return wide.add(((total[0] - 1) * _UP,), total[1:])


def _log1p(wide: Multiword, lifted: Number) -> Number:
    """The lifted log1p of a lifted number, which is its own if it is under 2**-300. So is that of NaN."""
    large = wide.ops.abs(lifted[0]) > 2.0**300
    logarithm = log1p_in_range(wide, scale(wide.select(large, lifted, ()), _DOWN))
    return wide.select(large, scale(logarithm, _UP), lifted)


def _error(length: Real) -> Real:
    """Each addition of a term may err by 4 u**2 of the sum."""
    return length * (4 * U * U) + ERRORS[2]


def _add_lifted(wide: Multiword, x: Number, lifted: Number, error: Real) -> Estimate:
    """x plus a lifted number with this relative error. An infinite x is the result, unless the other is NaN."""
    ops = wide.ops
    small = ops.abs(x[0]) < 2.0**300
    other = wide.select(small, lifted, scale(lifted, _DOWN))
    high, low = wide.add(wide.select(small, scale(x, _UP), x), other)
    high = ops.select((ops.abs(x[0]) == inf) & (other[0] == other[0]), x[0], high)
    return Estimate((high, low), 4 * U * U, 0 - ops.resize(small, 64) * _LIFT, ops.abs(other[0]) * error)


def _unless_infinite(wide: Multiword, top: Real, value: Number) -> Number:
    return wide.select(wide.ops.abs(top) < inf, value, (nan,))


def softmax_row(wide: Multiword, top: Real, *total: Real) -> Number:
    divisor = wide.add((1.0,), scale(_others(wide, total), _DOWN))
    return _unless_infinite(wide, top, wide.divide((1.0,), divisor))


def softmax_element(wide: Multiword, x: Real, top: Real, length: Real, *factor: Real) -> Estimate:
    value, exponent = _power(wide, x, top)
    return Estimate(wide.multiply(wide.tidy(value), factor), _error(length) * 2, exponent)


def log_softmax_row(wide: Multiword, top: Real, *total: Real) -> Number:
    return _unless_infinite(wide, top, _log1p(wide, _others(wide, total)))


def log_softmax_element(wide: Multiword, x: Real, top: Real, length: Real, *logarithm: Real) -> Estimate:
    """A difference whose second word is zero or a power of two is a tie, or is over 2**-56 of itself from any. Beside
    it, a logarithm too small to show may as well be 2**-80 of it, which shows."""
    ops, difference = wide.ops, two_sum(x, -top)
    least = difference[0] * -(2.0 ** (_LIFT - 80))
    hidden = (logarithm[0] < least) & (least < 2.0**900) & (ops.bits_of(difference[1]) << 12 == 0)
    return _add_lifted(wide, difference, scale(wide.select(hidden, (least,), logarithm), -1.0), _error(length))


def logsumexp_row(wide: Multiword, top: Real, length: Real, *total: Real) -> Estimate:
    # An infinite top leaves only NaN to matter.
    lifted = wide.select(wide.ops.abs(top) < inf, _others(wide, total), (total[1] * 0,))
    return _add_lifted(wide, (top,), _log1p(wide, lifted), _error(length))


def logsumexp_near_zero(wide: Multiword, top: Real, length: Real, *total: Real) -> Estimate:
    """From a total in three words, for a result that cancels, as that of log-probabilities does.

    With E = e**top - 1, the result is log1p(E + T + E T). A result that is not near zero stays in doubt."""
    ops, triple = wide.ops, Multiword(wide.ops, 3)
    inside = (top > -60) & (top <= 0)
    growth, _ = expm1_in_range(triple, triple.select(inside & (top < -(2.0**-300)), (top,), ()))
    lifted = triple.select(top < -(2.0**-300), scale(growth, _UP), (top * _UP,))
    others = _others(triple, total)
    excess = triple.tidy(triple.multiply(growth, others, triple.add(lifted, others)))
    near = inside & (ops.abs(excess[0]) < _UP / 2)
    slack = (others[0] - lifted[0]) * (length * (64 * U**3) + 2.0**-140)
    value = wide.select(near, _log1p(wide, wide.select(near, excess[:2], ())), ())
    return Estimate(value, ERRORS[2], (ops.bits_of(top) & 0) - _LIFT, ops.select(near, slack, _UP))


# Telling which side of a tie a result lies on, for formats of 32 bits or fewer
#
# What two words leave in doubt is so near a tie that the float64 nearest its estimate is that tie, t. To compare the
# result with t takes no quotient and no logarithm, so it can be done in three words. These rules take such an estimate,
# and a total in three words. They give a stand-in that lies just beside t, or that is still in doubt.


def _beside(ops: KernelOps, tie: Real, exponent: Word, above: Mask, certain: Mask) -> Estimate:
    step = ops.abs(tie) * 2.0**-60
    return Estimate((tie, ops.select(above, step, -step)), 0.0, exponent, ops.select(certain, 0.0, step * 4))


def _is_clear(ops: KernelOps, excess: Real, size: Real, length: Real) -> Mask:
    """Of a difference between two numbers of about this size. Each addition of a term may err by 64 u**3 of the sum.
    The powers and the few other steps err by under 2**17 u**3 in all (exponentials.py)."""
    return ops.abs(excess) > size * (length * (64 * U**3) + 2.0**-140)


def softmax_at_tie(ops: KernelOps, near: Estimate, x: Real, top: Real, length: Real, *total: Real) -> Estimate:
    """The result is above t if e**(x - top) is above t (1 + T).

    With k largest elements, the result for each is 1/k, or under it by any amount however small. That is a tie only if
    it is half the least subnormal, which rounds down too.
    """
    triple = Multiword(ops, 3)
    tie = near.value[0] + near.value[1]
    power, exponent = _power(triple, x, top)
    divisor = triple.add((1.0,), scale(_others(triple, total), _DOWN))
    excess = triple.tidy(triple.multiply((-tie,), divisor, triple.tidy(power)))[0]
    at_most = (x == top) & (ops.fma(tie, total[0], -1.0) == 0)
    return _beside(ops, tie, exponent, (excess > 0) & ~at_most, at_most | _is_clear(ops, excess, power[0], length))


def log_softmax_at_tie(ops: KernelOps, near: Estimate, x: Real, top: Real, length: Real, *total: Real) -> Estimate:
    """The result is above t if e**(x - top - t) - 1 is above T. Three words hold that exponent exactly."""
    triple = Multiword(ops, 3)
    tie = near.value[0] + near.value[1]
    gap = triple.add(two_sum(x, -top), (-tie * power_of_two(ops, near.exponent),))
    # The logarithm is smaller than this limit, so a gap beyond it is on the same side.
    growth, _ = expm1_in_range(triple, triple.clamp(gap, -60.0, 60.0))
    others = _others(triple, total)
    excess = triple.add(scale(growth, _UP), scale(others, -1.0))[0]
    return _beside(ops, tie, near.exponent, excess > 0, _is_clear(ops, excess, others[0], length))


AT_TIE = {"softmax": softmax_at_tie, "log_softmax": log_softmax_at_tie}

RULES: dict[str, Callable[..., Any]] = {
    rule.__name__: rule
    for rule in (softmax_row, softmax_element, log_softmax_row, log_softmax_element, logsumexp_row, logsumexp_near_zero)
}
"""The rules in two words, by name. Those that give no estimate give what the rule of an element needs of its row."""
