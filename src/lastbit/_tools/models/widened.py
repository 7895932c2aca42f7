"""Finds two faults that are smaller than a 16-bit rounding: a norm's epsilon, and the form of GELU.

The port runs once in float32, on the expected model's unrounded values. Only its weights are still rounded, and what
that can do to a norm or an activation has a known form: a factor and an offset for each channel. These faults have
other forms. Where a port does not widen, its error is rough, and nothing is found.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from math import erf, inf, pi, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from ..._frameworks.layers import Site, Watcher
from .calling import Caller
from .hints import Hint
from .layer import is_16_bit, is_float, unit
from .layouts import sample_places
from .pairing import Pair
from .recording import Run
from .resemblance import family
from .standins import StandIns

_FLOOR = 4e-6  # float32's own rounding stays below this part of a layer
_LOOK_BACK = 3  # layers, among which an activation's input is sought
_CLEARLY = 4  # times nearer to one form of GELU than to the other

_MOST_ROWS = 64  # of a norm, to look at
_FEWEST = 8  # rows and channels, which chance does not fit
_ALL_BUT = 0.001  # a fit that leaves this share of the squared error is exact
_MOST_DEVIATIONS = 10  # median ones, by which a channel's factor may be off and still count
_EXPLAINED = 0.7  # a form fits if it holds this share of the squared error

# In roundings: how far rounded weights scatter the channels' factors, at least and at most. Weights that scatter less
# are all alike, or are not rounded, and may then share an error as large as a few roundings.
_LEAST_SCATTER, _MOST_SCATTER, _SHARED = 0.2, 0.7, 2
_LOST_EPSILON = 0.5  # roundings, by which a norm grows if its epsilon is too small to change a 16-bit variance
_SIGMAS, _SIGMAS_IF_EXACT = 5, 3

_ROWS = "Run in float32, each of its rows has its own factor: check the norm's epsilon, or its formula for the variance"


class Finding(NamedTuple):
    """The size of a fault in the widened run, and the size that rounding explains there."""

    size: float
    limit: float
    hint: Hint


class _Factors(NamedTuple):
    """A norm's factors, less 1: their mean and their scatter, over its channels or its rows."""

    mean: float
    scatter: float
    number: int


class _Fit(NamedTuple):
    """`left` is the share of the squared error that the channels' lines leave."""

    left: float
    channels: _Factors
    rows: _Factors | None


def findings(call: Caller, pairs: Iterable[Pair]) -> dict[str, Finding]:
    """By the expected layers' labels. `pairs` are those that an isolated run replaces."""
    pairs = list(pairs)
    if not any(is_16_bit(pair.actual.precision) and not is_16_bit(pair.expected.precision) for pair in pairs):
        return {}
    probe = _Probe(call.watchers, pairs)
    try:
        call(probe, lambda _: None)
    except MemoryError:
        raise
    except Exception:  # not every model takes float32. It has been judged in its own dtype.
        return {}
    return probe.found | dict(probe.scaled_norms())


class _Probe(Run):
    """Looks at each layer as it comes, and keeps no activations."""

    widens = True

    def __init__(self, watchers: list[Watcher], pairs: list[Pair]) -> None:
        super().__init__(watchers, "float32", StandIns(pairs))
        self._pairs = {pair.actual.label: pair for pair in pairs if not is_16_bit(pair.expected.precision)}
        self._recent: deque[tuple[tuple[int, ...], np.ndarray]] = deque(maxlen=_LOOK_BACK)
        self._norms: list[tuple[Pair, _Factors]] = []
        self._exact: list[bool] = []
        self.found: dict[str, Finding] = {}

    def take(self, site: Site, x: Any, values: np.ndarray) -> Any:
        label = site.name + site.part
        if label not in self._stand_ins:
            return x
        own = values.astype(np.float32) if is_float(values.dtype) and values.itemsize == 2 else values
        if (new := self._stand_in(label, own)) is None:
            return x
        if (pair := self._pairs.get(label)) and is_float(own.dtype):
            with np.errstate(all="ignore"):
                self._examine(pair, own, new, has_exact_input=not self._lineage(x))
        return self._like(x, new)

    def _lineage(self, x: Any, add: int = 0) -> int | None:
        """A stand-in owes nothing to the rounded weights that its layer used."""
        return super()._lineage(x)

    def _examine(self, pair: Pair, own: np.ndarray, wanted: np.ndarray, has_exact_input: bool) -> None:
        got, right = (x.flat[sample_places(x.size)].astype(np.float64) for x in (own, wanted))
        kinds = {family(pair.actual.kind), family(pair.expected.kind)}
        agrees = _rms(got - right) <= _FLOOR * _rms(right)
        if "product" in kinds:
            self._exact.append(agrees)
        for shape, x in () if agrees else self._recent:
            if shape == own.shape and (found := _other_gelu(x, got, right)):
                self.found[pair.expected.label] = found
        self._recent.append((own.shape, right))
        has_rows = "Batch" not in pair.actual.kind + pair.expected.kind
        # A rounded weight in a row's largest channel would scale the row, just as another epsilon does.
        if "norm" in kinds and not agrees and own.ndim > 1 and (has_exact_input or not has_rows):
            channels, rows = _factors_of(own, wanted, has_rows)
            if rows and rows.scatter > _FLOOR and not _are_rounded_statistics(rows, pair):
                self.found[pair.expected.label] = Finding(rows.scatter, _FLOOR, Hint("rows", _ROWS))
            elif channels:
                self._norms.append((pair, channels))

    def scaled_norms(self) -> Iterator[tuple[str, Finding]]:
        """The norms whose channels' factors lean one way. If the products agree in float32, no weight is rounded."""
        exact = 2 * sum(self._exact) > len(self._exact)
        for pair, (mean, scatter, count) in self._norms:
            rounding = unit(pair.actual.precision)
            if exact:
                limit = scatter * max(_SIGMAS_IF_EXACT / sqrt(count), 1 / 2)
            else:
                shared = _SHARED if scatter < _LEAST_SCATTER * rounding else _LOST_EPSILON * (mean > 0)
                limit = shared * rounding + _SIGMAS * min(scatter, _MOST_SCATTER * rounding) / sqrt(count)
            if abs(mean) > (limit := limit + _FLOOR):
                text = f"Run in float32, it is {1 + mean:.6g} times the expected values: check the norm's epsilon"
                yield pair.expected.label, Finding(abs(mean), limit, Hint("factor", text))


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x * x)))


def _other_gelu(x: np.ndarray, got: np.ndarray, right: np.ndarray) -> Finding | None:
    """Whether the expected layer is one form of GELU of `x`, and the actual layer is the other."""
    by_tanh = x / 2 * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))
    if not _rms(right - by_tanh) < 1e-3 * _rms(x):  # the two forms are nearer than this
        return None
    forms = {"exact": x / 2 * (1 + np.array([erf(value / sqrt(2)) for value in x])), "tanh": by_tanh}
    gap = _rms(forms["exact"] - by_tanh)
    for has, wants in (("exact", "tanh"), ("tanh", "exact")):
        if _CLEARLY * max(_rms(got - forms[has]), _rms(right - forms[wants])) < gap:
            text = f"Run in float32, it is GELU's {has} form, where the {wants} form is expected: check the activation"
            return Finding(_rms(got - right) / _rms(right), _FLOOR, Hint("function", text))
    return None


def _factors_of(own: np.ndarray, wanted: np.ndarray, has_rows: bool) -> tuple[_Factors | None, _Factors | None]:
    """The channels' factors, if they hold most of the error, and the rows', if they hold most of what is left."""
    fits = [_fit(own, wanted, axis) for axis in reversed(range(1, own.ndim)) if own.shape[axis] > 1]
    best = min(fits, key=lambda fit: fit.left, default=None)
    channels = best.channels if best and best.left < 1 - _EXPLAINED and best.channels.number >= _FEWEST else None
    if not (best and has_rows):
        return channels, None
    # Weights along another axis look like rows' factors. But so do the positions of a single sequence.
    is_of_weights = best is not fits[0] and best.left < _ALL_BUT and (own.ndim > 3 or len(own) > 1)
    return channels, None if is_of_weights else fits[0].rows


def _fit(own: np.ndarray, wanted: np.ndarray, axis: int) -> _Fit:
    """A line for each index of `axis`, through a sample of the rows, and then a factor for each row."""
    own, wanted = (np.moveaxis(x, axis, -1) for x in (own, wanted))
    rows = np.unravel_index(sample_places(prod(own.shape[:-1]))[:_MOST_ROWS], own.shape[:-1])
    got, y = (x[rows].astype(np.float64) for x in (own, wanted))
    sizes = np.sqrt((y * y).mean(0))
    live = y.std(0) > _FLOOR * sizes
    if len(y) < _FEWEST or not live.any():
        return _Fit(inf, _Factors(0, 0, 0), None)
    error, y = ((got - y) / sizes)[:, live], (y / sizes)[:, live]  # no outlier channel outweighs the others
    centred = y - y.mean(0)
    slopes = (error * centred).sum(0) / (centred * centred).sum(0)
    rest = error - error.mean(0) - slopes * centred
    powers = np.maximum((y * y).sum(1), _FLOOR)
    by_row, left = (rest * y).sum(1) / powers, (rest * rest).sum()
    usual = _without_outliers(slopes)
    mean = float(usual.mean())
    has_rows = len(slopes) >= 2 * _FEWEST and by_row**2 @ powers > _EXPLAINED * left
    return _Fit(
        float(left / (error * error).sum()),
        _Factors(mean, float(usual.std()), len(usual)),
        _Factors(mean, float(by_row.std()), len(by_row)) if has_rows else None,
    )


def _without_outliers(slopes: np.ndarray) -> np.ndarray:
    """A trained norm may have a few weights that are too small for float16, whose channels lose all their digits."""
    deviations = abs(slopes - np.median(slopes))
    return slopes[deviations <= _MOST_DEVIATIONS * np.median(deviations)]


def _are_rounded_statistics(rows: _Factors, pair: Pair) -> bool:
    """A port may cast each row's scale to 16 bits by name. Those errors scatter by about a rounding, around zero."""
    return rows.scatter > _LEAST_SCATTER * unit(pair.actual.precision) and abs(rows.mean) < rows.scatter
