"""The form of a difference: a factor, an offset, a permutation, a shift, or only some places."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..wording import first_few, join_with_and
from .layer import unit
from .measure import Measurement
from .pairing import Pair
from .sums import finite_parts

_MOST = 1 << 21  # elements to look at
REARRANGED = ("factor", "offset", "scales", "permutation", "transposed")
"""Forms that a later layer can undo, so that a right port may have them."""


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
        return next(_forms(x, y, actual, found), None)


def _forms(x: np.ndarray, y: np.ndarray, actual: np.ndarray, found: Measurement) -> Iterator[Hint]:
    change, rounding = y - x, found.rounding * _rms(x)
    size = _rms(change)
    # A form fits if it leaves a small part of the difference, or what rounding explains and clearly less than before.
    enough = max(size / 20, min(1.5 * rounding, size * 0.7))
    axes = [axis for axis, length in enumerate(x.shape) if length > 1]

    if not y.any():
        yield Hint("zero", "It is all zeros")
    factor = float(np.vdot(x, y) / (np.vdot(x, x) or 1))
    if x.size > 1 and (_rms(y - factor * x) <= enough or found.test == "factor"):
        digits = int(np.clip(3 - np.log10(abs(factor - 1) or 1), 4, 16))
        yield Hint("factor", f"It is {factor:.{digits}g} times the expected values: check a scale, or a norm's epsilon")
    if found.test != "integers":
        yield from _narrower(x, y, actual, found)
    if x.size < 8:
        return
    wrong = abs(change) > max(8 * rounding, abs(change).max() / 1000)
    if _rms(change[~wrong]) <= max(1.5 * rounding, size / 20) and (places := _places(wrong, axes)):
        yield places

    for axis in axes:
        others = tuple(k for k in range(x.ndim) if k != axis)
        if x.size >= 3 * x.shape[axis] and _rms(change - change.mean(others, keepdims=True)) <= enough:
            yield Hint("offset", f"It is off by a constant for each index of axis {axis}: check a bias, or a mean")
    for axis in reversed(axes):
        others = tuple(k for k in range(x.ndim) if k != axis)
        if x.size >= 6 * x.shape[axis] and _fits_a_line(x, y, others) <= enough:
            advice = "check a scale, or a batch norm's statistics and epsilon"
            yield Hint("scales", f"It has its own factor for each index of axis {axis}: {advice}")
    if x.ndim > 1 and x.shape[-1] >= 6 and _fits_a_line(x, y, (x.ndim - 1,)) <= enough:
        yield Hint("rows", "Each row has its own factor: check a norm's epsilon, or its formula for the variance")

    if found.difference > 0.05:
        for axis in axes:
            for other in axes:
                if axis < other and x.shape[axis] == x.shape[other] and _rms(y.swapaxes(axis, other) - x) <= enough:
                    yield Hint("transposed", f"It has the right values, with axes {axis} and {other} exchanged")
            for step, word in ((1, "later"), (-1, "earlier")) if x.shape[axis] > 3 else ():
                inner = np.moveaxis(y - np.roll(x, step, axis), axis, 0)[1:-1]
                if _rms(inner) <= enough:
                    yield Hint("shift", f"Its values come one place {word} along axis {axis}: check padding or offsets")
        if _rms(np.sort(x, None) - np.sort(y, None)) <= min(1.5 * rounding, size / 20):
            yield Hint("permutation", "It has the right values in another order: check a reshape or a transposition")
    if x.size >= 256:
        order = np.argsort(x, None)[:: max(1, x.size // 65536)]
        order = order[len(order) * 3 // 4 :]  # GELU and its like take one value twice below zero
        along = change.ravel()[order]
        if found.test == "bias" or (_rms(along) > 2 * rounding and _rms(np.diff(along)) < _rms(along) / 3):
            yield Hint("function", "The error is a smooth function of the value: check the activation and its form")


def _fits_a_line(x: np.ndarray, y: np.ndarray, axes: tuple[int, ...]) -> float:
    """What is left of `y` by the best line in `x`, with another line for each index of the remaining axes."""
    x, y = x - x.mean(axes, keepdims=True), y - y.mean(axes, keepdims=True)
    slopes = (x * y).sum(axes, keepdims=True) / np.maximum((x * x).sum(axes, keepdims=True), 1e-300)
    return _rms(y - slopes * x)


def _narrower(x: np.ndarray, y: np.ndarray, actual: np.ndarray, found: Measurement) -> Iterator[Hint]:
    for name in ("bfloat16", "float16", "float32"):
        fits = unit(found.precision) < unit(name) and found.difference < 20 * unit(name) and x.size >= 4
        if fits and (y.astype(name) == y).all() and not (x.astype(name) == x).all():
            advice = f"If that is meant, pass precision={name!r}"
            yield Hint("precision", f"It is {actual.dtype}, but was rounded to {name} on the way. {advice}")


def _places(wrong: np.ndarray, axes: list[int]) -> Hint | None:
    """Whether the wrong elements keep to a few slices, or to the edges."""
    count = int(wrong.sum())
    if not count:
        return None
    if count <= 3 and wrong.size > 8 * count:
        return Hint("elements", f"Only these elements differ: {', '.join(map(str, np.argwhere(wrong).tolist()))}")
    some = {}
    for axis in axes:
        hit = np.flatnonzero(wrong.any(tuple(k for k in range(wrong.ndim) if k != axis)))
        # By chance, a few wrong elements would miss some slices too.
        if 2 * len(hit) <= wrong.shape[axis] and count > 12 * len(hit):
            some[axis] = hit
    for width in (1, 2, 3):
        for spatial in _spatial(wrong.shape, width):
            inner = tuple(slice(width, -width) if k in spatial else slice(None) for k in range(wrong.ndim))
            if not wrong[inner].any() and count > 8:
                named = f"{'axes' if len(spatial) > 1 else 'axis'} {join_with_and(list(map(str, spatial)))}"
                return Hint("edges", f"Only its edges along {named} differ: check padding, and how it is counted")
    if some:
        where = [f"{_ranges(hit)} of axis {axis}" for axis, hit in some.items()]
        return Hint("slices", f"It differs only at {join_with_and(where)}")
    return None


def _spatial(shape: tuple[int, ...], width: int) -> list[tuple[int, ...]]:
    """The axes that may be an image's or a sequence's, with channels first or last, if the edges are not most of it."""
    options = [tuple(range(2, len(shape))), tuple(range(1, len(shape) - 1))]
    return [axes for axes in options if axes and all(shape[k] >= 3 * width + 1 for k in axes)]


def _ranges(indices: np.ndarray) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = first_few((f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs), 4)
    return f"{'index' if len(indices) == 1 else 'indices'} {words}"
