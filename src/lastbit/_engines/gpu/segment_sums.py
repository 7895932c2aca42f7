"""Correctly rounded sums of the rows that share an id.

The ids are sorted, which lists the rows of each segment that has any. The passes of a reduction then read the rows
through that list, so the data is never reordered.
"""

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..._arithmetic.formats import FLOATS, Format
from .compiler import Device, Tensor, ceiling
from .reading import Walk
from .reduce import Reduction, of_nothing, run_passes
from .tiling import FEWEST_TURNS, PROGRAMS, TILE, Part, summable

# One program adds no more rows of a segment than this, which keeps limbs from overflowing.
_MOST_ROWS = 1 << 28


def _flat_ids(x: Tensor, ids: Tensor, segments: int) -> Tensor:
    """A vector of int64s beside `x`, with each item of a batch given segments of its own."""
    ids = ids.to(x.device).long()
    if ids.ndim == 1:
        return ids
    items = math.prod(ids.shape[:-1])
    return (ids.reshape(items, ids.shape[-1]) + (ids.new_ones(items, 1).cumsum(0) - 1) * segments).reshape(-1)


def _codes(device: Device, shape: Sequence[int], like: Tensor) -> Tensor:
    """Integers as wide as a tensor's elements, since torch cannot index every float dtype."""
    return device.empty(shape, "uint8" if like.itemsize == 1 else f"int{8 * like.itemsize}")


def _cut(source: Format, results: int, columns: int, usual: int, longest: int) -> tuple[Walk, int, int]:
    """A walk for segments of about the usual length, the number of tiles of results, and the turns in a program."""
    lanes = 2 if usual < 16 else 8 if usual < 256 or columns > 4 else 128
    walk = Walk(source, "sum", "listed", False, TILE // lanes, lanes)
    tiles = ceiling(results, walk.rows)
    turns = ceiling(longest, walk.stride * (PROGRAMS // tiles if tiles < PROGRAMS // 4 else 1))
    return walk, tiles, min(max(turns, FEWEST_TURNS), _MOST_ROWS // walk.stride)


def sum_segments(
    device: Device,
    x: Tensor,
    ids: Tensor,
    segments: int,
    dtype: str,
    shape: Sequence[int],
    refuse: Callable[[], NoReturn],
) -> Tensor | None:
    """The sums, as a tensor of this dtype and shape; or None if there is no kernel for them. The ids have the leading
    axes of `x`, and `refuse` is called if any is out of range."""
    if device.dtype(x) not in FLOATS:
        return None
    device.refuse_capture("waits for the GPU to check its segment ids")
    if ids.numel():
        lowest, highest = map(int, ids.long().aminmax())
        if lowest < 0 or highest >= segments:
            refuse()
    if not x.numel():
        return of_nothing(device, "sum", shape, dtype)
    ordered, order = _flat_ids(x, ids, segments).sort()
    present, counts = ordered.unique_consecutive(return_counts=True)
    starts = counts.new_zeros(len(counts) + 1)
    starts[1:] = counts.cumsum(0)

    out, columns, longest = device.empty(shape, dtype), x.numel() // len(order), int(counts.max())
    x, source = summable(device, x)
    sums = _codes(device, (len(present), columns), out)
    usual = len(order) // len(present)
    walk, tiles, turns = _cut(source, sums.numel(), columns, usual, longest)
    listing = device.upload([device.hold(x), device.hold(order), device.hold(starts), columns])
    pieces = ceiling(longest, turns * walk.stride)
    part = Part(walk, tiles * pieces, pieces, (listing, sums.numel(), longest, turns, 0, 0))
    run_passes(device, Reduction("sum", dtype), part, sums.numel(), sums.data_ptr())

    codes = out.view(sums.dtype).view(-1, columns)
    if FLOATS[dtype].zero:
        codes.zero_()
    else:
        codes.copy_(of_nothing(device, "sum", (1,), dtype).view(sums.dtype))
    codes.index_copy_(0, present, sums)
    return out


def gather_rows(device: Device, x: Tensor, ids: Tensor, segments: int) -> Tensor:
    """A matrix of the rows that checked ids choose. `x` has the ids' axes of a batch, and then that of the rows."""
    rows = x.reshape(math.prod(x.shape[: ids.ndim]), math.prod(x.shape[ids.ndim :]))
    codes = rows.view(_codes(device, (0,), x).dtype) if x.itemsize == 1 else rows
    return codes.index_select(0, _flat_ids(x, ids, segments)).view(x.dtype)
