"""Finds the differences that no later call shows: a run that ends early, and last results that are made otherwise."""

from pathlib import PurePath

import numpy as np

from ..._logs.format import Ending
from .keys import Flag
from .pairing import NONE, Pairing, Side, is_among
from .runs import Thread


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
    return None


def _beyond_end(longer: Side, own: Thread, shorter: Side, other: Thread) -> int | None:
    part = slice(own.start, own.stop)
    keys = longer.run.keys
    sites = keys.path[part]
    new = ~longer.known[part]
    paired = longer.partner[part] != NONE
    alone = ~paired & ~keys.having(Flag.READOUT)[part]
    late = longer.step[part] >= other.file.steps + shorter.start
    is_cut = other.file.ending != Ending.FINISHED
    if (alone & late & (new | is_cut) & keys.having(Flag.OPTIMIZER)[part]).any():
        return _first(alone & late)
    if is_cut:
        return _first(alone & (new | is_among(sites, sites[paired])), _after_last(paired))
    # A loop that goes round again, and not a line that was added, nor one that one run reaches more seldom.
    distinct, counts = np.unique(sites[late], return_counts=True)
    in_loop = paired & late & is_among(sites, distinct[counts > 1])
    end = _after_last(in_loop)
    even = is_among(sites, sites[in_loop]) & ~is_among(sites, sites[:end][alone[:end]])
    return _first(alone & even & ~longer.only_split[part], end)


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
    lines = {PurePath(side.run.call(number).place.line).name for side, number in zip(pairing, (a, b), strict=True)}
    is_other_operator = pairing.a.run.keys.name[a] != pairing.b.run.keys.name[b]
    return (a, b) if (len(lines) == 1 and is_other_operator) or not any(ends) else None


def last_edit(side: Side) -> int | None:
    """A call that this run alone has, which changes a weight in place after the last step."""
    run = side.run
    readers, sources, _ = run.links
    updated = run.keys.having(Flag.OPTIMIZER) & (side.partner != NONE)
    late = _strange(side) & (side.partner == NONE) & (run.keys.step == run.steps)
    for number in np.unique(readers[late[readers] & updated[sources]]).tolist():
        call = run.call(number)
        source = call.reads[0].source
        if call.operator.name.endswith("_") and source is not None and updated[source]:
            return int(number)
    return None
