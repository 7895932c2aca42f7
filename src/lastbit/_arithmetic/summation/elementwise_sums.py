"""Exact sums of whole arrays, element by element, that are rounded after every term. Gradients accumulate so.

An element's sum is `high + low`. `high` is its nearest value in the array's own format. `low` is the rest: a float32
for the 16-bit formats, and else a float64. It is zero if `high` is an infinity or NaN that came from a term.

A sum that does not fit in those two, or that overflows, *spills*: it moves to a column of limbs, and its `low` becomes
`SPILLED`, which is a NaN. `high` is still the sum's nearest value.

Each rule here reads and writes the same few elements of some operands, which an engine supplies as `Elements`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ..casts.sixteen_bits import round_float32, round_float64, widen_code
from ..formats import FLOAT32, FLOAT64, FLOATS, Format
from ..ops import KernelOps, Mask, Real, Word
from . import error_bounds, statistics
from .addends import Addend
from .certificate import certify, with_special_values
from .error_bounds import Ball, round_to_odd, two_sum
from .long_accumulator import round_limbs

SPILLED = -1
_INFINITY = float("inf")


class Float16(Protocol):
    """A processor's own conversions between float16 codes, in 32-bit words, and float32."""

    def widen(self, ops: KernelOps, code: Word) -> Real: ...

    def nearest(self, ops: KernelOps, x: Real) -> Word: ...


class Elements(Protocol):
    """Some elements of each operand. An operand that is absent reads as zeros, and ignores what is written."""

    divisor: Word
    float16: Float16 | None

    def load(self, operand: int, bits: int, row: Word = None) -> Word: ...

    def store(self, operand: int, bits: int, codes: Word, row: Word = None) -> None: ...

    def report(self, mask: Mask) -> None:
        """Tell the caller of these elements. A rule never reports one whose operands are all zeros."""


class _Sum(NamedTuple):
    """The new `high`, as a code; the new `low`; and whether the two hold the sum."""

    code: Word
    low: Real
    fits: Mask


class Job(NamedTuple):
    """All that shapes a kernel's code."""

    rule: str  # a key of RULES
    dtype: str
    option: bool = False
    narrowed: str | None = None  # a narrower dtype, for the results of float64 sums

    @property
    def format(self) -> Format:
        return FLOATS[self.dtype]

    @property
    def target(self) -> Format:
        """That of the results."""
        return FLOATS[self.narrowed or self.dtype]

    def run(self, ops: KernelOps, elements: Elements) -> None:
        RULES[self.rule](ops, self, elements)


OPERANDS = 6


def low_bits(format: Format) -> int:
    return 32 if format.bits == 16 else 64


def limbs_of(format: Format) -> range:
    """The limbs that a sum of under 2**31 terms can touch. A column holds a row of flags, and then these."""
    lowest = format._min_exponent - format.mantissa_bits
    beyond = format._max_exponent + 1
    return range((statistics.UNIT + lowest) // 32, (statistics.UNIT + beyond + 31) // 32 + 1)


def _load_high(ops: KernelOps, job: Job, elements: Elements, operand: int) -> tuple[Word, Real]:
    """Codes of at least 32 bits, and their values in the type of `low`."""
    code = ops.resize(elements.load(operand, job.format.bits), max(job.format.bits, 32))
    if job.dtype == "float16" and elements.float16:
        return code, elements.float16.widen(ops, code)
    value = ops.from_bits(widen_code(ops, job.dtype, code))
    return code, ops.to_float64(value) if job.format == FLOAT32 else value


def _load_low(ops: KernelOps, job: Job, elements: Elements, operand: int) -> Real:
    return ops.from_bits(elements.load(operand, low_bits(job.format)))


def _checked_sum(a: Real, b: Real) -> tuple[Real, Mask]:
    """The rounded sum, and whether it is exact. Taking away the larger term never rounds."""
    total = a + b
    return total, (total - a == b) & (total - b == a)


def _joined(high: Real, low: Real) -> tuple[Real, Mask]:
    """A sum in one float, and whether that is exact. Subtracting keeps a −0."""
    excess = 0 - low
    total = high - excess
    return total, high - total == excess


def _round(ops: KernelOps, job: Job, elements: Elements, x: Real) -> tuple[Word, Real]:
    """The code nearest a number of the type of `low`, and its value."""
    if job.format == FLOAT32:
        single = ops.to_float32(x)
        return ops.bits_of(single), ops.to_float64(single)
    if job.dtype == "float16" and elements.float16:
        code = elements.float16.nearest(ops, x)
        return code, elements.float16.widen(ops, code)
    return round_float32(ops, job.dtype, x)


def _add(ops: KernelOps, job: Job, elements: Elements) -> None:
    """Add a term, or with the option another such sum. A sum that must spill is reported, and left as it was.

    Operands: `high`, `low`, the new `low`, and the other's `high` and `low`.
    """
    format = job.format
    width = low_bits(job.format)
    old_code, high = _load_high(ops, job, elements, 0)
    term_code, term = _load_high(ops, job, elements, 3)
    old_low = _load_low(ops, job, elements, 1)
    other_low = _load_low(ops, job, elements, 4) if job.option else None

    def in_one_float() -> _Sum:
        own, fits = _joined(high, old_low)
        other, exact = _joined(term, other_low) if job.option else (term, fits)
        total, also = _checked_sum(own, other)
        code, value = _round(ops, job, elements, total)
        return _Sum(code, total - value, fits & exact & also & (ops.abs(value) < _INFINITY))

    def in_two_floats() -> _Sum:
        total, error = two_sum(high, term)
        rest, fits = _checked_sum(old_low, error)
        if job.option:
            rest, exact = _checked_sum(rest, other_low)
            fits = fits & exact
        nearest, low = two_sum(total, rest)
        nearest = ops.select(rest == 0, total, nearest)  # which keeps a −0
        if format == FLOAT64:
            return _Sum(ops.bits_of(nearest), low, fits & (ops.abs(low) < _INFINITY))
        code, value = _round(ops, job, elements, round_to_odd(ops, nearest, low, width))
        gap = nearest - value  # exact, and either zero or larger than `low`; after an overflow, infinite
        return _Sum(code, gap + low, fits & (gap + low - gap == low))

    def in_any_case() -> list[Word]:
        code, low, fits = usual if format == FLOAT64 else in_two_floats()
        unspilled = (old_low == old_low) & (other_low == other_low) if job.option else old_low == old_low
        special = unspilled & ~((ops.abs(high) < _INFINITY) & (ops.abs(term) < _INFINITY))
        total = high + term
        infinity = ops.select(ops.abs(high) == _INFINITY, old_code, term_code)
        special_code = ops.select(total != total, format._nan_code, infinity)
        elements.report(~(fits | special))
        return [
            ops.select(special, special_code, ops.select(fits, code, old_code)),
            ops.select(special, 0, ops.select(fits, low, old_low)),
        ]

    usual = in_two_floats() if format == FLOAT64 else in_one_float()
    code, low = ops.branch(ops.any(~usual.fits), in_any_case, lambda: [usual.code, usual.low])
    elements.store(0, format.bits, code)
    elements.store(2, width, ops.bits_of(low))


def quotient_to_odd(ops: KernelOps, total: Real, error: Real, divisor: Real) -> Real:
    """(total + error) / divisor, rounded to odd in float64, for a sum of narrower floats and a whole divisor.

    The first quotient is within a few steps and the second within one, so both remainders are exact.
    """
    inverse = 1 / divisor
    rough = total * inverse
    change = (ops.fma(-rough, divisor, total) + error) * inverse
    quotient = ops.select(change == 0, rough, rough + change)
    return round_to_odd(ops, quotient, ops.fma(-quotient, divisor, total) + error)


def narrow_code(ops: KernelOps, dtype: str, x: Real) -> Word:
    """The code of 32 or 16 bits nearest a float64 that is not NaN."""
    return ops.bits_of(ops.to_float32(x)) if dtype == "float32" else round_float64(ops, dtype, x)


def _divide(ops: KernelOps, job: Job, elements: Elements) -> None:
    """Round each sum over the divisor. Where that takes limbs, report it, and write `high` unless narrowing.

    Operands: `high`, `low`, and the result, which may be `high`.
    """
    old_code, high = _load_high(ops, job, elements, 0)
    low = _load_low(ops, job, elements, 1)
    divisor = ops.to_float64(elements.divisor)
    if job.format == FLOAT64:
        quotient = error_bounds.divide(ops, Ball(high, low, ops.abs(low) * 0), divisor)
        code, certain = certify(ops, quotient, job.target)
        if job.narrowed:
            zero = ops.resize((old_code >> 63) << (job.target.bits - 1), job.target.bits)
            old_code, _ = with_special_values(ops, zero, high, job.target)
    else:
        total, error = (ops.to_float64(part) for part in two_sum(high, low))
        code = narrow_code(ops, job.dtype, quotient_to_odd(ops, total, error, divisor))
        certain = ops.abs(error) < _INFINITY
    unchanged = ((high == 0) | ~(ops.abs(high) < _INFINITY)) & (low == low)
    elements.store(2, job.target.bits, ops.select(certain & ~unchanged, code, old_code))
    doubtful = ~(certain | unchanged)
    ops.branch(ops.any(doubtful), lambda: elements.report(doubtful), tuple)


def _settle(ops: KernelOps, job: Job, elements: Elements) -> None:
    """Add two sums to a column of limbs, unless they have spilled, and round it; with the option, over the divisor.

    Operands: `high` and `low` of one sum and of the other, the columns, and the result.
    """
    limbs = limbs_of(job.format)
    addends = []
    flags = elements.load(4, 64) | statistics.NOT_NEGATIVE_ZERO
    for operand in (0, 2):
        high = ops.to_float64(_load_high(ops, job, elements, operand)[1])
        low = ops.to_float64(_load_low(ops, job, elements, operand + 1))
        high, low = (ops.select(low == low, part, 0) for part in (high, low))
        kind = ops.select(high < 0, (flags & 0) + statistics.NEGATIVE_INFINITY, statistics.INFINITY)
        finite = ops.abs(high) < _INFINITY
        flags = flags | ops.select(finite, 0, ops.select(high != high, statistics.NAN, kind))
        addends += [Addend.of(ops, part, FLOAT64, False) for part in (ops.select(finite, high, 0), low)]
    elements.store(4, 64, flags)

    def limb(number: Word) -> Word:
        row = number - (limbs.start - 1)
        total = elements.load(4, 64, row)
        for addend in addends:
            total = total + addend.limb(ops, number)
        elements.store(4, 64, total, row)
        return total

    statistic = statistics.STATISTICS["mean" if job.option else "sum"]
    count = (flags & 0) + elements.divisor
    bounds = (limbs.start, limbs.stop)
    elements.store(5, job.target.bits, round_limbs(ops, statistic, job.target, count, flags, bounds, limb))


RULES: dict[str, Callable[[KernelOps, Job, Elements], None]] = {"add": _add, "divide": _divide, "settle": _settle}

CHECKSUM_STEP = 0x9E3779B97F4A7C15


def checksum_term(word: Word, key: Word) -> Word:
    """What a 64-bit word adds to the checksum that notices writes to `high`. Its key is its position times the step."""
    mixed = word ^ key
    for _ in range(2):  # one round would be linear in the position, so that two regular changes could cancel
        mixed = (mixed >> 32) * (mixed & 0xFFFFFFFF) + mixed
    return mixed
