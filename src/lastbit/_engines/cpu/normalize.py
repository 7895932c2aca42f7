"""Each element divided by the exact sum of its row, and rounded so that the row sums to 1.

One kernel finds the nearest floats, and on which side of each its true quotient lies. Another adds them up, and if
they miss 1, moves the largest of those that erred the same way. A row that either leaves in doubt is done in Python.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..._arithmetic.formats import FLOATS, Format, storage_bits
from ..._arithmetic.summation.compensated_sum import exact_depth
from ..._arithmetic.summation.shares import ABOVE, BELOW, UNCERTAIN, UNDEFINED, Divisor, Units
from ..._arithmetic.summation.statistics import UNIT, ratio, to_units
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .elements import Source, load_reals
from .fast_pass import TILE, Workspace, load_ball
from .geometry import integers_at
from .llvm_ops import U8, U64, LlvmOps, traced, word_type
from .long_accumulator import round_exact
from .memory import address, new_array, words
from .numba_compat import register_jitable
from .partial_sums import total_rows
from .rows import Rows
from .threads import split, thread_count
from .tile import Tile
from .transpose import transposed_copy

_LANES = 8
# So many elements of a tile stay in the cache between the passes.
_CACHED = 1 << 15


@kernel
def _divider(source: Source, target: Format) -> Callable[..., int]:
    """Round the quotients of the elements `start` to `stop` of some rows. `work` has their sums, over 2**exponent."""
    out_size = storage_bits(target) // 8

    @traced
    def divide(ops: LlvmOps, *arguments: Value) -> None:
        x, out, sides, work, exponents, rows, length, start, stop = arguments

        def one_row(row: Value) -> None:
            divisor = Divisor(ops, load_ball(ops, work, row, 0), ops.load(exponents + row * 8, U64), target)

            def step(i: Value) -> None:
                at, count = row * length + i, stop - i
                value = load_reals(ops, source, x + at * source.size, _LANES, count=count)
                result, side = divisor.divide(value, source.wide)
                ops.store(out + at * out_size, ops.resize(result, 8 * out_size), count=count)
                ops.store(sides + at, ops.resize(side, 8), count=count)

            ops.loop(start, stop, _LANES, step)

        ops.loop(0, rows, 1, one_row)

    def run(
        x: int, out: int, sides: int, work: int, exponents: int, rows: int, length: int, start: int, stop: int
    ) -> int:
        return divide(x, out, sides, work, exponents, rows, length, start, stop)

    return run


@register_jitable
def _pivot(keys: Any, count: int, level: int) -> int:
    """The largest few are usually enough, so try those first. After them, any key halves the rest, on average."""
    if level >= 2:
        return keys[(level * 0x9E3779B1) % count]
    largest = 0
    for n in range(count):
        largest = max(largest, keys[n])
    return largest


@kernel
def _adjuster(source: Source, target: Format) -> Callable[..., int]:
    """Bring the sums of some rows to 1, flag in `doubts` those that it leaves, and count them.

    It counts in `Units`. `lost` elements have bits under a unit, so the true sum is more than the count, by less than
    that many. `scratch` has two words an element.
    """
    units, source_size, out_size = Units(target), source.size, storage_bits(target) // 8
    one, half_step, nan = units.one, units.half_step, target._nan_code
    word = word_type(8 * out_size)
    code_at = traced(lambda ops, at: ops.load(at, word))
    set_code = traced(lambda ops, at, code: ops.store(at, ops.resize(code, 8 * out_size)))
    side_at = traced(lambda ops, at: ops.load(at, U8))
    move_at = traced(lambda ops, at, side: units.move(ops, ops.resize(ops.load(at, word), 64), side))
    key_at = traced(lambda ops, at: ops.bits_of(load_reals(ops, source, at)))

    @traced
    def add_up(ops: LlvmOps, out: Value, sides: Value, length: Value, results: Value) -> None:
        def step(i: Value, total: Value, lost: Value, seen: Value) -> list[Value]:
            code = ops.resize(ops.load(out + i * out_size, word, _LANES, count=length - i), 64)
            whole, inexact = units.of_share(ops, ops.select(ops.iota(U64, _LANES) < length - i, code, 0))
            seen = seen | ops.load(sides + i, U8, _LANES, count=length - i)
            return [total + whole, lost + ops.resize(inexact, 64), seen]

        zero = ops.constant(0, U64, _LANES)
        total, lost, seen = ops.loop(0, length, _LANES, step, zero, zero, ops.resize(zero, 8))
        for i, x in enumerate([ops.fold(total, operator.add), ops.fold(lost, operator.add)]):
            ops.store(results + 8 * i, x)
        ops.store(results + 16, ops.resize(ops.fold(seen, operator.or_), 64))

    def run(x: int, out: int, sides: int, rows: int, length: int, scratch: int, doubts: int) -> int:
        results, left = integers_at(scratch, 3), 0
        keys, places = integers_at(scratch + 24, length), integers_at(scratch + 24 + 8 * length, length)
        for row in range(rows):
            codes, marks = out + row * length * out_size, sides + row * length
            add_up(codes, marks, length, scratch)
            excess, lost, seen = results[0] - one, results[1], results[2]
            side = ABOVE if excess < -(half_step // 2) else BELOW
            needed = -(half_step // 2) - excess if side == ABOVE else excess + lost - half_step
            if seen & UNDEFINED:
                for i in range(length):
                    set_code(codes + i * out_size, nan)
                continue
            if needed <= 0 and not seen & UNCERTAIN:
                continue
            # A weighted quickselect finds the last element to move: its key, and its place among equal ones.
            count, last, pivot, level = 0, -1, 0, 0
            for i in range(0 if seen & UNCERTAIN else length):
                keys[count], places[count] = key_at(x + (row * length + i) * source_size), i
                count += side_at(marks + i) == side
            while count and last < 0:
                pivot, larger = _pivot(keys, count, level), 0
                for n in range(count if level >= 2 else 0):
                    larger += move_at(codes + places[n] * out_size, side) * (keys[n] > pivot)
                downwards, kept = larger < needed, 0
                needed -= larger * downwards
                for n in range(count):
                    if keys[n] == pivot and downwards:
                        move = move_at(codes + places[n] * out_size, side)
                        if move >= needed:
                            last = places[n]
                            break
                        needed -= move
                    keys[kept], places[kept] = keys[n], places[n]
                    kept += keys[n] < pivot if downwards else keys[n] > pivot
                count, level = kept, level + 1
            if last < 0 or needed < lost:
                integers_at(doubts, rows)[left] = row
                left += 1
                continue
            for i in range(length):
                if key_at(x + (row * length + i) * source_size) + (i <= last) > pivot and side_at(marks + i) == side:
                    set_code(codes + i * out_size, code_at(codes + i * out_size) + 3 - 2 * side)
        return left

    return run


def _finish_exactly(x: np.ndarray, out: np.ndarray, sides: np.ndarray) -> None:
    """Do for one row, in Python's integers, what the kernels could not."""
    total, one = total_rows("sum", [x], (-1,))[0].units, 1 << UNIT
    for i in np.flatnonzero(sides == UNCERTAIN):
        units = to_units(float(x[i]))
        out[i] = round_exact([ratio(units, total)], out.dtype)[0]
        gap = units * one - to_units(float(out[i])) * total
        sides[i] = ABOVE if gap > 0 else BELOW if gap < 0 else 0
    excess, half_step = (
        total_rows("sum", [out], (-1,))[0].units - one,
        one >> (FLOATS[out.dtype.name].mantissa_bits + 1),
    )
    candidates, codes = np.flatnonzero(sides == (ABOVE if excess < 0 else BELOW)), words(out)
    for i in candidates[np.argsort(-x[candidates].astype(np.float64), kind="stable")]:
        if -(half_step // 2) <= excess <= half_step:
            return
        before = to_units(float(out[i]))
        codes[i] = int(codes[i]) + (1 if excess < 0 else -1)
        excess += to_units(float(out[i])) - before


@cache
def _kernels(source: np.dtype, target: np.dtype) -> tuple[Callable[..., int], Callable[..., int], int]:
    """The two kernels, and the depth of the pass that sums the rows."""
    formats = Source.of(source), FLOATS[target.name]
    return _divider(*formats), _adjuster(*formats), exact_depth(formats[0].wide)


def normalize(x: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
    """The result along an axis, counted from the end, of an array that is not empty. Integers must be under 2**53."""
    length, inner = x.shape[axis], math.prod(x.shape[axis:][1:])
    if inner == 1:
        return _normalize_rows(np.ascontiguousarray(x).reshape(-1, length), dtype).reshape(x.shape)
    out = _normalize_rows(transposed_copy(x.reshape(-1, length, inner)).reshape(-1, length), dtype)
    return transposed_copy(out.reshape(-1, inner, length)).reshape(x.shape)


def _normalize_rows(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    out, (height, length), threads = new_array(x.shape, dtype), x.shape, thread_count(x.size)
    rows, (divide, adjust, depth) = Rows([x], (-1,)), _kernels(x.dtype, dtype)
    by_rows, most = height >= threads, min(max(_CACHED // length, 1), TILE, height)

    def tiles(start: int, stop: int) -> None:
        sides, scratch = np.empty((most, length), np.uint8), np.empty(3 + 2 * length, np.int64)
        doubts, unscaled = np.empty(most, np.int64), np.zeros(most, np.int64)

        def one_tile(tile: Tile) -> None:
            tile.add_up_in_range(depth)
            exponents = unscaled if tile.scales is None else tile.scales.exponents(1)
            arrays = address(x[tile.first]), address(out[tile.first]), address(sides)
            fixed = *arrays, tile.work.address, address(exponents), tile.count, length
            split(lambda begin, end: divide(*fixed, begin, end), length, tile.threads)
            for row in doubts[: adjust(*arrays, tile.count, length, address(scratch), address(doubts))]:
                _finish_exactly(x[tile.first + row], out[tile.first + row], sides[row])

        with Workspace.take() as work:
            for first in range(start, stop, most):
                one_tile(Tile(rows, "sum", first, min(most, stop - first), work, 1 if by_rows else threads))

    split(tiles, height, threads if by_rows else 1)
    return out
