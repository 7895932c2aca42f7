"""Decides once how a formula runs on inputs of some layouts, and then queues its kernel."""

import math
import struct
from collections.abc import Sequence

from ...._arithmetic.formulas.graph import Graph
from ...._arithmetic.formulas.walks import Axis, Walk
from ..compiler import Device, ceiling
from ..tiling import PROGRAMS
from . import kernels
from .kernels import Cut, Stages
from .places import Room
from .reducers import ACROSS, ALONG, Tile

_MOST_PROGRAMS = 2**31 - 1
# Only more axes than these, none of which merge, need another kernel.
_KEPT_RANK = 6
_SUMMED_RANK = 3
# Sharing a row takes several launches, which pays only if it has more than this many turns of the loop.
_SHARED_TURNS = 64
_FEWEST_TURNS = 8


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _most_segments(turns: int, length: int) -> int:
    """Each segment joins the parts of all the others, so they must be few beside its own elements."""
    return 1 if turns <= _SHARED_TURNS else min(turns // _FEWEST_TURNS, math.isqrt(length) // 2)


def _cut(tile: Tile, rows: int, length: int) -> Cut:
    """Into segments enough to keep a large GPU busy."""
    tiles = ceiling(rows, tile.rows)
    all_turns = ceiling(length, tile.lanes)
    wanted = max(PROGRAMS // (tiles * tile.warps), 1)
    turns = ceiling(all_turns, min(wanted, _most_segments(all_turns, length)))
    return Cut(rows, length, tiles, ceiling(all_turns, turns), turns)


class Launch:
    """For inputs that are not empty."""

    def __init__(self, graph: Graph, walk: Walk) -> None:
        self._floats = struct.Struct(f"{graph.numbers}d")
        self._words = struct.Struct(f"{graph.numbers}Q")
        self._stages: list[Stages] = []
        arrays = len(graph.inputs) + len(graph.outputs)
        axes = walk.axes[::-1]
        if graph.reduces:
            self._plan_rows(graph, axes, arrays)
        else:
            room = Room(max(len(axes), _KEPT_RANK), arrays)
            self._kernel = kernels.formula(graph, room)
            self._layout = [_size(axes), *room.fill(axes)]
            self._programs = ceiling(_size(axes), kernels.ELEMENTS)

    def _plan_rows(self, graph: Graph, axes: Sequence[Axis], arrays: int) -> None:
        kept = [axis for axis in axes if not axis.summed]
        summed = [axis for axis in axes if axis.summed]
        kept_room = Room(max(len(kept), _KEPT_RANK), arrays)
        summed_room = Room(max(len(summed), _SUMMED_RANK), arrays)
        tile = ALONG if axes[0].summed else ACROSS
        cut = _cut(tile, _size(kept), _size(summed))
        self._kernel = kernels.formula_of_rows(graph, tile, kept_room, summed_room)
        self._layout = [*cut, *kept_room.fill(kept), *summed_room.fill(summed)]
        self._programs = cut.tiles * cut.segments

        last = kernels.last_stage(graph)
        if cut.segments == 1:
            self._stages = [Stages(0, last)]
            self._scratch_bytes = 0
        else:
            self._stages = [Stages(stage, stage) for stage in range(last + 1)]
            self._scratch_bytes = 8 * cut.scratch_words * sum(len(each.reductions) for each in graph.passes())

    @property
    def fits(self) -> bool:
        """Whether a GPU can launch so many programs."""
        return self._programs <= _MOST_PROGRAMS

    def __call__(self, device: Device, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        """Given those of the inputs and the outputs."""
        own = [*addresses, *self._words.unpack(self._floats.pack(*numbers))]
        if not self._stages:
            device.launch(self._kernel, self._programs, *own, *self._layout)
            return
        scratch = device.scratch(self._scratch_bytes) if self._scratch_bytes else 0
        for stages in self._stages:
            device.launch(self._kernel, self._programs, *own, scratch, *stages, *self._layout)
