"""One output's errors beside its allowances, and the statistics of all its elements together."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..._frameworks.interception import holds_floats, widen
from .allowance import Spread, as_real
from .precision import grid_for
from .roundings import SINGLE_UNIT, root_mean_square, round_to, unit_of
from .ties import Candidates

# An allowance is so many deviations, and more for each tenfold number of elements, as the worst strays further.
_SIGMAS = 4.5
_SIGMAS_PER_DECADE = 0.6

# Where results jump, the allowance is wider by this factor, and so many deviations past the furthest move.
_JUMP_WIDENING = 1.7
_JUMP_SIGMAS = 2

# If this share of so many elements is correctly rounded, the kernel has few roundings to excuse the rest.
_FEWEST_TO_TIGHTEN = 500
_CORRECTLY_ROUNDED = 0.995
_TIGHT_SIGMAS = 3

_GAPS_PER_DEVIATION = 3
"""A final rounding errs by about a third of the gap between values."""
_SHORT_OF_A_GAP = 1 - 2.0**-20
"""Either neighbour of the true value will do, but not the next one."""
_INTEGER_MARGIN = 1.25
"""Two values that are packed in one integer may both jump."""
_FEWEST_PER_CHANNEL = 8
"""The mean of fewer elements says little of a channel's bias."""

# How many deviations of a fit rounding explains: of its spread over the runs, and of its scatter over the rows.
_FIT_SIGMAS = 5
_SCATTER_SIGMAS = 3

# Roundings of a shared error that pass anyway, as a kernel may round constants, and its functions may be biased.
_NARROW_FLOOR = 1.5
_WIDE_FLOOR = 3

_OTHER_FLOORS = {"bias": 2, "before a bias": 0.5}
"""The same for the other forms, in typical errors of an element."""
_FEWEST_FOR_NOISE = 16
"""The size of fewer errors is too uncertain to judge."""
_NOISE_LIMIT = 2
"""Errors may be this many times what the runs show, before the runs' own variation is added."""


class Sample(NamedTuple):
    """The sampled places that can be judged, in order of their true values, and each run's moves there."""

    places: np.ndarray
    moves: np.ndarray


class Noise(NamedTuple):
    """The size of the errors as a multiple of what roundings give, and the most that is innocent."""

    multiple: float
    limit: float


class Fit(NamedTuple):
    """An error that all elements share: `value` times `basis`.

    Attributes:
        sigma, limit: The value's spread under roundings, and the most that they explain.
        scatter: Its standard error, as the rows disagree about it.
    """

    form: str
    basis: np.ndarray
    value: float
    sigma: float
    limit: float
    scatter: float

    @property
    def sure_limit(self) -> float:
        """The limit, when this error alone is to fail an output."""
        return self.limit + _SCATTER_SIGMAS * self.scatter


def spacing(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The gap between the dtype's values at each of `x`. Wide dtypes' subnormals may have been flushed to zero."""
    limits = ml_dtypes.finfo(dtype)
    is_wide = limits.nexp >= np.finfo(np.float32).nexp
    least = float(limits.smallest_normal if is_wide else limits.smallest_subnormal)
    gaps = np.ldexp(float(limits.eps), np.frexp(x)[1] - 1)
    return np.maximum(np.where(np.isfinite(x) & (x != 0), gaps, 0.0), least)


class Comparison:
    """All arrays but `given` are flat and real. `gaps`, `scale` and the statistics are for floating-point results.

    Attributes:
        floating: Whether the reference's result is floating-point, whatever the kernel's is.
        grid: The dtype whose rounding the output is excused. It is wider than its own, if that is too narrow.
        is_narrow: Whether that has 16 bits or fewer.
        errors: `actual - truth`, which is infinite where one is a number and the other is not.
        scale: The typical error that each element may have.
        sigmas: How many times that its allowance is. The more elements there are, the further the worst strays.
        judged, beyond, ratios: Which elements have a finite allowance; which are past it; and by what factor.
        vague: Which elements a rounding may change to nearly anything.
        unconfirmed: Which indices could be neither confirmed nor ruled out.
    """

    def __init__(self, actual: np.ndarray, spread: Spread) -> None:
        self.given = actual
        self.spread = spread
        self.floating = holds_floats(spread.truth)
        self.grid = grid_for(actual.dtype, spread.dtypes)
        self.is_narrow = self.grid.itemsize <= 2
        self.actual = as_real(widen(actual))
        self.truth = spread.flat
        self.errors = self._errors()
        self.sigmas = _SIGMAS + _SIGMAS_PER_DECADE * np.log10(self.truth.size)
        self.allowance = self._allowance() if self.floating else self._integer_allowance()
        self.vague = ~np.isfinite(self.allowance)
        self.unconfirmed = np.zeros(self.truth.size, bool)
        if spread.candidates and spread.ranked:
            self._judge_ties(spread.candidates)
        self.judged = np.isfinite(self.allowance)
        self.beyond = np.abs(self.errors) > self.allowance
        self.ratios = np.nan_to_num(np.abs(self.errors) / self.allowance, posinf=np.inf)

    def _errors(self) -> np.ndarray:
        """Beyond the dtype's range, infinity and its largest value are both right."""
        actual, truth = self.actual, self.truth
        same = (actual == truth) | (np.isnan(actual) & np.isnan(truth))
        errors = np.where(same, 0.0, actual - truth)
        if self.floating:
            top = float(ml_dtypes.finfo(self.grid).max)
            far = np.flatnonzero(((np.abs(truth) > top) | np.isinf(actual)) & ~same)
            errors[far] = np.clip(actual[far], -top, top) - np.clip(truth[far], -top, top)
            errors[far[np.isnan(actual[far]) & np.isnan(self.rounded(truth[far]))]] = 0.0  # some float8s have no inf
        elif not holds_floats(self.given):  # float64 can't tell large integers apart
            errors[same & (self.given != self.spread.truth).ravel()] = 1
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf, neginf=-np.inf)

    def _allowance(self) -> np.ndarray:
        spread = self.spread
        sigma = spread.sigma
        allowance = self.sigmas * sigma
        if spread.jumps:  # larger moves make jumps more frequent, not larger, so `sigma` understates a sum of them
            allowance = np.maximum(_JUMP_WIDENING * allowance, spread.reach + _JUMP_SIGMAS * sigma)
        allowance[np.isinf(spread.reach)] = np.inf
        self.gaps = spacing(self.truth, self.grid)
        self.scale = np.hypot(allowance / self.sigmas, self.gaps / _GAPS_PER_DEVIATION)
        if self._is_correctly_rounded():
            allowance *= _TIGHT_SIGMAS / self.sigmas
        return allowance + self.gaps * _SHORT_OF_A_GAP

    def _is_correctly_rounded(self) -> bool:
        places = self.spread.sample
        if not self.is_narrow or self.spread.jumps or places.size < _FEWEST_TO_TIGHTEN:
            return False
        return bool(np.mean(self.actual[places] == self.rounded(self.truth[places])) > _CORRECTLY_ROUNDED)

    def _integer_allowance(self) -> np.ndarray:
        reach = self.spread.reach
        is_any_value = self.spread.ranked or self.spread.truth.dtype == bool
        return np.where(reach > 0, np.inf if is_any_value else _INTEGER_MARGIN * np.ceil(reach), 0.0)

    def _judge_ties(self, candidates: Candidates) -> None:
        """An index that a rounding may change must still be one of those that it may become."""
        is_settled = (np.abs(self.errors) > self.allowance).any()
        findings = candidates.judge(self.actual, iter(()) if is_settled else self.spread.further_runs)
        self.allowance[findings.wrong] = 0.0
        self.vague = findings.vague
        self.unconfirmed = findings.unconfirmed

    def rounded(self, x: np.ndarray) -> np.ndarray:
        return round_to(x, self.grid)

    def shaped(self, x: np.ndarray) -> np.ndarray:
        """Of a complex element, the real part."""
        return x[:: x.size // self.given.size].reshape(self.given.shape)

    def mask(self, chosen: np.ndarray) -> np.ndarray:
        """The elements of which any part is chosen."""
        return np.reshape(chosen.reshape(self.given.size, -1).any(1), self.given.shape)

    @cached_property
    def sampled(self) -> Sample:
        sample = self.spread.sample
        usable = self.judged[sample] & np.isfinite(self.errors[sample]) & np.isfinite(self.actual[sample])
        usable &= np.abs(self.truth[sample]) <= float(ml_dtypes.finfo(self.grid).max)
        return Sample(sample[usable], np.reshape(self.spread.moves, (self.spread.runs, sample.size))[:, usable])

    @cached_property
    def fits(self) -> list[Fit]:
        """A "factor" first, if there is any; then a "bias", and a factor "before a bias" along some axis."""
        found = (self._fit(form, basis) for form, basis in self._bases()) if self.floating else ()
        return [fit for fit in found if fit]

    def _bases(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "factor", self.truth
        yield "bias", np.broadcast_to(1.0, self.truth.shape)
        truth = self.spread.truth
        for axis in {truth.ndim - 1, 1} if truth.ndim >= 2 and holds_floats(truth) else ():
            if truth.size >= _FEWEST_PER_CHANNEL * truth.shape[axis]:
                others = tuple(i for i in range(truth.ndim) if i != axis)
                centred = as_real(truth - truth.mean(others, keepdims=True))
                if root_mean_square(centred) > root_mean_square(self.truth) / 2 and np.isfinite(centred).all():
                    yield "before a bias", centred

    def _fit(self, form: str, basis: np.ndarray) -> Fit | None:
        """The multiple of `basis` that is nearest to the errors, by weighted least squares."""
        places, moves = self.sampled
        scale = self.scale[places]
        direction = basis[places] / scale
        top = np.abs(direction).max(initial=0.0)
        if not self.spread.runs or not 0 < top < np.inf:
            return None
        weights = direction / top / np.square(direction / top).sum() / top  # for errors in units of `scale`
        sigma = float(root_mean_square((moves / scale) @ weights))
        if self.spread.jumps:
            sigma *= _JUMP_SIGMAS
        # The output's own rounding, to either neighbour, has a variance of a sixth of the squared gap.
        final = float(root_mean_square(weights * self.gaps[places] / scale) * np.sqrt(places.size / 6))
        unit = max(self.spread.unit, unit_of(self.grid))
        roundings = _NARROW_FLOOR if unit > SINGLE_UNIT else _WIDE_FLOOR
        floor = roundings * unit * np.abs(weights * self.truth[places] / scale).sum()
        if form in _OTHER_FLOORS:
            floor = max(floor, _OTHER_FLOORS[form] * np.abs(weights).sum())
        value = float((self.errors[places] / scale) @ weights)
        rest = (self.errors[places] - value * basis[places]) / scale * weights
        rows = np.unique(places // self.given.shape[-1], return_inverse=True)[1] if self.given.ndim > 1 else places * 0
        scatter = float(np.hypot.reduce(np.bincount(rows, rest), initial=0.0))
        return Fit(form, basis, value, sigma, float(_FIT_SIGMAS * np.hypot(sigma, final) + floor), scatter)

    def noise(self) -> Noise:
        places, moves = self.sampled
        if places.size < _FEWEST_FOR_NOISE or not self.spread.runs:
            return Noise(0.0, np.inf)
        scale = self.scale[places]
        runs = np.sqrt(np.square(moves / scale).mean(1))
        multiple = float(root_mean_square(self.errors[places] / scale))
        return Noise(multiple, _NOISE_LIMIT + _FIT_SIGMAS * float(runs.std()))
