"""Correctly rounded sums of the rows that share an id.

Consecutive segments make a tile, whose running sums stay in the cache. The rows are listed tile by tile. Each is added
to its segment's sums, and then the tile is rounded. The few results left in doubt are summed again as ordinary rows.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.formats import FLOATS, Format, storage_bits
from ..._arithmetic.summation import error_bounds
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.running_sum import RunningSum
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .elements import Source, load_reals
from .fast_pass import PLANE, TILE, Workspace
from .llvm_ops import F64, U64, LlvmOps, traced
from .memory import address, new_array
from .reduce import reduce_rows
from .threads import split, thread_count

_NUMPY: Any = np  # as the operations that balls need
_LANES = 8
# A listed row is its number, followed by this many bits for its segment's place in the tile.
_PLACE_BITS = 16
# This many sums fit in the first-level cache. Wider rows are taken a strip at a time.
_STRIP = 1024
_ADD, _ROUND = 1, 2
_DOUBTFUL_ELEMENTS = 1 << 18  # gathered at once


@kernel
def _lister() -> Callable[..., int]:
    """A counting sort of the rows by tile, where a tile has 2**shift segments. `starts` comes as `tiles + 2` zeros."""

    @traced
    def sort(ops: LlvmOps, ids: Value, rows: Value, shift: Value, tiles: Value, starts: Value, listed: Value) -> None:
        def advance(cell: Value, amount: Any) -> Value:
            before = ops.load(cell, U64)
            ops.store(cell, before + amount)
            return before

        def count(row: Value) -> None:
            advance(starts + 16 + (ops.load(ids + row * 8, U64) >> shift) * 8, 1)

        def place(row: Value) -> None:
            segment = ops.load(ids + row * 8, U64)
            entry = listed + advance(starts + 8 + (segment >> shift) * 8, 1) * 8
            ops.prefetch(entry + 64)
            ops.store(entry, (row << _PLACE_BITS) | (segment & ((1 << shift) - 1)))

        ops.count(0, rows, count)
        ops.count(0, tiles, lambda tile, total: [total + advance(starts + 16 + tile * 8, total)], rows & 0)
        ops.count(0, rows, place)

    return lambda ids, rows, shift, tiles, starts, listed: sort(ids, rows, shift, tiles, starts, listed)


def _list_rows(ids: np.ndarray, segments: int, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of their tiles, and where each tile starts in that list."""
    tiles = -(-segments >> shift)
    listed, starts = np.empty(len(ids), np.int64), np.zeros(tiles + 2, np.int64)
    _lister()(address(ids), len(ids), shift, tiles, address(starts), address(listed))
    return listed, starts[:-1]


class _Job(NamedTuple):
    """The words that the summing kernel reads: a range of tiles, and a range of their columns."""

    x: Any
    stride: Any  # of the rows of x, in bytes
    columns: Any
    segments: Any
    out: Any
    doubts: Any  # a byte for each result
    listed: Any
    unlisted: Any  # 1 if there is one tile, and `listed` is just the ids
    starts: Any
    height: Any  # segments in a tile, which is 1 unless a strip is a whole row
    first_tile: Any
    stop_tile: Any
    first_column: Any
    stop_column: Any
    stages: Any = _ADD | _ROUND


def _add_rows(ops: LlvmOps, rule: RunningSum, source: Source, job: _Job, work: Value, *bounds: Value) -> None:
    """Add a strip of some listed rows to the sums in the workspace."""
    first, stop, column, width = bounds
    whole, strip = width & -_LANES, job.x + column * source.size
    ahead = ops.select(width < 2 * _LANES, ops.constant(32, U64), ops.select(width < 256, ops.constant(8, U64), 2))

    def locate(index: Value) -> tuple[Value, Value]:
        entry = ops.load(job.listed + index * 8, U64)
        row = (entry >> _PLACE_BITS) + (index & -job.unlisted)
        return strip + row * job.stride, work + (entry & ((1 << _PLACE_BITS) - 1)) * (width * 8)

    def add(row: Value, sums: Value, lanes: int) -> None:
        fields = [sums + 8 * PLANE * field for field in range(len(rule.empty))]
        state = [ops.load(field, F64, lanes) for field in fields]
        for field, value in zip(fields, rule.add(ops, state, load_reals(ops, source, row, lanes)), strict=True):
            ops.store(field, value)

    def add_row(index: Value, single: bool = False) -> None:
        (row, sums), later = locate(index), locate(ops.minimum(index + ahead, last))[0]

        def step(i: Value, lanes: int) -> None:
            ops.prefetch(later + i * source.size)
            add(row + i * source.size, sums + i * 8, lanes)

        if single:
            return step(width & 0, 0)
        ops.loop(0, whole, _LANES, lambda i: step(i, _LANES))
        ops.count(whole, width, lambda i: step(i, 0))

    last = ops.load(job.starts + job.stop_tile * 8, U64) - 1
    ops.branch(
        width == 1, lambda: ops.count(first, stop, lambda i: add_row(i, True)), lambda: ops.count(first, stop, add_row)
    )


def _round_sums(ops: LlvmOps, rule: RunningSum, job: _Job, work: Value, first: Value, count: Value) -> Value:
    """Write consecutive results, flag those in doubt, and say whether there are any."""

    def step(i: Value, doubt: Value) -> list[Value]:
        code, certain = rule.round(ops, [ops.load(work + (i + PLANE * k) * 8, F64, _LANES) for k in range(fields)])
        ops.store(job.out + (first + i) * (storage_bits(rule.target) // 8), code, count=count - i)

        def flag() -> list[Value]:
            ops.store(job.doubts + first + i, ops.resize(~certain, 8), count=count - i)
            return [i == i]

        return ops.branch(ops.any(~certain), flag, lambda: [doubt])

    fields = len(rule.empty)
    return ops.loop(0, count, _LANES, step, count != count)[0]


@kernel
def _summer(source: Source, target: Format) -> Callable[..., int]:
    """Do a `_Job`, and say whether it left any result in doubt. Tiles with no rows are not written."""
    rule = RunningSum(source.format, target)

    @traced
    def run(ops: LlvmOps, words: Value, work: Value) -> Value:
        job = _Job._make(ops.load(words + 8 * i, U64) for i in range(len(_Job._fields)))

        def clear(i: Value) -> None:
            for field, value in enumerate(rule.empty):
                ops.store(work + (i + PLANE * field) * 8, ops.constant(value, F64, _LANES))

        def one_tile(tile: Value, doubt: Value) -> list[Value]:
            first, stop = (ops.load(job.starts + (tile + end) * 8, U64) for end in (0, 1))
            segment = tile * job.height

            def one_strip(column: Value, doubt: Value) -> list[Value]:
                width = ops.minimum(job.stop_column - column, _STRIP)
                count = ops.minimum(job.segments - segment, job.height) * width

                def add() -> None:
                    ops.loop(0, count, _LANES, clear)
                    _add_rows(ops, rule, source, job, work, first, stop, column, width)

                ops.branch(job.stages & _ADD == 0, lambda: None, add)
                rounded = ops.select(job.stages & _ROUND == 0, 0, count)
                return [doubt | _round_sums(ops, rule, job, work, segment * job.columns + column, rounded)]

            return ops.loop(job.first_column, ops.select(first == stop, 0, job.stop_column), _STRIP, one_strip, doubt)

        return ops.count(job.first_tile, job.stop_tile, one_tile, words != words)[0]

    return lambda words, work: run(words, work)


@lru_cache(maxsize=256)
def _summer_for(source: np.dtype, target: np.dtype) -> Callable[[_Job, Workspace], int]:
    compiled = _summer(Source.of(source), FLOATS[target.name])

    def run(job: _Job, work: Workspace) -> int:
        words = np.array(job, np.int64)
        return compiled(address(words), work.address)

    return run


def sum_segments(x: np.ndarray, ids: np.ndarray, segments: int, dtype: np.dtype) -> np.ndarray:
    """Each segment's sum of the rows of a matrix, in a float dtype. The ids are contiguous int64s, all in range."""
    rows, columns = x.shape
    out = new_array((segments, columns), dtype, np.zeros)
    if dtype.kind == "V" and not FLOATS[dtype.name].zero:
        out[...] = reduce_rows("sum", [np.empty(0)], (-1,), dtype)
    if not x.size:
        return out
    if columns > 1 and x.strides[1] != x.itemsize:
        x = np.ascontiguousarray(x) if x.strides[0] else np.broadcast_to(x[0].copy(), x.shape)
    run, doubts = _summer_for(x.dtype, dtype), np.zeros(out.size, bool)
    shared = address(x), x.strides[0], columns, segments, address(out), address(doubts)
    # Listing the rows costs about as much as adding a dozen columns in the second-level cache rather than the first.
    if columns <= _STRIP and out.size <= (TILE if columns < 16 else _STRIP):
        job = _Job(*shared, address(ids), 1, 0, segments, 0, 1, 0, columns)
        doubt = _in_one_tile(run, job, rows, thread_count(x.size))
    else:
        shift = _tile_shift(rows, columns, segments)
        listed, starts = _list_rows(ids, segments, shift)
        job = _Job(*shared, address(listed), 0, address(starts), 1 << shift, 0, len(starts) - 1, 0, columns)
        doubt = _in_many_tiles(run, job, starts, thread_count(x.size))
    if doubt:
        _settle_doubts(x, ids, out, np.flatnonzero(doubts))
    return out


def _tile_shift(rows: int, columns: int, segments: int) -> int:
    """Where most segments are empty, small tiles let most of them be skipped."""
    sums = 32 if 2 * rows < segments else _STRIP if columns >= _LANES else TILE // 2
    return max(sums // columns, 1).bit_length() - 1


def _in_one_tile(run: Callable[[_Job, Workspace], int], job: _Job, rows: int, threads: int) -> bool:
    """Each thread takes some of the rows."""

    def part(start: int, stop: int, stages: int, work: Workspace) -> int:
        starts = np.array([start, stop], np.int64)
        return run(job._replace(starts=address(starts), stages=stages), work)

    def add(start: int, stop: int) -> np.ndarray:
        with Workspace.take() as own:
            part(start, stop, _ADD, own)
            return own.planes[:4, : job.segments * job.columns + _LANES].copy()

    with Workspace.take() as work:
        if threads == 1:
            return bool(part(0, rows, _ADD | _ROUND, work))
        total, *others = split(add, rows, threads)
        with np.errstate(all="ignore"):
            for other in others:
                empty = np.signbit(total[2]) & np.signbit(other[2])
                total[:3], total[3] = (
                    error_bounds.merge(_NUMPY, Ball(*total[:3]), Ball(*other[:3])),
                    total[3] + other[3],
                )
                total[2, empty & (total[2] == 0)] = -0.0
        work.planes[:4, : total.shape[1]] = total
        return bool(part(0, rows, _ROUND, work))


def _in_many_tiles(run: Callable[[_Job, Workspace], int], job: _Job, starts: np.ndarray, threads: int) -> bool:
    """Each thread takes the tiles that start in its share of the rows; or some columns, if one segment has too many."""

    def part(**fields: int) -> int:
        with Workspace.take() as work:
            return run(job._replace(**fields), work)

    def some_tiles(start: int, stop: int) -> int:
        first, last = starts.searchsorted([start, stop]).tolist()
        return part(first_tile=first, stop_tile=last)

    def some_columns(start: int, stop: int) -> int:
        return part(first_column=64 * start, stop_column=min(64 * stop, job.columns))

    if threads == 1:
        return bool(part())
    if job.height == 1 and np.diff(starts).max() * 2 * threads > starts[-1]:
        return any(split(some_columns, -(-job.columns // 64), threads))
    return any(split(some_tiles, int(starts[-1]), threads))


def _settle_doubts(x: np.ndarray, ids: np.ndarray, out: np.ndarray, doubtful: np.ndarray) -> None:
    """Gather the members of some results into rows of about one length, padded with zeros, and reduce those."""
    listed, starts = _list_rows(ids, len(out), 0)
    listed >>= _PLACE_BITS
    counts = np.diff(starts)
    sizes = np.frexp(counts)[1].astype(np.int8)[doubtful // out.shape[1]]
    for size in np.flatnonzero(np.bincount(sizes)).tolist():
        alike, step = doubtful[sizes == size], max(_DOUBTFUL_ELEMENTS >> size, 1)
        for start in range(0, len(alike), step):
            segment, column = np.divmod(alike[start : start + step, None], out.shape[1])
            places = np.arange(counts[segment].max())
            members = x[listed.take(starts[segment] + places, mode="clip"), column]
            members = members.astype(np.float32) if x.itemsize == 1 else members  # not every such float has a zero
            members[places >= counts[segment]] = 0
            out[segment[:, 0], column[:, 0]] = reduce_rows("sum", [members], (-1,), out.dtype)
