"""Follows a difference back, from input to source, to the call at which it began, and says why."""

import math

import numpy as np

from .differences import Differences, Pair
from .files import Call, Tensor
from .keys import Flag
from .lone_calls import blame_draws, blame_makers, starts_state
from .pairing import Side
from .reasons import Origin, Reason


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
        self._differences = differences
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
            if not states[0].equals(states[1]):
                return blame_draws(self._differences, pair, *states)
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

    def _with_source(self, side: Side, reader: int, x: Tensor) -> Tensor:
        """The tensor before any copies that only this run makes, with its source even if that is another thread's."""
        flags = side.run.keys.flags
        while x.source is not None and flags[x.source] & Flag.COPY and self._differences.is_alone(side, x.source):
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

    def _is_edit_of(self, side: Side, x: Tensor, other: Tensor) -> bool:
        """Whether this run alone has assigned to a part of `x`, rather than put all of it together from parts."""
        if x.source is None or not self._differences.is_alone(side, x.source):
            return False
        call = side.run.call(x.source)
        if call.operator.name != "aten.copy_" or (size := math.prod(call.writes[0].form.shape)) >= math.prod(
            x.form.shape
        ):
            return False
        other_side = self._sides.b if side is self._sides.a else self._sides.a
        return size == 1 if other.source is None else bool(other_side.known[other.source])

    def _follow(self, pair: Pair, x: Tensor, y: Tensor) -> Pair | Origin:
        """For two inputs that differ."""
        a, b = self._sides
        if starts_state(self._differences, a, x) != starts_state(self._differences, b, y):
            return Origin("lost state", *pair, pair)
        if self._is_edit_of(a, x, y) or self._is_edit_of(b, y, x):
            return blame_makers(self._differences, pair, x, y)
        x, y = self._with_source(a, pair.a, x), self._with_source(b, pair.b, y)
        if x.source is not None and y.source is not None and self._are_counterparts(Pair(x.source, y.source)):
            return Pair(x.source, y.source)
        sources = [(side, each.source) for side, each in ((a, x), (b, y)) if each.source is not None]
        for side, number in sources:
            if earlier := self._differences.sure_pair(side, number):
                return earlier
        if any(self._differences.is_alone(side, number) for side, number in sources):
            return blame_makers(self._differences, pair, x, y)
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
        if a.step[pair.a] != b.step[pair.b]:
            return False
        # One run may have loaded a batch, and skipped it.
        return _turn(a, pair.a) == _turn(b, pair.b) or (_only_loads(a, pair.a) and _only_loads(b, pair.b))


def _only_loads(side: Side, number: int) -> bool:
    reads = side.run.call(number).reads
    return bool(reads) and all(x.source is None and x.entered for x in reads)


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
