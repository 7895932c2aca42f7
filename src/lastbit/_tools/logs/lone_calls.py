"""Blames the calls that only one run has: those that made a tensor, or that took numbers from a generator."""

import numpy as np

from .differences import Differences, Pair
from .files import Tensor
from .keys import Flag
from .pairing import Side
from .reasons import Origin

_MOST_SEARCHED = 10_000


def blame_makers(differences: Differences, seen: Pair, x: Tensor, y: Tensor) -> Pair | Origin:
    """For two inputs of a pair, of which a lone call made at least one. An earlier pair may be to blame after all."""
    a, b = differences.pairing
    first, second = _root(differences, a, x.source), _root(differences, b, y.source)
    if isinstance(first, Pair):
        return first
    if isinstance(second, Pair):
        return second
    if first is not None and second is not None:
        if a.known[first] == b.known[second]:
            if a.run.keys.name[first] == b.run.keys.name[second] and not a.known[first]:
                return Pair(first, second)
            return Origin("replaced", _recorder(differences, a, first), _recorder(differences, b, second), seen)
        # One has only moved.
        first, second = (None, second) if a.known[first] else (first, None)
    if _converts_data(a, first, x, y) or _converts_data(b, second, y, x):
        return Origin("data", *seen, seen, (x, y))
    if _is_made_outside(differences, x, b, y) or _is_made_outside(differences, y, a, x):
        return Origin("data", *seen, seen, (x, y))
    if (update := _update_missed_by(b, second, a)) is not None:
        return Origin("extra step", update, None, seen)
    if (update := _update_missed_by(a, first, b)) is not None:
        return Origin("extra step", None, update, seen)
    return Origin("extra", _recorder(differences, a, first), _recorder(differences, b, second), seen)


def _root(differences: Differences, side: Side, number: int | None) -> int | Pair | None:
    """The first of the lone calls that lead to this one, or a pair before them that differs."""
    if number is None or not differences.is_alone(side, number):
        return None
    while True:
        sources = sorted(x.source for x in side.run.call(number).reads if x.source is not None)
        for source in sources:
            if pair := differences.sure_pair(side, source):
                return pair
        lone = [source for source in sources if differences.is_alone(side, source) and not side.known[source]]
        if not lone:
            return number
        number = lone[0]


def _recorder(differences: Differences, side: Side, number: int | None) -> int | None:
    """For a call of a backward pass, the lone call that recorded it, if there is one. Otherwise the call itself."""
    if number is None or (forward := side.run.call(number).forward) is None:
        return number
    start = side.run.thread_of(number).start
    earlier = (side.step[start:number] == side.step[number]) & ~side.known[start:number]
    for other in (start + np.flatnonzero(earlier)[-_MOST_SEARCHED:]).tolist():
        if differences.is_alone(side, other) and side.run.call(other).place == forward:
            return int(other)
    return number


def _converts_data(side: Side, number: int | None, own: Tensor, other: Tensor) -> bool:
    """Whether it only gives the other run's dtype to data that came in another."""
    if number is None or number != own.source or other.source is not None:
        return False
    call = side.run.call(number)
    return call.operator.name == "aten._to_copy" and call.reads[0].source is None and own.form.dtype == other.form.dtype


def _is_made_outside(differences: Differences, x: Tensor, side: Side, other: Tensor) -> bool:
    """Whether `x` came from NumPy or a list, and the other run's lone calls did not make `other` out of it."""
    if x.source is not None or x.entered is None:
        return False
    waiting = [other]
    passed: set[int] = set()
    while waiting and len(passed) < _MOST_SEARCHED:
        y = waiting.pop()
        if y.values == x.values or (y.entered and y.entered.site == x.entered.site):
            return False
        if y.source is not None and y.source not in passed and differences.is_alone(side, y.source):
            passed.add(y.source)
            waiting += side.run.call(y.source).reads
    return not waiting


def _update_missed_by(side: Side, number: int | None, other: Side) -> int | None:
    """An optimizer's call in the other run, if that run makes this lone call on the same data, but after a step."""
    if number is None:
        return None
    step = side.step[number]
    same_line = other.run.keys.path == side.run.keys.path[number]
    later = np.flatnonzero(same_line & (other.step == step + 1))
    if not len(later):
        return None
    both = list(zip(side.run.call(number).reads, other.run.call(int(later[0])).reads, strict=False))
    keeps_state = any(y.source is not None for y in side.run.call(number).writes)
    keeps_state |= any(y.source is not None and same_line[y.source] for _, y in both)
    if keeps_state and same_line.sum() != (side.run.keys.path == side.run.keys.path[number]).sum():
        return None  # the other run has not put off this update of an average, but left it out
    sources = [y.source for x, y in both if not x.equals(y)]
    for source in sources:
        if source is None or other.step[source] != step or not other.run.keys.flags[source] & Flag.OPTIMIZER:
            return None
    return sources[0] if 0 < len(sources) < len(both) else None


def starts_state(differences: Differences, side: Side, x: Tensor) -> bool:
    """Whether it is an optimizer's first state, such as zeros or a gradient's copy, in a step that is not the first."""
    if x.source is None or not (side.step[x.source] and differences.is_alone(side, x.source)):
        return False
    flags = side.run.keys.flags[x.source]
    return bool(flags & Flag.OPTIMIZER and (flags & Flag.COPY or not side.run.call(x.source).reads))


def blame_draws(differences: Differences, seen: Pair, x: Tensor, y: Tensor) -> Pair | Origin:
    """Go back through the draws from two generators, to where their states were last the same."""
    a, b = differences.pairing
    while True:
        in_a, x = _before_lone_draws(differences, a, x)
        in_b, y = _before_lone_draws(differences, b, y)
        if x.equals(y):
            return Origin("extra draw", in_a, in_b, seen)
        if _comes_later(a, x.source, seen.b) or _comes_later(b, y.source, seen.a):
            return Origin("draw order", *seen, seen)
        if x.source is None or y.source is None or a.partner[x.source] != y.source:
            return Origin("generator", *seen, seen)
        last_draws = differences.sure_pair(a, x.source)
        x, y = a.run.call(x.source).generators[0], b.run.call(y.source).generators[0]
        if x.equals(y):
            return last_draws or Origin("generator", *seen, seen)


def _comes_later(side: Side, draw: int | None, other: int) -> bool:
    """Whether the other run makes a draw only after its call `other`."""
    return draw is not None and bool(side.partner[draw] > other)


def _before_lone_draws(differences: Differences, side: Side, state: Tensor) -> tuple[int | None, Tensor]:
    """The first of the lone draws that led straight to a state, and the state before it."""
    number = None
    while state.source is not None and differences.is_alone(side, state.source):
        number = state.source
        state = side.run.call(number).generators[0]
    return number, state
