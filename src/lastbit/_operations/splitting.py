"""How an operation runs on an array that lies in pieces, such as chunks or shards, with the bits of the whole."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, Self

import numpy as np

# Where a piece lies along one axis of the whole: consecutive indices, or any others.
Span = range | np.ndarray


class Split(NamedTuple):
    """A label for each axis of each input and result, as in `einsum`. Axes with one label are cut in the same places.

    A label of the inputs is either in every result, and then each piece is worked on alone; or in none, and then the
    pieces' partial results are merged. An axis with no label, None, is never cut.

    Attributes:
        steps: For some labels, a number whose multiples are the only places to cut; 0 for nowhere.
        positional: The number of an input, a small array on the host, that `for_piece` adapts to each piece.
    """

    inputs: Sequence[Sequence[Hashable]]
    results: Sequence[Sequence[Hashable]]
    steps: Mapping[Hashable, int] = MappingProxyType({})
    positional: int | None = None

    def step(self, label: Hashable) -> int:
        return 0 if label is None else self.steps.get(label, 1)

    @property
    def kept(self) -> list[Hashable]:
        return [label for label in self.results[0] if label is not None]

    def merged_labels(self, inputs: Collection[int]) -> list[Hashable]:
        """The labels of some inputs that are in no result."""
        labels = dict.fromkeys(label for index in inputs for label in self.inputs[index])
        return [label for label in labels if label is not None and label not in self.results[0]]


def along_axis(rank: int, axis: int) -> Split:
    """The split of an operation of one array that needs one axis whole."""
    return Split([range(-rank, 0)], [range(-rank, 0)], {axis: 0})


class Partial(Protocol):
    """What some pieces give before rounding. It must pickle, for Dask, and suit `partial_words.to_words`, for ranks."""

    def merge(self, other: Self) -> Self: ...


def run_starts(spans: Sequence[Span], whole: Sequence[int]) -> np.ndarray:
    """The position in the whole at which each run of a piece starts, as an array over the piece's leading axes.

    A run takes in all the other axes, and its positions are consecutive.
    """
    split = [axis for axis, span in enumerate(spans) if len(span) != whole[axis]]
    leading = split[-1] + (not isinstance(spans[split[-1]], range)) if split else 0
    starts = np.zeros((), np.int64)
    for axis, span in enumerate(spans[:leading]):
        indices = np.arange(span.start, span.stop) if isinstance(span, range) else span
        starts = np.add.outer(starts * whole[axis], indices)
    first = spans[leading][0] if leading < len(spans) and len(spans[leading]) else 0
    return np.asarray(starts * math.prod(whole[leading:]) + first * math.prod(whole[leading + 1 :]))
