"""Sets a pair's difference beside what a quantised format explains.

The noise is here the layer's own, so the limit on a typical row or channel can be close. The limit on the worst can't:
where an outlier among the inputs meets one among the weights, two roundings decide a whole result.
"""

from math import sqrt

import numpy as np

from ..._arithmetic.formats import BLOCKS, GRIDS, Integer
from .layer import Layer, Noise
from .sums import Sums

# How many times the noise each figure may reach.
_TYPICAL = 1.5
_VECTOR = 2
_WORST = 8
_CHANCE = 5
_OFFSET = 3

_FEW_VALUES = 30  # a limit is twice as wide when its figure rests on so many values
_FEW_ROWS = 8  # or, for an offset, on so many rows
_FEWEST_SLICES = 4  # for a median
_MOST_IN_AN_OUTLIER = 0.5  # two MXFP4 operands, each clipped by a quarter
_FACTOR_SHARE = 0.2  # of a difference, that may be a common factor
_NORMAL_MEDIAN = 0.6745  # of the magnitudes of standard normal numbers
_MEDIAN_ERROR = 1.9  # a median's standard error, in median deviations over the root of the count


def slope_of(found: Sums) -> tuple[float, float]:
    """The factor, less 1, that a typical slice has along every axis, and its standard error."""
    slopes, errors = [], []
    for _, products, powers in found.slices:
        if (live := powers > 0).sum() >= _FEWEST_SLICES:
            each = products[live] / powers[live]
            slopes.append(float(np.median(each)))
            errors.append(_MEDIAN_ERROR * float(np.median(abs(each - slopes[-1]))) / sqrt(len(each)))
    if slopes:
        return min(slopes, key=abs), max(errors)
    square, slope, _ = found.whole / (found.whole[2] or 1)
    return float(slope), sqrt(max(square - slope**2, 0)) / _CHANCE


def offsets_of(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How far the means of each row are apart."""
    return np.abs(y.mean(-1, np.float64) - x.mean(-1, np.float64))


def _typical_difference(x: np.ndarray, y: np.ndarray) -> float:
    """The root mean square that the differences would have without their outliers."""
    return float(np.nanmedian(abs(np.subtract(y, x, dtype=np.float64)))) / _NORMAL_MEDIAN


def _in_an_outlier(format: str) -> float:
    """The part by which a product of two of the largest values may be off: one step in each."""
    grid = GRIDS[BLOCKS[format].element if format in BLOCKS else format]
    return min(_MOST_IN_AN_OUTLIER, 2 / (grid.max if isinstance(grid, Integer) else 2**grid.mantissa_bits))


class QuantisedAllowance:
    """`found` is a difference from `layer`, and `floats` the part of the layer that its float format may lose too."""

    def __init__(self, layer: Layer, format: str, noise: Noise, found: Sums, floats: float) -> None:
        self._values, self._noise, self._found, self._floats = layer.values, noise, found, floats
        self._outlier = _in_an_outlier(format)
        self._size = sqrt(found.whole[2])
        self.total = noise.square + (floats * self._size) ** 2
        self.whole = sqrt(self.total) * _TYPICAL * self._widening(1)
        self._axes = [
            (squares[live], powers[live], measured[live] + floats**2 * powers[live])
            for (squares, _, powers), measured in zip(found.slices, noise.slices, strict=False)
            if measured.shape == squares.shape and (live := powers > 0).sum() >= _FEWEST_SLICES
        ]

    def _widening(self, parts: int) -> float:
        return 1 + _FEW_VALUES * parts / self._values.size

    def figures(self, other: np.ndarray) -> dict[str, float]:
        """Each figure of the difference of `other`, over its limit."""
        return {
            "typical": self._typical(other),
            "slice": self._worst(),
            "factor": self._factor(),
            "offset": self._offset(other),
        }

    def _typical(self, other: np.ndarray) -> float:
        """One loud row may outweigh the rest of each channel, so the difference must show along all axes."""
        if not self._axes:
            outlier = self._outlier * self._found.peak / sqrt(self._values.size)
            return sqrt(self._found.whole[0]) / (_VECTOR * sqrt(self.total) + outlier) / self._widening(1)
        ratios = [sqrt(np.median(squares / explained)) for squares, _, explained in self._axes]
        if any(not axis.size for axis in self._found.slices):  # too few rows to set one loud channel apart
            ratios.append(_typical_difference(self._values, other) / sqrt(self.total))
        return min(ratios) / _TYPICAL / self._widening(1)

    def _worst(self) -> float:
        figures = [sqrt(self._found.whole[0]) / (_WORST * sqrt(self.total) + self._outlier * self._size)]
        for squares, powers, explained in self._axes:
            limits = _WORST * np.sqrt(np.maximum(explained, np.median(explained))) + self._outlier * np.sqrt(powers)
            figures.append(float((np.sqrt(squares) / limits).max()) / self._widening(len(squares)))
        return max(figures)

    def _factor(self) -> float:
        """Roundings average out and a wrong scale does not, so it shows even where the difference is explained.

        But values that are clipped or round to zero do shrink a layer, and so does a norm after any noise.
        """
        slope, error = slope_of(self._found)
        typical = (np.median(squares / powers) for squares, powers, _ in self._axes)
        square = float(max(typical, default=self._found.whole[0] / (self._size**2 or 1)))
        limit = _CHANCE * error + _FACTOR_SHARE * sqrt(square) + self._floats
        if slope < 0:
            lost = (np.median(explained / powers) for _, powers, explained in self._axes)
            limit += 2 * self._noise.slope + min(square, max([self.total / (self._size**2 or 1), *lost]))
        return abs(slope) / limit / self._widening(1)

    def _offset(self, other: np.ndarray) -> float:
        """Nor does a wrong zero point average out: it moves all of a row the same way."""
        if self._noise.offset is None:
            return 0.0
        offsets = offsets_of(self._values, other)
        rest = max(self._found.whole[0] - np.mean(offsets**2), (self._floats * self._size) ** 2)
        chance = max(self._noise.offset, sqrt(rest / self._values.shape[-1]))
        return float(np.median(offsets)) / (_OFFSET * chance) / (1 + _FEW_ROWS / offsets.size)
