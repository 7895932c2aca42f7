"""Holds one output to the spread of the reference's: each element to its own allowance, and then all together."""

from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..._frameworks.interception import holds_floats, widen
from ..gradients.report import Verdict
from . import patterns
from .allowance import RUNS, Spread, as_real
from .report import OutputResult
from .roundings import root_mean_square, round_to, unit_of

_Finding = tuple[Verdict, str | None, str]


class _Fit(NamedTuple):
    """An error that all elements share.

    Attributes:
        sigma, limit: Its spread under roundings, and the most that they explain.
        scatter: Its standard error, as the rows disagree about it.
    """

    value: float
    sigma: float
    limit: float
    scatter: float


def judge(name: str, actual: np.ndarray, spread: Spread) -> tuple[OutputResult, np.ndarray]:
    """The verdict on an output, and each element's allowance."""
    truth = spread.truth
    if actual.shape != truth.shape:
        detail = f"Its shape is {actual.shape}, and the reference's is {truth.shape}"
        return OutputResult(name, "fail" if spread.runs == RUNS else "inconclusive", "shape", detail), np.zeros(0)
    if (actual.dtype.kind == "c") != (truth.dtype.kind == "c"):
        detail = f"{'It' if actual.dtype.kind == 'c' else 'The reference'} is complex, and the other is real"
        return OutputResult(name, "fail", "shape", detail), np.zeros(0)
    if not actual.size:
        return OutputResult(name, "pass"), np.zeros(0)
    with np.errstate(all="ignore"):
        comparison = _Comparison(actual, spread)
        return comparison.result(name), comparison.allowance


def spacing(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The gap between the dtype's values at each of `x`. Wide dtypes' subnormals may have been flushed to zero."""
    limits = ml_dtypes.finfo(dtype)
    least = float(limits.smallest_normal if limits.nexp >= 8 else limits.smallest_subnormal)
    gaps = np.ldexp(float(limits.eps), np.frexp(x)[1] - 1)
    return np.maximum(np.where(np.isfinite(x) & (x != 0), gaps, 0.0), least)


class _Comparison:
    """All arrays are flat and real.

    Attributes:
        errors: `actual - truth`, which is infinite where one is a number and the other is not.
        scale: The typical error that each element may have, which is a fixed part of its allowance.
    """

    def __init__(self, actual: np.ndarray, spread: Spread) -> None:
        self.given, self.spread, self.floating = actual, spread, holds_floats(actual)
        self.actual, self.truth = as_real(widen(actual)), spread.flat
        self.errors = self._errors(self.actual)
        # The more elements there are, the further the worst of them strays.
        self.sigmas = 4.5 + 0.6 * np.log10(self.truth.size)
        if self.floating:
            sigma, self.gaps = spread.sigma, spacing(self.truth, actual.dtype)
            allowance = self.sigmas * sigma
            if spread.jumps:
                allowance = np.maximum(allowance, spread.reach + 2 * sigma)
            allowance[np.isinf(spread.reach)] = np.inf
            self.scale = np.hypot(allowance / self.sigmas, self.gaps / 3)
            if not spread.jumps and self._rounds_once():
                allowance *= 3 / self.sigmas
            self.allowance = allowance + self.gaps * (1 - 2.0**-20)  # either neighbour of the true value will do
        else:
            if not holds_floats(spread.truth):  # float64 can't tell large integers apart
                self.errors[(self.errors == 0) & (actual != spread.truth).ravel()] = 1
            free = spread.ranked or actual.dtype == bool
            self.allowance = np.where(spread.reach > 0, np.inf if free else np.ceil(spread.reach), 0.0)
        self.judged = np.isfinite(self.allowance)
        self.beyond = np.abs(self.errors) > self.allowance
        self.ratios = np.nan_to_num(np.abs(self.errors) / self.allowance, posinf=np.inf)

    def _errors(self, values: np.ndarray) -> np.ndarray:
        """Beyond the dtype's range, infinity and its largest value are both right."""
        truth, same = self.truth, (values == self.truth) | (np.isnan(values) & np.isnan(self.truth))
        errors = np.where(same, 0.0, values - truth)
        if self.floating:
            top = float(ml_dtypes.finfo(self.given.dtype).max)
            far = np.flatnonzero(((np.abs(truth) > top) | np.isinf(values)) & ~same)
            errors[far] = np.clip(values[far], -top, top) - np.clip(truth[far], -top, top)
            errors[far[np.isnan(values[far]) & np.isnan(round_to(truth[far], self.given.dtype).real)]] = 0.0
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf, neginf=-np.inf)

    def _rounds_once(self) -> bool:
        """Whether nearly all elements are correctly rounded, so that the kernel has few roundings to excuse the rest."""
        places = self.spread.sample
        exact = self.actual[places] == round_to(self.truth[places], self.given.real.dtype)
        return places.size >= 500 and self.given.itemsize <= 2 and bool(exact.mean() > 0.995)

    def result(self, name: str) -> OutputResult:
        parts, shape = self.truth.size // self.given.size, self.given.shape
        # Among elements that are infinitely far off, the largest error is the worst.
        worst = int(np.where(self.ratios == self.ratios.max(), np.abs(self.errors), -1).argmax())
        index = tuple(map(int, np.unravel_index(worst // parts, shape)))
        factor = self._fit(self.truth) if self.floating else None
        verdict, pattern, detail = self._verdict(factor)
        notes, undecided = [], int(np.count_nonzero(~self.judged)) // parts
        if undecided:
            notes.append(f"{undecided:,} of {self.given.size:,} elements are left out, as a rounding may change them")
        if count := int(np.count_nonzero(np.isnan(self.truth) & np.isnan(self.actual))) // parts:
            notes.append(f"{count:,} of {self.given.size:,} elements are NaN in both")
        row = OutputResult(
            name,
            verdict,
            pattern,
            detail,
            index,
            widen(self.given).item(worst // parts),
            self.spread.truth[index].item(),
            float(self.allowance[worst]),
            int(self.beyond.reshape(-1, parts).any(1).sum()),
            self.given.size,
            notes=tuple(notes),
        )
        live = self.judged & np.isfinite(self.truth) & (self.truth != 0)
        if not self.floating and not self.allowance[self.judged].any():
            return replace(row, resolution=0.0, element_resolution=0.0)
        if not live.any():
            return row
        relative = self.allowance[live] / np.abs(self.truth[live])
        resolution = min(float(relative.min()), factor.limit if factor else np.inf)
        return replace(row, resolution=resolution, element_resolution=float(np.median(relative)))

    def _verdict(self, factor: _Fit | None) -> _Finding:
        if self.spread.runs < RUNS // 2 and self.errors.any():
            return "inconclusive", None, "The reference raises, or changes shape, when its values move by a rounding"
        if self.beyond.any():
            return self._fault(factor)
        if factor and (finding := self._shared_error(factor)):
            return finding
        known = self.judged & np.isfinite(self.truth)
        if np.count_nonzero(~self.judged) > 0.9 * self.truth.size and self.errors.any():
            return "inconclusive", None, "A rounding may change most of its elements; choose inputs without near ties"
        if np.isnan(self.truth).all():
            return "inconclusive", None, "It is all NaN in both, so nothing was compared; choose other inputs"
        size, error = (float(root_mean_square(x[known])) for x in (self.truth, self.errors))
        if self.floating and error > size / 10 and size > root_mean_square(self.scale[known]) / 64 > 1e-300:
            detail = f"It is off by {error / size:.0%} of its norm, but rounding in this formula could explain that"
            return "inconclusive", None, f"{detail}; check it in a wider dtype, or at other inputs"
        return "pass", None, ""

    def _fault(self, factor: _Fit | None) -> _Finding:
        """Some elements are beyond their allowance."""
        beyond, native, shape = self.beyond, self.spread.native, self.given.shape
        if np.isinf(self.errors).any():
            return "fail", "nan", patterns.not_finite(self.actual, self.truth, self._mask(np.isinf(self.errors)))
        if self.floating and native is not None and native.shape == shape and native.dtype == self.spread.truth.dtype:
            apart = np.abs(self.actual - as_real(native))[beyond]
            if (apart <= np.minimum(self.allowance, np.abs(self.errors) / 2)[beyond]).all():
                return (
                    "imprecise",
                    None,
                    "The reference gives the same on these dtypes, but not in float64. "
                    "Either both lose precision, or it depends on the dtype, through finfo or random numbers",
                )
        if factor and (np.abs(self.errors) <= self.gaps).all() and (finding := self._truncation()):
            return finding
        if not self.actual.any():
            return "fail", "zeros", "It is all zeros"
        single = self.floating and self.spread.unit < 2.0**-40 and beyond.mean() > 0.5 and self.ratios.max() < 2.0**26
        bias, growth = (self._fit(np.ones(self.truth.size)), 1 + abs(factor.value)) if factor else (None, 1.0)
        for fit, basis, describe in ((factor, self.truth, patterns.factor), (bias, np.ones(1), patterns.bias)):
            if fit and abs(fit.value) > fit.limit and not (single and beyond.size < 4):
                remaining = np.abs(self.errors - fit.value * basis) > self.allowance * growth
                if remaining.sum() <= beyond.sum() / 100 and self._explains(fit.value * basis):
                    return "fail", *describe(fit.value, fit.sigma)
        if single:
            return "imprecise", "noise", "It is only as accurate as float32. Look for a cast or a float32 constant"
        arrays = (self.actual, self.truth, self.allowance)
        pattern, detail = patterns.describe(self._mask(beyond), *(self._shaped(x) for x in arrays))
        if not self.floating or pattern not in (None, "isolated"):
            return "fail", pattern, detail
        noise, unbiased = self._noise()[0], not factor or abs(factor.value) < 2 * factor.limit
        slight = root_mean_square(self.errors) < root_mean_square(self.truth) / 4
        if noise > 1.5 and slight and np.mean(np.abs(self.errors) > self.scale) > 0.25:
            return self._noisy(noise, mild=unbiased and bool(self.ratios.max() < 2.5))
        if unbiased and self._only_small_elements():
            detail = "Only small elements are off, and by less than a rounding of the others: terms cancel in fn"
            return "imprecise", "noise", detail
        return "fail", pattern, detail

    def _noisy(self, multiple: float, mild: bool) -> _Finding:
        """Errors everywhere. Unlike rounding's, those of another formula are alike for elements that are alike."""
        places = self._sampled()[0]  # in order of their true values
        errors = self.errors[places] / self.scale[places]
        size = float(root_mean_square(self.errors) / root_mean_square(self.truth))
        if places.size >= 64 and np.mean(errors[1:] * errors[:-1] > 0) > 0.75:
            return "fail", None, patterns.smooth(size)
        return "imprecise" if mild else "fail", "noise", patterns.noise(size, multiple)

    def _shaped(self, x: np.ndarray) -> np.ndarray:
        """Of a complex element, the real part."""
        return x[:: x.size // self.given.size].reshape(self.given.shape)

    def _mask(self, chosen: np.ndarray) -> np.ndarray:
        return np.reshape(chosen.reshape(self.given.size, -1).any(1), self.given.shape)

    def _explains(self, shared: Any) -> bool:
        """Whether this error accounts for most of what there is."""
        before, after = (root_mean_square(x / self.scale) for x in (self.errors, self.errors - shared))
        return bool(after < before / 2)

    def _only_small_elements(self) -> bool:
        """Whether the errors are of both signs, and would be roundings of a typical element of their row and column."""
        errors, truth = self.errors[self.beyond], self._shaped(self.truth)
        if min(np.count_nonzero(errors > 0), np.count_nonzero(errors < 0)) < 2 or truth.size != self.truth.size:
            return False
        typical = np.full(truth.shape, np.inf)
        for axis in np.flatnonzero(np.greater(truth.shape, 1)):
            typical = np.minimum(typical, root_mean_square(truth, int(axis)))
        return bool((np.abs(errors) < self.sigmas * self.spread.unit * typical.ravel()[self.beyond]).all())

    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled places that can be judged, and each run's moves there."""
        sample = self.spread.sample
        usable = self.judged[sample] & np.isfinite(self.errors[sample]) & np.isfinite(self.actual[sample])
        usable &= np.abs(self.truth[sample]) <= float(ml_dtypes.finfo(self.given.dtype).max)
        return sample[usable], np.reshape(self.spread.moves, (self.spread.runs, sample.size))[:, usable]

    def _fit(self, basis: np.ndarray) -> _Fit | None:
        """The multiple of `basis` that is nearest to the errors, by weighted least squares."""
        places, moves = self._sampled()
        scale = self.scale[places]
        direction = basis[places] / scale
        top = np.abs(direction).max(initial=0.0)
        if not self.spread.runs or not 0 < top < np.inf:
            return None
        weights = direction / top / np.square(direction / top).sum() / top  # for errors in units of `scale`
        sigma = float(root_mean_square((moves / scale) @ weights)) * (2 if self.spread.jumps else 1)
        final = float(root_mean_square(weights * self.gaps[places] / scale) * np.sqrt(places.size / 6))
        # A kernel may round constants that the reference doesn't have, and its functions may be slightly biased.
        unit = max(self.spread.unit, unit_of(self.given.dtype))
        floor = (1.5 if unit > 2.0**-20 else 6) * unit if basis is self.truth else 2 * np.abs(weights).sum()
        limit = 5 * float(np.hypot(sigma, final)) + floor
        value = float((self.errors[places] / scale) @ weights)
        rest = (self.errors[places] - value * basis[places]) / scale * weights
        rows = np.unique(places // self.given.shape[-1], return_inverse=True)[1] if self.given.ndim > 1 else places * 0
        return _Fit(value, sigma, float(limit), float(np.hypot.reduce(np.bincount(rows, rest), initial=0.0)))

    def _noise(self) -> tuple[float, float]:
        """The size of the errors as a multiple of what roundings give, and the most that is innocent."""
        places, moves = self._sampled()
        if places.size < 16 or not self.spread.runs:
            return 0.0, np.inf
        scale = self.scale[places]
        runs = np.sqrt(np.square(moves / scale).mean(1))
        return float(root_mean_square(self.errors[places] / scale)), 2 + 5 * float(runs.std())

    def _shared_error(self, factor: _Fit) -> _Finding | None:
        """No one element is too far off, but they may be together."""
        if abs(factor.value) > factor.limit + 3 * factor.scatter:
            return "fail", *patterns.factor(factor.value, factor.sigma)
        if (bias := self._fit(np.ones(self.truth.size))) and abs(bias.value) > bias.limit + 3 * bias.scatter:
            return "fail", *patterns.bias(bias.value, bias.sigma)
        noise, limit = self._noise()
        if noise > limit:
            return self._noisy(noise, mild=True)
        return self._below_a_rounding(factor) if self.given.dtype.itemsize <= 2 else None

    def _below_a_rounding(self, factor: _Fit) -> _Finding | None:
        """A kernel that rounds just once, at its end, shows errors far smaller than that rounding."""
        places, dtype, unit = self._sampled()[0], self.given.dtype, unit_of(self.given.dtype)
        actual, truth = self.actual[places], self.truth[places]
        by_a_constant = abs(factor.value) < 2.5 * factor.sigma and factor.sigma > self.spread.unit / 5
        if places.size < 200 or by_a_constant or abs(factor.value) < unit / 16:
            return None
        missed = np.count_nonzero(actual != round_to(truth, dtype))
        if missed >= 30 and np.count_nonzero(actual != round_to(truth * (1 + factor.value), dtype)) < missed / 4:
            pattern, detail = patterns.factor(factor.value, abs(factor.value) / 20)
            return "fail", pattern, f"{detail}. That is less than a rounding, but it is the same in every element"
        return self._truncation()

    def _truncation(self) -> _Finding | None:
        errors = self.errors
        shrunk = (errors * np.sign(self.truth) < 0) & (np.abs(errors) <= self.gaps)
        if np.unique(self.truth[shrunk]).size >= 20 and shrunk.mean() > 0.15 and np.mean(~shrunk & (errors != 0)) < shrunk.mean() / 50:
            return "imprecise", "truncated", "It is rounded toward zero, and not to nearest, which biases it"
        return None
