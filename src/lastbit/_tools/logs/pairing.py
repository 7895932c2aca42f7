"""Pairs the calls of two runs, first by their results and their order, and then by what else they have in common."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .keys import Flag, mix
from .runs import Run
from .search import is_among, match
from .steps import merge_lone_steps, resumes_at

NONE = -1
Numbers = tuple[np.ndarray, np.ndarray]
"""Those of some calls of A, and beside them some of B."""
_HELPERS = 1
# The keys by which calls whose results differ are paired, from the surest.
_LIKENESSES = (
    ("path", "sizes"),
    ("site", "sizes", "flags"),
    ("site", "sizes"),
    ("name", "reads"),
    ("name", "sizes"),
    ("site",),
)


class Side(NamedTuple):
    """One run, beside the other. Each array has an element for each call.

    Attributes:
        partner: The number of the other run's call, or `NONE`.
        known: Whether the other run has its results' values anywhere.
        step: Counted from where the run that started first did, and so from `start`.
        only_split: Whether its line gives the same values in each run's step, in another number of pieces.
    """

    run: Run
    partner: np.ndarray
    known: np.ndarray
    step: np.ndarray
    only_split: np.ndarray
    start: int


class Pairing(NamedTuple):
    a: Side
    b: Side

    def pairs(self) -> Numbers:
        first = np.flatnonzero(self.a.partner != NONE).astype(np.int32)
        return first, self.a.partner[first]


def _longest_rising(numbers: np.ndarray) -> np.ndarray:
    """Which of some distinct numbers are in a longest rising subsequence."""
    chosen = np.ones(len(numbers), bool)
    if len(numbers) < 2 or (np.diff(numbers) > 0).all():
        return chosen
    # Numbers that are above all before them and below all after them are in any, and cut the rest into parts.
    settled = (np.maximum.accumulate(numbers) == numbers) & (np.minimum.accumulate(numbers[::-1])[::-1] == numbers)
    doubtful = np.flatnonzero(~settled)
    ends: list[int] = []
    lengths = np.empty(len(doubtful), np.int32)
    for index, number in enumerate(map(int, numbers[doubtful])):
        length = lengths[index] = bisect_left(ends, number)
        ends[length : length + 1] = [number]
    wanted = len(ends) - 1
    for index in range(len(doubtful) - 1, -1, -1):
        if lengths[index] == wanted:
            wanted -= 1
        else:
            chosen[doubtful[index]] = False
    return chosen


def _stretches(side: Side) -> np.ndarray:
    """A key for each call's thread and step. All the threads that only help are as one."""
    keys = np.full(len(side.run), _HELPERS, np.uint64)
    for index, thread in enumerate(side.run.leaders):
        part = slice(thread.start, thread.stop)
        keys[part] = side.step[part].astype(np.uint64) + np.uint64((index + 1) << 32)
    return keys


def _side(run: Run, other: Run, start: int) -> Side:
    known = is_among(run.keys.values, other.keys.values)
    steps = run.keys.step + start if start else run.keys.step
    return Side(run, np.full(len(run), NONE, np.int32), known, steps, np.zeros(len(run), bool), start)


def _join(sides: Pairing, scopes: Iterable[np.ndarray], *names: str, only_once: bool = False) -> Numbers:
    """Pair the calls that have no partner yet, and that share a scope and these keys. A scope of 0 is none."""
    free, keys = [], []
    for side, scope in zip(sides, scopes, strict=True):
        calls = np.flatnonzero((side.partner == NONE) & (scope != 0) & ~side.run.keys.having(Flag.READOUT))
        free.append(calls.astype(np.int32))
        keys.append(mix(scope[calls], *(getattr(side.run.keys, name)[calls] for name in names)))
    places = match(keys.pop(0), keys.pop(0), only_once)
    first, second = free[0][places[0]], free[1][places[1]]
    sides.a.partner[first] = second
    sides.b.partner[second] = first
    return first, second


def _without(scopes: Sequence[np.ndarray], left_out: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    return (np.where(flags, 0, scope) for scope, flags in zip(scopes, left_out, strict=True))


def _gaps(stretch: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """A key for each call's stretch, and for how many of the marked calls it has passed."""
    passed = np.zeros(len(stretch), np.int32)
    passed[marks] = 1
    return mix(stretch, np.cumsum(passed, out=passed))


def pair(a: Run, b: Run) -> Pairing:
    merge_lone_steps(a, b)
    b_start = resumes_at(a, b)
    sides = Pairing(_side(a, b, 0 if b_start else resumes_at(b, a)), _side(b, a, b_start))
    stretches = [_stretches(side) for side in sides]
    # Where a value first appears in a step, it marks a point that both runs pass. Those in order cut them into gaps.
    # But after one extra draw, each later one gives the numbers of the other run's next.
    draws = [side.run.keys.having(Flag.DRAWS) for side in sides]
    marks = _join(sides, _without(stretches, draws), "values", "order", only_once=True)
    in_order = _longest_rising(marks[1])
    gaps = [_gaps(stretch, own[in_order]) for stretch, own in zip(stretches, marks, strict=True)]
    _join(sides, _without(gaps, draws), "values", "order", "name")
    _join(sides, _without(gaps, draws), "values", "name")
    _join(sides, _without(gaps, [~each for each in draws]), "path", "sizes")
    _join(sides, stretches, "values", "order", "site")
    for names in _LIKENESSES:
        _join(sides, gaps, *names)
    if len(a.threads) != len(b.threads):  # one run may leave to other threads what the other does itself
        a_helps, b_helps = (stretch == _HELPERS for stretch in stretches)
        scopes = [np.where(sides.a.known, 0, 1 + a_helps), np.where(sides.b.known, 0, 2 - b_helps)]
        for names in _LIKENESSES:
            _join(sides, scopes, *names)
    _mark_splits(sides)
    return sides


def _add_up_alike(lines: Sequence[np.ndarray], terms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For some calls of each run: whether the terms of all those with its line have the same sum in the other run."""
    totals, owners = [], []
    for keys, own in zip(lines, terms, strict=True):
        distinct, owner = np.unique(keys, return_inverse=True)
        sums = np.zeros(len(distinct), np.uint32)
        np.add.at(sums, owner, own.astype(np.uint32))
        totals.append(mix(distinct, sums))
        owners.append(owner)
    return [is_among(own, other)[owner] for own, other, owner in zip(totals, totals[::-1], owners, strict=True)]


def _mark_splits(sides: Pairing) -> None:
    """A hash is a sum over the elements, so those of a batch's pieces add up to that of the whole."""
    strange = [(side, np.flatnonzero(~side.known)) for side in sides]
    lines = [mix(side.step[calls], side.run.keys.site[calls]) for side, calls in strange]
    alike = _add_up_alike(lines, [side.run.keys.values[calls] for side, calls in strange])
    as_many = _add_up_alike(lines, [np.ones(len(calls)) for _, calls in strange])
    for (side, calls), is_alike, has_as_many in zip(strange, alike, as_many, strict=True):
        side.only_split[calls] = is_alike & ~has_as_many


def out_of_turn(pairing: Pairing) -> Numbers:
    """The nth calls of a line that runs as often in each run, where they give values that the other has elsewhere."""
    a, b = pairing
    calls, lines, terms = [], [], []
    for side in pairing:
        keys, stretches = side.run.keys, _stretches(side)
        own = np.flatnonzero((keys.turn != 0) & (stretches != _HELPERS))
        line = mix(stretches[own], keys.turn[own])
        # Where two of the user's lines call one module, they may only have changed places.
        _, firsts, owners = np.unique(line, return_index=True, return_inverse=True)
        has_one_caller = ~is_among(line, line[keys.path[own] != keys.path[own[firsts]][owners]])
        own = own[has_one_caller]
        calls.append(own)
        lines.append(line[has_one_caller])
        # With other numbers of steps, such as from a second optimizer, those of one number may be other batches'.
        terms.append(np.ones(len(own)) if a.run.steps == b.run.steps else mix(keys.values[own]))
    places = match(lines[0], lines[1])
    first, second = calls[0][places[0]], calls[1][places[1]]
    swapped = (a.run.keys.values[first] != b.run.keys.values[second]) & a.known[first] & b.known[second]
    if swapped.any():
        swapped &= _add_up_alike(lines, terms)[0][places[0]]
    return first[swapped], second[swapped]
