"""The fallback: a fixed-point accumulator wide enough for any sum of floats, or of products of two.

It counts in units of 2**-UNIT, in limbs of 32 bits. Each limb has an int64 to itself, so carries can wait.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import int64, uint64
from numba.extending import register_jitable

from ..._arithmetic import rounding
from ..._arithmetic.formats import FLOATS, Format
from ..._arithmetic.rounding import EXPONENT_OFFSET, Parts, Target
from ..._arithmetic.statistics import (
    INFINITY,
    NAN,
    NEGATIVE_INFINITY,
    NOT_FINITE,
    NOT_NEGATIVE_ZERO,
    UNIT,
    Exact,
    Total,
)
from ..symbolic import Value
from .compiler import kernel
from .elements import Source, load_codes
from .geometry import integers_at, locate
from .memory import address
from .vectors import U64, Vectors, traced

LIMBS = (UNIT + 2048 + 64) // 32 + 2
# A row's limbs are followed by its flags.
CELLS = LIMBS + 1
_MASK = 0xFFFFFFFF
_BETWEEN_CARRIES = 1 << 26
_NEGATIVE, _INFINITE, _NAN = 1, 2, 4


def reader(source: Source) -> Any:
    """A kernel function that reads the element at an address as a 64-bit significand, the position of its last bit
    among the limbs, and its class."""

    def field(pick: Callable[[Vectors, Parts], Value]) -> Any:
        def read(ops: Vectors, at: Value) -> Value:
            code = ops.resize(load_codes(ops, source, at), 64)
            return pick(ops, rounding.decode(ops, code, source.format, 64, normalize=False))

        return traced(read)

    significand = field(lambda _, parts: parts.significand)
    position = field(
        lambda ops, parts: ops.maximum(parts.exponent, EXPONENT_OFFSET - 1022) + (UNIT - EXPONENT_OFFSET - 63)
    )
    kind = field(lambda ops, p: ops.resize(p.negative, 8) | ops.resize(p.infinite, 8) << 1 | ops.resize(p.nan, 8) << 2)
    return significand, position, kind


@register_jitable
def add_word(limbs: Any, word: int, position: int, negative: int) -> None:
    """Add or subtract an unsigned 64-bit word, held in an int64, times 2**position units."""
    index, shift, sign = position >> 5, position & 31, 1 - 2 * negative
    low, high = (word & _MASK) << shift, ((word >> 32) & _MASK) << shift
    limbs[index] += sign * (low & _MASK)
    limbs[index + 1] += sign * ((low >> 32) + (high & _MASK))
    limbs[index + 2] += sign * (high >> 32)


@register_jitable
def add_element(limbs: Any, significand: int, position: int, kind: int) -> int:
    """Add one element, and return the flags that it raises."""
    if kind >= _INFINITE:
        return NAN if kind & _NAN else NEGATIVE_INFINITY if kind & _NEGATIVE else INFINITY
    add_word(limbs, significand, position, kind)
    return NOT_NEGATIVE_ZERO * ((significand != 0) | (kind == 0))


@register_jitable
def _add_product(limbs: Any, a: int, a_kind: int, b: int, b_kind: int, position: int) -> int:
    negative, kinds = (a_kind ^ b_kind) & _NEGATIVE, a_kind | b_kind
    if kinds >= _INFINITE:
        return add_element(limbs, 0, 0, _NAN if a == 0 or b == 0 else kinds & ~_NEGATIVE | negative)
    a_low, a_high, b_low, b_high = a & _MASK, (a >> 32) & _MASK, b & _MASK, (b >> 32) & _MASK
    if a_low | b_low:
        add_word(limbs, a_low * b_low, position, negative)
        add_word(limbs, a_low * b_high, position + 32, negative)
        add_word(limbs, a_high * b_low, position + 32, negative)
    add_word(limbs, a_high * b_high, position + 64, negative)
    return NOT_NEGATIVE_ZERO * ((a != 0) & (b != 0) | (negative == 0))


@register_jitable
def carry(limbs: Any, first: int, last: int) -> None:
    """Bring each limb from `first` into 32 bits, leaving the sign in limb `last`."""
    excess = 0
    for index in range(first, last):
        total = limbs[index] + excess
        limbs[index] = total & _MASK
        excess = total >> 32
    limbs[last] += excess


def _binned_adder(source: Source) -> Any:
    """Long runs go faster through one bin for each sign and exponent, as in Neal's xsum (arXiv 1505.05571)."""
    format = source.format
    assert isinstance(format, Format)
    mantissa, exponents = format.mantissa_bits, 1 << format.exponent_bits
    base = UNIT - format.bias - mantissa
    code_at = traced(lambda ops, at: (ops.prefetch(at + 2048), load_codes(ops, source, at))[1])
    # What to take from a code to leave its significand.
    indices = np.arange(2 * exponents, dtype=np.uint64)
    heads = ((indices - (indices % exponents != 0)) << mantissa).view(np.int64)

    def add_run(limbs: Any, bins: Any, at: int, length: int, step: int) -> bool:
        """False if the run is all zeros, or holds an infinity or NaN: the general loop must then set its flags."""
        fields = 0  # bit 0: a finite bin was used; bit 1: a special one was
        for _ in range(length):
            code = code_at(at)
            at += step
            index = uint64(code) >> uint64(mantissa)
            total = bins[index] + (code - heads[index])
            if total < 0:
                field = int64(index) & (exponents - 1)
                add_word(limbs, total, base + max(field, 1), int64(index) >= exponents)
                fields |= 1 + (field == exponents - 1)
                total = 0
            bins[index] = total
        for place in range(2 * exponents):
            if bins[place]:
                field = place & (exponents - 1)
                add_word(limbs, bins[place], base + max(field, 1), place >= exponents)
                fields |= 1 + (field == exponents - 1)
                bins[place] = 0
        return fields == 1

    add_run.__name__ = add_run.__qualname__ = f"add_run_{format.name}_{source.swapped}"
    return register_jitable(add_run)


_BINNED = [FLOATS[name] for name in ("float64", "float32", "float16", "bfloat16")]
BINS = 4096


@kernel
def summer(term: str, sources: tuple[Source, ...]) -> Callable[..., None]:
    """Sum the elements `start` to `stop` of the listed rows. `out` and `bins` start as zeros."""
    x_significand, x_position, x_kind = reader(sources[0])
    y_significand, y_position, y_kind = reader(sources[-1])
    plain, squared = term == "sum", term == "square"
    binned = plain and sources[0].format in _BINNED
    add_run = _binned_adder(sources[0] if binned else Source(_BINNED[0]))

    def run(x: int, y: int, table: int, rows: int, count: int, start: int, stop: int, out: int, bins: int) -> None:
        for n in range(count):
            limbs = integers_at(out + 8 * CELLS * n, CELLS)
            x_at, y_at, _, _, _ = locate(table, False, integers_at(rows, count)[n])
            flags = waiting = 0
            i = start
            while i < stop:
                x_in, y_in, length, x_step, y_step = locate(table, True, i)
                length = min(length, stop - i, _BETWEEN_CARRIES)
                i += length
                a, b = x + x_at + x_in, y + y_at + y_in
                waiting += length
                if binned and length >= BINS and add_run(limbs, integers_at(bins, BINS), a, length, x_step):
                    flags |= NOT_NEGATIVE_ZERO
                    length = 0
                for _ in range(length):
                    if plain:
                        flags |= add_element(limbs, x_significand(a), x_position(a), x_kind(a))
                    else:
                        b = a if squared else b
                        position = x_position(a) + y_position(b) - UNIT
                        flags |= _add_product(limbs, x_significand(a), x_kind(a), y_significand(b), y_kind(b), position)
                    a += x_step
                    b += y_step
                if waiting >= _BETWEEN_CARRIES or i == stop:
                    carry(limbs, 0, LIMBS - 1)
                    waiting = 0
            limbs[LIMBS] = flags

    return run


def to_totals(cells: np.ndarray) -> list[Total]:
    """The kernel's rows as Python integers."""
    data, size = cells[:, :LIMBS].astype("<u4").data.cast("B"), 4 * LIMBS
    return [
        Total(0 if flags & NOT_FINITE else int.from_bytes(data[row * size :][:size], "little", signed=True), flags)
        for row, flags in enumerate(cells[:, LIMBS].tolist())
    ]


def round_fields(ops: Vectors, row: Value, fields: Sequence[Value]) -> Value:
    """The code of an `Exact`, for the target whose row is at this address."""
    negative, significand, exponent, infinite, nan = fields
    target = Target._make(ops.load(row + 8 * i, U64) for i in range(len(Target._fields)))
    return rounding.round_parts(ops, Parts(negative != 0, significand, exponent, infinite != 0, nan != 0, 64), target)


@kernel
def _rounder() -> Callable[..., None]:
    @traced
    def write(ops: Vectors, row: Value, records: Value, count: Value, out: Value) -> None:
        def step(n: Value) -> None:
            fields = [ops.load(records + (n * 5 + i) * 8, U64) for i in range(5)]
            ops.store(out + n * 8, round_fields(ops, row, fields))

        ops.loop(0, count, 1, step)

    return lambda row, records, count, out: write(row, records, count, out)


@cache
def row_of(dtype: np.dtype, mode: str = "nearest_even") -> np.ndarray:
    return np.array(rounding.target_row(FLOATS[dtype.name], mode, False, 64), np.uint64)


def rounded(numbers: Sequence[Exact], dtype: np.dtype, mode: str = "nearest_even") -> np.ndarray:
    """Exact numbers as an array of a float dtype."""
    records, codes = np.array(numbers, np.uint64), np.empty(len(numbers), np.uint64)
    _rounder()(address(row_of(dtype, mode)), address(records), len(numbers), address(codes))
    return codes.astype(f"u{dtype.itemsize}").view(dtype)
