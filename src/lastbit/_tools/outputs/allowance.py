"""Runs a reference under random roundings, and measures how far each element of its results moves."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ..._frameworks.interception import Value, holds_floats
from ..checks.patterns import TINY
from ..progress import Progress
from .reference import Reference
from .roundings import GAIN, RandomRoundings, is_mask, root_mean_square
from .ties import Candidates

RUNS = 24
"""Enough to know each element's deviation to about 15%."""
_FURTHER_RUNS = 96
"""The most that are added, in search of an index that the kernel gave."""
_SAMPLE = 2**16
"""The most elements whose moves are kept for each run."""

# Outside these sizes, moves are scaled by each element, or by this share of the typical one, before they are squared.
_PLAIN_SIZES = (1e-60, 1e60)
_LEAST_SHARE = 2.0**-200

_REPEAT_ROUNDINGS = 4
"""Two exact runs may differ by so many roundings, as a sum's order may vary."""
_SHORTEST_SUM = 8
"""Any unseen formula is taken to add so many terms."""

# To find long sums, this share of the inputs is moved by this part of itself, if the result has over so many elements.
_PROBED_SHARE = 1 / 16
_PROBE = 1 / 32
_FEWEST_PROBED = 32

# Unseen work counts as so many roundings, so many steps of an accumulator, and a bias that is this much smaller.
_OPAQUE_ROUNDINGS = 1.5
_OPAQUE_STEPS = 16
_OPAQUE_BIAS = 5


class Spread:
    """How one result of the reference moves under roundings. All arrays but `truth` are flat.

    Attributes:
        unit: The relative size of a rounding, where this result is computed.
        reach: Each element's furthest move, at `GAIN` times a rounding.
        sample, moves: Some places, whose true values all differ, and each run's moves there.
        runs: How many runs gave a result of the right shape.
        jumps, ranked: Whether comparisons, or a ranking, may make an element jump.
        scaled: Whether a kernel might round some factor, and so err the same way in every element.
        native: The reference's own result on the inputs as they are, if it takes them.
        dtypes: Those that are wide enough for the kernel's result.
        candidates: For integers, the values that each element takes.
        further_runs: Gives more results, on demand.
    """

    def __init__(self, reference: Reference, place: int, rng: np.random.Generator) -> None:
        attempt = reference.attempt
        self.truth, precision = attempt.truth[place]
        self.unit = precision.unit if precision else reference.working
        self.dtypes = reference.precision.dtypes_for(precision)
        is_aligned = len(attempt.native_dtypes) == len(attempt.truth)
        self.dtypes += [attempt.native_dtypes[place]] if is_aligned else []
        self.native = attempt.native[place] if attempt.native and is_aligned else None
        lengths = {length for x in reference.values for length in np.shape(x.data)}
        self.candidates = Candidates(self.truth, lengths) if self.truth.dtype.kind in "iu" else None
        self.further_runs: Iterator[np.ndarray] = iter(())
        self.flat = as_real(self.truth)
        finite = np.flatnonzero(np.isfinite(self.flat))
        chosen = finite if finite.size <= _SAMPLE else finite[rng.integers(finite.size, size=_SAMPLE)]
        self.sample = chosen[np.unique(self.flat[chosen], return_index=True)[1]]  # equal values may err together
        self.moves: list[np.ndarray] = []
        self.reach = np.zeros(self.flat.size)
        self._squares = np.zeros(self.flat.size)
        # Squares of moves must neither overflow nor vanish.
        size = float(root_mean_square(self.flat))
        is_plain = not size or _PLAIN_SIZES[0] < size < _PLAIN_SIZES[1]
        self._scale = np.float64(1) if is_plain else np.abs(self.flat) + size * _LEAST_SHARE + TINY
        self.jumps = self.ranked = self.scaled = False

    @property
    def runs(self) -> int:
        return len(self.moves)

    @property
    def sigma(self) -> np.ndarray:
        """The standard deviation of each element's rounding error."""
        return np.nan_to_num(np.sqrt(self._squares / max(self.runs, 1)) * self._scale / GAIN, posinf=np.inf)

    def add(self, result: np.ndarray) -> None:
        if result.shape != self.truth.shape or (result.dtype.kind == "c") != (self.truth.dtype.kind == "c"):
            return
        if self.candidates and self.ranked:
            self.candidates.add(result)
        moved = as_real(result)
        moves = moved - self.flat
        odd = np.flatnonzero(~np.isfinite(moves))
        moves[odd] = 0.0
        self.moves.append(moves[self.sample] / GAIN)
        np.maximum(self.reach, np.abs(moves), out=self.reach)
        self._squares += np.square(moves / self._scale)
        # A rounding can turn a NaN or an infinity into a number, as at the edge of a domain.
        self.reach[odd[np.isfinite(moved[odd])]] = np.inf


def as_real(x: np.ndarray) -> np.ndarray:
    """A flat float64 array, in which a complex element takes two places."""
    return np.ascontiguousarray(x, np.complex128 if x.dtype.kind == "c" else np.float64).ravel().view(np.float64)


@np.errstate(all="ignore")
def is_repeatable(reference: Reference) -> bool:
    """Whether a second run gives the same results, up to the order of a sum."""
    again = reference.run(reference.arithmetic(), reference.values)
    for first, second in zip(reference.attempt.truth, again, strict=True):
        if first.data.shape != second.data.shape:
            return False
        x = as_real(first.data)
        if root_mean_square(as_real(second.data) - x) > _REPEAT_ROUNDINGS * reference.working * root_mean_square(x):
            return False
    return True


@np.errstate(all="ignore")
def measure(reference: Reference, places: Sequence[int], rng: np.random.Generator, progress: Progress) -> list[Spread]:
    """The spreads of the reference's results at these places."""
    opaque = reference.attempt.opaque
    spreads = [Spread(reference, place, rng) for place in places]
    terms = _terms(reference, places, rng) if opaque else []

    def run(arithmetic: RandomRoundings) -> list[np.ndarray]:
        values = _moved_inputs(reference, arithmetic)
        if opaque:
            return _run_opaque(reference, arithmetic, values, places, terms)
        everything = reference.run(arithmetic, values)
        return [everything[place].data for place in places]

    def further_runs(index: int) -> Iterator[np.ndarray]:
        for _ in range(_FURTHER_RUNS):
            with suppress(Exception):
                yield run(reference.arithmetic(rng))[index]

    for count in range(RUNS):
        progress.done, progress.total = count, RUNS
        progress.name("Running the reference with random roundings")
        arithmetic = reference.arithmetic(rng)
        with suppress(Exception):  # moved values may leave its domain
            for spread, result in zip(spreads, run(arithmetic), strict=True):
                spread.jumps |= arithmetic.has_steps or opaque
                spread.scaled |= arithmetic.has_factors or opaque
                spread.ranked |= arithmetic.has_ranking or opaque
                spread.add(result)
    for index, spread in enumerate(spreads):
        spread.further_runs = further_runs(index)
    return spreads


def _moved_inputs(reference: Reference, arithmetic: RandomRoundings) -> list[Value]:
    """The inputs, as a kernel of 8-bit precision might round them first."""
    unit = reference.precision.input_unit
    return [
        Value(arithmetic.move(x.data, unit), x.precision._replace(roundings=1))
        if unit and x.precision and _movable(x.data)
        else x
        for x in reference.values
    ]


def _movable(x: np.ndarray) -> bool:
    return holds_floats(x) and not is_mask(x)


def _terms(reference: Reference, places: Sequence[int], rng: np.random.Generator) -> list[int]:
    """For each result of an opaque reference, a guess at its longest sum.

    A few input elements are changed. A result that mostly stays as it was has no long sum.
    """
    values = [
        Value(x.data * (1 + (rng.random(x.data.shape) < _PROBED_SHARE) * _PROBE), x.precision)
        if _movable(x.data)
        else x
        for x in reference.values
    ]
    inputs = [x.data for x in values]
    truths = [reference.attempt.truth[place].data for place in places]
    terms = [max([_SHORTEST_SUM, *(n for x in inputs for n in (*x.shape, x.size // max(y.size, 1)))]) for y in truths]
    with suppress(Exception):
        results = reference.run(reference.arithmetic(), values)
        for i, (place, truth) in enumerate(zip(places, truths, strict=True)):
            live = np.isfinite(truth) & (truth != 0)
            if live.sum() > _FEWEST_PROBED and (results[place].data != truth)[live].mean() < 1 / 2:
                terms[i] = _SHORTEST_SUM
    return terms


def _run_opaque(
    reference: Reference,
    arithmetic: RandomRoundings,
    values: Sequence[Value],
    places: Sequence[int],
    terms: Sequence[int],
) -> list[np.ndarray]:
    """Only the inputs and the results move. The whole reference counts as one sum, with a few roundings around it."""
    long = arithmetic.accumulator * np.sqrt(max(terms, default=1) / 2)
    values = [
        Value(arithmetic.move(x.data, np.hypot(x.precision.unit, long)), x.precision)
        if x.precision and _movable(x.data)
        else x
        for x in values
    ]
    everything = reference.run(arithmetic, values)
    results = []
    for place, count in zip(places, terms, strict=True):
        y = everything[place].data
        if holds_floats(y) and y.size:
            summing = arithmetic.accumulator * np.sqrt(count / 3 + _OPAQUE_STEPS)
            relative = np.hypot(_OPAQUE_ROUNDINGS * arithmetic.working, summing)
            y = arithmetic.move(y * (1 + arithmetic.draw((), relative / _OPAQUE_BIAS)), relative)
            # Terms may cancel out of sight, so small elements get some of their neighbours' allowance.
            y = arithmetic.shift(y, relative / 2 * root_mean_square(y, -1 if y.ndim else None))
        results.append(y)
    return results
