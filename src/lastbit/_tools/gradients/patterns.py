"""Turns a proven error into a failure that names its place, and its pattern if it has one."""

import numpy as np

from ..checks.patterns import Pattern, factor, trailing_zeros
from ..checks.wording import shortest
from .disagreement import Measurement, Outcome, Probe
from .finite_differences import FiniteDifferences, Slopes
from .flat_function import Direction, FlatFunction, Slot, entry, norm, slot_at
from .report import Failure

MISSING = Pattern("missing", "There is no gradient for this input, but the output depends on it")

_DENSE = 0.9
"""Zeros at a gradient's end are a tail if over this share of the elements before them are not zero."""
_CLEAR_SLOPE = 4
"""A ratio is worth taking if the numerical slope is this many times its error."""
_SIGMAS = 3
"""How many error estimates a factor may be off by in another direction."""


def describe(
    function: FlatFunction, u: np.ndarray, evidence: Measurement, worst: Measurement, rng: np.random.Generator
) -> Failure:
    """`evidence` showed the error, and `worst` measured its worst element alone. `u` is any random cotangent."""
    direction = worst.probe.direction
    output, offset = int(np.flatnonzero(worst.probe.u)[0]), int(np.flatnonzero(direction.v)[0])
    place, unit = direction.span.start + offset, worst.probe.u[output] * direction.v[offset]
    slot = slot_at(function.inputs, place)
    pattern, detail = _pattern(function, slot, place, u, evidence, rng)
    if evidence is not worst and worst.outcome is not Outcome.WRONG:
        detail = (
            f"{detail}{'. ' * bool(detail)}One element alone is too noisy to prove an error. When several move "
            f"together, the gradient gives a slope of {evidence.analytic:.4g}, and the differences "
            f"{evidence.numerical:.4g} ± {evidence.error:.1g}"
        )
    if evidence.isolated and evidence.probe.direction.keeps_ties:
        pattern, detail = "tie", "The shares that tied elements get don't add up to the slope of moving them all"
    if evidence is worst and worst.sides:
        low, high = sorted(side / unit + 0.0 for side in worst.sides)
        pattern, detail = "kink", f"This is a kink, where a subgradient lies between {low:.6g} and {high:.6g}"
    return Failure(
        slot.name,
        pattern,
        detail,
        **entry(function, place, output),
        analytic=float(worst.analytic / unit) + 0.0,
        numerical=float(worst.numerical / unit) + 0.0,
        error=float(worst.error / abs(unit)),
    )


def _pattern(
    function: FlatFunction, slot: Slot, place: int, u: np.ndarray, evidence: Measurement, rng: np.random.Generator
) -> Pattern:
    if not function.forward:
        g = function.gradient(u)[slot.span]
        if not g.any():
            if slot.name in function.missing:
                return MISSING
            return Pattern("zero", "The whole gradient is zero")
        if np.array_equal(g, function.gradient(-0.5 * u)[slot.span]):
            return Pattern("ignores_cotangent", "The gradient is the same whatever the incoming gradient")
        tail = trailing_zeros(g)
        if tail and place >= slot.span.stop - tail and np.count_nonzero(g) > _DENSE * (slot.size - tail):
            return Pattern("zero_tail", f"The gradient is zero in the last {tail} of {slot.size} elements")
    if evidence.isolated:
        return Pattern("isolated", "The gradient is right at nearby points, and wrong at exactly this one")
    ratio = _factor(function, slot, evidence, rng)
    return Pattern(None, "") if ratio is None else factor("The gradient", ratio)


def _factor(function: FlatFunction, slot: Slot, evidence: Measurement, rng: np.random.Generator) -> str | None:
    """The ratio of the two derivatives, to the digits that are known, if it holds in other directions too."""
    if not abs(evidence.numerical) > _CLEAR_SLOPE * evidence.error or not evidence.analytic:
        return None
    ratio = evidence.analytic / evidence.numerical
    slack = evidence.probe.slack
    blur = abs(ratio) * (evidence.error / abs(evidence.numerical) + slack)
    direction = Direction(slot.span, rng.uniform(-1, 1, slot.size) * function.sizes()[slot.span])
    slopes = FiniteDifferences(function, direction).central()
    telling = False
    weights = rng.uniform(0.5, 1, function.y.size) * np.isfinite(slopes.error)
    for signs, aligned in ((np.sign(slopes.value), True), (rng.choice([-1, 1], weights.size), False)):
        probe = Probe(function.round_cotangent(weights * signs), direction, slack, aligned)
        numerical, error = probe.measure(slopes)
        terms = function.terms(probe.u, direction)
        bound = _SIGMAS * (abs(ratio) * error + blur * abs(numerical)) + slack * norm(terms)
        if not abs(terms.sum() - ratio * numerical) <= bound:
            return None
        telling |= abs((ratio - 1) * numerical) > bound / 2
    return shortest(ratio, blur) if telling else None


def not_finite(function: FlatFunction, slot: Slot, g: np.ndarray, offset: int, slopes: Slopes, unit: float) -> Failure:
    """The failure of a gradient that is NaN or infinite where the function's slopes are finite."""
    place, output = slot.span.start + int(offset), int(np.abs(slopes.value).argmax())
    return Failure(
        slot.name,
        "nan",
        f"The gradient is NaN or infinite in {np.count_nonzero(~np.isfinite(g))} of {g.size} elements, though the "
        "slope is finite. The usual cause is 0 × inf, as in the untaken branch of a `where`",
        **entry(function, place, output),
        analytic=float(g[offset]),
        numerical=float(slopes.value[output] / unit),
        error=float(slopes.error[output] / unit),
    )
