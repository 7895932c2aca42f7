"""A gradient is linear in its cotangent. These checks vary the cotangent alone, so they need no differences.

The searches use cotangents of mixed signs and of size about 1. Training's often share a sign, and have any size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .flat_function import Direction, Slot, Subject, entry, norm, slot_at, typical
from .report import Failure
from .shared_gradients import Survey, random_weights

_PARTS = 16
_MOST_OUTPUT_GROUPS = 4


@dataclass(frozen=True)
class Departure:
    """A derivative that isn't linear. If `rounding` explains that, it is imprecise and not wrong."""

    failure: Failure
    rounding: bool = False


def nonlinearities(subject: Subject, survey: Survey, rng: np.random.Generator) -> Iterator[Departure]:
    """Where reverse mode departs from linearity. Outputs are taken apart, so that large ones don't hide small ones."""
    outputs = [out for out in subject.outputs if survey.u[out.span].any()]
    noises = {slot.name: survey.noise(slot) for slot in subject.inputs}
    for group in np.array_split(np.arange(len(outputs)), min(len(outputs), _MOST_OUTPUT_GROUPS)):
        u = np.zeros_like(survey.u)
        for i in group:
            u[outputs[i].span] = survey.u[outputs[i].span]
        name = outputs[group[0]].name + (f" to {outputs[group[-1]].name}" if group.size > 1 else "")
        words = f"the incoming gradient of {name}"

        def pull(factor: float, u: np.ndarray = u) -> np.ndarray:
            return subject.gradient(factor * u)

        for place, factor, actual, expected, rounding in _scaling(subject, pull, subject.inputs, noises):
            detail = f"The gradient is not linear in {words}: {_scaled(factor, actual, expected)}"
            yield Departure(_failure(subject, place, detail), rounding)
        if np.count_nonzero(u) > 1:
            yield from _sums(subject, survey, np.flatnonzero(u), noises, words, rng)


def forward_nonlinearities(subject: Subject, survey: Survey, rng: np.random.Generator) -> Iterator[Departure]:
    """The same for forward mode and its tangents. The subject must be in that mode."""
    for slot in subject.inputs:
        v = random_weights(rng, slot.size)

        def push(factor: float, slot: Slot = slot, v: np.ndarray = v) -> np.ndarray:
            return subject.terms(np.abs(np.sign(survey.u)), Direction(slot.span, factor * v))

        noises = dict.fromkeys((out.name for out in subject.outputs), survey.noise(slot))
        for _, factor, actual, expected, rounding in _scaling(subject, push, subject.outputs, noises):
            detail = f"The derivative is not linear in the tangent of {slot.name}: {_scaled(factor, actual, expected)}"
            yield Departure(Failure(slot.name, "nonlinear", detail), rounding)


def _scaled(factor: float, actual: float, expected: float) -> str:
    return f"{factor:.3g} times that gives {actual + 0.0:.6g}, not {expected + 0.0:.6g}"


def _failure(subject: Subject, place: int, detail: str) -> Failure:
    slot = slot_at(subject.inputs, place)
    element = slot.index(place)
    where = f" at {slot.name}[{', '.join(map(str, element))}]" if element else ""
    return Failure(slot.name, "nonlinear", detail + where, **entry(subject, place))


def _scaling(
    subject: Subject, derivative: Callable[[float], np.ndarray], slots: list[Slot], noises: dict[str, float]
) -> Iterator[tuple[int, float, float, float, bool]]:
    """Each worst place where `derivative(c)` isn't `c * derivative(1)`: `c`, both values, and if rounding explains it.

    A power of two changes no rounding, so only overflow and underflow can excuse a difference.
    """
    base = derivative(1.0)
    half = any(slot.dtype == np.float16 for slot in (*subject.inputs, *subject.outputs))
    # Noise beyond the dtype's own may come from float16 inside, as under autocast.
    half |= any(max(8 * subject.eps, 2**-16) < noise < 2**-6 for noise in noises.values())
    extreme = any(map(subject.is_extreme, [*subject.scales.values(), typical(subject.y), typical(base)]))
    for power in (0, 4, 10) if half else (0, 8, -8, 40, -40):
        factor = 2.0**power if power else -1.0
        if power < 0 and extreme:
            continue
        try:
            scaled = derivative(factor) / factor
        except Exception:
            if not power:
                raise
            continue  # it refuses what overflows, as torch's anomaly mode does
        usable = np.isfinite(base) & np.isfinite(scaled)
        difference = np.where(usable, np.abs(scaled - base), 0.0)
        for slot in slots:
            if not difference[slot.span].any():
                continue
            place = slot.span.start + int(difference[slot.span].argmax())
            size = max(np.abs(a[slot.span][usable[slot.span]]).max() for a in (base, scaled))
            noise = 16 * noises[slot.name]
            tolerance = max(8 * subject.eps, 5e-7, min(noise, 0.5) if power else noise)
            if difference[place] <= tolerance * size + 64 * subject.smallest / min(abs(factor), 1.0):
                continue
            if difference[place] <= 8 * np.nanmax(np.abs(derivative(1.0) - base)[slot.span], initial=0.0):
                continue  # it varies as much from run to run
            lesser, greater = (base, scaled) if power > 0 else (scaled, base)
            vanishes = bool(power) and abs(lesser[place]) < abs(greater[place])
            if (vanishes and (half or extreme)) or (half and power and np.abs(factor * size) > 2**14):
                continue
            # bfloat16's own noise would hide that of float16 inside.
            rounding = vanishes and subject.eps > 2**-16 and power < -8
            yield place, factor, float(factor * scaled[place]), float(factor * base[place]), rounding


def _sums(
    subject: Subject, survey: Survey, places: np.ndarray, noises: dict[str, float], words: str, rng: np.random.Generator
) -> Iterator[Departure]:
    """Compares the gradient for a cotangent of ones with the sum, in float64, of those for its parts."""

    def gradient(kept: np.ndarray) -> np.ndarray:
        u = np.zeros(subject.y.size)
        u[kept] = 1
        return subject.gradient(u)

    whole, total, extent = gradient(places), np.zeros(subject.x.size), np.zeros(subject.x.size)
    for kept in np.array_split(rng.permutation(places), min(_PARTS, places.size)):
        part = gradient(kept)
        total, extent = total + part, extent + np.abs(part)
    finite = np.isfinite(whole) & np.isfinite(survey.g)
    if (lost := np.flatnonzero(finite & np.isnan(total))).size:
        yield Departure(_failure(subject, int(lost[0]), f"When {words} holds zeros, the gradient is NaN"))
    # Where the parts cancel, all that is left may be rounding.
    difference = np.where(finite & (np.abs(total) > extent / 2), np.abs(whole - total), 0.0)
    for slot in subject.inputs:
        span, noise = slot.span, noises[slot.name]
        usable = finite[span] & np.isfinite(extent[span])
        if not survey.g[span][usable].any() or noise > (0.5 if places.size >= 4 * _PARTS else 2**-6):
            continue
        eps = max(subject.eps, min(4 * noise, 2**-7))
        size = max(norm(extent[span][usable]), norm(survey.g[span][usable]))
        loss = norm(np.maximum(difference[span][usable] - 4 * _PARTS * subject.smallest, 0.0)) / size
        if loss > 1.5 * np.sqrt(eps):
            place = span.start + int(np.where(usable, difference[span], 0.0).argmax())
            rounding = bool(loss <= places.size * eps)
            cause = f"A long sum loses its terms in {slot.dtype.name}" if rounding else "The gradient is not linear"
            detail = f"{cause}: when {words} is all ones, the gradient is {whole[place]:.6g}, not {total[place]:.6g}"
            yield Departure(_failure(subject, place, detail), rounding)
