"""The tables by which kernels slide windows over an image, or spread each window's value back over it."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ...._arithmetic.ops import Word
from ..compiler import has_feature
from ..memory import address
from .tiles import DOUBLES, RANK, SCRATCH_SIZE, SINGLES, Box, Tiles, outer_sum, spans, tile_shape, tile_table

# How many results are summed at once: as many as the registers hold.
TOGETHER = 8 if has_feature("avx512f") else 2
# Where results adjoin and so do some taps, a run of those taps loads each value just once. These are their lengths.
RUNS = 4, 3, 1
# A narrower tile would waste more than that saves, as each of its rows is filled up to a multiple of TOGETHER.
_LEAST_FOR_RUNS = 6
# More would take longer to plan than a formula takes to run.
_MOST_PHASES = 256


class Axis(NamedTuple):
    """The windows along one axis of an image. The padding is that before the first element."""

    length: int = 1
    windows: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def reach(self) -> int:
        """From a window's first element to its last."""
        return self.dilation * (self.kernel - 1)


class Table(NamedTuple):
    """The addresses between which it lies."""

    start: Word
    end: Word


class Phase(NamedTuple):
    """Results of a tile that have the same taps. It has a table of its `Result`s, and one of its `Tap`s in the kernel's
    order. For each length in RUNS, it then has one of the first taps of such runs."""

    results: Table
    taps: Table
    runs: tuple[Table, ...]


class Result(NamedTuple):
    """Its offset in each box. One that only fills up a group has the target's `spare`."""

    source: Word
    target: Word


class Tap(NamedTuple):
    """Its offset from a result's in the source's box, and that of its weight."""

    source: Word
    weight: Word


class Schedule(NamedTuple):
    """The address of the `Phase`s, and their number; and how many places the kernel has."""

    phases: Word
    length: Word
    places: Word


class _AxisPhase(NamedTuple):
    """Along one axis, in positions: the fields of the results, and those of the taps."""

    sources: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray
    places: np.ndarray


class _Sliding:
    """Along one axis, the target has a position for each window."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self.source_length = axis.length
        self.target_length = axis.windows
        self.least = max(axis.reach() // axis.stride, 1)

    def fitted(self, tile: int) -> int:
        return tile

    def extent(self, tile: int) -> int:
        return (tile - 1) * self._axis.stride + self._axis.reach() + 1

    def origins(self, firsts: np.ndarray) -> np.ndarray:
        return firsts * self._axis.stride - self._axis.padding

    def phases(self, tile: int) -> Iterator[_AxisPhase]:
        results = np.arange(tile)
        places = np.arange(self._axis.kernel)
        yield _AxisPhase(results * self._axis.stride, results, places * self._axis.dilation, places)


class _Spreading:
    """Along one axis, the source has a position for each window."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._lowest = -((axis.reach() - axis.padding) // axis.stride)  # the first window that holds position 0
        self.source_length = axis.windows
        self.target_length = axis.length
        self.least = max(axis.reach(), axis.stride)

    def fitted(self, tile: int) -> int:
        """Tiles that start a whole number of strides apart all have the same phases."""
        return min(tile + -tile % self._axis.stride, self.target_length)

    def extent(self, tile: int) -> int:
        return max((tile - 1 + self._axis.padding) // self._axis.stride - self._lowest + 1, 1)

    def origins(self, firsts: np.ndarray) -> np.ndarray:
        return firsts // self._axis.stride + self._lowest

    def phases(self, tile: int) -> Iterator[_AxisPhase]:
        axis = self._axis
        places = np.arange(axis.kernel)
        for first in range(min(axis.stride, tile)):
            results = np.arange(first, tile, axis.stride)
            windows, rest = np.divmod(first + axis.padding - places * axis.dilation, axis.stride)
            yield _AxisPhase(np.arange(len(results)), results, windows[rest == 0] - self._lowest, places[rest == 0])


class WindowPlan:
    """All tiles have one shape, so those at the far edges compute some results that they do not write.

    Sliding takes a source of DOUBLES, and spreading one of SINGLES. Either has room for a target of DOUBLES, and for
    a list of its positions.

    Attributes:
        end: Of the two boxes, in the scratch memory.
        places: How many the kernel has.
        work: For one plane, in the time of one element of a sum.
        words: The last arguments of a kernel: the `Tiles`, the two boxes and the `Schedule`.
    """

    def __init__(self, axes: tuple[Axis, ...], spreads: bool) -> None:
        axes = (Axis(),) * (RANK - len(axes)) + axes
        self._ways = [(_Spreading if spreads else _Sliding)(axis) for axis in axes]
        self._adjoining = not spreads and axes[-1].stride == axes[-1].dilation == 1
        self._kernel = [axis.kernel for axis in axes]
        self._size = SINGLES if spreads else DOUBLES
        lengths = [way.target_length for way in self._ways]
        rough = tile_shape(lengths, [way.least for way in self._ways], self._bytes)
        self._shape = [way.fitted(tile) for way, tile in zip(self._ways, rough, strict=True)]

        self.source = Box.holding(self._extents(self._shape))
        self.target = Box.holding(self._shape, self.source.end(self._size))
        self.end = self.target.end(DOUBLES)
        self.places = math.prod(self._kernel)
        self.work = math.prod(lengths) + math.prod(way.source_length for way in self._ways)
        self.work += math.prod(axis.windows for axis in axes) * self.places // 8
        phases = math.prod(axis.stride for axis in axes) if spreads else 1
        self._usable = self.end <= SCRATCH_SIZE and phases <= _MOST_PHASES
        if self._usable:
            self._tiles = self._tile_table()
            self._tables: list[np.ndarray] = []
            rows = [[phase.results, phase.taps, *phase.runs] for phase in self._each_phase()]
            self._phases = np.array(rows, np.int64)
            self.tiles = Tiles(address(self._tiles), len(self._tiles))
            schedule = Schedule(address(self._phases), len(self._phases), self.places)
            self.words = (*self.tiles, *self.source, *self.target, *schedule)

    def serves(self, more: int) -> bool:
        """Whether a kernel can follow it, and have this many bytes of its own after `end`."""
        return self._usable and self.end + more <= SCRATCH_SIZE

    def _extents(self, shape: list[int]) -> list[int]:
        return [way.extent(tile) for way, tile in zip(self._ways, shape, strict=True)]

    def _bytes(self, shape: list[int]) -> int:
        return math.prod(self._extents(shape)) * self._size + math.prod(shape) * SINGLES

    def _tile_table(self) -> np.ndarray:
        sources, targets = [], []
        for way, tile in zip(self._ways, self._shape, strict=True):
            firsts = np.arange(0, way.target_length, tile)
            sources.append(spans(way.origins(firsts), way.extent(tile), way.source_length))
            targets.append(spans(firsts, tile, way.target_length))
        return tile_table(sources, targets)

    def _pairs(self, first: np.ndarray, second: np.ndarray) -> Table:
        table = np.stack([first.ravel(), second.ravel()], 1, dtype=np.int64)
        self._tables.append(table)
        return Table(address(table), address(table) + table.nbytes)

    def _results(self, sources: np.ndarray, targets: np.ndarray, by_rows: bool) -> Table:
        """In whole groups, which with `by_rows` do not cross from one row to the next."""
        length = self._shape[-1] if by_rows else len(sources)
        filling = (0, 0), (0, -length % TOGETHER)
        sources = np.pad(sources.reshape(-1, length), filling, "edge")
        return self._pairs(sources, np.pad(targets.reshape(-1, length), filling, constant_values=self.target.spare()))

    def _each_phase(self) -> Iterator[Phase]:
        source_steps = self.source.steps(self._size)
        weight_steps = [math.prod(self._kernel[axis + 1 :]) * self._size for axis in range(RANK)]
        in_runs = self._adjoining and self._kernel[-1] >= RUNS[-2] and self._shape[-1] >= _LEAST_FOR_RUNS
        for along in product(*(way.phases(tile) for way, tile in zip(self._ways, self._shape, strict=True))):
            sources = outer_sum([axis.sources for axis in along], source_steps)
            targets = outer_sum([axis.targets for axis in along], self.target.steps(SINGLES))
            offsets = outer_sum([axis.offsets for axis in along], source_steps)
            weights = outer_sum([axis.places for axis in along], weight_steps)
            taps = self._pairs(offsets, weights)
            runs = (*[Table(0, 0)] * (len(RUNS) - 1), taps)
            if in_runs:
                rows = [each.reshape(-1, self._kernel[-1]) for each in (offsets, weights)]
                runs = tuple(self._pairs(rows[0][:, firsts], rows[1][:, firsts]) for firsts in _runs(self._kernel[-1]))
            yield Phase(self._results(sources, targets, in_runs), taps, runs)


def _runs(length: int) -> Iterator[slice]:
    """For each length in RUNS, where its runs start in a row of taps."""
    first = 0
    for run in RUNS:
        stop = length - (length - first) % run
        yield slice(first, stop, run)
        first = stop


window_plan = lru_cache(256)(WindowPlan)
