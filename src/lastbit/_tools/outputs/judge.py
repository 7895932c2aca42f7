"""The verdict on one output: each element is held to its own allowance, and then all are together."""

from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..._frameworks.interception import holds_floats, widen
from ..checks.verdicts import MOST_LEFT_OUT, Verdict
from . import patterns
from .allowance import RUNS, Spread, as_real
from .comparison import Comparison, Fit
from .report import OutputResult
from .roundings import root_mean_square, unit_of

_Finding = tuple[Verdict, str | None, str]

_AS_THE_REFERENCE = (
    "The reference gives the same on these dtypes, but not in float64. "
    "Either both lose precision, or it depends on the dtype, through finfo or random numbers. "
    "If the loss is meant, pass precision="
)


class Judgement(NamedTuple):
    """An output's row of the report, and each element's allowance."""

    row: OutputResult
    allowance: np.ndarray


@np.errstate(all="ignore")
def judge(name: str, actual: np.ndarray, spread: Spread) -> Judgement:
    if row := _by_form(name, actual, spread):
        return Judgement(row, np.zeros(0))
    c = Comparison(actual, spread)
    return Judgement(_row(name, c), c.allowance)


def _by_form(name: str, actual: np.ndarray, spread: Spread) -> OutputResult | None:
    """The row of an output that has no elements to compare."""
    truth = spread.truth
    if actual.shape != truth.shape:
        detail = f"Its shape is {actual.shape}, and the reference's is {truth.shape}"
        return OutputResult(name, "fail" if spread.runs == RUNS else "inconclusive", "shape", detail)
    if (actual.dtype.kind == "c") != (truth.dtype.kind == "c"):
        detail = f"{'It' if actual.dtype.kind == 'c' else 'The reference'} is complex, and the other is real"
        return OutputResult(name, "fail", "shape", detail)
    return None if actual.size else OutputResult(name, "pass")


def _row(name: str, c: Comparison) -> OutputResult:
    size = c.given.size
    # Among elements that are infinitely far off, the largest error is the worst.
    worst = int(np.where(c.ratios == c.ratios.max(), np.abs(c.errors), -1).argmax())
    place = worst // (c.truth.size // size)
    left_out = {"are at near ties, where a rounding may change them": ~c.judged}
    left_out["are NaN in both"] = np.isnan(c.truth) & np.isnan(c.actual)
    row = OutputResult(
        name,
        *_verdict(c),
        index=tuple(map(int, np.unravel_index(place, c.given.shape))),
        actual=widen(c.given).item(place),
        expected=c.spread.truth.item(place),
        allowance=float(c.allowance[worst]),
        beyond=int(c.mask(c.beyond).sum()),
        size=size,
        notes=tuple(f"{c.mask(x).sum():,} of {size:,} elements {words}" for words, x in left_out.items() if x.any()),
    )
    live = c.judged & np.isfinite(c.truth) & (c.truth != 0)
    if not c.floating and not c.allowance[c.judged].any():
        return replace(row, resolution=0.0, element_resolution=0.0)
    if not live.any():
        return row
    relative = c.allowance[live] / np.abs(c.truth[live])
    limits = [fit.limit + 3 * fit.scatter for fit in c.fits if fit.form == "factor"]
    return replace(row, resolution=float(min([relative.min(), *limits])), element_resolution=float(np.median(relative)))


def _verdict(c: Comparison) -> _Finding:
    if c.spread.runs < RUNS // 2 and c.errors.any():
        return "inconclusive", None, "The reference raises, or changes shape, when its values move by a rounding"
    finding = _fault(c) if c.beyond.any() else _shared_error(c) if c.floating else None
    if finding:
        return _too_narrow(c) or finding
    if c.unconfirmed.any() or (c.vague.mean() > MOST_LEFT_OUT and c.errors.any()):
        return "inconclusive", None, "A rounding may change its elements in too many ways; choose inputs without ties"
    if c.floating and (words := _out_of_range(c)):
        return "inconclusive", None, f"It is {words} in both, so too little was compared; choose other inputs"
    return "pass", None, ""


def _too_narrow(c: Comparison) -> _Finding | None:
    """The likely cause of any fault in an output whose dtype has too few digits."""
    dtype = c.given.dtype
    if c.floating and not holds_floats(c.given):
        return "fail", "dtype", f"It is {dtype.name}, and the reference's is floating-point"
    if c.floating and unit_of(dtype) > unit_of(c.grid):
        detail = f"It is {dtype.name}, where the inputs call for {c.grid.name}"
        return "fail", "dtype", f"{detail}. If that is meant, pass precision={dtype.name!r}"
    return None


def _out_of_range(c: Comparison) -> str:
    """Words for an output that has too few numbers. Infinities may be meant, as in a mask, if any number remains."""
    if (undefined := np.isnan(c.truth).mean()) > MOST_LEFT_OUT:
        return "all NaN" if undefined == 1 else "nearly all NaN"
    in_range = np.abs(c.truth) <= float(ml_dtypes.finfo(c.grid).max)
    return "" if in_range.any() else f"beyond the range of {c.grid.name}"


def _fault(c: Comparison) -> _Finding:
    """Some elements are beyond their allowance."""
    if np.isinf(c.errors[c.beyond]).any():
        return "fail", "nan", patterns.not_finite(c.actual, c.truth, c.mask(np.isinf(c.errors)))
    if c.floating and _agrees_with_native(c):
        return "imprecise", None, _AS_THE_REFERENCE
    if c.floating and (np.abs(c.errors) <= c.gaps).all() and (finding := _truncation(c)):
        return finding
    if not c.actual.any():
        return "fail", "zeros", "It is all zeros"
    single = c.floating and c.spread.unit < 2.0**-40 and c.beyond.mean() > 0.5 and c.ratios.max() < 2.0**26
    for fit in c.fits:
        if abs(fit.value) > fit.limit and _explains(c, fit) and not (single and c.truth.size < 4):
            return "fail", *patterns.shared(fit.form, fit.value, fit.sigma)
    if single:
        return "imprecise", "noise", "It is only as accurate as float32. Look for a cast or a float32 constant"
    unbiased = c.floating and all(abs(fit.value) < 2 * fit.limit for fit in c.fits)
    if unbiased and _only_small_elements(c):
        return "imprecise", "noise", "Only small elements are off, by no more than a rounding of the others"
    pattern, detail = patterns.describe(c.mask(c.beyond), *map(c.shaped, (c.actual, c.truth, c.allowance)))
    if not c.floating or pattern not in (None, "isolated"):
        return "fail", pattern, detail
    noise, mild = c.noise()[0], unbiased and bool(c.ratios.max() < 2.5)
    slight = root_mean_square(c.errors) < root_mean_square(c.truth) / 4
    if noise > 1.5 and slight and np.mean(np.abs(c.errors) > c.scale) > 0.25:
        return _noisy(c, noise, mild)
    # Noise has many elements that are nearly as far off as the worst, where a fault in one stands alone.
    if mild and np.count_nonzero((c.ratios > 0.6) & ~c.beyond) >= 2 * c.beyond.sum() + 2:
        return "imprecise", "noise", "A few elements are a little further off than rounding explains"
    return "fail", pattern, detail


def _agrees_with_native(c: Comparison) -> bool:
    native, truth = c.spread.native, c.spread.truth
    if native is None or (native.shape, native.dtype) != (truth.shape, truth.dtype):
        return False
    return bool((np.abs(c.actual - as_real(native)) <= np.minimum(c.allowance, np.abs(c.errors) / 2))[c.beyond].all())


def _explains(c: Comparison, fit: Fit) -> bool:
    """Whether this shared error is nearly all that there is."""
    rest = c.errors - fit.value * fit.basis
    remaining = np.abs(rest) > c.allowance * (1 + abs(fit.value) * (fit.form != "bias"))
    before, after = (root_mean_square(x / c.scale) for x in (c.errors, rest))
    return bool(remaining.sum() <= c.beyond.sum() / 100 and after < before / 2)


def _only_small_elements(c: Comparison) -> bool:
    """Whether the errors look like roundings of larger terms that cancel, as in a convolution by FFT."""
    errors, truth = c.errors[c.beyond], c.shaped(c.truth)
    relative = errors / c.truth[c.beyond]
    if min(np.count_nonzero(relative > 0), np.count_nonzero(relative < 0)) < 2 or truth.size != c.truth.size:
        return False
    typical = np.full(truth.shape, 4 * root_mean_square(truth))
    if np.median(np.abs(relative)) > 2.0**-10:  # an element that has lost its digits must be small among its own
        for axis in np.flatnonzero(np.greater(truth.shape, 1)):
            typical = np.minimum(typical, root_mean_square(truth, int(axis)))
    return bool((np.abs(errors) < c.sigmas * c.spread.unit * typical.ravel()[c.beyond]).all())


def _noisy(c: Comparison, multiple: float, mild: bool) -> _Finding:
    """Errors everywhere. Unlike rounding's, those of another formula are alike for elements that are alike."""
    signs = np.sign(c.errors[c.sampled[0]])
    size = float(root_mean_square(c.errors) / root_mean_square(c.truth))
    if signs.size >= 64 and np.mean(signs[1:] * signs[:-1] > 0) > 0.75:
        return "fail", None, patterns.smooth(size)
    return "imprecise" if mild else "fail", "noise", patterns.noise(size, multiple)


def _shared_error(c: Comparison) -> _Finding | None:
    """No one element is too far off, but they may be together."""
    for fit in c.fits:
        if abs(fit.value) > fit.limit + 3 * fit.scatter:
            return "fail", *patterns.shared(fit.form, fit.value, fit.sigma)
    noise, limit = c.noise()
    if noise > limit:
        return _noisy(c, noise, mild=True)
    if c.grid.itemsize <= 2 and c.sampled[0].size >= 200:
        return next(filter(None, (_below_a_rounding(c, fit) for fit in c.fits if fit.form != "bias")), None)
    return None


def _below_a_rounding(c: Comparison, fit: Fit) -> _Finding | None:
    """A kernel that rounds just once, at its end, shows errors far smaller than that rounding."""
    by_one_number = abs(fit.value) < 3 * fit.sigma and (c.spread.scaled or fit.sigma > c.spread.unit / 5)
    if by_one_number or abs(fit.value) < unit_of(c.grid) / 16:
        return None
    if finding := _truncation(c):
        return finding
    places = c.sampled[0]
    actual, truth = c.actual[places], c.truth[places]
    missed, still = (
        np.abs(actual - c.rounded(truth + k * fit.basis[places])) / c.scale[places] for k in (0, fit.value)
    )
    if np.count_nonzero(missed) >= 30 and still.sum() < missed.sum() / 3:
        pattern, detail = patterns.shared(fit.form, fit.value, abs(fit.value) / 20)
        return "fail", pattern, f"{detail}. That is about a rounding or less, but it is the same in every element"
    return None


def _truncation(c: Comparison) -> _Finding | None:
    shrunk = (c.errors * np.sign(c.truth) < 0) & (np.abs(c.errors) <= c.gaps)
    others = np.count_nonzero(~shrunk & (c.errors != 0))
    if shrunk.mean() > 0.15 and others < shrunk.sum() / 50 and np.unique(c.truth[shrunk]).size >= 20:
        return "imprecise", "truncated", "It is rounded toward zero, and not to nearest, which biases it"
    return None
