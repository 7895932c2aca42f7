"""Correctly rounded prefix sums.

A vector's lanes each follow a row, with a ball apiece, and certify every prefix. A long row is first cut into
segments, whose starting sums come from the reductions' fast pass, so that it too fills the lanes and the threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..._arithmetic import balls
from ..._arithmetic.balls import Ball
from ..._arithmetic.formats import FLOATS, Format, storage_bits
from ..._arithmetic.rounding import EXPONENT_OFFSET
from ..._arithmetic.statistics import INFINITY, NEGATIVE_INFINITY, NOT_FINITE, NOT_NEGATIVE_ZERO, UNIT
from ..symbolic import Value
from . import geometry
from .compiler import kernel
from .elements import Source, certify, load_reals
from .exact_pass import LIMBS, add_element, carry, reader, round_fields, row_of
from .fast_pass import FLAGS, TILE, Workspace, load_ball, store_ball
from .geometry import Axis, integers_at, locate
from .memory import address, new_array
from .rows import Rows
from .threads import split, thread_count
from .vectors import F64, U8, Vectors, traced

_LANES = 4
_LONG_ROW = 1 << 13


@kernel
def _scanner(source: Source, target: Format, adjacent: bool) -> Callable[..., None]:
    """Write the prefixes of a tile of rows, going on from the balls in `work`, and flag rows with an uncertain one."""
    # Rows that are adjacent in memory advance together, a few steps at a time.
    stretch = 8 if adjacent else 1 << 62

    @traced
    def scan(ops: Vectors, *arguments: Value) -> None:
        x, out, work, slot, rows, x_row, out_row, length, x_step, out_step = arguments
        x_stride, out_stride = (None, None) if adjacent else (x_row, out_row)

        def one_stretch(start: Value) -> None:
            def some_rows(row: Value) -> None:
                count = rows - row

                def step(i: Value, doubt: Value, *ball: Value) -> list[Value]:
                    term = load_reals(ops, source, x + row * x_row + i * x_step, _LANES, stride=x_stride, count=count)
                    total = balls.add(ops, Ball(*ball), term)
                    code, certain = certify(ops, total, target)
                    ops.store(out + row * out_row + i * out_step, code, out_stride, count)
                    return [ops.select(certain, doubt, 1.0), *total]

                state = ops.constant(0, F64, _LANES), *load_ball(ops, work, slot + row, _LANES)
                doubt, *ball = ops.loop(start, ops.minimum(length, start + stretch), 1, step, *state)
                store_ball(ops, work, slot + row, Ball(*ball), count=count)
                flags = work + FLAGS + slot + row
                ops.store(flags, ops.load(flags, U8, _LANES) | ops.resize(doubt != 0, 8), count=count)

            ops.loop(0, rows, _LANES, some_rows)

        ops.loop(0, length, stretch, one_stretch)

    def run(x: int, out: int, table: int, work: int, slot: int, first_row: int, rows: int) -> None:
        _, _, length, x_step, out_step = locate(table, True, 0)
        done = 0
        while done < rows:
            x_at, out_at, count, x_row, out_row = locate(table, False, first_row + done)
            count = min(count, rows - done)
            scan(x + x_at, out + out_at, work, slot + done, count, x_row, out_row, length, x_step, out_step)
            done += count

    return run


@kernel
def _starter() -> Callable[..., int]:
    """Replace the balls of `count` segments by the sums before each, and add one for the sum of all."""

    @traced
    def shift(ops: Vectors, work: Value, count: Value) -> None:
        def step(row: Value, *before: Value) -> Ball:
            own = load_ball(ops, work, row, 0)
            store_ball(ops, work, row, Ball(*before))
            return balls.tidy(ops, balls.merge(ops, Ball(*before), own))

        ops.loop(0, count + 1, 1, step, *(ops.constant(part, F64) for part in (-0.0, 0, 0)))

    return lambda work, count: shift(work, count)


@register_jitable
def _leading(limbs: Any, first: int, last: int) -> tuple[int, int, int]:
    """The sign of the accumulator, whose limbs in use are `first` to `last`, then its leading 64 bits rounded to odd,
    and their exponent."""
    carry(limbs, first, last)
    negative = int(limbs[last] < 0)
    while first < last and limbs[first] == 0:
        first += 1
    # A negative number's magnitude is its complement, plus one in the lowest limb that is not zero.
    fill = 0xFFFFFFFF * negative
    while last > first and (limbs[last] & 0xFFFFFFFF) == fill:
        last -= 1
    significand = length = filled = sticky = 0
    for index in range(last, max(first, last - 2) - 1, -1):
        limb = ((limbs[index] & 0xFFFFFFFF) ^ fill) + (negative if index == first else 0)
        if index == last:
            significand = limb
            while limb >> length:
                length += 1
            filled = length
        else:
            room = min(32, 64 - filled)
            significand = significand << room | limb >> (32 - room)
            sticky |= limb & ((1 << (32 - room)) - 1)
            filled += room
    if length == 0:
        return 0, 0, 0
    significand = significand << (64 - filled) | (sticky != 0 or first < last - 2)
    return negative, significand, EXPONENT_OFFSET - UNIT + 32 * last + length - 1


@kernel
def _exact_scanner(source: Source, stored_bits: int) -> Callable[..., None]:
    """Redo the flagged segments of the listed rows with the exact accumulator."""
    significand_at, position_at, kind_at = reader(source)
    write = traced(lambda ops, at, row, *fields: ops.store(at, ops.resize(round_fields(ops, row, fields), stored_bits)))

    def run(x: int, out: int, table: int, rows: int, count: int, row: int, marks: int, span: int, cells: int) -> None:
        limbs = integers_at(cells, LIMBS)
        _, _, length, x_step, out_step = locate(table, True, 0)
        segments = (length + span - 1) // span
        for n in range(count):
            x_at, out_at, _, _, _ = locate(table, False, integers_at(rows, count)[n])
            first, last, flags = LIMBS - 1, 0, 0
            for segment in range(segments):
                wanted = integers_at(marks, segments)[segment]
                for i in range(segment * span, min(length, (segment + 1) * span)):
                    at = x + x_at + i * x_step
                    position = position_at(at)
                    if significand_at(at):
                        first, last = min(first, position >> 5), max(last, (position >> 5) + 4)
                    flags |= add_element(limbs, significand_at(at), position, kind_at(at))
                    if wanted:
                        special = flags & NOT_FINITE
                        negative, significand, exponent = int(not flags & NOT_NEGATIVE_ZERO), 0, 0
                        if special:
                            negative = int(special == NEGATIVE_INFINITY)
                        elif last:
                            negative, significand, exponent = _leading(limbs, first, last)
                        nan = special != 0 and special != INFINITY and special != NEGATIVE_INFINITY
                        write(out + out_at + i * out_step, row, negative, significand, exponent, special, nan)
                if last:
                    carry(limbs, first, last)
            for index in range(first, last + 1):
                limbs[index] = 0

    return run


class _Scan:
    """The rows of `x` and `out`, which run along their last axis."""

    def __init__(self, x: np.ndarray, out: np.ndarray) -> None:
        *kept, along = (Axis(*entry) for entry in zip(x.shape, x.strides, out.strides, strict=True))
        kept = geometry.merged([kept[i] for i in geometry.inner_last(kept, _LANES)])
        self._table, self._dtype, self._source = geometry.table(kept, [along]), out.dtype, Source.of(x.dtype)
        self._where = address(x), address(out), address(self._table)
        self._fast = _scanner(self._source, FLOATS[out.dtype.name], kept[-1][1:] == (x.itemsize, out.itemsize))

    def fast(self, work: Workspace, slot: int, first_row: int, rows: int) -> None:
        work.uncertain[slot : slot + rows] = False
        self._fast(*self._where, work.address, slot, first_row, rows)

    def exact(self, rows: np.ndarray, marks: np.ndarray, span: int) -> None:
        run = _exact_scanner(self._source, storage_bits(FLOATS[self._dtype.name]))
        rows, marks, cells = rows.astype(np.int64), marks.astype(np.int64), np.zeros(LIMBS, np.int64)
        run(*self._where, address(rows), len(rows), address(row_of(self._dtype)), address(marks), span, address(cells))


def _scan_rows(x: np.ndarray, out: np.ndarray) -> None:
    scan, length = _Scan(x, out), x.shape[-1]

    def tiles(start: int, stop: int) -> None:
        with Workspace.take() as work:
            for first in range(start, stop, TILE):
                count = min(TILE, stop - first)
                work.planes[:3, :count] = [[-0.0], [0.0], [0.0]]
                scan.fast(work, 0, first, count)
                if (doubtful := np.flatnonzero(work.uncertain[:count])).size:
                    scan.exact(first + doubtful, np.ones(-(-length // _LONG_ROW)), _LONG_ROW)

    split(tiles, x.size // length, thread_count(x.size))


def _scan_long_row(x: np.ndarray, out: np.ndarray) -> None:
    # A span that is no power of two keeps the lanes in different cache sets.
    span = min(x.size // 16, max(1 << 14, x.size // (TILE // 2))) // 128 * 128 + 80
    count, threads = x.size // span, thread_count(x.size)
    whole = count * span
    segments = x[:whole].reshape(count, span)
    with Workspace.take() as work:
        rows = Rows([segments], (-1,))
        rows.fast("sum", 1 + rows.plan.sources[0].wide, 0, count, work, threads)
        _starter()(work.address, count)
        scan = _Scan(segments, out[:whole].reshape(count, span))
        split(lambda start, stop: scan.fast(work, start, start, stop - start), count, threads)
        work.uncertain[count] = False
        if whole < x.size:
            _Scan(x[whole:], out[whole:]).fast(work, count, 0, 1)
        if (marks := work.uncertain[: count + 1]).any():
            end = (np.flatnonzero(marks)[-1] + 1) * span
            _Scan(x[:end], out[:end]).exact(np.zeros(1), marks, span)


def prefix_sums(x: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
    """Each prefix along an axis, rounded once to a float dtype."""
    out = new_array(x.shape, dtype)
    if not x.size:
        return out
    rows, results = np.moveaxis(x, axis, -1), np.moveaxis(out, axis, -1)
    length = x.shape[axis]
    if length >= _LONG_ROW and x.size // length < _LANES * thread_count(x.size):
        for index in np.ndindex(rows.shape[:-1]):
            _scan_long_row(rows[index], results[index])
    else:
        _scan_rows(rows, results)
    return out
