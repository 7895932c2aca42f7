"""Finds the positions that two runs share, from a layer that has one row for each token, such as an embedding.

Rows that are alike get one letter. Each run is then a text, and each sequence of one is sought in the other.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from ..checks.patterns import TINY

_CHANNELS = 64  # of each row, by which rows are told apart
_AT_ONCE = 1024  # rows, which bounds the memory
_ALIKE = 0.9  # the least cosine between the two models' rows for one token
_SAME = 1e-5  # cosines that are nearer than this belong to one token
_DIGITS = 2  # of a cosine in a deep layer, that may decide between two places
_BREAK = "\0"  # ends a sequence in the text


class Grid(NamedTuple):
    """The tokens of one call."""

    sequences: int
    length: int


class Tokens(NamedTuple):
    """Where one run has each shared position: in which call, in which sequence of its batch, and at which place."""

    grids: tuple[Grid, ...]
    call: np.ndarray
    sequence: np.ndarray
    place: np.ndarray
    is_padded: bool

    @property
    def total(self) -> int:
        return sum(grid.sequences * grid.length for grid in self.grids)

    def joined(self) -> "Tokens":
        """As if the calls were one, if they continue the same sequences."""
        if len({grid.sequences for grid in self.grids}) > 1:
            return self
        ends = np.cumsum([0, *(grid.length for grid in self.grids)])
        grid = Grid(self.grids[0].sequences, int(ends[-1]))
        return Tokens((grid,), 0 * self.call, self.sequence, ends[self.call] + self.place, self.is_padded)


class Overlap(NamedTuple):
    """The shared positions, in the expected run's order.

    Attributes:
        is_shifted: Some sequence starts after padding, so a model may number its positions from another start.
        diverges: Each run has tokens that the other lacks.
        skipped: How many positions both runs have, but were taken for padding on the left.
    """

    actual: Tokens
    expected: Tokens
    is_shifted: bool
    diverges: bool
    skipped: int = 0

    @property
    def sides(self) -> tuple[Tokens, Tokens]:
        return self.actual, self.expected


class Run(NamedTuple):
    """Each call's array of sequences, positions and channels: from the layer that shows tokens, and a deep one.

    `source` has the tokens that were lined up before these, as an encoder's are before its decoder's.
    """

    shallow: Sequence[np.ndarray]
    deep: Sequence[np.ndarray]
    source: Tokens | None


class _Text:
    """A run's tokens, sequence after sequence. Calls with batches of one size are taken to continue each other."""

    def __init__(self, run: Run) -> None:
        self.grids = tuple(Grid(*x.shape[:2]) for x in run.shallow)
        self.spans: list[range] = []  # each sequence of each call
        starts = np.cumsum([0, *(grid.sequences * grid.length for grid in self.grids)])
        columns, end = [], 0
        for sequences, group in groupby(range(len(self.grids)), lambda call: self.grids[call].sequences):
            calls = list(group)
            for sequence in range(sequences):
                for call in calls:
                    places = np.arange(length := self.grids[call].length)
                    rows = starts[call] + sequence * length + places
                    columns.append(np.stack(np.broadcast_arrays(call, sequence, places, rows)))
                    self.spans.append(range(end, end := end + length))
                columns.append(np.full((4, 1), -1))
                end += 1
        self.call, self.sequence, self.place, rows = np.concatenate(columns, 1)
        self.shallow, self.deep = _directions(run.shallow)[rows], _directions(run.deep)[rows]
        # Decoders may write the same tokens from other sources. One whose source has no partner has none itself.
        self.is_orphan = np.zeros(end, bool)
        if run.source and len({grid.sequences for grid in (*self.grids, *run.source.grids)}) == 1:
            self.is_orphan = ~np.isin(self.sequence, run.source.sequence)
        self.letters = ""
        self.padding = np.zeros(end, bool)

    def spell(self, numbers: np.ndarray) -> None:
        self.letters = "".join(map(chr, np.where(self.call < 0, 0, numbers + 1).tolist()))

    def repeated_at_starts(self) -> set[str]:
        if [grid.length for grid in self.grids[:2]] == [1, 2]:
            return set()  # a loop without a cache starts again
        return {text[0] for text in self.letters.split(_BREAK) if len(set(text)) > 1 and text[0] == text[1]}

    def mark_padding(self, letters: set[str]) -> None:
        """Padding on the left attends to nothing, so kernels rightly disagree there."""
        for found in re.finditer(f"(?<![^{_BREAK}])([^{_BREAK}])\\1*", self.letters):
            self.padding[found.start() : found.end()] = found[1] in letters

    def opens_at(self, k: int) -> bool:
        return not k or self.letters[k - 1] == _BREAK or bool(self.padding[k - 1])

    def cores(self, span: range) -> Iterator[range]:
        """A sequence, and then that sequence without what may be padding on its right or left."""
        span = span[int(self.padding[span.start : span.stop].sum()) :]
        text = self.letters[span.start : span.stop]
        if text:
            yield span
            shorter = span[: len(text.rstrip(text[-1]))], span[len(text) - len(text.lstrip(text[0])) :]
            yield from (core for core in shorter if len(core) > 1)

    def tokens(self, shared: np.ndarray) -> Tokens:
        left = np.ones(len(self.letters), bool)
        left[shared] = False
        partly = [span for span in self.spans if not left[span.start : span.stop].all()]
        edged = (span for span in partly if left[span[-1]] or (left[span[0]] and self.opens_at(span[0])))
        rests = ({self.letters[k] for k in span if left[k] and not self.padding[k]} for span in edged)
        is_padded = bool(self.padding.any()) or any(len(rest) == 1 for rest in rests)
        return Tokens(self.grids, self.call[shared], self.sequence[shared], self.place[shared], is_padded)


def _directions(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Some channels of each row, with a length of 1, so that a wrong scale does not hide a token.

    A last channel gives rows of zeros, as padding may be, a direction of their own.
    """
    step = max(1, arrays[0].shape[-1] // _CHANNELS)
    with np.errstate(all="ignore"):
        some = [x[..., ::step].astype(np.float64) for x in arrays]
        rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in some])
        rows = np.nan_to_num(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY))
    return np.column_stack([rows, ~rows.any(1)]).astype(np.float32)


def alike(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each row, whether the two may be one token's."""
    return np.asarray((_directions([actual]) * _directions([expected])).sum(1) > _ALIKE)


def _nearest(rows: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the first of the table's that is as near as any, and its cosine."""
    found, best = [], []
    for start in range(0, len(rows), _AT_ONCE):
        cosines = rows[start : start + _AT_ONCE] @ table.T
        best.append(cosines.max(1))
        found.append((cosines >= best[-1][:, None] - _SAME).argmax(1))
    return np.concatenate(found), np.concatenate(best)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and each row's place among them. Bytes sort far faster than rows do."""
    _, firsts, places = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    return rows[firsts], places


def _spell(actual: _Text, expected: _Text) -> None:
    (own, own_places), (table, places) = _distinct(actual.shallow), _distinct(expected.shallow)
    numbers = _nearest(table, table)[0]
    nearest, cosines = _nearest(own, table)
    expected.spell(numbers[places])
    actual.spell(np.where(cosines > _ALIKE, numbers[nearest], len(table) + np.arange(len(own)))[own_places])
    repeated = actual.repeated_at_starts() | expected.repeated_at_starts()
    for text in (actual, expected):
        text.mark_padding(repeated)


class _Search:
    """Seeks each sequence of one text in another. `found` has the place in the first of each letter of the second."""

    def __init__(self, text: _Text, other: _Text) -> None:
        self.text, self.other = text, other
        self.found = np.full(len(other.letters), -1)
        self.has_strays = False
        self._next = -1  # where the sequence that was last found would go on
        for span in text.spans:
            if not text.is_orphan[span.start]:
                self._seek(span)
        self.found[other.padding] = -1

    def diverges(self) -> bool:
        """Whether each text has tokens that the other lacks. A call that only goes on for longer has none."""
        other, is_found = self.other, self.found >= 0
        last = np.maximum.accumulate(np.where(is_found | (other.call < 0), np.arange(len(is_found)), 0))
        goes_on = is_found[last] & (other.call[last] == other.call) & (self.text.call[self.found[last] + 1] < 0)
        return self.has_strays and bool((~is_found & ~goes_on & (other.call >= 0) & ~other.padding).any())

    def _seek(self, span: range) -> None:
        for core in self.text.cores(span):
            if starts := self._starts(core):
                start = starts[0] if len(starts) == 1 else max(starts, key=lambda k: self._merit(core, k))
                places = self.found[start : start + len(core)]
                places[places < 0] = np.array(core)[places < 0]
                self._next = start + len(core)
                return
        self._next = -1
        self.has_strays |= not self.text.padding[span[-1]]

    def _starts(self, core: range) -> list[int]:
        letters, goes_on = self.text.letters[core.start : core.stop], not self.text.opens_at(core.start)
        if goes_on and self._next >= 0 and self.other.letters.startswith(letters, self._next):
            return [self._next]
        starts, start = [], -1
        while (start := self.other.letters.find(letters, start + 1)) >= 0:
            if not self.other.is_orphan[start]:
                starts.append(start)
        if goes_on and len(core) == 1:  # the same token elsewhere has another past
            return [k for k in starts if self.other.opens_at(k) and self.found[k] < 0]
        return starts

    def _merit(self, core: range, start: int) -> tuple[float, ...]:
        """Tokens repeat, so it takes what follows them, or a layer that has seen their past, to tell where they are."""
        there = slice(start, start + len(core))
        following = map(eq, self.text.letters[core.start :], self.other.letters[start:])
        ahead = sum(takewhile(bool, following)) if len(core) == 1 else 0
        cosine = float(np.vdot(self.text.deep[core.start : core.stop], self.other.deep[there])) / len(core)
        return ahead, round(cosine, _DIGITS), bool((self.found[there] < 0).all()), cosine


def overlap(actual: Run, expected: Run) -> Overlap | None:
    """None if the runs share no sequence."""
    texts = _Text(actual), _Text(expected)
    _spell(*texts)
    best = max(_Search(*texts), _Search(*texts[::-1]), key=lambda search: (search.found >= 0).sum())
    sought = np.flatnonzero(best.found >= 0)
    if not len(sought):
        return None
    own, theirs = (best.found[sought], sought) if best.text is texts[0] else (sought, best.found[sought])
    order = np.argsort(theirs)
    tokens = texts[0].tokens(own[order]), texts[1].tokens(theirs[order])
    is_shifted = bool((tokens[0].joined().place != tokens[1].joined().place).any())
    is_shifted &= any(side.is_padded for side in tokens)
    skipped = min(int(text.padding.sum()) for text in texts)
    return Overlap(*tokens, is_shifted, best.diverges(), skipped)
