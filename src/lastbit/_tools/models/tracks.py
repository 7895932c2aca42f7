"""All the calls of one layer, and the ways in which its axes may hold a run's tokens."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from .layer import Layer, Piece
from .layouts import Shape
from .parts import gathered
from .tokens import Grid, Tokens

_CALL = re.compile(r"#(\d+)")
_ITEM = re.compile(r"\[\d+\]")
_CACHE = re.compile(r"(?<![a-z])(cache|past|present)")


class Track(NamedTuple):
    """`label` is that of the first call, or of a list of outputs."""

    label: str
    calls: tuple[Layer, ...]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(layer.values.shape for layer in self.calls)

    def strands(self, count: int) -> list["Track"]:
        """One track for each of a layer's `count` uses in a call of the model."""
        return [Track(self.calls[k].label, self.calls[k::count]) for k in range(count)]


def tracks_of(layers: Sequence[Layer]) -> list[Track]:
    """In the order of their first calls. A call that repeated an earlier result is a layer of its own here."""
    calls: dict[str, dict[int, Layer]] = defaultdict(dict)
    for layer in layers:
        for label in (layer.label, *layer.aliases):
            number = _CALL.search(label)
            named = layer if label == layer.label else replace(layer, name=label, part="", aliases=[])
            calls[_CALL.sub("", label, 1)][int(number[1]) if number else 1] = named
    found = [tuple(numbered[k] for k in sorted(numbered)) for numbered in calls.values()]
    return sorted((Track(own[0].label, own) for own in found), key=lambda track: track.calls[0].index)


def output_tracks(outputs: Sequence[Layer], others: Sequence[Layer], calls: Container[int]) -> list[Track]:
    """A list may have an item for each call, unless the other model has a list of the same name.

    So may a list of lists, if the count of all their items is among these counts of `calls`.
    """
    theirs = {_ITEM.sub("[]", layer.label) for layer in others}
    counts = Counter(_ITEM.sub("", layer.label) for layer in outputs)
    lists: dict[str, list[Layer]] = defaultdict(list)
    for layer in outputs:
        name = _ITEM.sub("", layer.label)
        if _ITEM.sub("[]", layer.label) in theirs:
            name = layer.label
        elif counts[name] not in calls:
            name = _ITEM.sub("", layer.label, 1)
        lists[name].append(layer)
    return [Track(label, tuple(items)) for label, items in lists.items()]


class Form(NamedTuple):
    """The axes for the sequences and for the positions. They are one axis if the batch is flattened."""

    sequences: int | None
    positions: int | None

    @property
    def axes(self) -> Shape:
        return tuple(dict.fromkeys(axis for axis in self if axis is not None))

    def length(self, shape: Shape, grid: Grid) -> int | None:
        """How many of the grid's last positions an array of this shape has, if it fits at all."""
        if len(shape) <= max(self.axes):
            return None
        if self.sequences == self.positions:
            return grid.length if shape[0] == grid.sequences * grid.length else None
        if self.sequences is not None and shape[self.sequences] not in (1, grid.sequences):
            return None
        length = 1 if self.positions is None else shape[self.positions]
        may_be_fewer = self.sequences == 0 and shape[0] == grid.sequences and len(shape) > len(self.axes)
        may_be_fewer &= not (self.positions == 1 and len(shape) > 3 and shape[2] == grid.length)  # those are heads
        is_generated = self == (0, 1) and shape == (grid.sequences, grid.length + 1)  # tokens, with the next one
        return length if length == grid.length or is_generated or (may_be_fewer and length < grid.length) else None

    def rest(self, shape: Shape) -> Shape:
        return tuple(length for axis, length in enumerate(shape) if axis not in self.axes)


# The usual one, attention's heads, a flattened batch, a table of positions, and a row for each sequence.
_FORMS = Form(0, 1), Form(0, 2), Form(0, 0), Form(None, 0), Form(0, None)


class Fit(NamedTuple):
    """A way in which a track holds tokens. `lengths` has each call's count of positions, and 0 if it is missing."""

    track: Track
    tokens: Tokens
    form: Form
    lengths: tuple[int, ...]

    @property
    def rest(self) -> Shape:
        return self.form.rest(self.track.calls[0].values.shape)

    @property
    def width(self) -> int:
        return prod(self.rest)

    @property
    def is_whole(self) -> bool:
        return self.lengths == tuple(grid.length for grid in self.tokens.grids)

    @property
    def is_ahead(self) -> bool:
        """Whether it has the token that follows each position, as the result of generating does."""
        return self.lengths[-1] > self.tokens.grids[-1].length

    def places(self) -> np.ndarray:
        """Where along its positions the track has each shared token. It is negative if it has not."""
        tokens, lengths = self.tokens, np.array(self.lengths)[self.tokens.call]
        if self.form.positions is not None:
            return np.asarray(tokens.place - np.array([grid.length for grid in tokens.grids])[tokens.call] + lengths)
        is_last = np.append((np.diff(tokens.call) != 0) | (np.diff(tokens.sequence) != 0), True)
        return np.asarray(np.where(is_last, lengths, 0) - 1)

    def gather(self, chosen: np.ndarray, lengths: Shape) -> Layer:
        """The chosen tokens, as sequences and positions of these `lengths`."""
        calls, sequences, places = self.tokens.call[chosen], self.tokens.sequence[chosen], self.places()[chosen]
        pieces, form = [], self.form
        for call, layer in enumerate(self.track.calls, len(self.lengths) - len(self.track.calls)):
            if len(rows := np.flatnonzero(calls == call)):
                if form.sequences == form.positions:
                    index = [sequences[rows] * self.tokens.grids[call].length + places[rows]]
                else:
                    along = zip(form, (sequences, places), strict=True)
                    index = [x[rows] % layer.values.shape[axis] for axis, x in along if axis is not None]
                pieces.append(Piece(layer, form.axes, tuple(index), rows))
        first, axes = self.track.calls[0], form.axes if len(form.axes) == 2 else (0, 1)
        is_alike = len(self.track.calls) == 1 and tuple(first.values.shape[k] for k in form.axes) == lengths
        if is_alike and (np.ravel_multi_index(pieces[0].indices, lengths) == pieces[0].rows).all():
            return replace(first, aliases=[])
        return gathered(replace(first, aliases=[]), pieces, lengths, axes)


def is_cache(output: Track) -> bool:
    """Whether its name says so, or it has heads and lies in a nest of tuples."""
    return bool(_CACHE.search(output.label)) or (len(output.shapes[0]) == 4 and "]" in output.label)


def _is_square(shape: Shape, grid: Grid) -> bool:
    """Whether it may hold attention's weights, which have the padding along two axes."""
    return len(shape) > 3 and shape[-2:] == (grid.length, grid.length)


def _is_possible(fit: Fit) -> bool:
    """Only tokens run ahead, and several of them are no one position's result."""
    if fit.track.calls[0].is_float:
        return not fit.is_ahead
    return fit.form.positions is not None or fit.width == 1


def fits(track: Track, tokens: Tokens) -> Iterator[Fit]:
    """A track with fewer calls than the model has the last ones."""
    missing = len(tokens.grids) - len(track.calls)
    if missing < 0 or (tokens.is_padded and _is_square(track.shapes[0], tokens.grids[missing])):
        return
    for form in _FORMS:
        lengths = [
            form.length(shape, grid) or 0 for shape, grid in zip(track.shapes, tokens.grids[missing:], strict=True)
        ]
        if all(lengths) and len({form.rest(shape) for shape in track.shapes}) == 1:
            fit = Fit(track, tokens, form, (0,) * missing + tuple(lengths))
            if _is_possible(fit):
                yield fit
