"""How far apart two tensors are, gathered piece by piece."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np

import lastbit as lb

from ..._arithmetic.formats import FLOATS, FORMATS, Format
from ..._engines.cpu.memory import words
from ..compare.norms import Norms
from ..compare.statistics import UlpStatistics
from ..compare.tolerance import Tolerance
from ..compare.ulps import narrower, steps_between
from .tensor import Tensor


class Distances(UlpStatistics):
    """B against A. A complex number counts as its two parts, and lists hold A's figure and then B's.

    Attributes:
        identical: The dtypes and all the bits are the same.
        beyond: Elements outside the tolerance.
        worst: The position in C order of the farthest element, and its two values.
        signed: The sum of the finite distances, counted as negative where B is below A.
        norms: The figures for which neither side is rounded first.
        zeroed: Where the dtypes differ, the elements that are zero on one side only.
        converted: One dtype has more digits but less range, and its side is exactly the other rounded to it.
    """

    def __init__(self, identical: bool) -> None:
        super().__init__()
        self.identical, self.beyond = identical, 0
        self.max_ulps = self.max_abs = self.signed = 0.0
        self.worst: tuple[int, float, float] | None = None
        self.nans, self.infinities = [0, 0], [0, 0]
        self.norms, self.zeroed, self.converted = Norms(), 0, False

    @property
    def bias_ulps(self) -> float:
        """The mean signed distance, among the elements that have one."""
        return self.signed / max(self.size - self.unmeasured, 1)

    def by_doublings(self) -> dict[float, int]:
        """Counts by each bin's least distance: 0, 1, 2, 4, 8 and so on, and infinity."""
        edges = [0, *(2**k for k in range(65)), math.inf]
        return {least: count for least, count in zip(edges, self.histogram(edges), strict=True) if count}


def comparable(a: np.dtype, b: np.dtype) -> bool:
    """Whether the dtypes' elements can be set against each other: both floats, say, or both integers."""
    x, y = FORMATS.get(_part(a).name), FORMATS.get(_part(b).name)
    return a == b or (x is not None and type(x) is type(y) and (a.kind == "c") == (b.kind == "c"))


def _part(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.name.startswith("complex") else dtype


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have one dtype, one shape and the same bits."""
    alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return alike and all(x.tobytes() == y.tobytes() for x, y in zip(a.pieces(), b.pieces(), strict=True))


def measure(a: Tensor, b: Tensor, tolerance: dict[str, float], advance: Callable[[int], None]) -> Distances:
    """The distances between two tensors of one shape and comparable dtypes."""
    found = Distances(identical=a.dtype == b.dtype)
    parts = _part(a.dtype), _part(b.dtype)
    formats = [FLOATS.get(part.name) for part in parts]
    numeric = parts[0].name in FORMATS
    shorter = _side_with_less_range(*formats)
    found.converted, leading = shorter is not None, 0
    for x, y in zip(a.pieces(), b.pieces(), strict=True):
        advance(x.size)
        x, y = np.ascontiguousarray(x).view(parts[0]), np.ascontiguousarray(y).view(parts[1])
        if not numeric:
            unequal = int(np.count_nonzero((x != y) & ((x == x) | (y == y))))
            found.add(x.size, np.full(unequal, math.inf))
            if unequal:
                found.identical, found.max_ulps, found.beyond = False, math.inf, found.differing
            continue
        changed = words(x) != words(y) if a.dtype == b.dtype else None
        same = changed is not None and not changed.any()
        specials = _specials(x, formats[0])
        for side, (nans, infinities) in enumerate((specials, specials if same else _specials(y, formats[1]))):
            found.nans[side] += nans
            found.infinities[side] += infinities
        if same:
            found.add(x.size)
            if found.identical:
                leading += 1
            else:
                found.norms.add(x, x)
            continue
        found.identical = False
        found.norms.add(y, x)
        if changed is None and formats[0] and formats[1]:
            found.zeroed += int(np.count_nonzero(_is_zero(x, formats[0]) != _is_zero(y, formats[1])))
        if found.converted:
            source, copy = (x, y) if shorter else (y, x)
            rounded = lb.cast(source, copy.dtype.name)
            found.converted = np.array_equal(words(rounded), words(copy)) or not steps_between(rounded, copy).any()
        if changed is None and formats[0] and not any(found.nans + found.infinities):
            changed = _changed_when_narrowed(x, y)
        _add(found, x, y, changed, tolerance)
    # Identical tensors need no norm, so the pieces before the first difference are read again.
    for x in islice(a.pieces(), leading if found.norms.differ else 0):
        x = np.ascontiguousarray(x).view(parts[0])
        found.norms.add(x, x)
    return found


def _side_with_less_range(a: Format | None, b: Format | None) -> int | None:
    """0 for A or 1 for B, if that side has more digits and yet less range, as float16 has beside bfloat16."""
    if a is None or b is None or (a.mantissa_bits - b.mantissa_bits) * (a.exponent_bits - b.exponent_bits) >= 0:
        return None
    return int(b.exponent_bits < a.exponent_bits)


def _is_zero(x: np.ndarray, format: Format) -> np.ndarray:
    if not format.signed:  # A format of scales has no zero.
        return np.zeros(x.shape, bool)
    return (words(x) if format.specials == "fnuz" else words(x) & ((1 << format.bits - 1) - 1)) == 0


def _changed_when_narrowed(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Which floats of two dtypes, all of them finite, are worth measuring; None if saturation could hide one."""
    name = narrower(x.dtype, y.dtype)
    if FLOATS[name].specials == "none":
        return None
    x, y = (side if side.dtype.name == name else lb.cast(side, name) for side in (x, y))
    return words(x) != words(y)


def _specials(x: np.ndarray, format: Format | None) -> tuple[int, int]:
    """The counts of NaNs and infinities. They are rare, and the largest codes show quickly that there are none."""
    if format is None or format.specials == "none":
        return 0, 0
    if format.signed and format.specials != "fnuz":
        positive, negative = int(x.view(f"i{x.itemsize}").max()), int(words(x).max()) - (1 << format.bits - 1)
        if max(positive, negative) <= format._max_code:
            return 0, 0
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero(np.isnan(x))), int(np.count_nonzero(np.isinf(x)))


def _add(
    found: Distances, x: np.ndarray, y: np.ndarray, changed: np.ndarray | None, tolerance: dict[str, float]
) -> None:
    by_value, start, size = bool(tolerance.keys() - {"max_ulps"}), found.size, x.size
    if by_value:
        found.beyond += Tolerance(**tolerance).count_beyond(y, x)
    places = None
    if changed is not None and np.count_nonzero(changed) <= x.size * 3 // 4:
        places = np.flatnonzero(changed)
        x, y = x[places], y[places]
    ulps, before = lb.ulp_distance(x, y), found.differing
    found.add(size, ulps)
    if tolerance and not by_value:
        found.beyond += int(np.count_nonzero(ulps > tolerance["max_ulps"]))
    if found.differing == before:
        return
    farthest = float(ulps[at := int(ulps.argmax())])
    if farthest > found.max_ulps:
        found.max_ulps = farthest
        found.worst = start + (at if places is None else int(places[at])), x[at].item(), y[at].item()
    if found.differing - before < x.size // 4 or farthest == math.inf:
        kept = np.flatnonzero((ulps != 0) & (ulps != math.inf))
        x, y, ulps = x[kept], y[kept], ulps[kept]
        if not kept.size:
            return
    if x.dtype.name in FLOATS:
        with np.errstate(all="ignore"):
            change = y.astype(np.float64) - x.astype(np.float64)
    else:
        change = np.where(y > x, ulps, -ulps)
    if x.dtype != y.dtype:
        change[ulps == 0] = 0  # What rounds to the same value is no difference.
    found.max_abs = max(found.max_abs, float(np.fmax.reduce(change)), -float(np.fmin.reduce(change)))
    found.signed += float(np.copysign(ulps, change, out=change).sum())
