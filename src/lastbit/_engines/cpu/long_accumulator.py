"""The fallback: a fixed-point accumulator wide enough for any sum of floats, or of products of two.

It counts in units of 2**-UNIT, in limbs of 32 bits. Each limb has an int64 to itself, so carries can wait.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..._arithmetic.casts import rounding
from ..._arithmetic.casts.rounding import EXPONENT_OFFSET, FormatConstants, Parts
from ..._arithmetic.formats import FLOATS, Format, storage_bits
from ..._arithmetic.summation.long_accumulator import round_limbs
from ..._arithmetic.summation.statistics import (
    INFINITY,
    NAN,
    NEGATIVE_INFINITY,
    NOT_FINITE,
    NOT_NEGATIVE_ZERO,
    UNIT,
    Exact,
    Statistic,
    Total,
)
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .elements import Source, load_codes
from .geometry import integers_at, locate
from .llvm_ops import U64, LlvmOps, traced
from .memory import address
from .numba_compat import int64, register_jitable, uint64

LIMBS = (UNIT + 2048 + 64) // 32 + 2
# A row's limbs are followed by its flags, and by how many of them, from the top and from the bottom, may be in use.
FLAGS, DEPTH, HEIGHT, CELLS = range(LIMBS, LIMBS + 4)
LANES = 8
_MASK = 0xFFFFFFFF
_BETWEEN_CARRIES = 1 << 26
_NEGATIVE, _INFINITE, _NAN = 1, 2, 4

Combine = Callable[[Value, Value], Value]


def reader(source: Source) -> Any:
    """A kernel function that reads the element at an address as a 64-bit significand, the position of its last bit
    among the limbs, and its class."""

    def field(pick: Callable[[LlvmOps, Parts], Value]) -> Any:
        def read(ops: LlvmOps, at: Value) -> Value:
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


@register_jitable
def limbs_reached(position: int) -> tuple[int, int]:
    """The DEPTH and HEIGHT that hold a term at this position, with room for a product's width, carries and a sign."""
    return LIMBS - (position >> 5), (position >> 5) + 7


@kernel
def summer(term: str, sources: tuple[Source, ...]) -> Callable[..., None]:
    """Sum the elements `start` to `stop` of the listed rows into `out`, which `new_cells` describes.

    `bins` starts as zeros. If `carried`, each limb but the last ends within 32 bits.
    """
    x_significand, x_position, x_kind = reader(sources[0])
    y_significand, y_position, y_kind = reader(sources[-1])
    plain, squared = term == "sum", term == "square"
    binned = plain and sources[0].format in _BINNED
    add_run = _binned_adder(sources[0] if binned else Source(_BINNED[0]))

    def run(
        x: int, y: int, table: int, rows: int, count: int, start: int, stop: int, out: int, bins: int, carried: int
    ) -> None:
        first_run = locate(table, True, start)
        for n in range(count):
            limbs = integers_at(out + 8 * (CELLS * LANES * (n // LANES) + n % LANES), CELLS * LANES)[::LANES]
            x_at, y_at, _, _, _ = locate(table, False, integers_at(rows, count)[n])
            flags = waiting = highest = 0
            i, lowest = start, 32 * LIMBS
            while i < stop:
                x_in, y_in, length, x_step, y_step = first_run if i == start else locate(table, True, i)
                length = min(length, stop - i, _BETWEEN_CARRIES)
                i += length
                a, b = x + x_at + x_in, y + y_at + y_in
                waiting += length
                if binned and length >= BINS and add_run(limbs, integers_at(bins, BINS), a, length, x_step):
                    flags |= NOT_NEGATIVE_ZERO
                    length = 0
                for _ in range(length):
                    u, position = x_significand(a), x_position(a)
                    if plain:
                        v = u
                        flags |= add_element(limbs, u, position, x_kind(a))
                    else:
                        b = a if squared else b
                        v, position = y_significand(b), position + y_position(b) - UNIT
                        flags |= _add_product(limbs, u, x_kind(a), v, y_kind(b), position)
                    if u != 0 and v != 0:
                        lowest, highest = min(lowest, position), max(highest, position)
                    a += x_step
                    b += y_step
                if waiting >= _BETWEEN_CARRIES or (i == stop and (carried or stop - start >= BINS)):
                    carry(limbs, 0, LIMBS - 1)
                    waiting, lowest, highest = 0, 0, 32 * (LIMBS - 7)
            limbs[FLAGS] = flags
            limbs[DEPTH], limbs[HEIGHT] = limbs_reached(lowest)[0], limbs_reached(highest)[1]

    return run


def new_cells(rows: int) -> np.ndarray:
    """Empty accumulators. Rows come in groups of LANES, whose cells are interleaved so that they round together."""
    return np.zeros((-(-rows // LANES), CELLS, LANES), np.int64)


def merge_cells(cells: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Add `other` to `cells`."""
    cells[:, :LIMBS] += other[:, :LIMBS]
    cells[:, FLAGS] |= other[:, FLAGS]
    cells[:, DEPTH:] = np.maximum(cells[:, DEPTH:], other[:, DEPTH:])
    return cells


def round_group(
    ops: LlvmOps,
    statistic: Statistic,
    target: Format,
    cells: Value,
    count: Value,
    after: Callable[[Value], Value] = lambda cell: cell & 0,
    across: Callable[[Value, Combine], Value] = lambda cell, combine: cell,
) -> Value:
    """The codes of one group's results. Each cell in use is read as `across(cell, how two combine)`, and `after` that
    is left in its place."""

    def take(number: Value | int, combine: Combine = operator.add) -> Value:
        cell = across(ops.load(cells + number * (8 * LANES), U64, LANES), combine)
        ops.store(cells + number * (8 * LANES), after(cell))
        return cell

    depth, height = (ops.fold(take(end, ops.maximum), ops.maximum) for end in (DEPTH, HEIGHT))
    code = round_limbs(ops, statistic, target, count, take(FLAGS, operator.or_), (LIMBS - depth, height), take)
    return ops.resize(code, storage_bits(target))


@kernel
def finisher(statistic: Statistic, target: Format) -> Callable[..., int]:
    """Round whole groups of rows, given the length of each row, and leave their cells empty."""

    @traced
    def write(ops: LlvmOps, cells: Value, rows: Value, lengths: Value, out: Value) -> None:
        def step(row: Value) -> None:
            count = ops.load(lengths + row * 8, U64, LANES, count=rows - row)
            code = round_group(ops, statistic, target, cells + row * (8 * CELLS), count)
            ops.store(out + row * (storage_bits(target) // 8), code, count=rows - row)

        ops.loop(0, rows, LANES, step)

    return lambda cells, rows, lengths, out: write(cells, rows, lengths, out)


def to_totals(cells: np.ndarray, rows: int) -> list[Total]:
    """Carried rows as Python integers."""
    cells = cells.transpose(0, 2, 1).reshape(-1, CELLS)[:rows]
    data, size = cells[:, :LIMBS].astype("<u4", order="C").data.cast("B"), 4 * LIMBS
    return [
        Total(0 if flags & NOT_FINITE else int.from_bytes(data[row * size :][:size], "little", signed=True), flags)
        for row, flags in enumerate(cells[:, FLAGS].tolist())
    ]


@kernel
def _rounder() -> Callable[..., None]:
    @traced
    def write(ops: LlvmOps, row: Value, records: Value, count: Value, out: Value) -> None:
        target = FormatConstants._make(ops.load(row + 8 * i, U64) for i in range(len(FormatConstants._fields)))

        def step(n: Value) -> None:
            negative, significand, exponent, infinite, nan = (
                ops.load(records + (n * 5 + i) * 8, U64) for i in range(5)
            )
            parts = Parts(negative != 0, significand, exponent, infinite != 0, nan != 0, 64)
            ops.store(out + n * 8, rounding.round_parts(ops, parts, target))

        ops.loop(0, count, 1, step)

    return lambda row, records, count, out: write(row, records, count, out)


@cache
def _target_row(dtype: np.dtype) -> np.ndarray:
    return np.array(rounding.format_constants(FLOATS[dtype.name], "nearest_even", False, 64), np.uint64)


def round_exact(numbers: Sequence[Exact], dtype: np.dtype) -> np.ndarray:
    """Exact numbers as an array of a float dtype."""
    records, codes = np.array(numbers, np.uint64), np.empty(len(numbers), np.uint64)
    _rounder()(address(_target_row(dtype)), address(records), len(numbers), address(codes))
    return codes.astype(f"u{dtype.itemsize}").view(dtype)
