"""A gradient is linear in its cotangent. These checks vary the cotangent alone, so they need no differences.

The searches use cotangents of mixed signs and of size about 1. Training's often share a sign, and have any size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .flat_function import Direction, FlatFunction, Slot, entry, norm, output_groups, slot_at, typical
from .report import Failure
from .shared_gradients import SharedGradients, random_weights
from .thresholds import BFLOAT16_EPS, COARSEST_ROUNDING, FINER_THAN_16_BITS, HALF_THE_DIGITS, LEAST_SLACK, NOISE_MARGIN

_PARTS = 16
"""A cotangent of ones is split into so many."""

# The powers of two by which a cotangent is scaled. 0 stands for a change of sign.
_POWERS = (0, 8, -8, 40, -40)
_FLOAT16_POWERS = (0, 4, 10)

_FLOAT16_HEADROOM = 2**14
"""Above this, a sum in float16 may overflow."""
_FLOAT16_UNDERFLOW_POWER = -8
"""A smaller power takes a cotangent out of float16's range."""

# What a scaled gradient may differ by: so many roundings or repeats' differences, and so many flushed terms.
_ROUNDINGS = 8
_UNDERFLOWS = 64

_MOST_NOISE = 0.5
"""With more noise than this, a gradient shows nothing."""
_PART_MARGIN = 4
"""A part needs so many elements to average its noise. It may lose so many flushed terms, or measures of noise."""


@dataclass(frozen=True)
class Departure:
    """A derivative that isn't linear. If `rounding` explains that, it is imprecise and not wrong."""

    failure: Failure
    rounding: bool = False


def nonlinearities(function: FlatFunction, shared: SharedGradients, rng: np.random.Generator) -> Iterator[Departure]:
    """Where reverse mode departs from linearity."""
    noises = {slot.name: shared.noise(slot) for slot in function.inputs}
    for group in output_groups([out for out in function.outputs if shared.u[out.span].any()]):
        u = np.zeros_like(shared.u)
        for out in group:
            u[out.span] = shared.u[out.span]
        name = group[0].name + (f" to {group[-1].name}" if group[1:] else "")
        words = f"the incoming gradient of {name}"

        def pull(factor: float, u: np.ndarray = u) -> np.ndarray:
            return function.gradient(factor * u)

        for place, scaling, rounding in _scaling_errors(function, pull, function.inputs, noises):
            detail = f"The gradient is not linear in {words}: {scaling}"
            yield Departure(_failure(function, place, detail), rounding)
        if np.count_nonzero(u) > 1:
            yield from _sums(shared, np.flatnonzero(u), noises, words, rng)


def forward_nonlinearities(shared: SharedGradients, rng: np.random.Generator) -> Iterator[Departure]:
    """The same for forward mode and its tangents. The function must be in that mode."""
    function = shared.function
    for slot in function.inputs:
        v = random_weights(rng, slot.size)

        def push(factor: float, slot: Slot = slot, v: np.ndarray = v) -> np.ndarray:
            return function.terms(np.abs(np.sign(shared.u)), Direction(slot.span, factor * v))

        noises = dict.fromkeys((out.name for out in function.outputs), shared.noise(slot))
        for _, words, rounding in _scaling_errors(function, push, function.outputs, noises):
            detail = f"The derivative is not linear in the tangent of {slot.name}: {words}"
            yield Departure(Failure(slot.name, "nonlinear", detail), rounding)


def _failure(function: FlatFunction, place: int, detail: str) -> Failure:
    slot = slot_at(function.inputs, place)
    element = slot.index(place)
    where = f" at {slot.name}[{', '.join(map(str, element))}]" if element else ""
    return Failure(slot.name, "nonlinear", detail + where, **entry(function, place))


def _scaling_errors(
    function: FlatFunction, derivative: Callable[[float], np.ndarray], slots: list[Slot], noises: dict[str, float]
) -> Iterator[tuple[int, str, bool]]:
    """Each worst place where `derivative(c)` isn't `c * derivative(1)`: the values in words, and if it is rounding.

    A power of two changes no rounding, so only overflow and underflow can explain a difference.
    """
    base = derivative(1.0)
    half = any(slot.dtype == np.float16 for slot in (*function.inputs, *function.outputs))
    # Noise beyond the dtype's own may come from float16 inside, as under autocast.
    half |= any(
        max(_ROUNDINGS * function.eps, FINER_THAN_16_BITS) < noise < COARSEST_ROUNDING for noise in noises.values()
    )
    extreme = any(map(function.is_extreme, [*function.scales.values(), typical(function.y), typical(base)]))
    for power in _FLOAT16_POWERS if half else _POWERS:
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
            noise = NOISE_MARGIN * noises[slot.name]
            tolerance = max(_ROUNDINGS * function.eps, LEAST_SLACK, min(noise, _MOST_NOISE) if power else noise)
            if difference[place] <= tolerance * size + _UNDERFLOWS * function.smallest / min(abs(factor), 1.0):
                continue
            if difference[place] <= _ROUNDINGS * np.nanmax(np.abs(derivative(1.0) - base)[slot.span], initial=0.0):
                continue  # it varies as much from run to run
            lesser, greater = (base, scaled) if power > 0 else (scaled, base)
            vanishes = bool(power) and abs(lesser[place]) < abs(greater[place])
            may_underflow = vanishes and (half or extreme)
            may_overflow = half and power and np.abs(factor * size) > _FLOAT16_HEADROOM
            if may_underflow or may_overflow:
                continue
            # bfloat16's own noise would hide that of float16 inside.
            rounding = vanishes and function.is_16_bit and power < _FLOAT16_UNDERFLOW_POWER
            actual, expected = (float(factor * values[place]) + 0.0 for values in (scaled, base))
            yield place, f"{factor:.3g} times that gives {actual:.6g}, not {expected:.6g}", rounding


def _sums(
    shared: SharedGradients, places: np.ndarray, noises: dict[str, float], words: str, rng: np.random.Generator
) -> Iterator[Departure]:
    """Compares the gradient for a cotangent of ones with the sum, in float64, of those for its parts."""
    function = shared.function

    def gradient(kept: np.ndarray) -> np.ndarray:
        u = np.zeros(function.y.size)
        u[kept] = 1
        return function.gradient(u)

    whole = gradient(places)
    total = np.zeros(function.x.size)
    extent = np.zeros(function.x.size)
    for kept in np.array_split(rng.permutation(places), min(_PARTS, places.size)):
        part = gradient(kept)
        total += part
        extent += np.abs(part)
    finite = np.isfinite(whole) & np.isfinite(shared.g)
    if (lost := np.flatnonzero(finite & np.isnan(total))).size:
        yield Departure(_failure(function, int(lost[0]), f"When {words} holds zeros, the gradient is NaN"))
    # Where the parts cancel, all that is left may be rounding.
    difference = np.where(finite & (np.abs(total) > extent / 2), np.abs(whole - total), 0.0)
    for slot in function.inputs:
        span = slot.span
        noise = noises[slot.name]
        usable = finite[span] & np.isfinite(extent[span])
        most_noise = _MOST_NOISE if places.size >= _PART_MARGIN * _PARTS else COARSEST_ROUNDING
        if not shared.g[span][usable].any() or noise > most_noise:
            continue
        eps = max(function.eps, min(_PART_MARGIN * noise, BFLOAT16_EPS))
        size = max(norm(extent[span][usable]), norm(shared.g[span][usable]))
        loss = norm(np.maximum(difference[span][usable] - _PART_MARGIN * _PARTS * function.smallest, 0.0)) / size
        if loss > HALF_THE_DIGITS * np.sqrt(eps):
            place = span.start + int(np.where(usable, difference[span], 0.0).argmax())
            rounding = bool(loss <= places.size * eps)
            cause = f"A long sum loses its terms in {slot.dtype.name}" if rounding else "The gradient is not linear"
            detail = f"{cause}: when {words} is all ones, the gradient is {whole[place]:.6g}, not {total[place]:.6g}"
            yield Departure(_failure(function, place, detail), rounding)
