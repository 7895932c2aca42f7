"""Exact reductions in a framework's integer operations, which no compiler can round, reorder wrongly or flush.

A first look at the terms finds the places that their bits cover. A loop then cuts those places into digits, and sums
one digit of every term at a time, in 64 bits. So the work follows the spread of the data, and the memory does not.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..._arithmetic.casts import rounding
from ..._arithmetic.casts.rounding import EXPONENT_OFFSET, Parts
from ..._arithmetic.formats import Format
from ..._arithmetic.summation.long_accumulator import carry_of
from ..._arithmetic.summation.statistics import Statistic
from ..._arithmetic.symbolic import Value
from .digits import Leading
from .reduction_ops import ReductionOps
from .terms import INFINITE, NAN, ZERO, Operand, Terms

# The most terms that a sum may have if its shape is decided only when it runs. With more, the result is NaN.
MOST_TERMS = (1 << 38) - 1


def takes_correction(correction: float) -> bool:
    """Whether a count less this is a short enough number to divide by."""
    return correction * 256 % 1 == 0 and abs(correction) <= MOST_TERMS


class Summand(NamedTuple):
    """One operand, or two to multiply, and how their terms fall into the results."""

    operands: Sequence[Operand]
    axes: Sequence[int]
    sum: Callable[[Value], Value]
    largest: Callable[[Value], Value]

    @classmethod
    def over_axes(cls, ops: ReductionOps, operands: Sequence[Operand], axes: Sequence[int]) -> "Summand":
        return cls(operands, axes, lambda x: ops.sum_limbs(x, axes), lambda x: ops.largest_size(x, axes))

    def terms(self, ops: ReductionOps, squared: bool, step: Value | None = None) -> Terms:
        factors = [Terms.of(ops, x, step) for x in self.operands]
        return factors[0].times(ops, factors[-1]) if squared or len(factors) == 2 else factors[0]


class _Survey(NamedTuple):
    """For each result, the largest `Terms.size` of either sign; and the places that all the terms cover."""

    positive: Value
    negative: Value
    place: Value
    span: Value


def _largest_of_all(ops: ReductionOps, x: Value) -> Value:
    return ops.largest_size(x, range(-len(x.raw.shape), 0))


def _survey(ops: ReductionOps, summands: Sequence[Summand], squared: bool, signed: bool) -> _Survey:
    positives, negatives, depths = [], [], []
    for summand in summands:
        terms = summand.terms(ops, squared)
        size = terms.size(ops)
        if signed and terms.negative is not None:
            negatives.append(summand.largest(ops.select(terms.negative, size, 0)))
            size = ops.select(terms.negative, 0, size)
        positives.append(summand.largest(size))
        depths.append(_largest_of_all(ops, ops.select(terms.word == 0, 0, NAN - terms.place)))
    positive, negative, depth = (
        reduce(ops.maximum, found or [positives[0] & 0]) for found in (positives, negatives, depths)
    )
    size, place = ops.maximum(positive, negative), NAN - depth
    # One place is spare: a compiler that works the input out twice may round it another way the second time.
    top = _largest_of_all(ops, ops.select(size < INFINITE, size, 0)) + 1
    return _Survey(positive, negative, place, ops.maximum(top, place) - place)


def _count(ops: ReductionOps, summands: Sequence[Summand]) -> tuple[Value, int | None]:
    """How many terms a result can have, and that number if it is known already."""
    shapes = [[(summand.operands[0].array, axis) for axis in summand.axes] for summand in summands]
    known = [[ops.known_length(*axis) for axis in shape] for shape in shapes]
    if all(None not in lengths for lengths in known):
        count = sum(math.prod(n for n in lengths if n is not None) for lengths in known)
        return ops.constant(count, 64), count
    counts = [reduce(operator.mul, (ops.length(*axis) for axis in shape), ops.constant(1, 64)) for shape in shapes]
    return reduce(operator.add, counts), None


class _Limbs(NamedTuple):
    """The limbs of the sums of some terms, from a place up."""

    ops: ReductionOps
    summands: Sequence[Summand]
    squared: bool
    place: Value
    span: Value
    width: int

    @property
    def length(self) -> Value:
        return self.ops.quotient(self.span + (self.width - 1), self.ops.constant(self.width, 32))

    def __call__(self, number: Value) -> Value:
        ops, place = self.ops, self.place + number * self.width
        sums = (x.sum(x.terms(ops, self.squared, number).digit(ops, place, self.width)) for x in self.summands)
        return reduce(operator.add, sums)

    def fold(self, step: Callable[..., list[Value]], state: Sequence[Value], carried_bits: int) -> list[Value]:
        """Take `step(number, limb, state)` for each limb, and then for limbs of zeros, which use up any carries."""
        length = self.length
        state = self.ops.loop(length, lambda number, *state: step(number, self(number), state), *state)
        for extra in range(math.ceil(carried_bits / self.width)):
            state = step(length + extra, 0, state)
        return state


def _spread(limbs: _Limbs, leading: Leading, count: Value, count_bits: int, zero: Value) -> list[Value]:
    """The leading digits of `count * sum(x * x) - sum(x)**2`, at twice the place of `limbs`."""
    ops, width = limbs.ops, limbs.width
    ones, half = (1 << width) - 1, 1 << (width - 1)
    length = math.ceil((limbs.summands[0].operands[0].span + 1) / width) + math.ceil((count_bits + 2) / width)
    numbers = ops.constant(np.arange(length).reshape(-1, *[1] * len(zero.raw.shape)), 32)

    def store(number: Value, limb: Value | int, state: Sequence[Value]) -> list[Value]:
        """Digits run from `-half`, so that a negative sum ends in zeros too."""
        total = state[0] + limb
        return [carry_of(total + half, width), ops.select(numbers == number, ops.resize(total, 32), state[1])]

    _, digits = limbs.fold(store, [ops.resize(zero, 64), zero & numbers], count_bits + 2)

    def digit(number: Value) -> Value:
        signed = ((ops.resize(ops.item(digits, ops.select(number < length, number, 0)), 64) & ones) ^ half) - half
        return ops.select(number < length, signed, 0)

    def subtract(number: Value, limb: Value | int, state: Sequence[Value]) -> list[Value]:
        total = state[0] + limb
        squared = reduce(operator.add, (digit(ops.constant(i, 32)) * digit(number - i) for i in range(length)))
        return [total >> width, *leading.add(number, (total & ones) * count - squared, state[1:])]

    squares = limbs._replace(squared=True, place=limbs.place * 2 - EXPONENT_OFFSET, span=limbs.span * 2)
    return squares.fold(subtract, [ops.resize(zero, 64), *leading.start(zero)], 2 * count_bits + 2)[1:]


def exact_statistic(
    ops: ReductionOps,
    statistic: Statistic,
    summands: Sequence[Summand],
    target: Format,
    correction: float = 0,
    spoiled: Value | None = None,
) -> Value:
    """The codes that `statistics.finish` would give, for a target of up to 32 bits; or NaN's, where `spoiled`."""
    moments, squared = statistic.term == "moments", statistic.term == "square"
    survey = _survey(ops, summands, squared, signed=not moments)
    zero, size = survey.positive & 0, ops.maximum(survey.positive, survey.negative)
    infinite, nan = size == INFINITE, (size == NAN) | ((survey.positive == INFINITE) & (survey.negative == INFINITE))
    nan = nan if spoiled is None else nan | spoiled

    count, most = _count(ops, summands)
    if most is None:
        nan, most = nan | (count > MOST_TERMS), MOST_TERMS
    if statistic.averaged and (chosen := summands[0].operands[0].chosen) is not None:
        count = summands[0].sum(ops.resize(chosen, 64))
    divisors, divisor_bits = [], []
    if statistic.averaged:
        nan = nan | (count == 0)
        divisors, divisor_bits = [ops.maximum(count, 1)], [most.bit_length()]
    taken, scale = float(correction).as_integer_ratio()
    if moments:
        nan = nan | infinite | (count * scale <= max(taken, 0))
        divisors.append(ops.maximum(count * scale - taken, 1))
        divisor_bits.append((most * scale + abs(taken)).bit_length())

    # A limb, a step of a division and a sum of products of digits must each fit in 64 bits.
    width = min(28 if moments else 32, 62 - most.bit_length(), 64 - max(divisor_bits, default=0))
    needed = (1 + statistic.rooted) * (target.mantissa_bits + 2) + 2 + sum(divisor_bits)
    leading = Leading(ops, width, 1 + math.ceil(needed / width))
    limbs, place = _Limbs(ops, summands, squared, survey.place, survey.span, width), survey.place
    if moments:
        state = _spread(limbs, leading, count, most.bit_length(), zero)
        place = place * 2 - EXPONENT_OFFSET + (scale.bit_length() - 1)
    else:
        state = limbs.fold(leading.add, leading.start(zero), most.bit_length() + 2)
    number = leading.value(state, place, divisors, statistic.rooted)

    minus = (survey.negative == INFINITE) | ((survey.negative == ZERO) & (survey.positive == 0))
    parts = Parts(minus | (number.negative & (size < INFINITE)), *number[1:], infinite, nan, 32)
    return rounding.round_parts(ops, parts, rounding.format_constants(target, "nearest_even", False, 32))
