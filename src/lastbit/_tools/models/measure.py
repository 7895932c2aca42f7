"""Sets a pair's difference beside what rounding explains."""

from dataclasses import dataclass
from functools import lru_cache
from math import inf, sqrt

import numpy as np

from .layer import OUTPUT, TAP, Layer, Noise, coarser, is_16_bit
from .noise import amplitude
from .pairing import Pair
from .quantised import QuantisedAllowance
from .sums import Sums, finite_parts, sums

# How many times the noise each figure may reach. The fewer values a figure rests on, the more it varies by chance.
_LIMITS = {"bias": 0.5, "typical": 2.5, "whole": 4.0, "slice": 8.0, "element": 10.0}
_FEW_VALUES = 6
"""A limit is twice as wide when its figure rests on so many values."""
_UNSTABLE = 30
"""A layer is unstable if it magnifies rounding this many times more than the expected one."""
_UNMEASURED = Noise(0, 0, 0, (), 1000)
"""Noise that was not measured does not vary by chance, so it counts as many runs."""

# A layer's own roundings, and those of a tap or an output with no measurement, before which any arithmetic may lie.
_OWN_ROUNDINGS = 1.5
_UNSEEN_ROUNDINGS = 6

# Below these a format has lost its relative accuracy, or a device flushes to zero. float64's can still be squared.
_LEAST_STEPS = {"float16": 2.0**-24, "float64": 1e-150}
_LEAST_STEP = 2.0**-126

_PEAK_PER_SLICE = 3
"""Any slice may hold one change that is this many times smaller than the largest."""

# A median needs so many slices, and varies as if it rested on one element in so many.
_FEWEST_SLICES = 4
_ELEMENTS_PER_TYPICAL = 8

_MEDIAN_ERROR = 1.9
"""A median's standard error, in median deviations over the root of the count."""

# A shared error may be so many of the layer's own roundings, so many standard errors, and this share of the noise.
_SHARED_ROUNDINGS = 1.5
_FACTOR_SIGMAS = 5
_DRIFT_SHARE = 1 / 8

# A bias is sought among this many elements at least and at most, in bins of so many at least.
_FEWEST_FOR_BIAS = 1024
_MOST_FOR_BIAS = 4096
_FEWEST_IN_A_BIN = 16

# So many bins reach this quantile of the sizes. The outermost on each side takes all beyond, and is left out.
_BINS_TO_QUANTILE = 8
_BIN_QUANTILE = 0.9
_OUTERMOST_BIN = 13


@dataclass(frozen=True)
class Measurement:
    """Sizes are root mean squares, as parts of the layer's own.

    Attributes:
        rounding: The difference that rounding explains.
        excess: The largest ratio of a figure to its limit, and `test` is that figure. Above 1, the pair differs.
        resolution: The smallest error throughout the layer that could not have passed.
        unstable: The actual layer is far more sensitive to rounding than the expected one, and only that explains it.
        nans: How many elements are NaN in both.
        is_onset: It is within its limit, but is where a difference starts that then exceeds one.
        form: The pattern and the words for a fault that was found by its form, below the noise.
    """

    difference: float
    rounding: float
    excess: float
    test: str
    resolution: float
    precision: str
    unstable: bool = False
    nans: int = 0
    is_onset: bool = False
    form: tuple[str, str] | None = None

    @property
    def differs(self) -> bool:
        return self.excess > 1 or self.unstable or self.is_onset


def _scale(layer: Layer, precision: str) -> float:
    """What turns a layer's squared noise into that of a run in this precision."""
    return (amplitude(precision) / amplitude(layer.precision)) ** 2


def _square(layer: Layer, precision: str) -> float:
    return layer.noise.square * _scale(layer, precision) if layer.noise else 0.0


def measure(pair: Pair) -> Measurement:
    actual, expected, layout = pair.actual, pair.expected, pair.layout
    precision = coarser(actual.precision, expected.precision)
    if layout is None:
        return Measurement(inf, 0, inf, "shape", 0, precision)
    # The side with more noise gives its distribution over the slices, so the other takes its layout.
    own, other = expected, actual
    if not expected.quantised and (actual.quantised or _square(actual, precision) > _square(expected, precision)):
        own, other, layout = actual, expected, layout.swapped()
    arranged = layout.arrange(other.values, own.values.shape)
    found = sums(own.values, arranged, masks=not expected.is_output)
    size = sqrt(found.whole[2] if own is expected else max(found.whole @ [1, 2, 1], 0))
    difference = inf if found.unmatched else sqrt(found.whole[0]) / size if size else inf if found.largest else 0.0
    if not (actual.is_float or expected.is_float):
        return Measurement(difference, 0, inf if found.largest else 0, "integers", 0, precision)

    allowed: _Allowance | QuantisedAllowance
    figures = {"finite": inf if found.unmatched else 0.0}
    if own.quantised and own.noise:
        floats = 2 * _OWN_ROUNDINGS * amplitude(precision)  # a port rounds its scales too
        allowed = QuantisedAllowance(own, own.quantised, own.noise, found, floats)
        figures |= allowed.figures(arranged) if found.largest else {}
    else:
        allowed = _Allowance(own, other, found, precision)
        figures |= allowed.sizes() | {"factor": allowed.factor()}
        if is_16_bit(precision) and found.largest:
            figures["bias"] = allowed.bias(own.values, arranged)
    test = max(figures, key=lambda name: figures[name])
    ordinary = inf if own.quantised else _square(expected, precision) or inf
    unstable = figures[test] <= 1 and found.whole[0] > _UNSTABLE**2 * (ordinary + (amplitude(precision) * size) ** 2)
    rounding, resolution = (float(x / (size or 1)) for x in (sqrt(allowed.total), allowed.whole))
    excess = float(figures[test])
    return Measurement(difference, rounding, excess, test, resolution, precision, bool(unstable), found.nans)


def _median(values: np.ndarray) -> float:
    """The lower one. NumPy's own takes several times as long on short vectors."""
    return float(np.sort(values)[(len(values) - 1) // 2])


class _Allowance:
    """What rounding may do to a pair of layers. Each method gives a figure of their difference, over its limit."""

    def __init__(self, own: Layer, other: Layer, found: Sums, precision: str) -> None:
        self.found = found
        self.count = own.values.size
        self.noise = noise = own.noise or _UNMEASURED
        is_seen = own.noise or own.kind not in (TAP, OUTPUT)
        self.last = amplitude(precision) * (_OWN_ROUNDINGS if is_seen else _UNSEEN_ROUNDINGS)
        self.step = _LEAST_STEPS.get(precision, _LEAST_STEP)
        # Beside a coarser side, the finer one adds nothing. Its noise, scaled up, serves if the coarser has few taps.
        self.share = _scale(own, precision) if noise.square else 0.0
        if noise.square and own.precision == other.precision:
            self.share += _square(other, precision) / noise.square or 1
        self.total = self.share * noise.square + self.last**2 * found.whole[2] + self.step**2
        # The largest changes are few, so one run may miss them. The other side's run is a second sample.
        second = other.noise.largest * sqrt(_scale(other, precision)) / 2 if other.noise else 0
        self.largest = max(sqrt(self.share) * noise.largest, second)
        self.whole = sqrt(self.total + self.largest**2 / self.count) * self._limit("whole", self.count)

    def _limit(self, test: str, count: int) -> float:
        return _LIMITS[test] * (1 + _FEW_VALUES / (count * self.noise.runs))

    def sizes(self) -> dict[str, float]:
        """The size in the whole, in the worst element, in the worst slice along any axis, and in a typical slice."""
        found, noise = self.found, self.noise
        largest = self.largest + self.last * found.peak + self.step
        figures = {
            "whole": sqrt(found.whole[0]) / self.whole,
            "element": found.largest / largest / self._limit("element", self.count),
            "slice": 0.0,
            "typical": 0.0,
        }
        for axis, (squares, _, powers) in enumerate(found.slices):
            if len(squares) < 2:
                continue
            measured = noise.slices[axis] if len(noise.slices) == len(found.slices) else np.empty(0)
            measured = measured if measured.shape == squares.shape else np.array(noise.square)
            explained = self.share * measured + self.last**2 * powers + self.step**2
            each = self.count // len(squares)
            # A slice that was quiet in the measuring run, as a dead ReLU's is, need not be in another.
            floor = _median(explained) + (self.largest / _PEAK_PER_SLICE) ** 2 / each
            worst = sqrt((squares / np.maximum(explained, floor)).max()) / self._limit("slice", each)
            figures["slice"] = max(figures["slice"], worst)
            if len(squares) >= _FEWEST_SLICES:
                typical = sqrt(_median(squares / explained)) / self._limit(
                    "typical", self.count // _ELEMENTS_PER_TYPICAL + 1
                )
                figures["typical"] = max(figures["typical"], typical)
        return figures

    def factor(self) -> float:
        """A factor on the whole layer shows below the noise, since it is the same in each slice and noise is not."""
        found = self.found
        slopes = []
        noise = sqrt(self.total / (found.whole[2] or self.total))
        error = noise / sqrt(self.count)
        for _, products, powers in found.slices:
            if (live := powers > 0).sum() >= _FEWEST_SLICES:
                each = products[live] / powers[live]
                slopes.append(_median(each))
                error = max(error, _MEDIAN_ERROR * _median(abs(each - slopes[-1])) / sqrt(len(each)))
        if not slopes:
            slopes = [found.whole[1] / (found.whole[2] or 1)]
            error = noise / 2
        drift = sqrt(self.share) * self.noise.slope + noise**2 + _DRIFT_SHARE * noise
        return min(map(abs, slopes)) / (_SHARED_ROUNDINGS * self.last + _FACTOR_SIGMAS * error + 2 * drift)

    def bias(self, x: np.ndarray, y: np.ndarray) -> float:
        """So does an error that depends on the value, as another activation's does: its mean among like values."""
        places = _spread_places(x.size)
        x, y, _ = finite_parts(x.take(places), y.take(places), masks=True)
        middle = (x + y) / 2
        change = y - x
        width = np.quantile(abs(middle), _BIN_QUANTILE) / _BINS_TO_QUANTILE
        if len(places) < _FEWEST_FOR_BIAS or not width:
            return 0.0
        bins = (np.clip(np.rint(middle / width), -_OUTERMOST_BIN, _OUTERMOST_BIN) + _OUTERMOST_BIN).astype(int)
        weights = (None, change, change**2, middle**2)
        counts, totals, squares, powers = (np.bincount(bins, w, 2 * _OUTERMOST_BIN + 1)[1:-1] for w in weights)
        full = counts >= _FEWEST_IN_A_BIN
        if not powers[full].sum():
            return 0.0
        # The squares of the bins' means, less what chance adds to them.
        means = max(float((totals[full] ** 2 - squares[full]) @ (1 / (counts[full] - 1))), 0.0)
        bias = sqrt(means)
        rest = sqrt(max(float(squares[full].sum()) - means, 0.0))
        noise = max(rest, sqrt(self.total * counts[full].sum()))
        return float(bias / (_SHARED_ROUNDINGS * self.last * sqrt(powers[full].sum()) + _LIMITS["bias"] * noise))


@lru_cache(256)
def _spread_places(size: int) -> np.ndarray:
    if size <= _MOST_FOR_BIAS:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).integers(size, size=_MOST_FOR_BIAS))
