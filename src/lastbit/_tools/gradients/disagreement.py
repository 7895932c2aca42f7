"""Decides whether a disagreement proves the gradient wrong, by ruling out each other cause in turn."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from .finite_differences import FiniteDifferences, Slopes, five_point
from .flat_function import Direction, FlatFunction, norm, product, slot_at, typical
from .thresholds import COARSEST_ROUNDING, JUMP_SHARE, LEAST_NUDGE, SINGLE_EPS

_SIGMAS = 4
"""How many error estimates a disagreement must exceed. The estimates are themselves on the high side."""
_NEARBY_POINTS = 8
"""The gradient is taken at so many points around this one, and twice as many if it seems wrong only here."""
_FINEST_TRUSTED_STEP = 2**-18
"""Finer steps would also side with a missing term that is computed in float32."""
_STAIR_ROUNDINGS = 4
"""A stair that is meant is wider and higher than so many roundings."""

# Among so many points along a step, a change this many times the median is a jump.
_CROSSING_POINTS = 9
_CROSSING = 4

# A function moves if it swings by so many roundings, and climbs if by over this share of its slope.
_MOVING_ROUNDINGS = 8
_CLIMBING_SHARE = 0.3

# A move of so many ULPs, up to this part of an input, seldom makes ties anew, and rounds otherwise in 16 bits.
_TIE_BREAKING_ULPS = 1024
_LARGEST_JITTER = 2**-4

_ALONG_KINKS = 0.15
"""A derivative that varies by less than this share of the gradient's jump runs along the kinks."""
_BEND_POINTS = (0.29, 0.61, 0.97)
"""Parts of a step that share no period."""

# A walk is near its start within `_HOME` times an input's size, and ends `_FAR` times further.
_HOME = 4
_FAR = 256

# Each stride of the walk is 2 to the `_STRIDE_BITS` times the last, as far as these counts allow.
_STRIDE_BITS = 1.5
_FEWEST_STRIDES = 4
_MOST_STRIDES = 24

_STAIRS_NEARBY = 16
"""A stair's height is set against the function's changes within so many of its widths."""
_BISECTIONS = 16
"""Enough to tell a jump from a steep slope."""

# A jump is no stair if, one such part further on, the function has the framework's slope to within this share.
_ONWARD_PARTS = 64
_SAME_SLOPE = 0.25

_PERSISTING_SHARE = 1 / 4
"""An error persists if at least this share of it shows at each other point."""


class Outcome(Enum):
    AGREES = auto()
    KINK = auto()  # the gradient jumps or bends here by enough to explain it
    ROUNDING = auto()  # the gradient is off, by what rounding can do to a right formula
    STAIRCASE = auto()  # the function rounds inside, so small steps don't see its slope
    FLAT = auto()  # the gradient is zero, as the slope of this stair is, though the staircase climbs
    UNCLEAR = auto()
    WRONG = auto()


@dataclass(frozen=True)
class Probe:
    """A cotangent `u` and a direction `v`, for which the framework's `uᵀJv` is set against the numerical one.

    `aligned` says that the signs of `u` follow the numerical derivatives, so that their errors can't be counted on
    to cancel. `slack` is the relative error that the framework's arithmetic is allowed.
    """

    u: np.ndarray
    direction: Direction
    slack: float
    aligned: bool = False

    def total(self, errors: np.ndarray) -> float:
        # Half, because the estimates are high, and most of each is rounding, which still has either sign.
        return max(norm(errors), float(np.abs(errors).sum()) / 2 if self.aligned else 0.0)

    def measure(self, slopes: Slopes) -> tuple[float, float]:
        """The numerical `uᵀJv` and its error."""
        return float(product(self.u, slopes.value).sum()), self.total(product(self.u, slopes.error))

    def allowance(self, function: FlatFunction, terms: np.ndarray) -> float:
        """What rounding and underflow may add to the sum of the framework's terms."""
        underflow = function.smallest * float(np.abs(self.direction.v).sum())
        return self.slack * max(norm(terms), abs(float(terms.sum()))) + underflow


class Measurement:
    """One probe, measured afresh.

    Attributes:
        analytic, numerical, error: The two values, and the latter's error estimate.
        sides: The slopes from the left and the right, if the probe is of one element at a kink.
        isolated: Whether the gradient is right at nearby points.
    """

    def __init__(self, function: FlatFunction, probe: Probe, rng: np.random.Generator) -> None:
        self.function = function
        self.probe = probe
        self._rng = rng
        u, direction = probe.u, probe.direction
        differences = FiniteDifferences(function, direction, deep=True)
        slopes = differences.central()
        self.numerical, self.error = probe.measure(slopes)
        self._step = float(np.median(slopes.step[u != 0]))
        self._low, self._high = self.numerical - _SIGMAS * self.error, self.numerical + _SIGMAS * self.error
        self.sides: tuple[float, float] | None = None
        self.isolated = False
        if np.count_nonzero(u) == np.count_nonzero(direction.v) == 1:
            self._narrow_to_sides(differences, int(np.flatnonzero(u)[0]))
        self._terms = function.terms(u, direction)
        self.analytic = float(self._terms.sum())
        self._levels = differences.levels(u)
        self._secants = [differences.secants(u, side) for side in (-1, 1)]
        self._reach = differences.reach
        self._swing = differences.swing(u)
        self._finer = self.numerical * differences.finer_ratio(u, slopes)
        del differences
        self.outcome = self._classify()

    def _narrow_to_sides(self, differences: FiniteDifferences, output: int) -> None:
        """At a kink, any value between the one-sided slopes is valid, and they are known better than the centre."""
        (left, left_error), (right, right_error) = (
            (float(s.value[0] * self.probe.u[output]), float(s.error[0] * abs(self.probe.u[output])))
            for s in (differences.one_sided(-1, output), differences.one_sided(1, output))
        )
        margin = _SIGMAS * max(left_error, right_error)
        if abs(right - left) > 2 * margin:
            self.sides = left, right
            self._low, self._high = min(left, right) - margin, max(left, right) + margin

    def relative(self, amount: float) -> float:
        return amount / (float(np.ptp([self.analytic, self.numerical, 0.0])) or np.nan)

    def refutes(self, wider: "Measurement") -> bool:
        """Whether this, the worst element of a wider probe, is too nearly right for that to be as wrong as it seems."""
        mine = self.relative(abs(self.analytic - self.numerical) + 2 * self.error)
        return mine < wider.relative(abs(wider.analytic - wider.numerical)) / 2

    def _outside(self, value: float) -> float:
        return max(self._low - value, value - self._high, 0.0)

    def _classify(self) -> Outcome:
        function = self.function
        if not np.isfinite(self.error):
            return Outcome.KINK
        if not np.isfinite(self.analytic):
            return Outcome.UNCLEAR
        gap = self._outside(self.analytic) - self.probe.allowance(function, self._terms)
        if gap <= 0:
            return Outcome.AGREES
        if self._finer_steps_agree() or self._finer_than_the_dtype():
            return Outcome.KINK
        if self._on_a_stair():
            return Outcome.FLAT
        nearby, jump = self._nearby(_NEARBY_POINTS)
        if nearby.size < _NEARBY_POINTS / 2:
            return Outcome.UNCLEAR
        self.isolated = self._outside(float(np.median(nearby))) < gap / 2
        if self.isolated:
            nearby, jump = self._nearby(2 * _NEARBY_POINTS)
        spread = float(np.ptp(nearby if self.isolated and nearby.size else [*nearby, self.analytic]))
        kink = abs(self.sides[1] - self.sides[0]) if self.sides else 0.0
        # Among three or more tied values, the middle one has no slope along any axis but has a subgradient of 1.
        # That shows as a jump in the gradient of the other elements.
        jump *= self.isolated or np.count_nonzero(self.probe.direction.v) > 1
        gap -= 2 * max(0.0, max(spread, jump) - kink)
        if gap <= 0:
            steady = not self.isolated and jump <= spread and min(map(self._outside, nearby)) > 0
            return Outcome.UNCLEAR if steady else Outcome.KINK
        gap -= 2 * self._bend(nearby)
        if not gap > 0:
            return Outcome.KINK
        if self.isolated:
            return Outcome.WRONG
        slope = abs(self.numerical) / (norm(self.probe.u) * norm(self.probe.direction.v))
        extreme = function.is_extreme(slope) and any(map(function.is_extreme, function.scales.values()))
        if self.analytic == 0 and extreme and not function.missing:
            return Outcome.ROUNDING  # something on the way to it underflowed
        return self._look_further(gap)

    def _finer_steps_agree(self) -> bool:
        """Coarse steps average over jumps and ripples, so finer ones that back the framework have the last word."""
        excess = abs(self.analytic - self.numerical)

        def close(slopes: Slopes) -> np.ndarray:
            finer = (slopes.step < self._step) & (slopes.step > _FINEST_TRUSTED_STEP * self._reach)
            return finer & (np.abs(slopes.value - self.analytic) < excess / 4) & (slopes.error < excess / 2)

        one_side = any((run[1:] & run[:-1]).any() for run in map(close, self._secants))
        return abs(self._finer - self.analytic) < excess / 2 or (
            not self.sides and (one_side or bool(close(self._levels).any()))
        )

    def _on_a_stair(self) -> bool:
        """Whether a gradient of zero is that of a flat stretch, wider than float32's rounding of inputs or outputs."""
        function, direction = self.function, self.probe.direction
        name = slot_at(function.inputs, direction.span.start).name
        if self._terms.any() or name in function.missing:
            return False
        flat = max(s.step[np.cumsum(s.value != 0) == 0].max(initial=0.0) for s in self._secants)
        rounding = _STAIR_ROUNDINGS * max(function.eps, SINGLE_EPS)
        output = np.abs(product(self.probe.u, function.y)).sum()
        size = max(self._reach, function.scales[name] / typical(direction.v))
        return bool(flat > rounding * size and flat * abs(self.numerical) > rounding * output)

    def crossings(self) -> np.ndarray:
        """Which elements of the gradient jump within the steps that the differences took."""
        function, direction = self.function, self.probe.direction
        points = (Direction(direction.span, t * direction.v) for t in self._step * np.linspace(-2, 2, _CROSSING_POINTS))
        g = np.array([function.gradient(self.probe.u, point)[direction.span] for point in points])
        changes = np.abs(np.diff(g, axis=0))
        least = typical(g[_CROSSING_POINTS // 2], np.inf) / 2
        return changes.max(axis=0) > np.maximum(_CROSSING * np.median(changes, axis=0), least)

    def _finer_than_the_dtype(self) -> bool:
        """Whether the function is bounded, and by the framework's account runs through its range within one ULP."""
        eps = self.function.eps
        moves = self._swing > _MOVING_ROUNDINGS * eps * norm(product(self.probe.u, self.function.y))
        climbs = abs(self.numerical) > _SIGMAS * self.error and self._swing > abs(self.numerical) * _CLIMBING_SHARE
        is_steep = norm(self._terms) * eps * self._reach > self._swing / 4
        return not self.function.is_float64 and moves and not climbs and is_steep

    def _jitter(self, size: float) -> Direction:
        count = self.function.x.size
        amounts = self._rng.uniform(0.5, 1.5, count) * self._rng.choice([-size, size], count)
        return Direction(self.function.whole, amounts * self.function.sizes())

    def _nearby(self, count: int) -> tuple[np.ndarray, float]:
        """The framework's value at points an ULP or so away, and how much jumps in the gradient could change it."""
        function, u, direction = self.function, self.probe.u, self.probe.direction
        size = max(function.eps, LEAST_NUDGE)
        if direction.keeps_ties and self.isolated:
            size = min(_TIE_BREAKING_ULPS * size, _LARGEST_JITTER)
        values, low, high = [], np.inf, -np.inf
        for _ in range(count):
            move = self._jitter(size)
            g = function.gradient(u, move)
            terms = function.terms(u, direction, move) if function.forward else product(direction.v, g[direction.span])
            values.append(terms.sum())
            low, high = np.fmin(low, g), np.fmax(high, g)
        ranges = np.nan_to_num(high - low, nan=0.0, posinf=0.0, neginf=0.0)
        ranges[~(ranges > JUMP_SHARE * np.maximum(np.abs(low), np.abs(high)))] = 0.0
        nearby, parts = np.array([a for a in values if np.isfinite(a)]), ranges[direction.span] * np.abs(direction.v)
        central = np.sort(nearby)[1:-1]
        if direction.keeps_ties and central.size and np.ptp(central) < _ALONG_KINKS * parts.max():
            return central, 0.0  # the direction runs along the kinks, where all subgradients agree
        return nearby, float(max(parts.sum(), ranges.max() * np.abs(direction.v).max()))

    def _bend(self, nearby: np.ndarray) -> float:
        """How far the framework's derivative strays from a straight line within the step, which differences average."""
        function, u, direction = self.function, self.probe.u, self.probe.direction
        means = []
        for t in self._step * np.array(_BEND_POINTS):
            ends = [function.terms(u, direction, Direction(direction.span, s * direction.v)).sum() for s in (t, -t)]
            means.append(sum(ends) / 2)
        mean = np.array(means)
        strays = np.maximum(nearby.min() - mean, mean - nearby.max())
        # Along a line of ties, an isolated error goes along too.
        return float(np.fmax.reduce([0.0, *np.minimum(strays, np.abs(mean - self.analytic))]))

    def _departure(self, t: float) -> float:
        """How far `u·f` at `t` is from the line that the differences found."""
        function = self.function
        change = product(self.probe.u, function.value(self.probe.direction, t) - function.y).sum()
        return float(change - self.numerical * t)

    def _look_further(self, gap: float) -> Outcome:
        """Walk away from the point, for signs that the function or its gradient is rounded inside."""
        function, direction = self.function, self.probe.direction
        place = int(np.abs(direction.v).argmax())
        unit = abs(float(direction.v[place]))
        place += direction.span.start
        home = _HOME * max(function.scales[slot_at(function.inputs, place).name], abs(function.x[place]), unit) / unit
        end = _FAR * max(home, 1 / unit)
        strides = np.clip(np.log2(end / self._step) / _STRIDE_BITS, _FEWEST_STRIDES, _MOST_STRIDES)
        steps = np.geomspace(self._step, end, int(strides))
        jumps = []
        steepest = max(abs(self.analytic), abs(self.numerical))
        for side in (steps, -steps):
            departures = np.nan_to_num([self._departure(t) for t in side], nan=0.0, posinf=0.0, neginf=0.0)
            # An output that is flat here may have been flushed, however far off its true scale shows.
            steepest = max(
                steepest, np.abs(departures / steps)[steps <= (home if self.numerical else end)].max(initial=0.0)
            )
            jump, distance = self._first_stair(side, departures)
            if jump:
                near = steps <= max(2 * home, 2 / unit, _STAIRS_NEARBY * distance)
                jumps.append(jump / max(jump, np.abs(departures[near]).max(initial=0.0)))
        if jumps and min(jumps) <= 2 * function.eps and len(jumps) == 1:
            return Outcome.ROUNDING
        # Stairs as large as the inputs are rounding only if the dtype is narrow. In float64 they are meant.
        if jumps and (min(jumps) <= COARSEST_ROUNDING or (len(jumps) == 2 and not function.is_float64)):
            return Outcome.STAIRCASE
        # A formula such as `1 - y` is good to an ULP of 1, however small its result.
        if gap <= 2 * function.eps * min(steepest, norm(self.probe.u) * unit):
            return Outcome.ROUNDING
        if not function.is_16_bit and gap <= COARSEST_ROUNDING * steepest and not self._persists():
            return Outcome.ROUNDING
        return Outcome.WRONG

    def _first_stair(self, steps: np.ndarray, departures: np.ndarray) -> tuple[float, float]:
        """The height and distance of the jump by which the function first leaves its line, if that is a stair."""
        excess = self.analytic - self.numerical
        left = np.flatnonzero(np.abs(departures) > np.abs(excess * steps) / 2)
        if not left.size:
            return 0.0, 0.0
        k = left[0]
        (inner, before), outer, after = (steps[k - 1], departures[k - 1]) if k else (0.0, 0.0), steps[k], departures[k]
        for _ in range(_BISECTIONS):
            middle = (inner + outer) / 2
            departure = self._departure(middle)
            if abs(departure) > abs(excess * middle) / 2:
                outer, after = middle, departure
            else:
                inner, before = middle, departure
        jump = abs(after - before)
        ulp = max(abs(outer - inner), self.function.eps * (self._reach + abs(outer)))
        smooth = _SIGMAS * self.error * self._step + 2 * max(abs(self.analytic), abs(self.numerical)) * ulp
        if not jump > max(smooth, abs(excess * outer) / 50):
            return 0.0, 0.0
        # Past a stair the function is level again. Past a threshold it goes on with the framework's slope.
        more = outer / (2 if self.function.is_16_bit else _ONWARD_PARTS)
        onward = (self._departure(outer + more) - after) / (excess * more)
        return (0.0, 0.0) if abs(onward - 1) < _SAME_SLOPE else (jump, abs(outer))

    def _persists(self) -> bool:
        """Whether a small error is much the same at other points, as a wrong formula's is and rounding's isn't."""
        function, u, direction = self.function, self.probe.u, self.probe.direction
        excess, rows = self.analytic - self.numerical, []
        for _ in range(_NEARBY_POINTS):
            move = self._jitter(_LARGEST_JITTER / 2)
            if abs(excess) <= COARSEST_ROUNDING * abs(self.numerical):
                # Far enough to round differently in 16 bits, but not across zero.
                broad = function.sizes() + np.concatenate(
                    [np.full(s.size, function.scales[s.name]) for s in function.inputs]
                )
                move = Direction(
                    function.whole, self._rng.uniform(0, _LARGEST_JITTER, broad.size) * np.sign(function.x) * broad
                )
            numerical = five_point(function, u, direction, self._step, move)
            difference = function.terms(u, direction, move).sum() - numerical
            if np.isfinite(difference):
                rows.append((difference / excess, difference / excess * self.numerical / np.float64(numerical)))
        return not rows or bool((np.array(rows) > _PERSISTING_SHARE).all(axis=0).any())


def narrow_down(function: FlatFunction, probe: Probe, slopes: Slopes) -> tuple[Probe, Probe]:
    """By halving, the part of a probe that disagrees most: for one output, and then for one input too."""
    places = np.flatnonzero(probe.u)

    def restrict(kept: np.ndarray) -> Probe:
        u = np.zeros_like(probe.u)
        u[kept] = probe.u[kept]
        return Probe(u, probe.direction, probe.slack, probe.aligned)

    def excess(kept: np.ndarray) -> float:
        part = restrict(kept)
        numerical, error = part.measure(slopes)
        return float(
            np.nan_to_num(abs(function.terms(part.u, part.direction).sum() - numerical) - 2 * error, nan=np.inf)
        )

    while places.size > 1:
        places = max(np.array_split(places, 2), key=excess)
    u, step = np.sign(restrict(places).u), float(slopes.step[places[0]])
    g = None if function.forward else function.gradient(u)[probe.direction.span]

    def disagreement(kept: np.ndarray) -> float:
        direction = probe.direction.only(kept)
        terms = function.terms(u, direction) if g is None else product(direction.v, g)
        return float(np.nan_to_num(abs(terms.sum() - five_point(function, u, direction, step))))

    places = np.flatnonzero(probe.direction.v)
    if g is not None and 0 < np.count_nonzero(g[places]) < places.size:
        places = max(places[g[places] != 0], places[g[places] == 0], key=disagreement)
    while places.size > 1:
        places = max(np.array_split(places, 2), key=disagreement)
    return Probe(u, probe.direction, probe.slack), Probe(u, probe.direction.only(places), probe.slack)
