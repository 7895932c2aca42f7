"""Pairs the layers of two captures: as the user says, then by their values, and what is left by names and order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

import numpy as np

from . import fused
from .layer import Layer, coarser, unit
from .layouts import Layout, plain
from .losses import rms
from .noise import sample_of
from .positions import Lineup, line_up
from .resemblance import ends_alike, family, loose_role, resemblance, role, same_layer, same_name, words

Basis = Literal["map", "values", "name", "order"]
_NEAR = 0.1  # layers within this part of their norm are taken for the same
_NEAR_NOISES, _NEAR_AT_MOST = 2, 0.4  # quantised ones may be so many times their noise apart, up to this part
_AT_ONCE = 600  # this and the next bound the work on models of many thousands of layers
_CANDIDATES = 32
_MOST_SUGGESTED = 3
_LEAST_LIKENESS = 0.3  # of a name that is suggested for a mistyped one
_EQUALLY_NEAR = 4  # roundings, within which only names and order can tell layers apart
_LEAST_DISTANCE = 1e-6  # the same for float64 layers, which may hold float32 constants
_FUSED_REACH = 3  # how many pairs away the parts of a fused layer may be
_CORRELATED = 0.5  # unrelated outputs correlate less than this
_REACH = 12  # how many pairs apart two layers may be, to be paired without resembling each other

# What each sign adds to the score of two layers. Above zero, they are better paired than not.
_PER_CORRELATION = 3
_KNOWN_ROLES = 1.5  # the same two roles are paired elsewhere
_SIMILAR_ROLES = 0.7
_TAKEN_ROLES = -0.7  # both roles are paired elsewhere, but with others
_PER_SHARED_WORDS = 1.5
_SAME_FAMILY = 1
_OTHER_FAMILY = -2
_OTHER_SIZE = 0.3  # a wrong shape is a fault to report, if all else fits
_PER_PLACE_APART = 0.05
_NEVER = -9.0


@dataclass(frozen=True, eq=False)
class Pair:
    """`layout` is None if the sizes differ. If `is_shifted`, padding put the same tokens at other positions."""

    actual: Layer
    expected: Layer
    layout: Layout | None
    basis: Basis
    is_shifted: bool = False


@dataclass(frozen=True)
class Pairing:
    """The pairs, in the expected model's order, and the layers that are left."""

    pairs: list[Pair]
    actual: list[Layer]
    expected: list[Layer]
    lineup: Lineup


def pair_layers(actual: Sequence[Layer], expected: Sequence[Layer], given: Mapping[str, str]) -> Pairing:
    lineup = line_up(actual, expected)
    actual, expected = lineup.actual.layers, lineup.expected.layers
    state = _State([x for x in actual if not x.is_output], [x for x in expected if not x.is_output])
    ends = _State([x for x in actual if x.is_output], [x for x in expected if x.is_output], outputs=True)
    names = _by_name(actual), _by_name(expected)
    for name, other in given.items():
        own, theirs = _named(names[0], other, "actual"), _named(names[1], name, "expected")
        (ends if own.is_output or theirs.is_output else state).add(own, theirs, "map")
    state.by_values()
    state.split_fused()
    state.by_names()
    ends.pair_outputs()
    state.lend_names(ends)
    state.by_order()
    pairs = sorted(state.pairs + ends.pairs, key=lambda pair: (pair.expected.index, pair.actual.index))
    left = state.actual + ends.actual + lineup.actual.aside, state.expected + ends.expected + lineup.expected.aside
    if lineup.overlaps:  # shapes differ by design, so one that does is no fault
        for pair in (pair for pair in pairs if pair.layout is None and pair.basis != "map"):
            left[0].append(pair.actual)
            left[1].append(pair.expected)
        is_shifted = any(found.is_shifted for found in lineup.overlaps)
        pairs = [replace(pair, is_shifted=is_shifted) for pair in pairs if pair.layout or pair.basis == "map"]
    return Pairing(pairs, *left, lineup)


def _by_name(layers: Sequence[Layer]) -> dict[str, Layer]:
    return {label: layer for layer in reversed(layers) for label in (layer.label, *layer.aliases)}


def _named(layers: Mapping[str, Layer], name: str, side: str) -> Layer:
    if layer := layers.get(name):
        return layer if name == layer.label else replace(layer, name=name, part="")
    names = sorted(layers, key=lambda label: layers[label].index)
    near = get_close_matches(str(name), names, _MOST_SUGGESTED, _LEAST_LIKENESS) or names[:_MOST_SUGGESTED]
    raise ValueError(f"pairs names {name!r}, which is no layer of {side}; it has {', '.join(map(repr, near))}")


def _near(expected: Layer) -> float:
    if not (expected.quantised and expected.noise):
        return _NEAR
    size = rms(sample_of(expected.values).astype(np.float64))
    return float(np.clip(_NEAR_NOISES * expected.noise.square**0.5 / (size or 1), _NEAR, _NEAR_AT_MOST))


class _State:
    """The pairs so far, and the layers that have no partner yet."""

    def __init__(self, actual: list[Layer], expected: list[Layer], outputs: bool = False) -> None:
        self.actual, self.expected, self.outputs = actual, expected, outputs
        self.all_actual, self.all_expected = list(actual), list(expected)
        self.pairs: list[Pair] = []

    def add(self, actual: Layer, expected: Layer, basis: Basis, layout: Layout | None = None) -> None:
        if actual.values.shape == expected.values.shape and not self.outputs and same_layer(actual, expected):
            layout = plain(actual.values.shape, expected.values.shape)
        layout = layout or resemblance([actual], [expected], self.outputs).layout(0, 0)
        self.pairs.append(Pair(actual, expected, layout, basis))
        for layers, used in ((self.actual, actual), (self.expected, expected)):
            if basis == "map":  # it may be named by an alias
                layers[:] = [x for x in layers if x.index != used.index or x.values is not used.values]
            elif used in layers:
                layers.remove(used)

    def by_values(self) -> None:
        """The nearest first, in any order: a port may compute its branches in another."""
        actual, expected = list(self.actual), list(self.expected)
        candidates = []
        for start in range(0, len(expected), _AT_ONCE):
            found = resemblance(actual, expected[start : start + _AT_ONCE], self.outputs)
            for row, line in enumerate(found.distance, start):
                near = np.flatnonzero(line < _near(expected[row]))
                for column in near[np.argsort(line[near], kind="stable")[:_CANDIDATES]].tolist():
                    one, other = actual[column], expected[row]
                    rounding = max(_EQUALLY_NEAR * unit(coarser(one.precision, other.precision)), _LEAST_DISTANCE)
                    distance = max(line[column], rounding) / (1 + ends_alike(one, other))
                    kinds = family(one.kind) != family(other.kind), one.values.ndim != other.values.ndim
                    candidates.append((distance, kinds, row + column, row, column, found.layout(row - start, column)))
        rows, columns = set(), set()
        for *_, row, column, layout in sorted(candidates):
            if row not in rows and column not in columns:
                rows.add(row)
                columns.add(column)
                self.add(actual[column], expected[row], "values", layout)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each layer that is left, how many pairs come before it, on the actual side and on the expected one."""
        expected = np.sort([pair.expected.index for pair in self.pairs])
        actual = np.sort([pair.actual.index for pair in self.pairs])
        return (
            np.searchsorted(actual, [layer.index for layer in self.actual]),
            np.searchsorted(expected, [layer.index for layer in self.expected]),
        )

    def split_fused(self) -> None:
        """Cut up each layer that holds several of the other side's, and pair the parts."""
        places, parts = self._places(), {}
        sides = (self.actual, places[0]), (self.expected, places[1])
        for (layers, own), (others, theirs) in (sides, sides[::-1]):
            namesakes = {(other.label, other.kind) for other in others} | {(x.label, x.values.size) for x in others}
            for k, (layer, place) in enumerate(zip(layers, own, strict=True)):
                ahead = k - int(np.searchsorted(own, place))  # far past the last pair, nothing resembles anything
                if ahead > _REACH or namesakes & {(layer.label, layer.kind), (layer.label, layer.values.size)}:
                    continue
                start, here, end = np.searchsorted(theirs, [place - _FUSED_REACH, place, place + _FUSED_REACH + 1])
                found = fused.split(layer, others[max(start, here - _REACH) : min(end, here + 2 * _REACH)], _NEAR)
                if not found and not ahead and family(layer.kind) in ("product", None):
                    found = fused.split_in_order(layer, others[here : np.searchsorted(theirs, place + 1)])
                if found:
                    parts[layer] = found
        if parts:
            for layers in (self.actual, self.expected):
                layers[:] = [part for layer in layers for part in parts.get(layer, [layer])]
            self.by_values()

    def by_names(self) -> None:
        """Layers of one name and class; and a layer whose namesake passed its input on unchanged."""
        by_label = {layer.label: layer for layer in self.actual}
        for expected in list(self.expected):
            if (actual := by_label.get(expected.label)) and same_layer(actual, expected):
                self.add(actual, expected, "name")
        for left, everyone in ((self.expected, self.all_actual), (self.actual, self.all_expected)):
            by_alias = {alias: layer for layer in everyone for alias in layer.aliases}
            for layer in list(left):
                if (other := by_alias.get(layer.label)) and other.values.shape == layer.values.shape:
                    if left is self.actual:
                        # It takes its place among the expected layers just after the one whose values it shares.
                        self.add(layer, replace(other, name=layer.name, part=layer.part), "name")
                    else:
                        self.add(replace(other, name=layer.name, part=layer.part), layer, "name")
                    rest = self.expected if left is self.actual else self.actual
                    rest[:] = [x for x in rest if x is not other]

    def pair_outputs(self) -> None:
        """By their places in the result, if both have the same, since a swap is a fault. Else as layers are."""
        by_label = {layer.label: layer for layer in self.actual}
        alike = by_label.keys() == {layer.label for layer in self.expected}
        for expected in list(self.expected):
            actual = by_label.get(expected.label)
            if actual and (alike or not expected.label.endswith("]")):
                self.add(actual, expected, "name")
        self.by_values()
        while self.actual and self.expected:
            found = resemblance(self.actual, self.expected, outputs=True)
            first = np.argwhere(np.isfinite(found.distance))
            if not len(first):
                break
            score = np.where(found.correlation > _CORRELATED, found.correlation, 0)
            row, column = divmod(int(score.argmax()), score.shape[1]) if score.any() else first[0].tolist()
            self.add(self.actual[column], self.expected[row], "order", found.layout(row, column))

    def lend_names(self, ends: "_State") -> None:
        """An output that is an unpaired layer's result stands for that layer."""
        for k, pair in enumerate(ends.pairs):
            twins = []
            for left, output in ((self.actual, pair.actual), (self.expected, pair.expected)):
                twin = next((layer for layer in left if layer.values is output.values), None)
                twins.append(
                    twin and replace(output, name=twin.name, part=twin.part, index=twin.index, aliases=[output.label])
                )
                left[:] = [layer for layer in left if layer is not twin]
            ends.pairs[k] = replace(pair, actual=twins[0] or pair.actual, expected=twins[1] or pair.expected)

    def by_order(self) -> None:
        """From the first wrong layer on, values no longer match. Align what is left, as two sequences."""
        if not (self.actual and self.expected):
            return
        # In a very long model, the layers up to the first wrong one matter, and those lie around the last pair.
        spans = [
            slice(start := max(0, int(np.searchsorted(at, at[-1])) - _AT_ONCE), start + 2 * _AT_ONCE)
            for at in self._places()
        ]
        actual, expected = self.actual[spans[0]], self.expected[spans[1]]
        own, theirs = (at[span] for at, span in zip(self._places(), spans, strict=True))
        found = resemblance(actual, expected)
        apart = abs(theirs[:, None] - own)
        values = _PER_CORRELATION * found.correlation**2 + np.where(np.isfinite(found.distance), 1 - found.spread, 0)
        scores = np.full(apart.shape, _NEVER)
        evidence = self._evidence()
        folded = self._folded()
        is_possible = np.array([x.index for x in actual]) >= np.array(list(map(self._earliest, expected)))[:, None]
        is_possible &= np.array([x not in folded for x in expected])[:, None]
        for row, column in np.argwhere(is_possible & (apart <= _REACH)).tolist():
            scores[row, column] = evidence(actual[column], expected[row])
        for row, column in _aligned(scores + values - _PER_PLACE_APART * apart):
            self.add(actual[column], expected[row], "order", found.layout(row, column))

    def _folded(self) -> set[Layer]:
        """If the port folds its batch norms, the products before them, whose own results it never has."""
        norms = {x.index for x in self.all_expected if "BatchNorm" in x.kind}
        before = {x for x in self.all_expected if x.index + 1 in norms and family(x.kind) == "product"}
        partners = [pair.expected for pair in self.pairs if family(pair.actual.kind) == "product"]
        folds = sum(x.index in norms for x in partners) > sum(x in before for x in partners)
        return before if folds else set()

    def _earliest(self, expected: Layer) -> int:
        """Its partner can't have run before those of the layers that it is computed from."""
        inputs = (pair for pair in self.pairs if (expected.ancestors or 0) >> pair.expected.index & 1)
        return max((pair.actual.index for pair in inputs if pair.basis in ("values", "map")), default=0)

    def _evidence(self) -> Callable[[Layer, Layer], float]:
        """Scores what names and classes say of two layers. Above zero, they are better paired than not."""
        known = {(role(pair.actual), role(pair.expected)) for pair in self.pairs}
        loosely = {(loose_role(one), loose_role(other)) for one, other in known}
        kinds = {(pair.actual.kind, pair.expected.kind) for pair in self.pairs}
        seen = [{roles[side] for roles in known} for side in (0, 1)]
        facts = {layer: (role(layer), family(layer.kind), words(layer)) for layer in self.actual + self.expected}

        def evidence(actual: Layer, expected: Layer) -> float:
            (one, kind, some), (other, other_kind, others) = facts[actual], facts[expected]
            alike = kind is not None and kind == other_kind
            if actual.values.size != expected.values.size:
                fits = (alike or (one, other) in known) and actual.values.ndim == expected.values.ndim
                return _OTHER_SIZE if fits else _NEVER
            if actual.is_float != expected.is_float:
                return _NEVER
            score = 0.0
            if (one, other) in known:
                score = _KNOWN_ROLES
            elif (loose_role(one), loose_role(other)) in loosely:
                score = _SIMILAR_ROLES
            elif one in seen[0] and other in seen[1]:
                score = _TAKEN_ROLES
            # Attention ends in a product, whose result is its own.
            clash = kind and other_kind and {kind, other_kind} != {"attention", "product"}
            if alike:
                score += _SAME_FAMILY
            elif clash and (actual.kind, expected.kind) not in kinds:
                score += _OTHER_FAMILY
            shared = _PER_SHARED_WORDS * len(some & others) / (len(some | others) or 1)
            return score + shared + same_name(actual, expected)

        return evidence


def _aligned(scores: np.ndarray) -> Iterable[tuple[int, int]]:
    """The cells, each below and right of the last, with the greatest sum."""
    best = np.zeros((scores.shape[0] + 1, scores.shape[1] + 1))
    for row, line in enumerate(scores):
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + line))
    (row, column), cells = scores.shape, []
    while row and column:
        if best[row, column] == best[row - 1, column]:
            row -= 1
        elif best[row, column] == best[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            cells.append((row, column))
    return reversed(cells)
