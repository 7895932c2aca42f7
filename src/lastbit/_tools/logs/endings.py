"""Finds the differences that no later call shows: a run that ends early, and last results that are made otherwise."""

from pathlib import PureWindowsPath

import numpy as np

from ..._logs.format import Ending
from .keys import Flag
from .pairing import NONE, Pairing, Side
from .runs import Thread
from .search import is_among


def _first(chosen: np.ndarray, start: int = 0) -> int | None:
    found = np.flatnonzero(chosen[start:])
    return start + int(found[0]) if len(found) else None


def _after_last(chosen: np.ndarray) -> int:
    return int(np.flatnonzero(chosen).max(initial=NONE)) + 1


def beyond_end(longer: Side, shorter: Side) -> int | None:
    """The first call that one run goes on to where the other has ended early, if it has."""
    for own, other in zip(longer.run.leaders, shorter.run.leaders, strict=False):
        if (number := _beyond_end(longer, own, shorter, other)) is not None:
            return own.start + number
    for own in longer.run.leaders[len(shorter.run.leaders) :]:  # such as one more training, in a process of its own
        if (_strange(longer) & longer.run.keys.having(Flag.OPTIMIZER))[own.start : own.stop].any():
            return own.start
    return None


def _last_step(side: Side, thread: Thread) -> int:
    return side.start + thread.file.steps - side.run.merged_steps


def _beyond_end(longer: Side, own: Thread, shorter: Side, other: Thread) -> int | None:
    part = slice(own.start, own.stop)
    keys = longer.run.keys
    sites = keys.path[part]
    new = ~longer.known[part]
    paired = longer.partner[part] != NONE
    alone = ~paired & ~keys.having(Flag.READOUT)[part]
    late = longer.step[part] >= _last_step(shorter, other)
    is_cut = other.file.ending != Ending.FINISHED
    may_step_on = own.file.ending != Ending.FINISHED or _last_step(longer, own) > _last_step(shorter, other)
    if may_step_on and (alone & late & (new | is_cut) & keys.having(Flag.OPTIMIZER)[part]).any():
        return _first(alone & late)
    if is_cut:
        return _first(alone & (new | is_among(sites, sites[paired])), _after_last(paired))
    # A loop that goes round again, and not a line that was added, nor one that one run reaches more seldom.
    distinct, counts = np.unique(sites[late], return_counts=True)
    in_loop = paired & late & is_among(sites, distinct[counts > 1])
    end = _after_last(in_loop)
    even = is_among(sites, sites[in_loop]) & ~is_among(sites, sites[:end][alone[:end]])
    again = end + np.flatnonzero((alone & even & ~longer.only_split[part])[end:])
    for number in np.sort(again[np.unique(sites[again], return_index=True)[1]]).tolist():
        before = _after_last(in_loop & (sites == sites[number])) - 1
        lines = {longer.run.call(own.start + each).place.line for each in (before, number)}
        if len(lines) == 1:  # an added line may have the same text
            return int(number)
    return None


def _strange(side: Side) -> np.ndarray:
    return ~side.known & ~side.only_split & ~side.run.keys.having(Flag.READOUT)


def made_otherwise(pairing: Pairing) -> tuple[int, int] | None:
    """A call of each run, if the two give values of their own from the last update, the last line, or all along."""
    a, b = (_first(_strange(side) & side.run.keys.having(Flag.OPTIMIZER)) for side in pairing)
    if a is not None and b is not None:
        return a, b
    ends = [_after_last((side.partner != NONE) & side.known & ~side.run.keys.having(Flag.TRIVIAL)) for side in pairing]
    a, b = (_first(_strange(side), end) for side, end in zip(pairing, ends, strict=True))
    if a is None or b is None:
        return None
    places = [side.run.call(number).place for side, number in zip(pairing, (a, b), strict=True)]
    lines = {PureWindowsPath(place.line).name for place in places}  # which splits either system's paths
    is_other_operator = pairing.a.run.keys.name[a] != pairing.b.run.keys.name[b]
    return (a, b) if (len(lines) == 1 and is_other_operator) or not any(ends) else None
