"""Cuts images into tiles that fit the cache, and runs a kernel on them. Images have three axes, some of length 1."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...._arithmetic.ops import Word
from ..memory import address, new_array
from ..pool import Pooled
from ..threads import split, thread_count

RANK = 3
LANES = 16
SINGLES = 4 * LANES  # the bytes of a position in float32
DOUBLES = 8 * LANES
SCRATCH_SIZE = 32 << 20
_TILE_SIZE = 192 << 10  # about the bytes of a tile's boxes
_WIDEST = 128
# Memory is read by rows, so a tile is this many times as wide as it is high.
_ASPECT = 8


class Planes(NamedTuple):
    """A batch of images: its address, and its strides in bytes. The channels adjoin, or else a row's elements do."""

    address: Word
    image: Word
    channel: Word
    depth: Word
    height: Word
    width: Word


NO_PLANES = Planes(0, 0, 0, 0, 0, 0)


class Batch(NamedTuple):
    images: Word
    channels: Word

    def blocks(self) -> int:
        return -(-self.channels // LANES)


class Span(NamedTuple):
    """Along one axis, the positions of an image that are in a box, and how many of the box's come before them."""

    first: Word
    length: Word
    skipped: Word


class Box(NamedTuple):
    """Where it starts in the scratch memory, and its shape."""

    offset: Word
    depth: Word
    height: Word
    width: Word

    @classmethod
    def holding(cls, shape: Sequence[int], offset: int = 0) -> "Box":
        """With an odd width, the positions of a column do not compete for one place in the cache."""
        depth, height, width = shape
        return cls(offset, depth, height, width | 1)

    def steps(self, size: int) -> tuple[Word, Word, Word]:
        """The strides, for positions of this many bytes."""
        return self.height * self.width * size, self.width * size, size

    def spare(self) -> Word:
        """In a box of SINGLES, the offset of a position after the last."""
        return self.depth * self.height * self.width * SINGLES

    def end(self, size: int) -> int:
        """Rows are copied LANES positions at a time, so the last may overrun."""
        return self.offset + (self.depth * self.height * self.width + LANES) * size


class Tiles(NamedTuple):
    """The address of a table, and its length. Each tile has a `Span` for each axis of the source, then the target."""

    address: Word
    length: Word


class Task(NamedTuple):
    """One thread's memory, and its units of work."""

    scratch: Word
    start: Word
    stop: Word


def tile_shape(lengths: Sequence[int], least: Sequence[int], size_of: Callable[[list[int]], int]) -> list[int]:
    """Halve the target's axes until the boxes are small enough, but none to less than `least`."""
    shape = list(lengths)
    while shape[-1] > max(_WIDEST, 2 * least[-1]):
        shape[-1] = -(-shape[-1] // 2)
    while size_of(shape) > _TILE_SIZE and (axes := [axis for axis in range(RANK) if shape[axis] >= 2 * least[axis]]):
        longest = max(axes, key=lambda axis: shape[axis] / least[axis] / (_ASPECT if axis == RANK - 1 else 1))
        shape[longest] = -(-shape[longest] // 2)
    return shape


def spans(origins: np.ndarray, extents: np.ndarray | int, length: int) -> np.ndarray:
    """The `Span` of each of some boxes, which may reach beyond the axis."""
    first = np.clip(origins, 0, length)
    count = np.clip(origins + extents, 0, length) - first
    return np.stack([first, count, np.where(count > 0, first - origins, 0)], -1)


def tile_table(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> np.ndarray:
    """From the `spans` along each axis."""
    choices = np.indices([len(each) for each in targets]).reshape(RANK, -1)
    columns = [each[choice] for side in (sources, targets) for each, choice in zip(side, choices, strict=True)]
    return np.concatenate(columns, 1, dtype=np.int64)


class _Scratch(Pooled):
    """Pages that no tile needs are never touched."""

    def __init__(self) -> None:
        self._bytes = new_array((SCRATCH_SIZE,), np.dtype(np.uint8))
        self.address = address(self._bytes)


def launch(kernel: Callable[..., int], arguments: tuple[int, ...], units: int, work: int) -> bool:
    """The kernel takes a `Task` first, and returns zero if it has settled every result. Returns whether it has."""

    def some(start: int, stop: int) -> int:
        with _Scratch.take() as scratch:
            return kernel((scratch.address, start, stop, *arguments))

    threads = thread_count(work)
    return not (some(0, units) if threads == 1 else any(split(some, units, threads)))


def with_rank(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """A value for each of the RANK axes, from those of the last few."""
    return (filler,) * (RANK - len(values)) + tuple(values)


def outer_sum(parts: Sequence[np.ndarray], steps: Sequence[int]) -> np.ndarray:
    """The offset of each combination of indices along the axes, in C order."""
    depth, height, width = (part * step for part, step in zip(parts, steps, strict=True))
    return (depth[:, None, None] + height[:, None] + width).reshape(math.prod(map(len, parts)))
