"""Correctly rounded prefix sums.

A vector's lanes each follow a row, with a ball apiece, and certify every prefix. A long row is first cut into
segments, whose starting sums come from the reductions' fast pass, so that it too fills the lanes and the threads.
"""

from collections.abc import Callable

import numpy as np

from ..._arithmetic.formats import FLOAT32, FLOATS, Format, storage_bits
from ..._arithmetic.summation import error_bounds, scaling
from ..._arithmetic.summation.certificate import certify, certify_float32, certify_on_one_side, with_special_values
from ..._arithmetic.summation.compensated_sum import exact_depth
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.statistics import STATISTICS
from ..._arithmetic.symbolic import Value
from . import geometry, long_accumulator
from .compiler import kernel
from .elements import Source, load_codes, reals_of
from .fast_pass import FLAGS, PLANE, TILE, Workspace, load_ball, store_ball
from .geometry import Axis, integers_at, locate
from .llvm_ops import F64, U8, U64, LlvmOps, traced, word_type
from .long_accumulator import CELLS, DEPTH, HEIGHT, LIMBS, add_element, carry, limbs_reached, reader, round_group
from .memory import address, new_array
from .rows import Rows
from .threads import split, thread_count
from .tile import Tile

_LANES = long_accumulator.LANES
_LONG_ROW = 1 << 13


@kernel
def _scanner(source: Source, target: Format, adjacent: bool, scaled: bool) -> Callable[..., None]:
    """Write the prefixes of a tile of rows, going on from the balls in `work`, and flag rows with an uncertain one.

    `shifts` and `reliable` are as in a `Tile`.
    """
    # Rows that are adjacent in memory advance together, a few steps at a time.
    stretch = _LANES if adjacent else 1 << 62
    size, out_size = source.size, storage_bits(target) // 8
    quick = target == FLOAT32 and not source.wide

    def round_prefix(ops: LlvmOps, total: Ball, lost: Value, shift: Value | None, reliable: Value) -> list[Value]:
        exponent = None if shift is None else -shift

        def in_full() -> list[Value]:
            code, certain = certify(ops, total, target, exponent)

            def settle() -> list[Value]:
                other, sure = certify_on_one_side(ops, total, lost, target, exponent)
                settled, special = with_special_values(ops, ops.select(certain, code, other), total.high, target)
                return [settled, certain | sure | (special & (reliable != 0))]

            return ops.branch(ops.any(~certain), settle, lambda: [code, certain])

        if not quick:
            return in_full()
        code, certain = certify_float32(ops, total)
        return ops.branch(ops.any(~certain), in_full, lambda: [code, certain])

    @traced
    def scan(ops: LlvmOps, *arguments: Value) -> None:
        x, out, work, shifts, reliable, slot, rows, x_row, out_row, length, x_step, out_step = arguments
        # Other rows pass through two squares of codes, a step to a vector.
        inputs, outputs = ops.scratch(_LANES * _LANES * size), ops.scratch(_LANES * _LANES * out_size)

        def some_rows(start: Value, row: Value) -> None:
            count, stop = rows - row, ops.minimum(length, start + stretch)
            shift = ops.load(shifts + (slot + row) * 8, U64, _LANES) if scaled else None

            def some_steps(i: Value, *state: Value) -> list[Value]:
                here, there = x + row * x_row + i * x_step, out + row * out_row + i * out_step
                steps = ops.minimum(stop - i, _LANES)
                partial = (steps != _LANES) | (count < _LANES) | (x_step != size) | (out_step != out_size)

                def gather(k: Value) -> None:
                    codes = load_codes(ops, source, here + k * x_step, _LANES, stride=x_row, count=count)
                    ops.store(inputs + k * (_LANES * size), codes)

                def read_square() -> None:
                    for lane in range(_LANES):
                        ops.prefetch(here + x_row * lane + 256)
                    square = [load_codes(ops, source, here + x_row * lane, _LANES) for lane in range(_LANES)]
                    for k, codes in enumerate(ops.transpose(square)):
                        ops.store(inputs + k * _LANES * size, codes)

                def step(k: Value, doubt: Value, lost: Value, *ball: Value) -> list[Value]:
                    if adjacent:
                        codes = load_codes(ops, source, here + k * x_step, _LANES, count=count)
                    else:
                        codes = ops.load(inputs + k * (_LANES * size), word_type(8 * size), _LANES)
                    term = reals_of(ops, source.format, codes)
                    if scaled:
                        term = scaling.scale(ops, term, shift, scaling.LINEAR.floor)
                    if quick:
                        total = error_bounds.add_roughly(ops, Ball(*ball), term)
                    else:
                        total, error = error_bounds.add_and_report(ops, Ball(*ball), term)
                        lost = lost + error
                    code, certain = round_prefix(ops, total, lost, shift, reliable)
                    if adjacent:
                        ops.store(there + k * out_step, code, count=count)
                    else:
                        ops.store(outputs + k * (_LANES * out_size), code)
                    return [ops.select(certain, doubt, 1.0), lost, *total]

                def results(k: Value | int) -> Value:
                    return ops.load(outputs + k * (_LANES * out_size), word_type(8 * out_size), _LANES)

                def scatter(k: Value) -> None:
                    ops.store(there + k * out_step, results(k), out_row, count)

                def write_square() -> None:
                    for lane, codes in enumerate(ops.transpose([results(k) for k in range(_LANES)])):
                        ops.store(there + out_row * lane, codes)

                if not adjacent:
                    ops.branch(partial, lambda: ops.loop(0, steps, 1, gather), read_square)
                after = ops.loop(0, steps, 1, step, *state)
                if not adjacent:
                    ops.branch(partial, lambda: ops.loop(0, steps, 1, scatter), write_square)
                return after

            zero, losses = ops.constant(0, F64, _LANES), work + (3 * PLANE + slot + row) * 8
            lost = ops.select(start == 0, zero, ops.load(losses, F64, _LANES))
            doubt, lost, *ball = ops.loop(
                start, stop, _LANES, some_steps, zero, lost, *load_ball(ops, work, slot + row, _LANES)
            )
            ops.store(losses, lost, count=count)
            store_ball(ops, work, slot + row, Ball(*ball), count=count)
            flags = work + FLAGS + slot + row
            ops.store(flags, ops.load(flags, U8, _LANES) | ops.resize(doubt != 0, 8), count=count)

        ops.loop(0, length, stretch, lambda start: ops.loop(0, rows, _LANES, lambda row: some_rows(start, row)))

    def run(
        x: int, out: int, table: int, work: int, shifts: int, reliable: int, slot: int, first: int, rows: int
    ) -> None:
        _, _, length, x_step, out_step = locate(table, True, 0)
        done = 0
        while done < rows:
            x_at, out_at, count, x_row, out_row = locate(table, False, first + done)
            count, here, there = min(count, rows - done), x + x_at, out + out_at
            scan(here, there, work, shifts, reliable, slot + done, count, x_row, out_row, length, x_step, out_step)
            done += count

    return run


@kernel
def _starter() -> Callable[..., int]:
    """Replace the balls of `count` segments by the sums before each, and add one for the sum of all."""

    @traced
    def shift(ops: LlvmOps, work: Value, count: Value) -> None:
        def step(row: Value, *before: Value) -> Ball:
            own = load_ball(ops, work, row, 0)
            store_ball(ops, work, row, Ball(*before))
            return error_bounds.tidy(ops, error_bounds.merge(ops, Ball(*before), own))

        ops.loop(0, count + 1, 1, step, *(ops.constant(part, F64) for part in (-0.0, 0, 0)))

    return lambda work, count: shift(work, count)


@kernel
def _exact_scanner(source: Source, target: Format) -> Callable[..., None]:
    """Redo the flagged segments of the listed rows with the exact accumulator. Its lanes hold successive prefixes."""
    significand_at, position_at, kind_at = reader(source)

    @traced
    def write(ops: LlvmOps, cells: Value, out: Value, step: Value, count: Value, ended: Value) -> None:
        # Each lane holds one element, and the first all that came before too. So does the first lane afterwards.
        def after(total: Value) -> Value:
            last = ops.shuffle(total, [_LANES - 1] * _LANES)
            return ops.select(ops.iota(U64, _LANES) + ended == 0, last, 0)

        def running(cell: Value, combine: Callable[[Value, Value], Value]) -> Value:
            for gap in (1, 2, 4):
                cell = combine(cell, ops.shuffle(cell & 0, range(_LANES - gap, 2 * _LANES - gap), cell))
            return cell

        ops.store(out, round_group(ops, STATISTICS["sum"], target, cells, count, after, running), step, count)

    def run(x: int, out: int, table: int, rows: int, count: int, marks: int, span: int, cells: int) -> None:
        group = integers_at(cells, CELLS * _LANES)
        _, _, length, x_step, out_step = locate(table, True, 0)
        segments = (length + span - 1) // span
        for n in range(count):
            x_at, out_at, _, _, _ = locate(table, False, integers_at(rows, count)[n])
            for segment in range(segments):
                wanted, stop = integers_at(marks, segments)[segment], min(length, (segment + 1) * span)
                for start in range(segment * span, stop, _LANES):
                    steps = min(_LANES, stop - start)
                    for lane in range(steps):
                        at, limbs = x + x_at + (start + lane) * x_step, group[lane * wanted :: _LANES]
                        significand, position = significand_at(at), position_at(at)
                        limbs[long_accumulator.FLAGS] |= add_element(limbs, significand, position, kind_at(at))
                        if significand:
                            depth, height = limbs_reached(position)
                            limbs[DEPTH], limbs[HEIGHT] = max(limbs[DEPTH], depth), max(limbs[HEIGHT], height)
                    if wanted:
                        write(cells, out + out_at + start * out_step, out_step, steps, int(start + steps == length))
                if stop < length and group[HEIGHT * _LANES]:
                    carry(group[::_LANES], LIMBS - group[DEPTH * _LANES], group[HEIGHT * _LANES] - 1)

    return run


class _Scan:
    """The rows of `x` and `out`, which run along their last axis."""

    def __init__(self, x: np.ndarray, out: np.ndarray) -> None:
        self.rows = Rows([x], (-1,), _LANES)
        *kept, along = (Axis(*entry) for entry in zip(x.shape, x.strides, out.strides, strict=True))
        kept = geometry.merge_axes([kept[i] for i in self.rows.plan.order])
        self._table, self._formats = geometry.table(kept, [along]), (Source.of(x.dtype), FLOATS[out.dtype.name])
        self._where = address(x), address(out), address(self._table)
        self._adjacent = kept[-1][1:] == (x.itemsize, out.itemsize)

    def fast(self, tile: Tile, slot: int, first_row: int, rows: int) -> None:
        """Scan some rows, from the balls that start at a slot of the tile."""
        tile.work.uncertain[slot : slot + rows] = False
        shifts = 0 if tile.scales is None else address(tile.scales.shifts)
        run = _scanner(*self._formats, self._adjacent, shifts != 0)
        run(*self._where, tile.work.address, shifts, tile.reliable, slot, first_row, rows)

    def exact(self, rows: np.ndarray, marks: np.ndarray, span: int) -> None:
        """Redo the marked segments of the listed rows. The last segment is among them."""
        rows, marks, cells = rows.astype(np.int64), marks.astype(np.int64), long_accumulator.new_cells(1)
        _exact_scanner(*self._formats)(*self._where, address(rows), len(rows), address(marks), span, address(cells))


def _scan_rows(x: np.ndarray, out: np.ndarray) -> None:
    scan, length = _Scan(x, out), x.shape[-1]

    def attempt(tile: Tile) -> np.ndarray:
        high, low, radius = tile.work.planes[:3, : tile.count]
        high[:], low[:], radius[:] = -0.0, 0, 0 if tile.scales is None else tile.scales.error * length
        scan.fast(tile, 0, tile.first, tile.count)
        return tile.work.uncertain[: tile.count]

    def tiles(start: int, stop: int) -> None:
        with Workspace.take() as work:
            for first in range(start, stop, TILE):
                tile = Tile(scan.rows, "sum", first, min(TILE, stop - first), work)
                tile.scale_if_extreme()
                if (doubts := attempt(tile)).any() and tile.examine(doubts):
                    doubts = attempt(tile)
                if doubts.any():
                    scan.exact(first + np.flatnonzero(doubts), np.ones(-(-length // _LONG_ROW)), _LONG_ROW)

    split(tiles, x.size // length, thread_count(x.size))


class _Segments(Tile):
    """The segments of one row. They, and what is left after them, share one scale."""

    row: np.ndarray

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        return Rows([self.row], (-1,)).extremes(0, 1, self.threads)


def _scan_long_row(x: np.ndarray, out: np.ndarray) -> None:
    count, threads = min(max(x.size >> 17, 2) * _LANES, TILE // 2), thread_count(x.size)
    span = x.size // count // _LANES * _LANES
    if span % 256 == 0:  # which would put the lanes in the same sets of the cache
        span -= 2 * _LANES
    whole = count * span
    scan = _Scan(x[:whole].reshape(count, span), out[:whole].reshape(count, span))
    with Workspace.take() as work:
        tile = _Segments(scan.rows, "sum", 0, count, work, threads)
        tile.row = x
        tile.add_up_in_range(exact_depth(scan.rows.plan.wide))
        _starter()(work.address, count)
        if tile.scales is not None:
            work.planes[2, : count + 1] += tile.scales.error * x.size
        split(lambda start, stop: scan.fast(tile, start, start, stop - start), count, threads)
        work.uncertain[count] = False
        if whole < x.size:
            _Scan(x[whole:], out[whole:]).fast(tile, count, 0, 1)
        marks = work.uncertain[np.minimum(np.arange(-(-x.size // span)), count)]
        if marks.any():
            end = (np.flatnonzero(marks)[-1] + 1) * span
            _Scan(x[:end], out[:end]).exact(np.zeros(1), marks, span)


def prefix_sums(x: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
    """Each prefix along an axis, rounded once to a float dtype."""
    out = new_array(x.shape, dtype)
    if not x.size:
        return out
    rows, results = np.moveaxis(x, axis, -1), np.moveaxis(out, axis, -1)
    length = x.shape[axis]
    if length >= _LONG_ROW and x.size // length < 4 * thread_count(x.size):
        for index in np.ndindex(rows.shape[:-1]):
            _scan_long_row(rows[index], results[index])
    else:
        _scan_rows(rows, results)
    return out
