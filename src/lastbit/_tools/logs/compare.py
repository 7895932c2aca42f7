"""Compares two logs, one rank at a time, and finds where the runs first part."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from ..._arithmetic.digests import FLOATS, WEIGHT_SCALE
from ..._logs.format import Ending
from ..progress import Progress
from .differences import Differences
from .files import Call, Tensor
from .keys import Flag
from .origins import first_origin
from .pairing import NONE, Pairing, Side, pair
from .reasons import RECEIVED, Reason
from .runs import Run, by_rank, files_in

_AROUND = 3
_MOST_LISTED = 50
_MOST_SIZED_STEPS, _SAMPLES = 100, 9


class Size(NamedTuple):
    """How far apart two results are, roughly.

    Attributes:
        relative: The length of their difference, over the length of the longer. None if the hashes cannot tell.
        not_finite: The runs in which the result has a NaN or an infinity.
    """

    dtype: str
    relative: float | None
    not_finite: str = ""
    only_order: bool = False


class Row(NamedTuple):
    """A call near the first difference, in one run or in both."""

    a: Call | None
    b: Call | None
    size: Size | None  # None if they agree
    is_first: bool


@dataclass
class Parting:
    """Where one rank's runs part.

    Attributes:
        step: Counted from where the run that started first did.
        depth: How many calls of that step came before, which tells the earliest among ranks.
    """

    rank: int
    reason: Reason
    step: int
    depth: int
    a: Call | None
    b: Call | None
    tensors: tuple[Tensor, Tensor] | None = None
    size: Size | None = None
    in_helper: bool = False
    around: list[Row] = field(default_factory=list)

    @property
    def call(self) -> Call:
        """B's, as that is the code that the user has now."""
        call = self.b or self.a
        assert call is not None
        return call


class Lone(NamedTuple):
    """The calls of one operator at one line, which the other run lacks."""

    call: Call
    times: int


class Extent(NamedTuple):
    """How much of a run there is."""

    operators: int
    first_step: int
    steps: int
    merged_steps: int
    ending: Ending


@dataclass
class RankReport:
    """Each array has a count for each step."""

    rank: int
    extents: tuple[Extent, Extent]
    agreeing: np.ndarray
    differing: np.ndarray
    alone: tuple[np.ndarray, np.ndarray]
    listed: tuple[list[Lone], list[Lone]]
    sizes: dict[int, float]
    parting: Parting | None


@dataclass
class Report:
    ranks: list[RankReport]
    first: Parting | None


def compare(a: Path, b: Path, with_sizes: bool) -> Report:
    """`with_sizes` measures the typical difference in each step, which takes another pass over the logs."""
    size = sum(path.stat().st_size for folder in (a, b) for path in files_in(folder))
    with Progress(size) as progress:
        files = by_rank(a), by_rank(b)
        reports, partings = [], []
        for rank in sorted({*files[0], *files[1]}):
            progress.name(f"reading rank {rank}" if rank else "reading")
            runs = [Run(each[rank], progress.advance) if rank in each else None for each in files]
            progress.name("pairing")
            if runs[0] and runs[1]:
                reports.append(_report(rank, Differences(pair(runs[0], runs[1])), with_sizes))
            else:
                calls = [run and run.call(0) for run in runs]
                partings.append(Parting(rank, "missing rank", 0, 0, calls[0] or None, calls[1] or None))
    partings += [report.parting for report in reports if report.parting]
    return Report(reports, min(partings, key=_precedence, default=None))


def _precedence(parting: Parting) -> tuple[object, ...]:
    """What a rank received began on another, if any other has a difference of its own by then."""
    is_late = parting.reason in ("ends early", "missing rank")
    return is_late, parting.step, parting.reason in RECEIVED, parting.depth, parting.rank


def _report(rank: int, differences: Differences, with_sizes: bool) -> RankReport:
    sides = differences.pairing
    parting = _parting(rank, differences)
    steps = max(side.start + side.run.steps for side in sides) + 1

    def by_step(side: Side, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(side.step[chosen], minlength=steps)

    a, b = sides
    differing = differences.differing[0]
    lone = [(side.partner == NONE) & ~side.run.keys.having(Flag.READOUT) for side in sides]
    last = steps if parting is None else parting.step
    return RankReport(
        rank,
        (_extent(a), _extent(b)),
        by_step(a, (a.partner != NONE) & ~differing),
        by_step(a, differing),
        (by_step(a, lone[0]), by_step(b, lone[1])),
        (_listed(a, lone[0] & (a.step <= last)), _listed(b, lone[1] & (b.step <= last))),
        _sizes_by_step(sides, differing) if with_sizes else {},
        parting,
    )


def _extent(side: Side) -> Extent:
    run = side.run
    return Extent(len(run), side.start, run.finished_steps, run.merged_steps, run.ending)


def _parting(rank: int, differences: Differences) -> Parting | None:
    if (found := first_origin(differences)) is None:
        return None
    origin, start = found
    a, b = sides = differences.pairing
    side, number = (a, origin.a) if origin.b is None else (b, origin.b)
    assert number is not None
    in_helper = side.run.thread_of(number).helps
    # A worker keeps no count, so it has the step at which its result was used.
    timed, moment = (b, start.b) if in_helper and start else (side, number)
    step = int(timed.step[moment])
    depth = int((timed.step[timed.run.thread_of(moment).start : moment] == step).sum())
    calls = [None if each is None else side.run.call(each) for side, each in ((a, origin.a), (b, origin.b))]
    size = size_of(a.run.call(origin.seen.a), b.run.call(origin.seen.b)) if origin.seen else None
    own = Row(calls[0], calls[1], size, True)
    around = [own if row.is_first else row for row in _around(sides, side, number)]
    return Parting(rank, origin.reason, step, depth, calls[0], calls[1], origin.tensors, size, in_helper, around)


def size_of(a: Call, b: Call) -> Size | None:
    """Of the first of their results that differs."""
    for x, y in zip(a.writes, b.writes, strict=False):
        if x.equals(y):
            continue
        dtype = x.form.dtype
        not_finite = "".join(name for name, each in (("A", x), ("B", y)) if not math.isfinite(each.length))
        longer = max(x.length, y.length)
        is_float = dtype in FLOATS or dtype.startswith(("complex", "float8"))
        if not_finite or not (is_float and longer) or x.form.shape != y.form.shape:
            return Size(dtype, None, not_finite, x.values == y.values)
        # One random projection may be near zero by chance. A length has seven bits, so it shows only a large change.
        at_least = abs(x.length - y.length) - longer / 64
        distance = max(abs(x.projection - y.projection) / WEIGHT_SCALE, at_least)
        return Size(dtype, min(distance / longer, 2.0), "", x.values == y.values)
    return None


def _around(sides: Pairing, side: Side, number: int) -> list[Row]:
    thread = side.run.thread_of(number)
    other = sides.a if side is sides.b else sides.b
    rows = []
    for each in range(max(thread.start, number - _AROUND), min(thread.stop, number + _AROUND + 1)):
        if side.run.keys.flags[each] & Flag.READOUT:
            continue
        partner = int(side.partner[each])
        own, theirs = side.run.call(each), None if partner == NONE else other.run.call(partner)
        a, b = (own, theirs) if side is sides.a else (theirs, own)
        rows.append(Row(a, b, size_of(a, b) if a and b else None, each == number))
    return rows


def _listed(side: Side, chosen: np.ndarray) -> list[Lone]:
    numbers = np.flatnonzero(chosen)
    _, firsts, counts = np.unique(side.run.keys.site[numbers], return_index=True, return_counts=True)
    order = np.argsort(firsts)[:_MOST_LISTED]
    return [Lone(side.run.call(int(numbers[firsts[index]])), int(counts[index])) for index in order]


def _sizes_by_step(sides: Pairing, differing: np.ndarray) -> dict[int, float]:
    """The median over a few of each step's results that differ, for steps that are evenly spread."""
    a, b = sides
    numbers = np.flatnonzero(differing[: a.run.threads[0].stop])
    steps, starts = np.unique(a.step[numbers], return_index=True)
    stops = [*starts[1:], len(numbers)]
    sizes = {}
    for index in _spread(len(steps), _MOST_SIZED_STEPS):
        own = numbers[starts[index] : stops[index]]
        found = (size_of(a.run.call(int(x)), b.run.call(int(a.partner[x]))) for x in own[_spread(len(own), _SAMPLES)])
        if known := [size.relative for size in found if size and size.relative]:
            sizes[int(steps[index])] = median(known)
    return sizes


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
