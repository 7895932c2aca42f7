"""The exchanges that give a tensor other placements. Every rank of the mesh must make the same calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...distributed.link import Link
from ..compat import Mode, call_in
from . import compat
from .layouts import WHOLE, Layout, Placements, is_cut, piece_of, runs_of

Arrival = Callable[[], Tensor]
"""Waits for a tensor that is on its way."""


def moved(part: Tensor, layout: Layout, target: Layout, mode: Mode) -> Tensor:
    """This rank's part under the target's placements. If those differ, it is in new memory."""
    return part if layout is target else start_moving(part, layout, target, mode)()


def start_moving(part: Tensor, layout: Layout, target: Layout, mode: Mode) -> Arrival:
    old, new = layout.placements, target.placements
    if old == new:
        return lambda: part
    if any(placement.is_partial() for placement in old):  # the mode's own all-reduce
        summed = layout.summed()
        total = call_in(mode, layout.wrap(part).redistribute, (layout.mesh, summed.placements), {})
        return start_moving(compat.local(total), summed, target, mode)

    changing = _changing(old, new)
    first = changing[0]
    if len(changing) == 1 and is_cut(old[first]) and is_cut(new[first]) and old[first].dim != new[first].dim:
        return _start_exchange(part, layout, first, new[first])
    to_join = [dimension for dimension in reversed(changing) if is_cut(old[dimension])]
    arrival = _start_exchange(part, layout, to_join[0], WHOLE) if to_join else None

    def finish() -> Tensor:
        found = arrival() if arrival else part
        for dimension in to_join[1:]:
            found = _start_exchange(found, layout, dimension, WHOLE)()
        for dimension in changing:
            rank = layout.mesh.get_coordinate()[dimension]
            found = piece_of(found, new[dimension], layout.mesh.size(dimension), rank)
            if new[dimension].is_partial() and rank:
                found = _adding_nothing(found, new[dimension].reduce_op)
        return found if arrival and not any(map(is_cut, new)) else layout.copy_of(found)

    return finish


def _changing(old: Placements, new: Placements) -> list[int]:
    """The dimensions of the mesh whose cuts must be made anew. A cut depends on the earlier ones of its axis."""
    found = []
    axes: set[int] = set()
    for dimension, pair in enumerate(zip(old, new, strict=True)):
        own = {placement.dim for placement in pair if is_cut(placement)}
        if pair[0] != pair[1] or own & axes:
            found.append(dimension)
            axes |= own
    return found


def _adding_nothing(values: Tensor, reduction: str) -> Tensor:
    """What the later ranks hold of a `Partial` whose first rank holds all."""
    neutral = {"sum": -0.0, "product": 1, "bxor": 0}.get(reduction)
    return values if neutral is None else torch.full_like(values, neutral)


def _start_exchange(part: Tensor, layout: Layout, dimension: int, new: Any) -> Arrival:
    """Join the pieces that one dimension of the mesh has cut. Of them, each rank gets only its `new` piece."""
    cut = layout.placements[dimension]
    length = layout.shape_before(dimension)[cut.dim]
    link = Link(layout.mesh.get_group(dimension), part.device)
    runs = [runs_of(cut, length, link.ranks, rank) for rank in range(link.ranks)]
    own = piece_of(part, new, link.ranks, link.rank)

    def shape_with(length: int) -> list[int]:
        return [*own.shape[: cut.dim], length, *own.shape[cut.dim + 1 :]]

    def message(x: Tensor) -> list[Tensor]:
        """In C order, since `from_local` lets the ranks' strides differ."""
        return [x.resolve_conj().resolve_neg().contiguous().as_strided([x.numel()], [1])]

    pieces = {peer: own.new_empty(shape_with(sum(map(len, runs[peer])))) for peer in link.peers}
    if is_cut(new):
        outgoing = {peer: message(piece_of(part, new, link.ranks, peer)) for peer in link.peers}
    else:
        outgoing = dict.fromkeys(link.peers, message(part))
    wait = link.start(outgoing, {peer: message(piece) for peer, piece in pieces.items()})

    def join() -> Tensor:
        wait()
        joined = layout.empty(own, shape_with(length))
        for rank, piece in (pieces | {link.rank: own}).items():
            for run, values in zip(runs[rank], piece.split(list(map(len, runs[rank])), cut.dim), strict=True):
                joined.narrow(cut.dim, run.start, len(run)).copy_(values)
        return joined

    return join
