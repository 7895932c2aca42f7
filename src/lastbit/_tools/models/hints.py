"""The form of a difference: a factor, an offset, a permutation, a shift, or only some places."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..checks.patterns import TINY, indices_hit, is_isolated
from ..wording import first_few, join_with_and
from .layer import unit
from .measure import Measurement
from .pairing import Pair
from .parts import by_positions, place_of
from .sums import finite_parts

_MOST = 1 << 21  # elements to look at
REARRANGED = ("factor", "offset", "scales", "permutation", "transposed")
"""Forms that a later layer can undo, so that a right port may have them."""

# A form fits if it leaves one part in so many of the difference; or so many roundings, if that is under this share.
_PARTS = 20
_ROUNDINGS = 1.5
_CLEARLY_LESS = 0.7

# An element is wrong beyond so many roundings, unless it is this many times smaller than the worst.
_WRONG_ROUNDINGS = 8
_NEGLIGIBLE = 1000

# The fewest elements that chance does not fit: to a form, to an offset, a line or a shift along an axis, to a curve
# and to a narrower dtype.
_FEWEST = 8
_FEWEST_FOR_OFFSET = 3
_FEWEST_FOR_LINE = 6
_FEWEST_FOR_SHIFT = 4
_FEWEST_FOR_CURVE = 256
_FEWEST_FOR_DTYPE = 4

_SHARE_OF_ROWS = 0.5  # of a difference, that is its rows' means if a zero point is wrong
_MOST_FOR_CURVE = 65536  # more are sampled
_ROUGHNESS = 3  # a smooth error is this many times its change from one value to the next
_MISPLACED = 0.05  # values in other places make a difference of over this part of the layer
_CAST_ROUNDINGS = 20  # a larger difference does not come from a cast
_WRONG_PER_SLICE = 12  # by chance, fewer wrong elements would miss some slices too
_EDGE_WIDTHS = (1, 2, 3)  # the paddings of convolutions of up to 7 × 7


class Hint(NamedTuple):
    pattern: str
    text: str


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.vdot(x, x) / max(x.size, 1)))


def hint_for(pair: Pair, found: Measurement) -> Hint | None:
    """The first form that fits. Axes and indices are the expected layer's."""
    shape = pair.expected.values.shape
    if pair.layout is None:
        return Hint("shape", f"Its shape is {pair.actual.values.shape}, where {shape} is expected")
    if found.unstable:
        return Hint("unstable", "It magnifies rounding far more than the expected layer does, as a cancellation would")
    expected, actual = pair.expected.values, pair.layout.arrange(pair.actual.values, shape)
    while expected.size > _MOST and expected.ndim > 2 and len(expected) > 1 and found.test in ("typical", "factor"):
        expected, actual = expected[: len(expected) // 2], actual[: len(actual) // 2]
    with np.errstate(all="ignore"):
        x, y, unmatched = finite_parts(expected, actual, masks=not pair.expected.is_output)
        if unmatched.any():
            first = tuple(map(int, np.argwhere(unmatched)[0]))
            values = (np.array(a, ndmin=1)[first] for a in (actual, expected))
            where = "{} where {} is expected".format(*values) + f", at {list(first)}"
            return Hint("nan", f"{unmatched.sum():,} of its elements are NaN or infinite in only one model: {where}")
        forms = _forms(x, y, actual, found, pair)
        if pair.expected.quantised or pair.actual.quantised:
            forms = _in_quantised(forms, y - x)
        return next(forms, None)


def _in_quantised(forms: Iterator[Hint], change: np.ndarray) -> Iterator[Hint]:
    """A wrong zero point adds a multiple of the inputs' sum to a row, and a wrong scale misses the bias."""
    for hint in forms:
        if hint.pattern not in ("rows", "function"):
            yield hint
    channels = 1 if change.ndim > 3 else -1  # an image has them first
    if change.ndim > 1 and _rms(change.mean(channels)) > _SHARE_OF_ROWS * _rms(change):
        yield Hint("rows", "Each row is off by a constant of its own: check the weights' zero points")


def _forms(x: np.ndarray, y: np.ndarray, actual: np.ndarray, found: Measurement, pair: Pair) -> Iterator[Hint]:
    change = y - x
    rounding = found.rounding * _rms(x)
    size = _rms(change)
    small_part = size / _PARTS
    by_rounding = _ROUNDINGS * rounding
    enough = max(small_part, min(by_rounding, size * _CLEARLY_LESS))
    axes = [axis for axis, length in enumerate(x.shape) if length > 1]

    if not y.any():
        yield Hint("zero", "It is all zeros")
    factor = float(np.vdot(x, y) / (np.vdot(x, x) or 1))
    if x.size > 1 and (_rms(y - factor * x) <= enough or found.test == "factor"):
        digits = int(np.clip(3 - np.log10(abs(factor - 1) or 1), 4, 16))
        yield Hint("factor", f"It is {factor:.{digits}g} times the expected values: check a scale, or a norm's epsilon")
    if found.test != "integers":
        yield from _narrower(x, y, actual, found)
    if x.size < _FEWEST:
        return
    wrong = abs(change) > max(_WRONG_ROUNDINGS * rounding, abs(change).max() / _NEGLIGIBLE)
    if _rms(change[~wrong]) <= max(by_rounding, small_part) and (places := _places(wrong, axes, pair)):
        yield places

    live = (x != 0) | (y != 0)  # padded positions are zeros in both
    count = int(live.sum())
    for axis in axes:
        others = tuple(k for k in range(x.ndim) if k != axis)
        if count >= _FEWEST_FOR_OFFSET * x.shape[axis] and _rms(_centred(change, live, others)) <= enough:
            yield Hint("offset", f"It is off by a constant for each index of axis {axis}: check a bias, or a mean")
    for axis in reversed(axes):
        others = tuple(k for k in range(x.ndim) if k != axis)
        if count >= _FEWEST_FOR_LINE * x.shape[axis] and _fits_a_line(x, y, live, others) <= enough:
            advice = "check a scale, or a batch norm's statistics and epsilon"
            yield Hint("scales", f"It has its own factor for each index of axis {axis}: {advice}")
    if x.ndim > 1 and x.shape[-1] >= _FEWEST_FOR_LINE and _fits_a_line(x, y, live, (x.ndim - 1,)) <= enough:
        yield Hint("rows", "Each row has its own factor: check a norm's epsilon, or its formula for the variance")

    if found.difference > _MISPLACED:
        for axis in axes:
            for other in axes:
                if axis < other and x.shape[axis] == x.shape[other] and _rms(y.swapaxes(axis, other) - x) <= enough:
                    yield Hint("transposed", f"It has the right values, with axes {axis} and {other} exchanged")
            for step, word in ((1, "later"), (-1, "earlier")) if x.shape[axis] >= _FEWEST_FOR_SHIFT else ():
                inner = np.moveaxis(y - np.roll(x, step, axis), axis, 0)[1:-1]
                if _rms(inner) <= enough:
                    yield Hint("shift", f"Its values come one place {word} along axis {axis}: check padding or offsets")
        if _rms(np.sort(x, None) - np.sort(y, None)) <= min(by_rounding, small_part):
            yield Hint("permutation", "It has the right values in another order: check a reshape or a transposition")
    if x.size >= _FEWEST_FOR_CURVE:
        order = np.argsort(x, None)[:: max(1, x.size // _MOST_FOR_CURVE)]
        order = order[len(order) * 3 // 4 :]  # GELU and its like take one value twice below zero
        along = change.ravel()[order]
        if found.test == "bias" or (_rms(along) > 2 * rounding and _rms(np.diff(along)) < _rms(along) / _ROUGHNESS):
            yield Hint("function", "The error is a smooth function of the value: check the activation and its form")


def _centred(x: np.ndarray, live: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The live elements less their mean over these axes, and zeros elsewhere."""
    means = x.sum(axes, keepdims=True) / np.maximum(live.sum(axes, keepdims=True), 1)
    return np.where(live, x - means, 0)


def _fits_a_line(x: np.ndarray, y: np.ndarray, live: np.ndarray, axes: tuple[int, ...]) -> float:
    """What is left of `y` by the best line in `x`, with another line for each index of the remaining axes."""
    x, y = _centred(x, live, axes), _centred(y, live, axes)
    slopes = (x * y).sum(axes, keepdims=True) / np.maximum((x * x).sum(axes, keepdims=True), TINY)
    return _rms(y - slopes * x)


def _narrower(x: np.ndarray, y: np.ndarray, actual: np.ndarray, found: Measurement) -> Iterator[Hint]:
    for name in ("bfloat16", "float16", "float32"):
        fits = unit(found.precision) < unit(name) and found.difference < _CAST_ROUNDINGS * unit(name)
        if fits and x.size >= _FEWEST_FOR_DTYPE and (y.astype(name) == y).all() and not (x.astype(name) == x).all():
            advice = f"If that is meant, pass precision={name!r}"
            yield Hint("precision", f"It is {actual.dtype}, but was rounded to {name} on the way. {advice}")


def _places(wrong: np.ndarray, axes: list[int], pair: Pair) -> Hint | None:
    """Whether the wrong elements keep to a few slices, or to the edges. A part of a layer has none."""
    count = int(wrong.sum())
    if not count:
        return None
    if positions := _positions(wrong, pair):
        return positions
    has_edges = not (pair.actual.source or pair.expected.source)
    if is_isolated(wrong):
        return Hint("elements", f"Only these elements differ: {', '.join(map(str, np.argwhere(wrong).tolist()))}")
    some = {}
    for axis in axes:
        hit = indices_hit(wrong, axis)
        if 2 * len(hit) <= wrong.shape[axis] and count > _WRONG_PER_SLICE * len(hit):
            some[axis] = hit
    for width in _EDGE_WIDTHS if has_edges else ():
        for spatial in _spatial(wrong.shape, width):
            inner = tuple(slice(width, -width) if k in spatial else slice(None) for k in range(wrong.ndim))
            if not wrong[inner].any() and count > _FEWEST:
                named = f"{'axes' if len(spatial) > 1 else 'axis'} {join_with_and(list(map(str, spatial)))}"
                return Hint("edges", f"Only its edges along {named} differ: check padding, and how it is counted")
    if some:
        where = [f"{_ranges(hit)} of axis {axis}" for axis, hit in some.items()]
        return Hint("slices", f"It differs only at {join_with_and(where)}")
    return None


def _positions(wrong: np.ndarray, pair: Pair) -> Hint | None:
    """Where runs of other shapes were lined up, the indices would be those of neither."""
    own, theirs = by_positions(pair.actual), by_positions(pair.expected)
    source = theirs or (own if pair.actual.values.shape == wrong.shape else None)
    if source is None:
        return None
    is_wrong = wrong.any(tuple(k for k in range(wrong.ndim) if k not in source.axes))
    if is_wrong.all():
        return None
    row = int(is_wrong.argmax())
    places = (place_of(side, row, is_wrong.shape[1]) for side in (theirs, own))
    first = "The first is expected's {}, and actual's {}".format(*places)
    return Hint("slices", f"It is wrong at only {is_wrong.sum():,} of {is_wrong.size:,} positions. {first}")


def _spatial(shape: tuple[int, ...], width: int) -> list[tuple[int, ...]]:
    """The axes that may be an image's or a sequence's, with channels first or last, if the edges are not most of it."""
    options = [tuple(range(2, len(shape))), tuple(range(1, len(shape) - 1))]
    return [axes for axes in options if axes and all(shape[k] >= 3 * width + 1 for k in axes)]


def _ranges(indices: np.ndarray) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = first_few((f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs), 4)
    return f"{'index' if len(indices) == 1 else 'indices'} {words}"
