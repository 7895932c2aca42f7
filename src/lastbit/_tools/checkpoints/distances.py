"""How far apart two tensors are, gathered piece by piece."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import lastbit as lb

from ..._arithmetic.formats import FLOATS, FORMATS, Format
from ..compare.ulps import narrower
from .tensor import Tensor

# Distances are tallied by their leading 8 bits: exactly up to 256, and to within 1% beyond.
_SHIFT, _ONE, _PER_DOUBLING = 45, 1023 << 7, 128
_BINS = 65 * _PER_DOUBLING


@dataclass
class Distances:
    """B against A. A complex number counts as its two parts, and lists hold A's figure and then B's.

    Attributes:
        identical: The dtypes and all the bits are the same.
        differing: Elements at a distance above zero.
        beyond: Elements outside the tolerance.
        unmeasured: Differing elements with no finite distance, as a number has none from NaN.
        worst: The position in C order of the farthest element, and its two values.
        signed: The sum of the finite distances, counted as negative where B is below A.
    """

    size: int = 0
    identical: bool = True
    differing: int = 0
    beyond: int = 0
    unmeasured: int = 0
    max_ulps: float = 0.0
    max_abs: float = 0.0
    worst: tuple[int, Any, Any] | None = None
    signed: float = 0.0
    nans: list[int] = field(default_factory=lambda: [0, 0])
    infinities: list[int] = field(default_factory=lambda: [0, 0])
    tally: np.ndarray | None = None

    @property
    def median_ulps(self) -> float:
        """The lower median, among the elements that differ."""
        if self.tally is None:
            return math.inf if self.differing else 0.0
        index = int(np.searchsorted(np.cumsum(self.tally), (self.differing + 1) // 2))
        return float(np.int64((index + _ONE) << _SHIFT).view(np.float64)) if index < _BINS else math.inf

    @property
    def bias_ulps(self) -> float:
        """The mean signed distance, among the elements that have one."""
        return self.signed / max(self.size - self.unmeasured, 1)

    def histogram(self) -> dict[float, int]:
        """Counts by each bin's least distance: 0, 1, 2, 4, 8 and so on, and infinity."""
        doublings = [] if self.tally is None else self.tally.reshape(-1, _PER_DOUBLING).sum(axis=1).tolist()
        bins = {0: self.size - self.differing, **{2**k: n for k, n in enumerate(doublings)}, math.inf: self.unmeasured}
        return {least: count for least, count in bins.items() if count}


def comparable(a: np.dtype, b: np.dtype) -> bool:
    """Whether the dtypes' elements can be set against each other: both floats, say, or both integers."""
    x, y = FORMATS.get(_part(a).name), FORMATS.get(_part(b).name)
    return a == b or (x is not None and type(x) is type(y) and (a.kind == "c") == (b.kind == "c"))


def _part(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.name.startswith("complex") else dtype


def identical(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have one dtype, one shape and the same bits."""
    alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return alike and all(x.tobytes() == y.tobytes() for x, y in zip(a.pieces(), b.pieces(), strict=True))


def measure(a: Tensor, b: Tensor, tolerance: dict[str, Any], advance: Callable[[int], None]) -> Distances:
    """The distances between two tensors of one shape and comparable dtypes."""
    found = Distances(identical=a.dtype == b.dtype)
    parts = _part(a.dtype), _part(b.dtype)
    formats = [FLOATS.get(part.name) for part in parts]
    numeric = parts[0].name in FORMATS
    for x, y in zip(a.pieces(), b.pieces(), strict=True):
        advance(x.size)
        x, y = np.ascontiguousarray(x).view(parts[0]), np.ascontiguousarray(y).view(parts[1])
        if not numeric:
            unequal = int(np.count_nonzero((x != y) & ((x == x) | (y == y))))
            if unequal:
                found.identical, found.max_ulps = False, math.inf
                found.differing = found.unmeasured = found.beyond = found.beyond + unequal
            found.size += x.size
            continue
        changed = _codes(x) != _codes(y) if a.dtype == b.dtype else None
        same = changed is not None and not changed.any()
        specials = _specials(x, formats[0])
        for side, (nans, infinities) in enumerate((specials, specials if same else _specials(y, formats[1]))):
            found.nans[side] += nans
            found.infinities[side] += infinities
        if not same:
            found.identical = False
            if changed is None and formats[0] and not any(found.nans + found.infinities):
                changed = _changed_when_narrowed(x, y)
            _add(found, x, y, changed, tolerance)
        found.size += x.size
    return found


def _codes(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _changed_when_narrowed(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Which floats of two dtypes, all of them finite, are worth measuring; None if saturation could hide one."""
    name = narrower(x.dtype, y.dtype)
    if FLOATS[name].specials == "none":
        return None
    x, y = (side if side.dtype.name == name else lb.cast(side, name) for side in (x, y))
    return _codes(x) != _codes(y)


def _specials(x: np.ndarray, format: Format | None) -> tuple[int, int]:
    """The counts of NaNs and infinities. They are rare, and the largest codes show quickly that there are none."""
    if format is None or format.specials == "none":
        return 0, 0
    if format.signed and format.specials != "fnuz":
        positive, negative = int(x.view(f"i{x.itemsize}").max()), int(_codes(x).max()) - (1 << format.bits - 1)
        if max(positive, negative) <= format._max_code:
            return 0, 0
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero(np.isnan(x))), int(np.count_nonzero(np.isinf(x)))


def _overflowed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Where one side alone is infinite. Rounding the other to the narrower dtype could make it infinite too."""
    with np.errstate(invalid="ignore"):
        return np.isinf(x) != np.isinf(y)


def _add(found: Distances, x: np.ndarray, y: np.ndarray, changed: np.ndarray | None, tolerance: dict[str, Any]) -> None:
    by_value = bool(tolerance.keys() - {"max_ulps"})
    overflowed = _overflowed(x, y) if x.dtype != y.dtype and any(found.infinities) else None
    if by_value:
        rest = slice(None) if overflowed is None else ~overflowed
        found.beyond += lb.compare(y[rest], x[rest], **tolerance).count + x.size - x[rest].size
    places = None
    if changed is not None and np.count_nonzero(changed) <= x.size * 3 // 4:
        places = np.flatnonzero(changed)
        x, y = x[places], y[places]
    ulps = lb.ulp_distance(x, y)
    if overflowed is not None:
        ulps[overflowed] = math.inf
    if tolerance and not by_value:
        found.beyond += int(np.count_nonzero(ulps > tolerance["max_ulps"]))
    count = int(np.count_nonzero(ulps != 0))
    if not count:
        return
    found.differing += count
    at = int(ulps.argmax())
    farthest = float(ulps[at])
    if farthest > found.max_ulps:
        found.max_ulps = farthest
        found.worst = found.size + (at if places is None else int(places[at])), x[at].item(), y[at].item()
    if count < x.size // 4 or farthest == math.inf:
        kept = np.flatnonzero((ulps != 0) & (ulps != math.inf))
        found.unmeasured += count - kept.size
        x, y, ulps = x[kept], y[kept], ulps[kept]
        if not kept.size:
            return
    if found.tally is None:
        found.tally = np.zeros(_BINS, np.int64)
    found.tally += np.bincount(ulps.view(np.int64) >> _SHIFT, minlength=_ONE + _BINS)[_ONE:]
    if x.dtype.name in FLOATS:
        with np.errstate(all="ignore"):
            change = y.astype(np.float64) - x.astype(np.float64)
    else:
        change = np.where(y > x, ulps, -ulps)
    if x.dtype != y.dtype:
        change[ulps == 0] = 0  # What rounds to the same value is no difference.
    found.max_abs = max(found.max_abs, float(np.fmax.reduce(change)), -float(np.fmin.reduce(change)))
    found.signed += float(np.copysign(ulps, change, out=change).sum())
