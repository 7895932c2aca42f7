"""Follows a difference back, from input to source, to the call at which it began, and says why."""

import math
from typing import Literal, NamedTuple

import numpy as np

from .differences import Differences, Pair
from .files import Call, Tensor
from .keys import Flag
from .pairing import NONE, Side

_MOST_SEARCHED = 10_000
Reason = Literal[
    "data", "generator", "unwritten", "lost state",
    "settings", "extra", "extra draw", "replaced", "wiring", "shapes", "terms", "ends early", "missing rank",
    "bits", "received",
]  # fmt: skip
RECEIVED = "received", "terms"
"""The reasons for a difference that may have begun on another rank."""


class Origin(NamedTuple):
    """The call at which a difference began, in one run or in both.

    Attributes:
        seen: The first pair whose results show it.
        tensors: The inputs that are to blame, if any are.
    """

    reason: Reason
    a: int | None
    b: int | None
    seen: Pair | None
    tensors: tuple[Tensor, Tensor] | None = None


def cause_of(reason: Reason) -> Literal["input", "program", "operator"]:
    if reason in ("data", "generator", "unwritten", "lost state"):
        return "input"
    return "operator" if reason in ("bits", "received") else "program"


def _unshared(a: list[Tensor], b: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The inputs whose values differ, side by side."""
    if len(a) != len(b):
        a, b = ([x for x in own if all(x.values != y.values for y in other)] for own, other in ((a, b), (b, a)))
    elif sorted(x.values for x in a) == sorted(y.values for y in b):
        return []
    return [(x, y) for x, y in zip(a, b, strict=False) if x.hashed and y.hashed and x.values != y.values]


def _earliest(inputs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return min(inputs, key=lambda both: math.inf if both[0].source is None else both[0].source)


class Tracer:
    def __init__(self, differences: Differences) -> None:
        self._sides = differences.pairing
        self._differing = differences.differing
        self._origins: dict[Pair, Origin] = {}

    def origin_of(self, pair: Pair) -> Origin:
        found: Pair | Origin = pair
        passed = set()
        while isinstance(found, Pair):
            if found in passed:  # the calls of two threads may each seem to come before the other
                found = Origin("wiring", *found, found)
            else:
                passed.add(found)
                found = self._origins.get(found) or self._step_back(found)
        self._origins.update(dict.fromkeys(passed, found))
        return found

    def _step_back(self, pair: Pair) -> Pair | Origin:
        """For calls whose results differ: an earlier such pair that is to blame, or else why these differ."""
        a, b = (side.run.call(number) for side, number in zip(self._sides, pair, strict=True))
        if inputs := _unshared(a.reads, b.reads):
            return self._follow(pair, *_earliest(inputs))
        for states in zip(a.generators, b.generators, strict=False):
            if states[0].values != states[1].values or states[0].order != states[1].order:
                return self._follow_generators(pair, *states)
        if a.settings != b.settings:
            return Origin("settings", *pair, pair)
        both = list(zip(a.reads, b.reads, strict=False))
        if len(a.reads) != len(b.reads) or any(x.hashed and y.hashed and x.values != y.values for x, y in both):
            return Origin("wiring", *pair, pair)
        if inputs := [(x, y) for x, y in both if x.hashed and y.hashed and x.order != y.order]:
            return self._follow(pair, *_earliest(inputs))
        if inputs := [(x, y) for x, y in both if not (x.hashed and y.hashed)]:
            found = self._follow(pair, *inputs[0])
            is_blamed_here = isinstance(found, Origin) and found.reason == "data"
            return Origin("unwritten", *pair, pair, inputs[0]) if is_blamed_here else found
        if _forms(a) != _forms(b):
            return Origin("shapes", *pair, pair)
        if "sharded" in (a.operator.kind, b.operator.kind):
            return Origin(_from_others(a), *pair, pair)
        return Origin("bits", *pair, pair)

    def _is_alone(self, side: Side, number: int | None) -> bool:
        """Whether it is a call that the other run lacks, though it ran that step."""
        if number is None or side.only_split[number]:
            return False
        if side.partner[number] != NONE:
            return bool(self._differing[side is self._sides.b][number]) and not self._differs(side, number)
        return bool(side.step[number] >= max(each.start for each in self._sides) or side.run.thread_of(number).helps)

    def _pair_of(self, side: Side, number: int) -> Pair:
        partner = int(side.partner[number])
        return Pair(number, partner) if side is self._sides.a else Pair(partner, number)

    def _differs(self, side: Side, number: int | None) -> bool:
        """Whether it gives other values than a partner which is surely the same operator of the program."""
        if number is None or not self._differing[side is self._sides.b][number]:
            return False
        a, b = (each.run.keys for each in self._sides)
        pair = self._pair_of(side, number)
        return bool(
            a.reads[pair.a] == b.reads[pair.b]
            or (a.site[pair.a] == b.site[pair.b] and a.sizes[pair.a] == b.sizes[pair.b])
        )

    def _with_source(self, side: Side, reader: int, x: Tensor) -> Tensor:
        """The tensor before any copies that only this run makes, with its source even if that is another thread's."""
        while x.source is not None and self._is_alone(side, x.source) and side.run.keys.flags[x.source] & Flag.COPY:
            copy = side.run.call(x.source)
            if copy.writes[0].values != x.values:  # only a part of it was read
                x = x._replace(source=copy.reads[0].source, entered=copy.reads[0].entered)
            else:
                x = copy.reads[0]
        if x.source is None and x.values:
            own = side.run.thread_of(reader)
            found = np.flatnonzero((side.run.keys.values == x.values) & ~side.run.keys.having(Flag.COPY | Flag.READOUT))
            others = found[(found < own.start) | (found >= own.stop)]
            if side.run.call(reader).forward:  # autograd keeps its own copy of what an operator writes over
                others = found[found < reader][::-1]
            return x._replace(source=int(others[0])) if len(others) else x
        return x

    def _follow(self, pair: Pair, x: Tensor, y: Tensor) -> Pair | Origin:
        """For two inputs that differ."""
        a, b = self._sides
        x, y = self._with_source(a, pair.a, x), self._with_source(b, pair.b, y)
        if x.source is not None and y.source is not None and self._are_counterparts(Pair(x.source, y.source)):
            return Pair(x.source, y.source)
        sources = [(side, each.source) for side, each in ((a, x), (b, y)) if each.source is not None]
        for side, number in sources:
            if self._differs(side, number):
                return self._pair_of(side, number)
        if any(self._is_alone(side, number) for side, number in sources):
            return self._blame_lone_calls(pair, x, y)
        if len(sources) < 2:
            return Origin("data", *pair, pair, (x, y))
        made = Pair(sources[0][1], sources[1][1])
        if a.partner[made.a] == made.b:
            source = a.run.call(made.a)
            if source.operator.kind == "collective":
                return Origin(_from_others(source), *made, pair)
            if _is_same_view(x, y) or (_is_whole(x, source) and _is_whole(y, source) and x.values != y.values):
                return Origin("data", *pair, pair, (x, y))  # something that is not torch has written it since
        return Origin("wiring", *pair, pair, (x, y))

    def _are_counterparts(self, pair: Pair) -> bool:
        """Whether two calls are one operator of the program, and give other results."""
        a, b = self._sides
        own, other = a.run.keys, b.run.keys
        if own.name[pair.a] != other.name[pair.b] or a.only_split[pair.a]:
            return False
        if own.values[pair.a] == other.values[pair.b] and own.order[pair.a] == other.order[pair.b]:
            return False
        if a.partner[pair.a] == pair.b:
            return True
        if own.site[pair.a] != other.site[pair.b]:
            return False
        if a.run.thread_of(pair.a).helps or b.run.thread_of(pair.b).helps:
            return True
        return bool(a.step[pair.a] == b.step[pair.b]) and _turn(a, pair.a) == _turn(b, pair.b)

    def _blame_lone_calls(self, seen: Pair, x: Tensor, y: Tensor) -> Pair | Origin:
        roots: list[int | None] = []
        for side, number in zip(self._sides, (x.source, y.source), strict=True):
            if number is None or not self._is_alone(side, number):
                roots.append(None)
                continue
            while True:
                sources = [each.source for each in side.run.call(number).reads if each.source is not None]
                if differing := [source for source in sources if self._differs(side, source)]:
                    return self._pair_of(side, min(differing))
                if not (
                    lone := [source for source in sources if self._is_alone(side, source) and not side.known[source]]
                ):
                    break
                number = min(lone)
            roots.append(number)
        a, b = self._sides
        first, second = roots
        if first is not None and second is not None:
            if a.run.keys.name[first] == b.run.keys.name[second] and not (a.known[first] or b.known[second]):
                return Pair(first, second)
            if a.known[first] != b.known[second]:  # one has only moved
                first, second = (None, second) if a.known[first] else (first, None)
        if (_converts_data(a, first, x, y) and second is None) or (_converts_data(b, second, y, x) and first is None):
            return Origin("data", *seen, seen, (x, y))
        if (first is None) != (second is None) and (_starts_state(a, first) or _starts_state(b, second)):
            return Origin("lost state", *seen, seen)
        first, second = self._in_forward_pass(a, first), self._in_forward_pass(b, second)
        return Origin("extra" if None in (first, second) else "replaced", first, second, seen)

    def _in_forward_pass(self, side: Side, number: int | None) -> int | None:
        """For a lone call of a backward pass, the lone call that recorded it, if there is one."""
        if number is None or (forward := side.run.call(number).forward) is None:
            return number
        start = side.run.thread_of(number).start
        earlier = (side.step[start:number] == side.step[number]) & ~side.known[start:number]
        for other in start + np.flatnonzero(earlier)[-_MOST_SEARCHED:]:
            if self._is_alone(side, other) and side.run.call(int(other)).place == forward:
                return int(other)
        return number

    def _follow_generators(self, seen: Pair, x: Tensor, y: Tensor) -> Pair | Origin:
        """Go back through the draws from two generators, to where their states were last the same."""
        a, b = self._sides
        while True:
            extra: list[int | None] = []
            states = []
            for side, state in ((a, x), (b, y)):
                number = None
                while state.source is not None and self._is_alone(side, state.source):
                    number = state.source
                    state = side.run.call(number).generators[0]
                extra.append(number)
                states.append(state)
            x, y = states
            if (x.values, x.order) == (y.values, y.order):
                return Origin("extra draw", extra[0], extra[1], seen)
            if x.source is None or y.source is None or a.partner[x.source] != y.source:
                return Origin("generator", *seen, seen)
            pair = Pair(x.source, y.source)
            x, y = a.run.call(pair.a).generators[0], b.run.call(pair.b).generators[0]
            if (x.values, x.order) == (y.values, y.order):
                return pair if self._differs(a, pair.a) else Origin("generator", *seen, seen)


def _converts_data(side: Side, number: int | None, own: Tensor, other: Tensor) -> bool:
    """Whether it only gives the other run's dtype to data that came in another."""
    if number is None or number != own.source or other.source is not None:
        return False
    call = side.run.call(number)
    return call.operator.name == "aten._to_copy" and call.reads[0].source is None and own.form.dtype == other.form.dtype


def _starts_state(side: Side, number: int | None) -> bool:
    """Whether it makes an optimizer's first state, in a step that is not the first."""
    if number is None or not side.step[number]:
        return False
    call = side.run.call(number)
    return call.place.phase == "optimizer" and not call.reads


def _from_others(call: Call) -> Reason:
    """The terms of an exact gradient are never tensors, so a log has none of its inputs."""
    return "terms" if call.operator.name == "lastbit.exact_gradients" else "received"


def _turn(side: Side, number: int) -> int:
    """How often its line has run its operator in this step."""
    start = side.run.thread_of(number).start
    sites = side.run.keys.site
    return int(((sites[start:number] == sites[number]) & (side.step[start:number] == side.step[number])).sum())


def _forms(call: Call) -> list[tuple[str, list[int]]]:
    return [(x.form.dtype, x.form.shape) for x in call.reads + call.writes]


def _is_same_view(x: Tensor, y: Tensor) -> bool:
    return x.form == y.form and x.offset == y.offset


def _is_whole(x: Tensor, source: Call) -> bool:
    return len(source.writes) == 1 and math.prod(x.form.shape) == math.prod(source.writes[0].form.shape)
