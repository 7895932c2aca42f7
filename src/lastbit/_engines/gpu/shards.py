"""Reductions of rows that lie in pieces on several ranks. Only tensors travel, and the host reads none of them.

The ranks are to a row what its segments are on one GPU. They gather their partial sums, and each merges those. They
then add up the exact limbs of the rows in doubt. That exchange takes place even if there are none, which only the GPUs
know.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from ..._arithmetic.formats import FLOATS
from .balls import partial_fields
from .compiler import Device, Tensor
from .limbs import Layout
from .reading import holding_both
from .reduce import InSegments, Reduction, of_nothing
from .tiling import Part, one_row_of_squares, readable_dtypes, rows_of

# With fewer results, the size of the messages hardly matters.
_MANY_RESULTS = 1 << 12


class Ranks(Protocol):
    """Some ranks, all of which make each call with a contiguous tensor of one shape and dtype."""

    @property
    def size(self) -> int: ...

    def gather(self, own: Tensor, out: Tensor) -> None:
        """Fill a row of `out` with each rank's vector, in one order for all."""

    def add(self, x: Tensor) -> None:
        """Replace integers by their sums."""

    def maximize(self, x: Tensor) -> None:
        """Replace integers by their maxima."""


def reduce_shards(
    device: Device,
    reduction: Reduction,
    ranks: Ranks,
    tensors: Sequence[Tensor],
    axes: tuple[int, ...],
    whole: Sequence[int],
    shape: Sequence[int],
) -> Tensor | None:
    """As a `Reducer`, of pieces of an input whose shape is `whole`; or None, on every rank, if there is no kernel
    or if the elements would be less to send than their sums."""
    term, count = reduction.result.statistic.term, math.prod(whole[axis] for axis in axes)
    if (dtypes := readable_dtypes(device, term, tensors)) is None:
        return None
    if not count * math.prod(shape):
        return of_nothing(device, reduction.name, shape, reduction.dtype)
    masked = dtypes[-1] == "bool"
    layout = Layout.of(term, holding_both(FLOATS[dtypes[0]], FLOATS.get(dtypes[-1])), masked=masked)
    words = layout.size + ranks.size * partial_fields(term, masked)
    if math.prod(whole) >= _MANY_RESULTS * count and 8 * words > count * sum(x.itemsize for x in tensors):
        return None
    parts = [rows_of(device, term, tensors, dtypes, axes)] if tensors[0].numel() else []
    return _exchange(InSegments(device, reduction, layout, math.prod(shape), count), [(ranks, parts)], shape)


def joint_norm_of_shards(device: Device, groups: Sequence[tuple[Ranks, Sequence[Tensor]]], dtype: str) -> Tensor | None:
    """One norm over groups of tensors, each of which is cut among its own ranks; or None unless all are floats."""
    found = [row for _, tensors in groups if (row := one_row_of_squares(device, tensors))]
    if len(found) < len(groups):
        return None
    layout = Layout.of("square", *(source for _, sources, _ in found for source in sources))
    steps = InSegments(device, Reduction("norm", dtype), layout, 1, 1)  # a norm has no use for its count
    return _exchange(steps, [(ranks, parts) for (ranks, _), (parts, _, _) in zip(groups, found, strict=True)], ())


def _exchange(steps: InSegments, groups: Sequence[tuple[Ranks, Sequence[Part]]], shape: Sequence[int]) -> Tensor:
    device, sizes = steps.device, [ranks.size for ranks, _ in groups]
    gathered = device.empty((sum(sizes), steps.partial_words), "int64")
    for (ranks, parts), place in zip(groups, gathered.split(sizes), strict=True):
        segments, own = sum(part.segments for part in parts), device.empty((steps.partial_words,), "int64")
        partials = device.scratch(8 * segments * steps.partial_words)
        steps.add_up(parts, partials, centred=False)
        steps.condense(partials, segments, own.data_ptr())
        ranks.gather(own, place)

    out, doubts = device.empty(shape, steps.reduction.dtype), device.empty((steps.rows,), "uint8")
    cells = device.empty((steps.rows * steps.layout.size,), "int64")
    steps.merge(gathered.data_ptr(), len(gathered), out.data_ptr(), doubts.data_ptr(), cells.data_ptr())
    for ranks, _ in groups:  # ranks may add in different orders, and so not doubt quite the same rows
        ranks.maximize(doubts)
    for index, (ranks, parts) in enumerate(groups):
        own = cells.new_zeros(cells.shape) if index else cells
        steps.add_up_exactly(parts, doubts.data_ptr(), own.data_ptr())
        ranks.add(own)
        if index:
            cells += own
    steps.finish(out.data_ptr(), doubts.data_ptr(), cells.data_ptr())
    return out
