"""Correctly rounded sums, means and norms: cuts the work into tiles and segments, and queues the passes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._arithmetic.casts.conversion import CastSpec
from ..._arithmetic.formats import BFLOAT16, FLOAT32, FLOAT64, FLOATS, Format
from ..._arithmetic.summation.addends import limb_range
from ..._arithmetic.summation.compensated_sum import SHORT, first_depth
from ..._arithmetic.summation.statistics import STATISTICS, Total, finish
from . import passes
from .compiler import Device, Tensor, ceiling
from .elementwise import convert_tensor
from .passes import GROUP, PARTIAL_FIELDS, Result, Walk
from .tables import Table
from .triton_ops import ALIGNMENT

_NAMES = ("sum", "mean", "norm")
# Reading across rows pays once a slice holds this many elements; smaller ones are transposed first.
_SLICE = 512
TILE = 512
# About this many programs keep a large GPU busy to the end.
PROGRAMS = 4096
# Rows are cut only into segments of at least the first number of turns. The second keeps limbs from overflowing.
FEWEST_TURNS, _MOST_TURNS = 16, 1 << 12
_FINISH_ROWS = 128


class _Part(NamedTuple):
    """One launch of each summing pass."""

    walk: Walk
    programs: int
    segments: int
    words: tuple[int, int, int, int]


def _depth(source: Format, result: Result, length: int) -> int:
    """A GPU has no second fast pass, so it goes deeper at once where ties or cancellation are common."""
    deeper = not result.statistic.rooted and (length <= SHORT or (length > 4096 and result.target == FLOAT32))
    return first_depth(source == FLOAT64, result.target) + deeper


def _power(limit: int, choices: Sequence[int]) -> int:
    """The smallest choice that reaches the limit, or else the largest. Each choice costs a compilation."""
    return next((choice for choice in choices if choice >= limit), choices[-1])


def _turns(total: int, pieces: int) -> int:
    return min(max(ceiling(total, pieces), FEWEST_TURNS), _MOST_TURNS)


@lru_cache(maxsize=1024)
def _cut(source: Format, squared: bool, aligned: bool, outer: int, length: int, inner: int) -> tuple[Walk, int, int]:
    """A walk, the number of tiles of rows, and the turns in a segment."""
    if inner > 1:
        rows = _power(inner, (4, 16, 64))
        walk = Walk(source, squared, "across", aligned and inner % GROUP == 0, rows, TILE // rows)
        tiles = outer * ceiling(inner, rows)
    else:
        # Adding up lanes is slow, so use few, as long as there are rows enough to fill the GPU.
        lanes = _power(max(min(length // 2, 16), length // (16 if outer >= PROGRAMS else 2)), (2, 4, 16, 128, TILE))
        walk = Walk(source, squared, "along", aligned and length % GROUP == 0, TILE // lanes, lanes)
        tiles = ceiling(outer, walk.rows)
    return walk, tiles, _turns(ceiling(length, walk.stride), PROGRAMS // tiles if tiles < PROGRAMS // 4 else 1)


def summable(device: Device, x: Tensor) -> tuple[Tensor, Format]:
    """bfloat16 holds every value of every 8-bit float."""
    source = FLOATS[str(device.dtype(x))]
    return (
        (x, source) if x.itemsize > 1 else (convert_tensor(device, CastSpec(source, BFLOAT16), x, "bfloat16"), BFLOAT16)
    )


def _memory_order(x: Tensor, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -x.stride(axis))


def _dense_address(device: Device, x: Tensor) -> int:
    """The address of the same elements, contiguous, in any order."""
    return device.hold(x if x.is_contiguous() else x.permute(_memory_order(x, range(x.ndim))))


def of_nothing(device: Device, name: str, shape: Sequence[int], dtype: str) -> Tensor:
    values = device.empty(shape, "float32").fill_(math.nan if finish(STATISTICS[name], [Total()], 0).nan else 0.0)
    return convert_tensor(device, CastSpec(FLOAT32, FLOATS[dtype]), values, dtype)


def reduce_tensor(
    device: Device, name: str, x: Tensor, axes: Sequence[int], dtype: str, shape: Sequence[int]
) -> Tensor | None:
    """A statistic over some axes, as a tensor of this dtype and shape; or None if there is no kernel for it."""
    if name not in _NAMES or device.dtype(x) not in FLOATS:
        return None
    if not x.numel():
        return of_nothing(device, name, shape, dtype)
    out, (x, source) = device.empty(shape, dtype), summable(device, x)
    length, inner = x.numel() // out.numel(), 1
    if out.numel() == 1:
        address = _dense_address(device, x)
    else:
        # Kept axes stay in order, and the others may take any order and any place among them.
        kept, reduced = [axis for axis in range(-x.ndim, 0) if axis not in axes], _memory_order(x, axes)
        for cut in reversed(range(len(kept) + 1)):
            view = x.permute(*kept[:cut], *reduced, *kept[cut:])
            inner = math.prod(x.shape[axis] for axis in kept[cut:])
            if view.is_contiguous() and (inner == 1 or inner * length >= _SLICE):
                break
        else:
            view, inner = x.permute(*kept, *reduced), 1
        address = device.hold(view)
    _reduce_rows(device, name, source, FLOATS[dtype], address, (out.numel() // inner, length, inner), out.data_ptr())
    return out


def _reduce_rows(
    device: Device, name: str, source: Format, target: Format, x: int, shape: tuple[int, int, int], out: int
) -> None:
    """A statistic along the middle axis of a contiguous array that is not empty."""
    outer, length, inner = shape
    result = Result(STATISTICS[name], target)
    walk, tiles, turns = _cut(source, result.statistic.rooted, x % ALIGNMENT == 0, *shape)
    run_passes(device, result, walk, tiles, (x, inner if inner > 1 else outer, length, turns), outer * inner, out)


def run_passes(
    device: Device, result: Result, walk: Walk, tiles: int, words: tuple[int, int, int, int], rows: int, out: int
) -> None:
    """Queue all the passes over one input, whose `words` are the passes' x, height, length and turns."""
    length, turns = words[2:]
    if (segments := ceiling(length, turns * walk.stride)) > 1:
        _in_segments(device, result, [_Part(walk, tiles * segments, segments, words)], rows, length, out)
        return
    doubts = device.scratch(rows)
    device.launch(passes.fast(walk, _depth(walk.source, result, length), result), tiles, *words, out, doubts, 0)
    device.launch(passes.exact(walk, range(0), result), tiles, *words, out, doubts)


def joint_norm(device: Device, tensors: Sequence[Tensor], dtype: str) -> Tensor | None:
    """One norm over all the tensors; or None unless all are floats on this device."""
    groups = device.by_dtype(tensors)
    if any(name not in FLOATS for name in groups):
        return None
    arrays: dict[Format, list[tuple[int, int]]] = defaultdict(list)
    for name, group in groups.items():
        source = FLOATS[str(name)]
        if source.bits <= 8:
            group, source = [summable(device, x)[0] for x in group], BFLOAT16
        arrays[source] += [
            (x.data_ptr() if x.is_contiguous() else _dense_address(device, x), size)
            for x in group
            if (size := x.numel())
        ]
        device.keep(group)
    count = sum(size for group in arrays.values() for _, size in group)
    if not count:
        return of_nothing(device, "norm", (), dtype)
    out, stride = device.empty((), dtype), Walk(FLOAT32, True, "table", True, 1, TILE).stride
    turns = _turns(ceiling(count, stride), PROGRAMS)
    tables: dict[tuple[Format, bool], Table] = {}
    for source, found in arrays.items():
        starts, sizes = np.array(found, np.int64).reshape(-1, 2).T
        whole = np.where(starts % ALIGNMENT, 0, sizes - sizes % GROUP)
        for aligned, start, length in (
            (True, starts, whole),
            (False, starts + whole * source.bits // 8, sizes - whole),
        ):
            if (some := length > 0).any():
                tables[source, aligned] = Table.of(-(-length[some] // (turns * stride)), start[some], length[some])
    parts = [
        _Part(Walk(source, True, "table", aligned, 1, TILE), t.programs, t.programs, (*t.upload(device), 0, turns))
        for (source, aligned), t in tables.items()
    ]
    _in_segments(device, Result(STATISTICS["norm"], FLOATS[dtype]), parts, 1, count, out.data_ptr())
    return out


def _in_segments(device: Device, result: Result, parts: Sequence[_Part], rows: int, count: int, out: int) -> None:
    spans = [limb_range(part.walk.source, part.walk.squared) for part in parts]
    span = range(min(span.start for span in spans), max(span.stop for span in spans))
    segments, segment_size = sum(part.segments for part in parts), 8 * PARTIAL_FIELDS * rows
    place = partials = device.scratch(segments * segment_size + (8 * len(span) + 1) * rows)
    cells = partials + segments * segment_size
    doubts = cells + 8 * len(span) * rows
    for walk, programs, own_segments, words in parts:
        device.launch(passes.fast(walk, _depth(walk.source, result, count), None), programs, *words, place, 0, rows)
        place += own_segments * segment_size
    height = 1 if rows <= 1024 else 32
    merge = passes.merge(result, (height, TILE // height), span)
    device.launch(merge, ceiling(rows, height), partials, segments, rows, count, out, doubts, cells)
    for walk, programs, _, words in parts:
        device.launch(passes.exact(walk, span, None), programs, *words, cells, doubts)
    device.launch(
        passes.finish(result, _FINISH_ROWS, span), ceiling(rows, _FINISH_ROWS), cells, rows, count, out, doubts
    )
