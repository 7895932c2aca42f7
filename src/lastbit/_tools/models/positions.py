"""Lines up two runs that hold the same tokens in other shapes: decoded or in one pass, padded or not.

Each layer's calls become one layer, which has only the positions that both runs have. Pairing then goes on as usual.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from math import prod
from typing import NamedTuple

import numpy as np

from .layer import Layer
from .layouts import Shape
from .resemblance import family
from .tokens import Grid, Overlap, Run, Tokens, alike, overlap
from .tracks import Fit, Track, fits, is_cache, output_tracks, tracks_of

_OPENERS = 4  # a model's first layers, among which one shows its tokens
_MOST_TRIED = 12  # pairs of layers, in which tokens are sought
_NARROW = 4  # times fewer channels than the first layer has
_RARE = 4  # times fewer layers of one size than of another
_FEWEST_CHANNELS = 8  # rows of fewer are alike by chance


@dataclass
class Side:
    """A run's layers: those to pair, and those whose positions could not be told."""

    layers: list[Layer] = field(default_factory=list)
    aside: list[Layer] = field(default_factory=list)


class Lineup(NamedTuple):
    """The layers of two runs, at the positions that both have.

    Attributes:
        overlaps: Empty if there was nothing to line up.
        is_throughout: False if only the last layer's positions differ, as when it gives the last logits alone.
        partial: For each layer that was compared at fewer positions, how many.
    """

    actual: Side
    expected: Side
    overlaps: list[Overlap]
    is_throughout: bool
    partial: dict[str, int]


def line_up(actual: Sequence[Layer], expected: Sequence[Layer]) -> Lineup:
    tracks = [tracks_of([layer for layer in side if not layer.is_output]) for side in (actual, expected)]
    with_rows = [[track for track in side if _has_rows(track)] for side in tracks]
    throughout = list(_overlaps(*with_rows))
    if not (overlaps := throughout or _endings(*with_rows)):
        return Lineup(Side(list(actual)), Side(list(expected)), [], False, {})
    lineup = Lineup(Side(), Side(), overlaps, bool(throughout), {})
    ends = [[layer for layer in side if layer.is_output] for side in (actual, expected)]
    liner = _Liner(lineup)
    liner.line_layers(tracks)
    calls = [{len(found.sides[side].grids) for found in overlaps} for side in (0, 1)]
    liner.line_outputs([output_tracks(ends[side], ends[1 - side], calls[side]) for side in (0, 1)])
    for side, recorded in ((lineup.actual, actual), (lineup.expected, expected)):
        side.layers.sort(key=lambda layer: layer.index)
        _trace_to_first_calls(side.layers, tracks_of(recorded))
    return lineup


def _rows(track: Track) -> list[np.ndarray]:
    return [layer.values.reshape(-1, *layer.values.shape[-2:]) for layer in track.calls]


def _has_rows(track: Track) -> bool:
    """Whether it may have a row for each token. A convolution that lacks some has the wrong padding."""
    first, width = track.calls[0], track.shapes[0][-1:]
    is_convolution = "Conv" in first.kind and first.kind != "Conv1D"  # GPT-2's name for a plain product
    is_even = all(len(shape) in (2, 3) and shape[-1:] == width for shape in track.shapes)
    return first.is_float and is_even and width[0] >= _FEWEST_CHANNELS and not is_convolution


def _is_embedding(track: Track) -> bool:
    return family(track.calls[0].kind) == "embedding" or "embed" in track.label.lower()


def _openers(tracks: list[Track]) -> list[Track]:
    """The layers that may show tokens: the first few, and any embedding, such as a decoder's."""
    embeds = filter(_is_embedding, tracks[_OPENERS:])
    # A narrow table, such as T5's bias for each distance, has no row for each token.
    return [*tracks[:_OPENERS], *(x for x in embeds if _NARROW * x.shapes[0][-1] > tracks[0].shapes[0][-1])]


def _run(track: Track, tracks: list[Track], source: Tokens | None) -> Run:
    deep = next((x for x in reversed(tracks) if x.shapes == track.shapes), track)
    return Run(_rows(track), _rows(deep), source)


def _overlaps(actual: list[Track], expected: list[Track]) -> Iterator[Overlap]:
    """One for each set of tokens that the runs hold in other shapes. An encoder and its decoder have two."""
    places = product(enumerate(_openers(actual)), enumerate(_openers(expected)))
    ranked = sorted(places, key=lambda two: two[0][0] + two[1][0])
    twos = [(one, other) for (_, one), (_, other) in ranked if one.shapes[0][-1] == other.shapes[0][-1]]
    even = {_sizes(one) for one, other in twos if _sizes(one) == _sizes(other)}
    if twos and _may_be_moved(*twos[0]):
        even.remove(_sizes(twos[0][0]))
    counts = [Counter(map(_sizes, side)) for side in (actual, expected)]
    twos = [two for two in twos if not (even.issuperset(map(_sizes, two)) or _is_a_part(*two, counts))]
    twos.sort(key=lambda two: (two[0].label != two[1].label, not even.isdisjoint(map(_sizes, two))))
    known: list[Overlap] = []

    def is_lined(track: Track, side: int) -> bool:
        found = (fit for x in known for uses in _fits(track, x.sides[side]) for fit in uses)
        return _sizes(track) in even or any(fit.is_whole for fit in found)

    def is_new(two: tuple[Track, Track]) -> bool:
        return not known or not (is_lined(two[0], 0) and is_lined(two[1], 1))

    for two in islice(filter(is_new, twos), _MOST_TRIED):
        if found := _overlap(two, (actual, expected), known[0].sides if known else (None, None)):
            known.append(found)
            yield found


def _sizes(track: Track) -> Shape:
    """How many rows each call has."""
    return tuple(prod(shape[:-1]) for shape in track.shapes)


def _is_a_part(actual: Track, expected: Track, counts: list[Counter[Shape]]) -> bool:
    """Whether one only feeds layers of the other's size, as patches do without a class token. That size is shared."""
    own, other = _sizes(actual), _sizes(expected)
    return _RARE * counts[0][own] < counts[0][other] or _RARE * counts[1][other] < counts[1][own]


def _may_be_moved(actual: Track, expected: Track) -> bool:
    """Whether one is padded on the left and the other on the right. Else equal shapes hold equal positions."""
    own, other = _rows(actual)[0], _rows(expected)[0]
    if actual.shapes != expected.shapes or own.shape[1] < 3:
        return False
    for left, right in ((own, other), (other, own)):
        is_moved = alike(left[:, 0], right[:, -1]) & ~alike(left[:, 0], right[:, 0])
        # One row of padding looks like a wrong shift, which a table of tokens cannot make.
        if (is_moved & (_is_embedding(expected) | (left[:, 0] == left[:, 1]).all(-1))).any():
            return True
    return False


def _endings(actual: list[Track], expected: list[Track]) -> list[Overlap]:
    """The last layer may be computed for the last positions only."""
    shapes = [shape for side in (actual, expected) for track in side[-1:] for shape in track.shapes]
    if not (actual and expected) or [len(shape) for shape in shapes] != [3, 3]:
        return []
    if shapes[0][::2] != shapes[1][::2] or shapes[0] == shapes[1]:
        return []
    length = min(shape[1] for shape in shapes)
    sequences, places = np.divmod(np.arange(shapes[0][0] * length), length)
    own, other = (Tokens((Grid(*x[:2]),), 0 * places, sequences, places + x[1] - length, False) for x in shapes)
    rows = (side[-1].calls[0].values[:, -length:] for side in (actual, expected))
    return [Overlap(own, other, False, False)] if length == 1 or alike(*rows).all() else []


def _overlap(two: Sequence[Track], tracks: Sequence[list[Track]], sources: Sequence[Tokens | None]) -> Overlap | None:
    """A tap in a loop over blocks has several uses in each call, and only the first shows the tokens."""
    fewer, more = sorted(len(track.calls) for track in two)
    options = []
    for uses in sorted({1, 1 if more % fewer else fewer}, reverse=True):
        strands = [track.strands(uses) for track in two]
        is_loop = all(len({strand.shapes for strand in side}) == 1 for side in strands)
        if is_loop and (found := overlap(*(_run(strands[side][0], tracks[side], sources[side]) for side in (0, 1)))):
            options.append(found)
    best = max(options, key=lambda x: len(x.actual.call) / min(x.actual.total, x.expected.total), default=None)
    if best is None or (len({*best.actual.grids, *best.expected.grids}) == 1 and not best.is_shifted):
        return None  # a block that is used once more or less is no other shape
    return best


def _fits(track: Track, tokens: Tokens) -> list[list[Fit]]:
    """The fits of each of the layer's uses in a call of the model; or nothing, unless all have some."""
    uses, rest = divmod(len(track.calls), len(tokens.grids))
    found = [] if rest else [list(fits(strand, tokens)) for strand in track.strands(uses)]
    return found if all(found) else []


class _Option(NamedTuple):
    overlap: int
    fit: Fit

    @property
    def key(self) -> tuple[int, ...]:
        return self.overlap, self.fit.width, self.fit.is_ahead


_Options = dict[str, list[_Option]]
"""By label, the likeliest first."""


class _Liner:
    """Fills a lineup. Lists of two have the actual side first."""

    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup
        self.sides = lineup.actual, lineup.expected
        self._made: dict[tuple[object, ...], Layer] = {}
        self._listed: dict[int, Layer] = {}  # by the identity of their values

    def line_layers(self, tracks: list[list[Track]]) -> None:
        options: list[_Options] = [defaultdict(list), defaultdict(list)]
        aside: list[tuple[int, Track]] = []
        is_moved = any(found.actual.grids == found.expected.grids for found in self.lineup.overlaps)
        for side in (0, 1):
            namesakes = {track.label: track.shapes for track in tracks[1 - side]}
            shapes = set(namesakes.values())
            for track in tracks[side]:
                # What has one shape in both runs, as an encoder may, is left as it is.
                is_alike = namesakes.get(track.label) == track.shapes
                is_alike |= not self.lineup.is_throughout and track.shapes in shapes
                found = [] if is_alike and not is_moved else self._layer_options(track, side)
                for option in found:
                    options[side][option.fit.track.label].append(option)
                if not found and track.shapes in shapes and not is_moved:
                    for layer in track.calls:
                        self._list(side, replace(layer, aliases=[]), self.sides[side].layers)
                elif not found:
                    aside.append((side, track))
        aside += self._line(options)
        for side, track in sorted(aside, key=lambda found: found[1].calls[0].index):
            self._list(side, replace(track.calls[0], aliases=[]), self.sides[side].aside)

    def _layer_options(self, track: Track, side: int) -> list[_Option]:
        """A decoder's step fits the end of the encoder's tokens too, so tokens that it has in full come first."""
        by_overlap = [
            [_Option(k, fit) for uses in _fits(track, found.sides[side]) for fit in uses]
            for k, found in reversed(list(enumerate(self.lineup.overlaps)))
        ]
        whole = [options for options in by_overlap if any(option.fit.is_whole for option in options)]
        return [option for options in whole or by_overlap for option in options]

    def line_outputs(self, tracks: list[list[Track]]) -> None:
        """Outputs of one size were lined up by the models' own code, and lose only their padding. Caches were not."""
        options: list[_Options] = [{}, {}]
        left: list[tuple[int, Track]] = []
        for side in (0, 1):
            sizes = {track.calls[0].values.size for track in tracks[1 - side] if len(track.calls) == 1}
            for track in tracks[side]:
                if len(track.calls) > 1 and (found := list(self._output_options(track, side, False))):
                    options[side][track.label] = found
                    continue
                for item in track.strands(len(track.calls)):
                    is_even = item.calls[0].values.size in sizes and not is_cache(item)
                    if found := list(self._output_options(item, side, is_even)):
                        options[side][item.label] = found
                    else:
                        left.append((side, item))
        have_same_tokens = all(len(x.call) == x.total for found in self.lineup.overlaps for x in found.sides)
        for side, track in (*left, *self._line(options)):
            is_comparable = have_same_tokens or not is_cache(track)
            (self.sides[side].layers if is_comparable else self.sides[side].aside).extend(track.calls)

    def _output_options(self, track: Track, side: int, is_even: bool) -> Iterator[_Option]:
        """A cache that lacks some positions may be a window or a ring, so its shape does not tell which it has."""
        for k, found in reversed(list(enumerate(self.lineup.overlaps))):
            own, other = found.sides[side], found.sides[1 - side]
            if not is_even:
                fitting = fits(track, own if len(track.calls) > 1 else own.joined())
                yield from (_Option(k, fit) for fit in fitting if fit.is_whole or not is_cache(track))
            elif own.is_padded or other.is_padded:
                yield from (_Option(k, fit) for x in (own, other) for fit in fits(track, x.joined()) if fit.is_whole)

    def _line(self, options: list[_Options]) -> Iterator[tuple[int, Track]]:
        """Gather each track at the positions that its partner may have too. Yields those that can have no partner."""
        chosen = [_choose(options[side], options[1 - side]) for side in (0, 1)]
        present = [{label: option.fit.places() >= 0 for label, option in side.items()} for side in chosen]
        for side in (0, 1):
            by_width: dict[tuple[int, ...], np.ndarray] = {}
            for label, option in chosen[1 - side].items():
                by_width[option.key] = present[1 - side][label] | by_width.get(option.key, False)
            for label, found in options[side].items():
                if label in chosen[side]:
                    option = chosen[side][label]
                    has_namesake = label in chosen[1 - side] and chosen[1 - side][label].key == option.key
                    theirs = present[1 - side][label] if has_namesake else by_width.get(option.key, True)
                    if (shared := present[side][label] & theirs).any():
                        self._gather(side, option, shared)
                        continue
                yield side, found[0].fit.track

    def _gather(self, side: int, option: _Option, shared: np.ndarray) -> None:
        fit, first = option.fit, option.fit.track.calls[0]
        key = option.overlap, fit.form, fit.lengths, shared.tobytes(), *(id(x.values) for x in fit.track.calls)
        if (side, *key) not in self._made:
            counts = np.unique(self.lineup.overlaps[option.overlap].expected.sequence[shared], return_counts=True)[1]
            lengths = (len(counts), int(counts[0])) if len(set(counts)) == 1 else (1, int(counts.sum()))
            self._made[side, *key] = fit.gather(shared, lengths)
        made = self._made[side, *key]
        name, part = (fit.track.label, "") if first.is_output else (first.name, first.part)
        layer = replace(first, name=name, part=part, values=made.values, noise=made.noise, source=made.source)
        self._list(side, replace(layer, aliases=[]), self.sides[side].layers)
        if side and not shared.all() and fit.form.positions is not None:
            self.lineup.partial[layer.label] = int(shared.sum())

    def _list(self, side: int, layer: Layer, layers: list[Layer]) -> None:
        """A container that ends in a layer is another name for it."""
        key = id(layer.values) * 2 + side
        if not layer.is_output and key in self._listed:
            self._listed[key].aliases.append(layer.label)
        else:
            self._listed[key] = layer
            layers.append(layer)


def _choose(options: _Options, theirs: _Options) -> dict[str, _Option]:
    """The fit that leaves what the other run's layer has. A count of heads may equal that of the positions."""
    widths = {option.key for found in theirs.values() for option in found}
    chosen = {}
    for label, found in options.items():
        ranked = sorted(found, key=lambda option: not option.fit.is_whole)
        if label in theirs:
            rests = {(option.overlap, option.fit.rest) for option in theirs[label]}
            forms = {option.fit.form for option in theirs[label]}
            ranked = [option for option in ranked if (option.overlap, option.fit.rest) in rests]
            ranked.sort(key=lambda option: option.fit.form not in forms)
        elif ranked[0].fit.track.calls[0].is_output or not ranked[0].fit.is_whole:
            ranked = [option for option in ranked if option.key in widths]
        if ranked:
            chosen[label] = ranked[0]
    return chosen


def _trace_to_first_calls(layers: list[Layer], tracks: list[Track]) -> None:
    """A gathered layer has its first call's index, so an output of the last call must descend from that."""
    bits = [(sum({1 << call.index for call in track.calls}), track.calls[0].index) for track in tracks]
    for k, layer in enumerate(layers):
        if layer.is_output and layer.ancestors:
            firsts = sum({1 << index for calls, index in bits if calls & layer.ancestors})
            layers[k] = replace(layer, ancestors=layer.ancestors | firsts)
