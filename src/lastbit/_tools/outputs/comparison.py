"""One output's errors beside its allowances, and the statistics of all its elements together."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..._frameworks.interception import holds_floats, widen
from .allowance import Spread, as_real
from .precision import grid_for
from .roundings import root_mean_square, round_to, unit_of
from .ties import Candidates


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


def spacing(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The gap between the dtype's values at each of `x`. Wide dtypes' subnormals may have been flushed to zero."""
    limits = ml_dtypes.finfo(dtype)
    least = float(limits.smallest_normal if limits.nexp >= 8 else limits.smallest_subnormal)
    gaps = np.ldexp(float(limits.eps), np.frexp(x)[1] - 1)
    return np.maximum(np.where(np.isfinite(x) & (x != 0), gaps, 0.0), least)


class Comparison:
    """All arrays but `given` are flat and real. `gaps`, `scale` and the statistics are for floating-point results.

    Attributes:
        floating: Whether the reference's result is floating-point, whatever the kernel's is.
        grid: The dtype whose rounding the output is excused. It is wider than its own, if that is too narrow.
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
        self.actual, self.truth = as_real(widen(actual)), spread.flat
        self.errors = self._errors()
        self.sigmas = 4.5 + 0.6 * np.log10(self.truth.size)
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
        spread, sigma = self.spread, self.spread.sigma
        allowance, self.gaps = self.sigmas * sigma, spacing(self.truth, self.grid)
        if spread.jumps:  # larger moves make jumps more frequent, not larger, so `sigma` understates a sum of them
            allowance = np.maximum(1.7 * allowance, spread.reach + 2 * sigma)
        allowance[np.isinf(spread.reach)] = np.inf
        self.scale = np.hypot(allowance / self.sigmas, self.gaps / 3)
        # If nearly all elements are correctly rounded, the kernel has few roundings to excuse the rest.
        places = spread.sample
        narrow = self.grid.itemsize <= 2 and places.size >= 500 and not spread.jumps
        if narrow and np.mean(self.actual[places] == self.rounded(self.truth[places])) > 0.995:
            allowance *= 3 / self.sigmas
        return allowance + self.gaps * (1 - 2.0**-20)  # either neighbour of the true value will do

    def _integer_allowance(self) -> np.ndarray:
        reach = self.spread.reach  # with a margin, since two values that are packed in one integer may both jump
        is_any_value = self.spread.ranked or self.spread.truth.dtype == bool
        return np.where(reach > 0, np.inf if is_any_value else 1.25 * np.ceil(reach), 0.0)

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
    def sampled(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled places that can be judged, in order of their true values, and each run's moves there."""
        sample = self.spread.sample
        usable = self.judged[sample] & np.isfinite(self.errors[sample]) & np.isfinite(self.actual[sample])
        usable &= np.abs(self.truth[sample]) <= float(ml_dtypes.finfo(self.grid).max)
        return sample[usable], np.reshape(self.spread.moves, (self.spread.runs, sample.size))[:, usable]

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
            if truth.size >= 8 * truth.shape[axis]:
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
        sigma = float(root_mean_square((moves / scale) @ weights)) * (2 if self.spread.jumps else 1)
        final = float(root_mean_square(weights * self.gaps[places] / scale) * np.sqrt(places.size / 6))
        # A kernel may round constants that the reference doesn't have, and its functions may be slightly biased.
        unit = max(self.spread.unit, unit_of(self.grid))
        floor = (1.5 if unit > 2.0**-20 else 3) * unit * np.abs(weights * self.truth[places] / scale).sum()
        if form != "factor":
            floor = max(floor, (2 if form == "bias" else 0.5) * np.abs(weights).sum())
        value = float((self.errors[places] / scale) @ weights)
        rest = (self.errors[places] - value * basis[places]) / scale * weights
        rows = np.unique(places // self.given.shape[-1], return_inverse=True)[1] if self.given.ndim > 1 else places * 0
        scatter = float(np.hypot.reduce(np.bincount(rows, rest), initial=0.0))
        return Fit(form, basis, value, sigma, float(5 * np.hypot(sigma, final) + floor), scatter)

    def noise(self) -> tuple[float, float]:
        """The size of the errors as a multiple of what roundings give, and the most that is innocent."""
        places, moves = self.sampled
        if places.size < 16 or not self.spread.runs:
            return 0.0, np.inf
        scale = self.scale[places]
        runs = np.sqrt(np.square(moves / scale).mean(1))
        return float(root_mean_square(self.errors[places] / scale)), 2 + 5 * float(runs.std())
