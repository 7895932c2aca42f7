"""Integers that come from a ranking, such as top-k's indices. At a near tie several are right, but not all are."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_FEW = 8
"""The runs are sure to show every candidate of an element that has no more than this."""


class Findings(NamedTuple):
    """Flat masks of an output's elements.

    Attributes:
        wrong: Those whose value is no candidate.
        unconfirmed: Those whose value may be one, though no run gave it.
        vague: Those that have many candidates.
    """

    wrong: np.ndarray
    unconfirmed: np.ndarray
    vague: np.ndarray


class Candidates:
    """The values that each element of an integer result takes under roundings.

    A place and a value are kept as one complex number, so that NumPy can sort and search the pairs.
    """

    def __init__(self, truth: np.ndarray, lengths: set[int]) -> None:
        """`lengths` are those of the inputs' axes, one of which an index probably runs along."""
        self._shape = truth.shape
        self._truth = truth.astype(np.float64).ravel()
        self._lengths = lengths
        self._others = np.zeros(0, np.complex128)
        self._axes_without_repeats = [axis for axis in range(truth.ndim) if not _repeats(truth, axis).any()]

    def add(self, result: np.ndarray) -> None:
        if result.shape != self._shape:
            return
        values = result.astype(np.float64).ravel()
        moved = np.flatnonzero(values != self._truth)
        if moved.size:
            self._others = np.union1d(self._others, moved + 1j * values[moved])
            self._axes_without_repeats = [a for a in self._axes_without_repeats if not _repeats(result, a).any()]

    def judge(self, actual: np.ndarray, further_runs: Iterator[np.ndarray]) -> Findings:
        """`actual` is flat. More runs are taken only while some of its values have not turned up."""
        while (self._unseen(actual) | self._repeated(actual)).any():
            result = next(further_runs, None)
            if result is None:
                break
            self.add(result)
        counts = 1 + np.bincount(self._others.real.astype(np.intp), minlength=actual.size)
        vague = counts > _FEW
        unseen = self._unseen(actual)
        wrong = (unseen & ~(vague & self._in_range(actual))) | self._repeated(actual)
        unconfirmed = unseen & ~wrong
        unconfirmed[unconfirmed] = ~self._seen_nearby(np.flatnonzero(unconfirmed), actual, counts)
        return Findings(wrong, unconfirmed, vague)

    def _unseen(self, actual: np.ndarray) -> np.ndarray:
        unseen = actual != self._truth
        places = np.flatnonzero(unseen)
        unseen[places] = ~np.isin(places + 1j * actual[places], self._others)
        return unseen

    def _repeated(self, actual: np.ndarray) -> np.ndarray:
        """An index that was chosen twice."""
        repeated = np.zeros(self._shape, bool)
        for axis in self._axes_without_repeats:
            repeated |= _repeats(actual.reshape(self._shape), axis)
        return repeated.ravel() & (actual != self._truth)

    def _in_range(self, actual: np.ndarray) -> np.ndarray:
        known = np.concatenate([self._truth, self._others.imag])
        end = min((length for length in self._lengths if length > known.max()), default=known.max() + 1)
        return (actual >= min(known.min(), 0)) & (actual < end) & (actual == np.rint(actual))

    def _seen_nearby(self, places: np.ndarray, actual: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Whether each value turned up in the same row, and close enough to belong to the same group of ties."""
        width = self._shape[-1] if self._shape else 1
        by_value = np.sort(self._others.imag + 1j * self._others.real)
        start = places - places % width
        first = np.maximum(places - counts[places], start)
        last = np.minimum(places + counts[places], start + width - 1)
        values = actual[places]
        return by_value.searchsorted(values + 1j * last, "right") > by_value.searchsorted(values + 1j * first)


def _repeats(x: np.ndarray, axis: int) -> np.ndarray:
    """Which elements equal another along the axis."""
    x = np.moveaxis(x, axis, -1)
    order = x.argsort()
    ranked = np.take_along_axis(x, order, -1)
    equal = ranked[..., 1:] == ranked[..., :-1]
    marked = np.zeros(x.shape, bool)
    marked[..., 1:] = equal
    marked[..., :-1] |= equal
    return np.moveaxis(np.take_along_axis(marked, order.argsort(), -1), -1, axis)
