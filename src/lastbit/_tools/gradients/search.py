"""Looks for a disagreement between one input's gradient and the function's differences."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from .disagreement import Measurement, Outcome, Probe, narrow_down
from .finite_differences import FiniteDifferences, Slopes
from .flat_function import Direction, Slot, output_groups, product, typical
from .patterns import describe, not_finite
from .report import Failure, Verdict
from .shared_gradients import SharedGradients, random_weights
from .thresholds import BFLOAT16_EPS, COARSEST_ROUNDING, LEAST_SLACK, SINGLE_EPS

_SIGMAS = 3
"""A disagreement of more error estimates than this is measured again."""
_MOST_MEASUREMENTS = 8
"""Each costs dozens of calls."""

# The framework's arithmetic may err by so many roundings, or by so many times its measured noise.
_SLACK_ROUNDINGS = 3
_SLACK_PER_NOISE = 8

_ALL_NOISE = 0.05
"""A gradient with more noise than this is what rounding left of a zero."""
_COARSEST_PASS = 0.3
"""A pass must have been able to see an error of this part of the scale."""

# More directions are tried until the resolutions are this fine.
_GOAL_PER_SLACK = 10
_GOAL_IN_16_BITS = 0.1
_ELEMENT_GOAL = 0.25

_LONGEST_MOVE = 1.5
"""A direction moves an element by up to this many times its size, so that half a step keeps its sign."""
_STRAY = 4
"""An element that is this many slacks from its neighbouring values gets a probe of its own."""

# Small inputs beside large outputs need steps of so many times their size. Below this scale, the last step is 1.
_LARGER_STEPS = (8, 64, 1024)
_TINY_SCALE = 2**-9

# How many suspect sets of elements, and how many even shares of them all, are probed alone.
_MOST_WORST_PARTS = 4
_PARTS = 8

_SUSPECT = 1.5
"""A row is suspect if it is off by this many times its noise."""
_CLEAR = 4
"""An output has felt a move if its slope is this many times its error."""

# Outputs with this many times less noise than usual are probed apart.
_QUIETER = 64
_QUIETER_IN_16_BITS = 4

_UNDERFLOW_POWER = 0.4
"""A weight of the smallest value to this power can still be squared."""

# The largest relative uncertainty at which one output's row, or a whole probe, can prove an error.
_ROW_BLUR = 0.1
_PROBE_BLUR = 0.05

_DOMINANT = 0.7
"""A row shows no more than its element that holds this share of it."""
_JUMP_ROUNDS = 3
"""How often the elements that cross a jump are dropped, before an error is put down to jumps."""
_NUDGE = 1 / 16
"""A move, as a part of an element, that any dtype shows."""


@dataclass
class SearchResult:
    """What became of one input. The two resolutions are as in `InputReport`."""

    verdict: Verdict = "inconclusive"
    resolution: float = np.inf
    element_resolution: float = np.inf
    unused: bool = False
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)


class Search:
    """Probes one input along a few directions, more of them if the first can't resolve much."""

    def __init__(self, shared: SharedGradients, slot: Slot, rng: np.random.Generator) -> None:
        self.function = function = shared.function
        self.shared = shared
        self.slot = slot
        self.rng = rng
        self.result = SearchResult()
        self._x = function.x[slot.span]
        self._g = shared.g[slot.span]
        self._free = np.isfinite(self._x) & np.isfinite(self._g)
        self._sizes = np.where(self._free, np.abs(self._x), 0.0)
        self._broad = np.where(self._free, np.maximum(self._sizes, function.scales[slot.name]), 0.0)
        self._noise = shared.noise(slot)
        by_noise = _SLACK_PER_NOISE * self._noise if self._noise < COARSEST_ROUNDING else 0.0
        self._slack = max(_SLACK_ROUNDINGS * function.eps, LEAST_SLACK, by_noise)
        self._outcomes: list[Outcome] = []
        self._agreed = False
        self._is_hidden_by_nan = False
        self._faintest = np.inf
        self._worst_parts: list[np.ndarray] = []
        self._salt = np.uint64(2 * int(rng.integers(2**62)) + 1)
        groups = output_groups([s for s in function.outputs if s.size])
        self._groups = [slice(group[0].span.start, group[-1].span.stop) for group in groups]

    def run(self, priority: int | None = None) -> SearchResult:
        """`priority` is a place in the input that deserves a look of its own."""
        self._examine_not_finite()
        if self._free.any() and not self.result.failure:
            for direction, partial in self._directions(priority):
                if direction.v.any():
                    self._test_direction(direction, partial)
                if self.result.failure:
                    break
        return self._conclude()

    def _conclude(self) -> SearchResult:
        result, function = self.result, self.function
        result.element_resolution = max(result.element_resolution, self._faintest)
        is_zero = not self._g[self._free].any() or self._noise > _ALL_NOISE
        result.unused = self._agreed and result.resolution >= 1 and is_zero
        resolved = self._agreed and result.resolution <= _COARSEST_PASS
        if result.failure:
            result.verdict = "fail"
        elif self._is_hidden_by_nan:
            result.notes.append(
                "the gradient is NaN where finite outputs depend on this input, perhaps because of the other outputs; "
                "choose inputs at which all are finite"
            )
        elif Outcome.UNCLEAR in self._outcomes:
            result.notes.append("the gradient and the differences disagree, but by too little to rule out rounding")
        elif Outcome.FLAT in self._outcomes:
            result.notes.append(
                "the function is a staircase here; the gradient is zero, as on each stair, but the average slope isn't"
            )
        elif resolved or (result.unused and not {Outcome.ROUNDING, Outcome.STAIRCASE} & set(self._outcomes)):
            result.verdict = "pass"
        elif Outcome.STAIRCASE in self._outcomes and function.eps < BFLOAT16_EPS:
            # The function rounds inside, so search again as if it had the next narrower dtype.
            eps = function.eps
            function.eps = SINGLE_EPS if eps < SINGLE_EPS else BFLOAT16_EPS
            result = Search(self.shared, self.slot, self.rng).run()
            function.eps = eps
        elif Outcome.ROUNDING in self._outcomes:
            result.verdict = "imprecise"
            result.notes.append("the gradient is off by an amount that rounding, overflow or underflow explains")
        else:
            result.notes.append("rounding, kinks or the domain's edge hide the slope here; try other input values")
        return result

    def _examine_not_finite(self) -> None:
        function = self.function
        places = np.flatnonzero(np.isfinite(self._x) & ~self._free)
        if not places.size:
            return
        extreme = any(map(function.is_extreme, function.scales.values()))
        for place in dict.fromkeys(places[[0, places.size // 2, -1]] if np.isfinite(function.y).all() else []):
            v = np.zeros(self.slot.size)
            v[place] = abs(self._x[place]) or function.scales[self.slot.name]
            differences = FiniteDifferences(function, Direction(self.slot.span, v))
            if differences.has_finite_slopes():
                if extreme:
                    self._outcomes.append(Outcome.ROUNDING)
                    self._free[:] = False
                else:
                    self.result.failure = not_finite(
                        function, self.slot, self._g, place, differences.central(), v[place]
                    )
                return
        if not np.isfinite(function.y).all() and self._moves_finite_outputs(places[np.isnan(self._g[places])]):
            self._is_hidden_by_nan = True
            return
        self.result.notes.append(f"left out {places.size} of its elements, where the function has no finite slope")

    def _moves_finite_outputs(self, places: np.ndarray) -> bool:
        function = self.function
        v = np.zeros(self.slot.size)
        v[places] = random_weights(self.rng, places.size) * function.sizes()[self.slot.span][places] * _NUDGE
        change = function.value(Direction(self.slot.span, v)) - function.y
        return bool(change[np.isfinite(change)].any())

    def _random(self, sizes: np.ndarray) -> Direction:
        return Direction(self.slot.span, _LONGEST_MOVE * random_weights(self.rng, sizes.size) * sizes)

    def _direction_with_ties(self, span: slice) -> Direction:
        """Each element moves by a random part of itself, and equal magnitudes by the same. So ties and zeros stay."""
        x = np.where(np.isfinite(self.function.x[span] + self.shared.g[span]), self.function.x[span], 0.0)
        hashed = np.abs(x).view(np.uint64)
        for _ in range(2):  # a multiplicative hash, of which the top 53 bits become a fraction
            hashed = (hashed ^ (hashed >> np.uint64(32)) ^ self._salt) * np.uint64(0x9E3779B97F4A7C15)
        weights = (hashed >> np.uint64(11)) * 2.0**-53 - 0.5
        return Direction(span, _LONGEST_MOVE * (weights + np.copysign(0.5, weights)) * x, keeps_ties=True)

    def _directions(self, priority: int | None) -> Iterator[tuple[Direction, bool]]:
        """Each direction, and whether it is a partial one, which can show an error but not the absence of one."""
        function = self.function
        result = self.result
        span = self.slot.span
        goal = max(_GOAL_IN_16_BITS if function.is_16_bit else _GOAL_PER_SLACK * self._slack, np.sqrt(function.eps))
        yield self._random(self._broad), False
        yield self._direction_with_ties(span), False
        stray = self.shared.strays(self.slot) * self._free
        if stray.max() > _STRAY * self._slack * typical(self._g, 0.0):
            yield self._random(self._broad).only([stray.argmax()]), True
        if priority is not None:
            yield self._random(self._broad).only([priority]), True
        kinked = self._x[self.shared.jumps(self.slot) & (self._x != 0)]
        if kinked.size and np.isin(kinked, np.delete(function.x, span)).any():
            yield self._direction_with_ties(function.whole), True
        # Along the gradient, the parts of a sum add up instead of cancelling.
        signs = np.sign(self._g if self._g[self._free].any() else self._x + (self._x == 0))
        if result.resolution > goal:
            yield Direction(span, product(np.abs(self._random(self._broad).v), signs)), False
        if result.resolution > goal:
            yield Direction(span, product(np.abs(self._random(self._sizes).v), signs)), False
        if result.resolution > goal and not self._g[self._free].any():
            yield Direction(span, self._broad), False
        scale = function.scales[self.slot.name]
        sizes = [factor * scale for factor in _LARGER_STEPS]
        if scale < _TINY_SCALE:
            sizes[-1] = 1.0
        for larger in sizes:
            if result.resolution > goal:
                yield self._random(self._free * np.maximum(self._broad, larger)), False
        if result.element_resolution > _ELEMENT_GOAL and self.slot.size > 1:
            yield from ((self._random(self._broad).only(places), True) for places in self._parts())

    def _parts(self) -> list[np.ndarray]:
        """Sets of elements to probe alone, when one wrong element could hide in the noise of all the others."""
        everything = np.arange(self.slot.size)
        parts = [*self._worst_parts[:_MOST_WORST_PARTS], everything[self._g == 0], everything[self._x == 0]]
        if self._g[self._free].any():
            parts += [everything[-1:], *np.array_split(everything, min(_PARTS, everything.size))]
        return [places for places in parts if 0 < places.size < everything.size]

    def _test_direction(self, direction: Direction, partial: bool) -> None:
        differences = FiniteDifferences(self.function, direction)
        # A gradient of zero is right for a function such as `round`, whose stairs are meant.
        slopes = differences.central(np.inf if self._g.any() else COARSEST_ROUNDING)
        moved = differences.moved
        usable = np.isfinite(slopes.error)
        if partial and moved.any():
            usable &= moved
        if np.count_nonzero(direction.v) == 1 and usable.any():
            # A kink's slopes are only told apart in a probe of one output and one input.
            for output in {int(np.where(usable, s, -1).argmax()) for s in (np.abs(slopes.value), slopes.error)}:
                probe = Probe(np.eye(1, usable.size, output)[0], direction, self._slack)
                found = Measurement(self.function, probe, self.rng)
                if found.outcome is Outcome.WRONG:
                    self.result.failure = describe(self.function, self.shared.u, found, found, self.rng)
                    return
        del differences
        if not partial and not self._agreed and self._noise > COARSEST_ROUNDING and self._g.any():
            # The backward pass isn't linear in the cotangent, so small weights could miss what it does to large ones.
            self._compare(Probe(self.shared.u * usable, direction, self._slack), slopes, False)
        resolutions = []
        for group in self._groups:
            used = np.zeros_like(usable)
            used[group] = usable[group]
            if used.any() and not self.result.failure:
                resolutions.append(self._compare_outputs(direction, slopes, used, partial))
        if resolutions and None not in resolutions and not partial:
            scale, element, faintest = np.min(np.array(resolutions), axis=0)
            self._agreed = True
            self.result.resolution = min(self.result.resolution, float(scale))
            if not direction.keeps_ties or self.result.element_resolution == np.inf:  # it barely moves small elements
                self.result.element_resolution = min(self.result.element_resolution, float(element))
                self._faintest = min(self._faintest, float(faintest))

    def _compare_outputs(
        self, direction: Direction, slopes: Slopes, used: np.ndarray, partial: bool
    ) -> tuple[float, float, float] | None:
        """Compare under a few cotangents. None if they didn't agree.

        Otherwise the resolutions: in scale, for a typical element, and for an element of the noisiest output.
        """
        function = self.function
        # Noisy outputs are weighed down, so that they can't hide the others.
        clarity = np.where(used, np.abs(slopes.value) / slopes.error, 0.0)
        felt = clarity > _CLEAR if clarity.max() > _CLEAR else clarity > 0
        errors = np.where(used, slopes.error + self._slack * np.abs(slopes.value), np.inf)
        usual = typical(errors[felt if felt.any() else used])
        u = function.round_cotangent(random_weights(self.rng, used.size) * np.minimum(1.0, usual / errors))
        scattered = self._compare(Probe(u, direction, self._slack), slopes, not partial)
        if scattered is None:
            return None
        terms, bound = scattered
        largest = np.abs(product(direction.v, self.shared.g[direction.span])).max()
        largest *= min(1.0, usual / errors[used].max())
        if not partial and not function.forward:
            self._note_worst_part(terms, u, slopes)
        whole, signal = bound, abs(terms.sum())
        if np.count_nonzero(u) > 1 and felt.any():
            clearest = clarity >= typical(clarity[felt]) / 2
            aligned = self._compare(
                Probe(np.abs(u) * np.sign(slopes.value) * clearest, direction, self._slack, True), slopes, not partial
            )
            if aligned is None:
                return None
            whole, signal = aligned[1], abs(aligned[0].sum())
            # Then quiet outputs are weighed up, for errors that are small beside the others' rounding.
            least = max(errors[felt].min(), usual * function.smallest**_UNDERFLOW_POWER)
            if least < usual / (_QUIETER_IN_16_BITS if function.is_16_bit else _QUIETER):
                u = function.round_cotangent(random_weights(self.rng, used.size) * np.minimum(1.0, least / errors))
                self._compare(Probe(u, direction, self._slack), slopes, False)
        element = typical(terms, 0.0)
        pairs = (whole, signal), (2 * bound, element), (2 * bound, largest)
        scale, typical_element, faintest = (error / size if size else np.inf for error, size in pairs)
        return scale, typical_element, faintest

    def _compare(self, probe: Probe, slopes: Slopes, decisive: bool) -> tuple[np.ndarray, float] | None:
        """The framework's terms and the largest error that their sum can have, or None after a disagreement."""
        function = self.function
        terms = function.terms(probe.u, probe.direction)
        numerical, error = probe.measure(slopes)
        difference, bound = abs(terms.sum() - numerical), _SIGMAS * error + probe.allowance(function, terms)
        if difference <= bound:
            return terms, difference + bound
        if len(self._outcomes) < _MOST_MEASUREMENTS:
            outcome = self._confirm(probe, slopes)
            self._outcomes.append(outcome if decisive else Outcome.AGREES)
        return None

    def _confirm(self, probe: Probe, slopes: Slopes) -> Outcome:
        """Measure the one worst element. If it alone shows no error, measure the larger probes that it was part of."""
        row, element = narrow_down(self.function, probe, slopes)
        worst = found = Measurement(self.function, element, self.rng)
        for wider in self._wider(worst, row, probe):
            if found.outcome in (Outcome.WRONG, Outcome.ROUNDING, Outcome.STAIRCASE, Outcome.FLAT):
                break
            found = Measurement(self.function, wider, self.rng)
            blurred = found.relative(found.error) > (_ROW_BLUR if wider is row else _PROBE_BLUR)
            if found.outcome is Outcome.WRONG and (worst.refutes(found) or blurred):
                found.outcome = Outcome.UNCLEAR
            if found.outcome is Outcome.WRONG and not found.isolated and not self._survives_jumps(found):
                found.outcome = Outcome.KINK
        if found.outcome is Outcome.WRONG:
            failure = describe(self.function, self.shared.u, found, worst, self.rng)
            # A direction through all inputs also meets errors that are another input's alone.
            if failure.input == self.slot.name or failure.pattern == "tie":
                self.result.failure = failure
        return found.outcome

    def _survives_jumps(self, found: Measurement) -> bool:
        """Whether an error remains when no element crosses a jump.

        In 16 bits even the finest step takes some of many elements across theirs, which looks like a smooth slope.
        """
        probe = found.probe
        if not self.function.is_16_bit or self.function.forward or np.count_nonzero(probe.direction.v) == 1:
            return True
        for _ in range(_JUMP_ROUNDS):
            crossings = found.crossings()
            if not crossings.any():
                return True
            direction = found.probe.direction.only(~crossings)
            if not direction.v.any():
                break
            found = Measurement(self.function, replace(probe, direction=direction), self.rng)
            if found.outcome is not Outcome.WRONG:
                break
        return False

    def _wider(self, worst: Measurement, row: Probe, probe: Probe) -> Iterator[Probe]:
        """The probes that can show more than its worst element did. Many elements at once are easier to misjudge."""
        direction = probe.direction
        if not direction.keeps_ties and (np.abs(direction.v) > 2 * self._broad).any():
            return
        if worst.outcome is Outcome.KINK and not direction.keeps_ties:
            return
        dominant = abs(worst.analytic) > _DOMINANT * np.abs(self.function.terms(row.u, direction)).sum()
        if np.count_nonzero(direction.v) > 1 and not dominant:
            yield row
        if np.count_nonzero(probe.u) > 1:
            yield probe

    def _note_worst_part(self, terms: np.ndarray, u: np.ndarray, slopes: Slopes) -> None:
        """If the function works element by element or row by row, this finds the worst one. If not, it does no harm."""
        shape = self.slot.shape
        output = next((s for s in self.function.outputs if s.size and u[s.span].any()), None)
        if output is None or len(self._worst_parts) >= _MOST_WORST_PARTS:
            return
        weighed, errors = product(u, slopes.value)[output.span], product(u, slopes.error)[output.span]
        for count in dict.fromkeys([self.slot.size, self.slot.size // shape[-1] if shape else 1]):
            if count > 1 and output.size % count == 0:
                ours, theirs, noise = (a.reshape(count, -1) for a in (weighed, terms, errors))
                limit = np.hypot.reduce(np.abs(noise), axis=1) + self._slack / _SIGMAS * np.hypot.reduce(
                    np.abs(theirs), axis=1
                )
                scores = np.nan_to_num(np.abs(ours.sum(axis=1) - theirs.sum(axis=1)) / limit, posinf=0.0)
                if scores.max() > _SUSPECT and np.median(scores) < 1:
                    self._worst_parts.append(np.arange(self.slot.size).reshape(count, -1)[scores.argmax()])
