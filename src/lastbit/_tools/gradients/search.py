"""Looks for a disagreement between one input's gradient and the function's differences."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from .disagreement import Claim, Outcome, Trial, narrow_down
from .finite_differences import Ladder, Slopes
from .flat_function import Direction, Slot, Subject, product, typical
from .patterns import describe, not_finite
from .report import Failure, Verdict
from .shared_gradients import Survey, random_weights

_SIGMAS = 3
_MOST_TRIALS = 8
_MOST_OUTPUT_GROUPS = 4


@dataclass
class Finding:
    """What became of one input. The two resolutions are as in `InputReport`."""

    verdict: Verdict = "inconclusive"
    resolution: float = np.inf
    element_resolution: float = np.inf
    unused: bool = False
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)


class Search:
    """Probes one input along a few directions, more of them if the first can't resolve much."""

    def __init__(self, subject: Subject, survey: Survey, slot: Slot, rng: np.random.Generator) -> None:
        self.subject, self.survey, self.slot, self.rng = subject, survey, slot, rng
        self.finding = Finding()
        self._x, self._g = subject.x[slot.span], survey.g[slot.span]
        self._free = np.isfinite(self._x) & np.isfinite(self._g)
        self._sizes = np.where(self._free, np.abs(self._x), 0.0)
        self._broad = np.where(self._free, np.maximum(self._sizes, subject.scales[slot.name]), 0.0)
        self._noise = survey.noise(slot)
        # Constants and special functions are often good to float32 only, even in float64.
        self._slack = max(3 * subject.eps, 5e-7, 8 * self._noise if self._noise < 2**-6 else 0.0)
        self._outcomes: list[Outcome] = []
        self._agreed = False
        self._faintest = np.inf
        self._suspects: list[np.ndarray] = []
        self._salt = np.uint64(2 * int(rng.integers(2**62)) + 1)
        groups = [s.span for s in subject.outputs if s.size]
        self._groups = [
            slice(groups[part[0]].start, groups[part[-1]].stop)
            for part in np.array_split(np.arange(len(groups)), min(len(groups), _MOST_OUTPUT_GROUPS))
        ]

    def run(self, suspect: int | None = None) -> Finding:
        """`suspect` is a place in the input that deserves a look of its own."""
        self._examine_not_finite()
        if self._free.any() and not self.finding.failure:
            for direction, partial in self._directions(suspect):
                if direction.v.any():
                    self._probe(direction, partial)
                if self.finding.failure:
                    break
        return self._conclude()

    def _conclude(self) -> Finding:
        finding, subject = self.finding, self.subject
        finding.element_resolution = max(finding.element_resolution, self._faintest)
        finding.unused = (
            self._agreed and finding.resolution >= 1 and (not self._g[self._free].any() or self._noise > 0.05)
        )
        resolved = self._agreed and finding.resolution <= 0.3
        if finding.failure:
            finding.verdict = "fail"
        elif Outcome.UNCLEAR in self._outcomes:
            finding.notes.append("the gradient and the differences disagree, but by too little to rule out rounding")
        elif Outcome.FLAT in self._outcomes:
            finding.notes.append(
                "the function is a staircase here; the gradient is zero, as on each stair, but the average slope isn't"
            )
        elif resolved or (finding.unused and not {Outcome.ROUNDING, Outcome.STAIRCASE} & set(self._outcomes)):
            finding.verdict = "pass"
        elif Outcome.STAIRCASE in self._outcomes and subject.eps < 2**-7:
            eps, subject.eps = subject.eps, 2.0**-23 if subject.eps < 2**-23 else 2.0**-7
            finding = Search(subject, self.survey, self.slot, self.rng).run()
            subject.eps = eps
        elif Outcome.ROUNDING in self._outcomes:
            finding.verdict = "imprecise"
            finding.notes.append("the gradient is off by an amount that rounding, overflow or underflow explains")
        else:
            finding.notes.append("rounding, kinks or the domain's edge hide the slope here; try other input values")
        return finding

    def _examine_not_finite(self) -> None:
        subject = self.subject
        places = np.flatnonzero(np.isfinite(self._x) & ~self._free)
        if not places.size:
            return
        extreme = any(map(subject.is_extreme, subject.scales.values()))
        for place in dict.fromkeys(places[[0, places.size // 2, -1]] if np.isfinite(subject.y).all() else []):
            v = np.zeros(self.slot.size)
            v[place] = abs(self._x[place]) or subject.scales[self.slot.name]
            ladder = Ladder(subject, Direction(self.slot.span, v))
            if ladder.has_finite_slopes():
                if extreme:
                    self._outcomes.append(Outcome.ROUNDING)
                    self._free[:] = False
                else:
                    self.finding.failure = not_finite(subject, self.slot, self._g, place, ladder.central(), v[place])
                return
        self.finding.notes.append(f"left out {places.size} of its elements, where the function has no finite slope")

    def _random(self, sizes: np.ndarray) -> Direction:
        return Direction(self.slot.span, 1.5 * random_weights(self.rng, sizes.size) * sizes)

    def _keeping_ties(self, span: slice) -> Direction:
        """Each element moves by a random part of itself, and equal magnitudes by the same. So ties and zeros stay."""
        x = np.where(np.isfinite(self.subject.x[span] + self.survey.g[span]), self.subject.x[span], 0.0)
        hashed = np.abs(x).view(np.uint64)
        for _ in range(2):
            hashed = (hashed ^ (hashed >> np.uint64(32)) ^ self._salt) * np.uint64(0x9E3779B97F4A7C15)
        weights = (hashed >> np.uint64(11)) * 2.0**-53 - 0.5
        return Direction(span, 1.5 * (weights + np.copysign(0.5, weights)) * x, keeps_ties=True)

    def _directions(self, suspect: int | None) -> Iterator[tuple[Direction, bool]]:
        """Each direction, and whether it is a partial one, which can show an error but not the absence of one."""
        subject, finding, span = self.subject, self.finding, self.slot.span
        goal = max(10 * self._slack if subject.eps < 2**-16 else 0.1, np.sqrt(subject.eps))
        yield self._random(self._broad), False
        yield self._keeping_ties(span), False
        stray = self.survey.strays(self.slot) * self._free
        if stray.max() > 4 * self._slack * typical(self._g, 0.0):
            yield self._random(self._broad).only([stray.argmax()]), True
        if suspect is not None:
            yield self._random(self._broad).only([suspect]), True
        kinked = self._x[self.survey.jumps(self.slot) & (self._x != 0)]
        if kinked.size and np.isin(kinked, np.delete(subject.x, span)).any():
            yield self._keeping_ties(subject.whole), True
        # Along the gradient, the parts of a sum add up instead of cancelling.
        signs = np.sign(self._g if self._g[self._free].any() else self._x + (self._x == 0))
        if finding.resolution > goal:
            yield Direction(span, product(np.abs(self._random(self._broad).v), signs)), False
        if finding.resolution > goal:
            yield Direction(span, product(np.abs(self._random(self._sizes).v), signs)), False
        if finding.resolution > goal and not self._g[self._free].any():
            yield Direction(span, self._broad), False
        # Small inputs beside large outputs need steps larger than themselves.
        scale = subject.scales[self.slot.name]
        for larger in (8 * scale, 64 * scale, 1.0 if scale < 2**-9 else 1024 * scale):
            if finding.resolution > goal:
                yield self._random(self._free * np.maximum(self._broad, larger)), False
        if finding.element_resolution > 0.25 and self.slot.size > 1:
            yield from ((self._random(self._broad).only(places), True) for places in self._parts())

    def _parts(self) -> list[np.ndarray]:
        """Sets of elements to probe alone, when one wrong element could hide in the noise of all the others."""
        everything = np.arange(self.slot.size)
        parts = [*self._suspects[:4], everything[self._g == 0], everything[self._x == 0]]
        if self._g[self._free].any():
            parts += [everything[-1:], *np.array_split(everything, min(8, everything.size))]
        return [places for places in parts if 0 < places.size < everything.size]

    def _probe(self, direction: Direction, partial: bool) -> None:
        ladder = Ladder(self.subject, direction)
        # A gradient of zero is right for a function such as `round`, whose stairs are meant.
        slopes, moved = ladder.central(np.inf if self._g.any() else 2**-6), ladder.moved
        usable = np.isfinite(slopes.error)
        if partial and moved.any():
            usable &= moved
        single = np.count_nonzero(direction.v) == 1
        if single and usable.any():
            # A kink's slopes are only told apart in a trial of one output and one input.
            for output in {int(np.where(usable, s, -1).argmax()) for s in (np.abs(slopes.value), slopes.error)}:
                claim = Claim(np.eye(1, usable.size, output)[0], direction, self._slack)
                trial = Trial(self.subject, claim, self.rng)
                if trial.outcome is Outcome.WRONG:
                    self.finding.failure = describe(self.subject, self.survey.u, trial, trial, self.rng)
                    return
        del ladder
        if not partial and not self._agreed and self._noise > 2**-6 and self._g.any():
            # The backward pass isn't linear in the cotangent, so small weights could miss what it does to large ones.
            self._compare(Claim(self.survey.u * usable, direction, self._slack), slopes, False)
        resolutions = []
        for group in self._groups:
            used = np.zeros_like(usable)
            used[group] = usable[group]
            if used.any() and not self.finding.failure:
                resolutions.append(self._screen(direction, slopes, used, partial))
        if resolutions and None not in resolutions and not partial:
            scale, element, faintest = np.min(np.array(resolutions), axis=0)
            self._agreed = True
            self.finding.resolution = min(self.finding.resolution, float(scale))
            if not direction.keeps_ties or self.finding.element_resolution == np.inf:  # it barely moves small elements
                self.finding.element_resolution = min(self.finding.element_resolution, float(element))
                self._faintest = min(self._faintest, float(faintest))

    def _screen(
        self, direction: Direction, slopes: Slopes, used: np.ndarray, partial: bool
    ) -> tuple[float, float, float] | None:
        """Compare under a few cotangents. None if they didn't agree.

        Otherwise the resolutions: in scale, for a typical element, and for an element of the noisiest output.
        """
        subject = self.subject
        # Noisy outputs are weighed down, so that they can't hide the others.
        clarity = np.where(used, np.abs(slopes.value) / slopes.error, 0.0)
        felt = clarity > 4 if clarity.max() > 4 else clarity > 0
        errors = np.where(used, slopes.error + self._slack * np.abs(slopes.value), np.inf)
        usual = typical(errors[felt if felt.any() else used])
        u = subject.rounded(random_weights(self.rng, used.size) * np.minimum(1.0, usual / errors))
        scattered = self._compare(Claim(u, direction, self._slack), slopes, not partial)
        if scattered is None:
            return None
        terms, bound = scattered
        largest = np.abs(product(direction.v, self.survey.g[direction.span])).max()
        largest *= min(1.0, usual / errors[used].max())
        if not partial and not subject.forward:
            self._nominate(terms, u, slopes)
        whole, signal = bound, abs(terms.sum())
        if np.count_nonzero(u) > 1 and felt.any():
            clearest = clarity >= typical(clarity[felt]) / 2
            aligned = self._compare(
                Claim(np.abs(u) * np.sign(slopes.value) * clearest, direction, self._slack, True), slopes, not partial
            )
            if aligned is None:
                return None
            whole, signal = aligned[1], abs(aligned[0].sum())
            # Then quiet outputs are weighed up, for errors that are small beside the others' rounding.
            least = max(errors[felt].min(), usual * subject.smallest**0.4)
            if (least < usual / 64 and subject.eps < 2**-16) or (least < usual / 4 and subject.eps >= 2**-16):
                u = subject.rounded(random_weights(self.rng, used.size) * np.minimum(1.0, least / errors))
                self._compare(Claim(u, direction, self._slack), slopes, False)
        element = typical(terms, 0.0)
        pairs = (whole, signal), (2 * bound, element), (2 * bound, largest)
        scale, typical_element, faintest = (error / size if size else np.inf for error, size in pairs)
        return scale, typical_element, faintest

    def _compare(self, claim: Claim, slopes: Slopes, decisive: bool) -> tuple[np.ndarray, float] | None:
        """The framework's terms and the largest error that their sum can have, or None after a disagreement."""
        subject = self.subject
        terms = subject.terms(claim.u, claim.direction)
        numerical, error = claim.measure(slopes)
        difference, bound = abs(terms.sum() - numerical), _SIGMAS * error + claim.allowance(subject, terms)
        if difference <= bound:
            return terms, difference + bound
        if len(self._outcomes) < _MOST_TRIALS:
            outcome = self._prosecute(claim, slopes)
            self._outcomes.append(outcome if decisive else Outcome.AGREES)
        return None

    def _prosecute(self, claim: Claim, slopes: Slopes) -> Outcome:
        """Try the one worst element. If it alone can't show an error, try the larger claims that it was part of."""
        row, element = narrow_down(self.subject, claim, slopes)
        witness = trial = Trial(self.subject, element, self.rng)
        for wider in self._wider(witness, row, claim):
            if trial.outcome in (Outcome.WRONG, Outcome.ROUNDING, Outcome.STAIRCASE, Outcome.FLAT):
                break
            trial = Trial(self.subject, wider, self.rng)
            blurred = trial.relative(trial.error) > (0.1 if wider is row else 0.05)
            if trial.outcome is Outcome.WRONG and (witness.refutes(trial) or blurred):
                trial.outcome = Outcome.UNCLEAR
            if trial.outcome is Outcome.WRONG and not trial.isolated and not self._survives_jumps(trial):
                trial.outcome = Outcome.KINK
        if trial.outcome is Outcome.WRONG:
            failure = describe(self.subject, self.survey.u, trial, witness, self.rng)
            # A direction through all inputs also meets errors that are another input's alone.
            if failure.input == self.slot.name or failure.pattern == "tie":
                self.finding.failure = failure
        return trial.outcome

    def _survives_jumps(self, trial: Trial) -> bool:
        """Whether an error remains when no element crosses a jump.

        In 16 bits even the finest step takes some of many elements across theirs, which looks like a smooth slope.
        """
        claim = trial.claim
        if self.subject.eps < 2**-16 or self.subject.forward or np.count_nonzero(claim.direction.v) == 1:
            return True
        for _ in range(3):
            crossings = trial.crossings()
            if not crossings.any():
                return True
            direction = trial.claim.direction.only(~crossings)
            if not direction.v.any():
                break
            trial = Trial(self.subject, replace(claim, direction=direction), self.rng)
            if trial.outcome is not Outcome.WRONG:
                break
        return False

    def _wider(self, witness: Trial, row: Claim, claim: Claim) -> Iterator[Claim]:
        """The claims that can show more than the witness did. Many elements at once are easier to misjudge."""
        direction = claim.direction
        if not direction.keeps_ties and (np.abs(direction.v) > 2 * self._broad).any():
            return
        if witness.outcome is Outcome.KINK and not direction.keeps_ties:
            return
        dominant = abs(witness.analytic) > 0.7 * np.abs(self.subject.terms(row.u, direction)).sum()
        if np.count_nonzero(direction.v) > 1 and not dominant:
            yield row
        if np.count_nonzero(claim.u) > 1:
            yield claim

    def _nominate(self, terms: np.ndarray, u: np.ndarray, slopes: Slopes) -> None:
        """If the function works element by element or row by row, this finds the worst one. If not, it does no harm."""
        shape = self.slot.shape
        output = next((s for s in self.subject.outputs if s.size and u[s.span].any()), None)
        if output is None or self._suspects[3:]:
            return
        weighed, errors = product(u, slopes.value)[output.span], product(u, slopes.error)[output.span]
        for count in dict.fromkeys([self.slot.size, self.slot.size // shape[-1] if shape else 1]):
            if count > 1 and output.size % count == 0:
                ours, theirs, noise = (a.reshape(count, -1) for a in (weighed, terms, errors))
                limit = np.hypot.reduce(np.abs(noise), axis=1) + self._slack / 3 * np.hypot.reduce(
                    np.abs(theirs), axis=1
                )
                scores = np.nan_to_num(np.abs(ours.sum(axis=1) - theirs.sum(axis=1)) / limit, posinf=0.0)
                if scores.max() > 1.5 and np.median(scores) < 1:
                    self._suspects.append(np.arange(self.slot.size).reshape(count, -1)[scores.argmax()])
