"""Cuts a fused layer, such as one product for queries, keys and values, into the layers of the other model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from .layer import Layer, Piece
from .layouts import Shape, layouts, sample_places
from .parts import gathered
from .resemblance import distances, sampled

_MOST_PARTS = 24  # this and the next bound the cuts that are tried
_MOST_HEADS = 128
_SMALLEST = 4  # fewer elements would match some cut by chance


class Cut(NamedTuple):
    """Along an axis, `width` indices from `start` on, in each run of `period`."""

    axis: int
    start: int
    width: int
    period: int

    def indices(self, shape: Shape) -> np.ndarray:
        return np.arange(shape[self.axis]).reshape(-1, self.period)[:, self.start : self.start + self.width].ravel()

    def shape(self, whole: Shape) -> Shape:
        return tuple(n // self.period * self.width if k == self.axis else n for k, n in enumerate(whole))


def _cuts(shape: Shape, size: int) -> Iterator[Cut]:
    """The parts of this size: side by side, or interleaved head by head."""
    for axis in {len(shape) - 1, 1 if len(shape) > 2 else len(shape) - 1}:
        length = shape[axis]
        width, rest = divmod(size * length, prod(shape))
        if rest or not length / _MOST_PARTS <= width < length:
            continue
        for heads in (n for n in range(1, min(width, _MOST_HEADS) + 1) if width % n == length % n == 0):
            own, period = width // heads, length // heads
            starts = {0, own, 2 * own, period - own, period - 2 * own} | (
                set() if heads > 1 else {*range(0, period, own)}
            )
            yield from (Cut(axis, start, own, period) for start in sorted(starts) if 0 <= start <= period - own)


@lru_cache(256)
def _places(whole: Shape, shape: Shape) -> tuple[list[Cut], np.ndarray]:
    """Each cut, once for each layout, and where it has the sample of an array of this shape."""
    cuts, places = [], []
    for cut in _cuts(whole, prod(shape)):
        for layout in layouts(cut.shape(whole), shape):
            index = list(np.unravel_index(layout.places(cut.shape(whole), shape), cut.shape(whole)))
            index[cut.axis] = cut.indices(whole)[index[cut.axis]]
            cuts.append(cut)
            places.append(np.ravel_multi_index(index, whole))
    return cuts, np.array(places)


def split(whole: Layer, others: Sequence[Layer], near: float) -> list[Layer]:
    """The parts of `whole`, if any of them is this near to one of `others`. Else nothing."""
    shape, found = whole.values.shape, []
    for other in others:
        if shape and _SMALLEST <= other.values.size < whole.values.size:
            cuts, places = _places(shape, other.values.shape)
            if cuts:
                own = sampled([other.values], sample_places(other.values.size))
                distance = distances(own, sampled(list(whole.values.take(places)), np.arange(own.size)))[0][0]
                if distance.min() < near and own.std():
                    found.append((distance.min(), cuts[distance.argmin()]))
    chosen: list[Cut] = []
    for _, cut in sorted(found):
        if all(_are_apart(cut, old) for old in chosen):
            chosen.append(cut)
    return [_part(whole, cut) for cut in _completed(sorted(chosen))] if chosen else []


def split_in_order(whole: Layer, others: Sequence[Layer]) -> list[Layer]:
    """The parts of `whole`, if the first few of `others` would fill its last axis."""
    shape, sizes = whole.values.shape, [other.values.size for other in others[:3]]
    for count in range(2, len(sizes) + 1) if len(shape) > 1 else ():
        rows = prod(shape[:-1])
        if sum(sizes[:count]) == whole.values.size and not any(size % rows for size in sizes[:count]):
            cuts = (Cut(len(shape) - 1, sum(sizes[:k]) // rows, sizes[k] // rows, shape[-1]) for k in range(count))
            return [_part(whole, cut) for cut in cuts]
    return []


def _are_apart(one: Cut, other: Cut) -> bool:
    alike = (one.axis, one.period) == (other.axis, other.period)
    return alike and (one.start + one.width <= other.start or other.start + other.width <= one.start)


def _completed(cuts: list[Cut]) -> Iterator[Cut]:
    """These cuts, and what lies between them: a part that is wrong resembles nothing."""
    start, first = 0, cuts[0]
    for cut in [*cuts, first._replace(start=first.period, width=0)]:
        if gap := cut.start - start:
            width = first.width if gap == 2 * first.width and len(cuts) == 1 else gap
            yield from (first._replace(start=k, width=width) for k in range(start, cut.start, width))
        if cut.width:
            yield cut
        start = cut.start + cut.width


def _part(whole: Layer, cut: Cut) -> Layer:
    indices = cut.indices(whole.values.shape)
    heads = f" of each {cut.period}" if cut.period < whole.values.shape[cut.axis] else ""
    named = replace(whole, part=f"{whole.part} ({cut.start}:{cut.start + cut.width}{heads})", aliases=[])
    piece = Piece(whole, (cut.axis,), (indices,), np.arange(len(indices)))
    return gathered(named, [piece], indices.shape, (cut.axis,))
