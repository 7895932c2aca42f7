"""The ways in which two arrays of one size may hold the same values: reshapes, and a transposition of either."""

from functools import lru_cache
from itertools import accumulate, permutations
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from .sums import squeezed

Shape = tuple[int, ...]
_MOST_AXES = 5  # more have too many orders to try
SAMPLE = 256  # elements, by which layers are paired


class Layout(NamedTuple):
    """Orders for the axes of each side, in which both read alike. Axes of length 1 are not counted."""

    actual: Shape
    expected: Shape

    @property
    def transposes(self) -> bool:
        return any(order != tuple(sorted(order)) for order in self)

    def swapped(self) -> "Layout":
        return Layout(self.expected, self.actual)

    def arrange(self, actual: np.ndarray, shape: Shape) -> np.ndarray:
        """`actual` in the expected shape."""
        lengths = squeezed(shape)
        common = actual.reshape(squeezed(actual.shape)).transpose(self.actual)
        return common.reshape([lengths[k] for k in self.expected]).transpose(np.argsort(self.expected)).reshape(shape)

    def places(self, actual: Shape, expected: Shape) -> np.ndarray:
        """Where an actual array has the elements that `sample_places` picks from an expected one."""
        actual, expected = squeezed(actual), squeezed(expected)
        index = np.unravel_index(sample_places(prod(expected)), expected)
        common = np.ravel_multi_index([index[k] for k in self.expected], [expected[k] for k in self.expected])
        index = np.unravel_index(common, [actual[k] for k in self.actual])
        return np.asarray(np.ravel_multi_index([index[k] for k in np.argsort(self.actual)], actual))


@lru_cache(1024)
def sample_places(size: int) -> np.ndarray:
    return np.arange(size) if size <= SAMPLE else np.random.default_rng(size).integers(size, size=SAMPLE)


def nests(one: Shape, other: Shape) -> bool:
    """Whether one shape comes from the other by merging axes."""
    ends, other_ends = ({1, *accumulate(shape, mul)} for shape in (one, other))
    return prod(one) == prod(other) and (ends <= other_ends or other_ends <= ends)


def plain(actual: Shape, expected: Shape) -> Layout:
    return Layout(tuple(range(len(squeezed(actual)))), tuple(range(len(squeezed(expected)))))


@lru_cache(4096)
def layouts(actual: Shape, expected: Shape) -> tuple[Layout, ...]:
    """A mere reshape comes first. Only the side with more axes is transposed."""
    first, actual, expected = plain(actual, expected), squeezed(actual), squeezed(expected)
    if len(actual) < len(expected):
        return tuple(layout.swapped() for layout in layouts(expected, actual))
    orders = list(permutations(first.actual))[1:] if len(actual) <= _MOST_AXES else []
    fitting = [order for order in orders if nests(tuple(actual[k] for k in order), expected)]
    return first, *(Layout(order, first.expected) for order in fitting)


def output_layouts(actual: Shape, expected: Shape) -> tuple[Layout, ...]:
    """Those that outputs may differ by. A square that is transposed is wrong, and so is a reshape in its place."""
    first, *others = layouts(actual, expected)
    if squeezed(actual) == squeezed(expected):
        last = len(first.actual) - 1
        moves = [(*range(k), last, *range(k, last)) for k in (0, 1)] if len(actual) > 3 else []
        moves += [tuple(map(int, np.argsort(move))) for move in moves]
        return first, *(layout for layout in others if layout.actual in moves)
    return (first, *others) if nests(actual, expected) or not others else tuple(others)
