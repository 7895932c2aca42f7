"""Sets a pair's difference beside what rounding explains."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import Literal

import numpy as np

from .layer import OUTPUT, TAP, Layer, Noise, coarser, unit
from .noise import amplitude
from .pairing import Pair
from .sums import Sums, sums

Test = Literal["whole", "typical", "slice", "element", "factor", "finite", "shape", "integers"]

# How many times the noise each figure may reach. The fewer values a figure rests on, the more it varies by chance.
_LIMITS: dict[Test, float] = {"typical": 2.5, "whole": 4.0, "slice": 8.0, "element": 10.0}
_UNSTABLE = 30


@dataclass(frozen=True)
class Measurement:
    """Sizes are root mean squares, as parts of the layer's own.

    Attributes:
        rounding: The difference that rounding explains.
        excess: The largest ratio of a figure to its limit, and `test` is that figure. Above 1, the pair differs.
        resolution: The smallest error throughout the layer that could not have passed.
        unstable: The actual layer is far more sensitive to rounding than the expected one, and only that explains it.
        nans: How many elements are NaN in both.
    """

    difference: float
    rounding: float
    excess: float
    test: Test
    resolution: float
    precision: str
    unstable: bool = False
    nans: int = 0
    figures: dict[Test, float] | None = None

    @property
    def differs(self) -> bool:
        return self.excess > 1 or self.unstable


def _scale(layer: Layer, precision: str) -> float:
    """What turns a layer's squared noise into that of a run in this precision."""
    return (amplitude(precision) / amplitude(layer.precision)) ** 2


def measure(pair: Pair) -> Measurement:
    actual, expected, layout = pair.actual, pair.expected, pair.layout
    precision = coarser(actual.precision, expected.precision)
    if layout is None:
        return Measurement(inf, 0, inf, "shape", 0, precision)
    # The side with more noise gives its distribution over the slices, so the other takes its layout.
    own, other = expected, actual
    if actual.noise and (not expected.noise or unit(actual.precision) > unit(expected.precision)):
        own, other, layout = actual, expected, layout.swapped()
    found = sums(own.values, layout.arrange(other.values, own.values.shape), masks=not expected.is_output)
    size = sqrt(found.whole[2] if own is expected else max(found.whole @ [1, 2, 1], 0))
    difference = sqrt(found.whole[0]) / size if size else inf if found.largest else 0.0
    if not (actual.is_float or expected.is_float):
        return Measurement(difference, 0, inf if found.largest else 0, "integers", 0, precision)

    square = _square(own, other, precision)
    figures, rounding = _figures(found, own, square, precision)
    if found.unmatched:
        figures["finite"], difference = inf, inf
    test = max(figures, key=lambda name: figures[name])
    rounding /= size or 1
    ordinary = (expected.noise.square * _scale(expected, precision) if expected.noise else inf) + (
        amplitude(precision) * size
    ) ** 2
    unstable = figures[test] <= 1 and found.whole[0] > _UNSTABLE**2 * ordinary
    resolution = rounding * _limit("whole", own.values.size, own.noise)
    return Measurement(difference, rounding, figures[test], test, resolution, precision, unstable, found.nans, figures)


def _square(own: Layer, other: Layer, precision: str) -> float:
    """The mean square of the noise that both sides bring to the layer."""
    if own.noise is None:
        return 0.0
    if other.noise is None:
        return own.noise.square * (1 + (amplitude(other.precision) / amplitude(own.precision)) ** 2)
    return own.noise.square + other.noise.square


def _limit(test: Test, count: int, noise: Noise | None) -> float:
    """The limit for a figure from this many values."""
    return _LIMITS[test] * (1 + 6 / (count * noise.runs)) if noise else _LIMITS[test]


def _figures(found: Sums, own: Layer, square: float, precision: str) -> tuple[dict[Test, float], float]:
    """Each figure over its limit, and the size of the noise."""
    noise, count = own.noise, own.values.size
    # The layer's own rounding. With no measurement, there may be any amount of arithmetic before a tap or an output.
    last = amplitude(precision) * (1.5 if noise or own.kind not in (TAP, OUTPUT) else 6)
    step = _smallest_step(precision)
    share = square / noise.square if noise and noise.square else 0.0
    total = square + last**2 * found.whole[2] + step**2
    figures: dict[Test, float] = {"whole": sqrt(found.whole[0] / total) / _limit("whole", count, noise)}

    largest = sqrt(share) * (noise.largest if noise else 0) + last * found.peak + step
    figures["element"] = found.largest / largest / _limit("element", count, noise)

    slope, error = found.whole[1] / (found.whole[2] or 1), sqrt(total / (found.whole[2] or total) / count)
    slopes = []
    for axis, (squares, products, powers) in enumerate(found.slices):
        if len(squares) < 2:
            continue
        measured = noise.slices[axis] if noise and len(noise.slices) == len(found.slices) else np.empty(0)
        explained = (share * measured if measured.shape == squares.shape else square) + last**2 * powers + step**2
        ratios = np.sqrt(squares / np.maximum(explained, max(np.median(explained), 0.01 * explained.mean())))
        figures["slice"] = max(figures.get("slice", 0), ratios.max() / _limit("slice", count // len(squares), noise))
        if len(squares) >= 4:
            typical = float(np.median(np.sqrt(squares / explained))) / _limit("typical", count // 8 + 1, noise)
            figures["typical"] = max(figures.get("typical", 0), typical)
        if (live := powers > 0).sum() >= 4:
            each = products[live] / powers[live]
            slopes.append(float(np.median(each)))
            error = max(error, float(np.median(abs(each - slopes[-1]))) * 1.9 / sqrt(len(each)))
    if slopes:
        slope = min(slopes, key=abs)
    else:
        error *= sqrt(count) / 2
    drift = sqrt(share) * (noise.slope if noise else 0) + total / (found.whole[2] or total)
    figures["factor"] = abs(slope) / (last * 1.5 + 5 * error + 2 * drift)
    return figures, sqrt(total)


def _smallest_step(precision: str) -> float:
    """Below this, a format has lost its relative accuracy, or a device flushes to zero."""
    return 2.0**-24 if precision == "float16" else 1e-150 if precision == "float64" else 2.0**-126
