"""Tells what is wrong with an output, and whether that is a fault or only a loss of precision.

The thresholds were tuned on the corpus in the tests.
"""

from typing import NamedTuple

import numpy as np

from ..checks.verdicts import Verdict
from . import patterns
from .allowance import as_real
from .comparison import Comparison, Fit
from .roundings import FINER_THAN_SINGLE, root_mean_square, unit_of

_AS_THE_REFERENCE = (
    "The reference gives the same on these dtypes, but not in float64. "
    "Either both lose precision, or it depends on the dtype, through finfo or random numbers. "
    "If the loss is meant, pass precision="
)

_SINGLE_RATIO = 2.0**26
"""How many of float64's allowances one of float32's is."""
_FEWEST_FOR_A_FACTOR = 4
"""The float32 roundings of fewer elements may look like a factor."""
_UNBIASED = 2
"""Errors have no bias to speak of while each fit is within this many of its limits."""
_MILD = 2.5
"""Errors of up to this many allowances may be a sloppy kernel's roundings."""

# Noise is `_NOISY` times rounding's, shows in over `_NOISY_SHARE` of the elements, and is `_SLIGHT` beside the norm.
_NOISY = 1.5
_NOISY_SHARE = 0.25
_SLIGHT = 0.25

_NEARLY_BEYOND = 0.6
"""The part of its allowance from which an element belongs to the tail of the errors."""
_SMALL_ELEMENT = 4
"""An element that has kept its digits counts as small up to this many times the typical size."""
_LOST_DIGITS = 2.0**-10
"""The relative error from which an element has lost its digits."""

# Among so many errors, in order of the true value, chance does not give this share of neighbours one sign.
_FEWEST_FOR_A_TREND = 64
_SAME_SIGN_SHARE = 0.75

# A factor below a rounding is reported among so many elements, down to this part of a rounding, if it tips so many.
_FEWEST_FOR_A_FAINT_FACTOR = 200
_FAINTEST = 1 / 16
_FEWEST_MISSED = 30

# A factor within so many deviations may be one rounded number's, if those are over this part of a rounding.
_ONE_ROUNDED_FACTOR = 3
_WIDE_SPREAD = 0.2

# Truncation shrinks this share of the elements, with few other errors, and at so many distinct values.
_TRUNCATED_SHARE = 0.15
_TRUNCATED_PER_OTHER = 50
_FEWEST_TRUNCATED = 20


class Finding(NamedTuple):
    verdict: Verdict
    pattern: str | None
    detail: str


def element_fault(c: Comparison) -> Finding | None:
    """What to make of the elements that are beyond their allowance, if any are."""
    if not c.beyond.any():
        return None
    if np.isinf(c.errors[c.beyond]).any():
        return Finding("fail", "nan", patterns.not_finite(c.actual, c.truth, c.mask(np.isinf(c.errors))))
    if c.floating and _agrees_with_native(c):
        return Finding("imprecise", None, _AS_THE_REFERENCE)
    if c.floating and (np.abs(c.errors) <= c.gaps).all() and (finding := _truncation(c)):
        return finding
    if not c.actual.any():
        return Finding("fail", "zeros", "It is all zeros")

    is_single = _is_as_accurate_as_float32(c)
    fit = next((fit for fit in c.fits if abs(fit.value) > fit.limit and _explains(c, fit)), None)
    if fit and not (is_single and c.truth.size < _FEWEST_FOR_A_FACTOR):
        return Finding("fail", *patterns.shared(fit.form, fit.value, fit.sigma))
    if is_single:
        return Finding("imprecise", "noise", "It is only as accurate as float32. Look for a cast or a float32 constant")

    is_unbiased = c.floating and all(abs(fit.value) < _UNBIASED * fit.limit for fit in c.fits)
    if is_unbiased and _only_small_elements(c):
        return Finding("imprecise", "noise", "Only small elements are off, by no more than a rounding of the others")
    pattern = patterns.describe(c.mask(c.beyond), *map(c.shaped, (c.actual, c.truth, c.allowance)))
    if not c.floating or pattern.name not in (None, "isolated"):
        return Finding("fail", *pattern)
    is_mild = is_unbiased and bool(c.ratios.max() < _MILD)
    return _noise(c, is_mild) or Finding("fail", *pattern)


def shared_fault(c: Comparison) -> Finding | None:
    """No one element is too far off, but they may be together."""
    if not c.floating:
        return None
    for fit in c.fits:
        if abs(fit.value) > fit.sure_limit:
            return Finding("fail", *patterns.shared(fit.form, fit.value, fit.sigma))
    noise = c.noise()
    if noise.multiple > noise.limit:
        return _errors_throughout(c, noise.multiple, is_mild=True)
    if c.is_narrow and c.sampled.places.size >= _FEWEST_FOR_A_FAINT_FACTOR:
        return next(filter(None, (_below_a_rounding(c, fit) for fit in c.fits if fit.form != "bias")), None)
    return None


def _agrees_with_native(c: Comparison) -> bool:
    native = c.spread.native
    truth = c.spread.truth
    if native is None or (native.shape, native.dtype) != (truth.shape, truth.dtype):
        return False
    is_near = np.abs(c.actual - as_real(native)) <= np.minimum(c.allowance, np.abs(c.errors) / 2)
    return bool(is_near[c.beyond].all())


def _is_as_accurate_as_float32(c: Comparison) -> bool:
    """Whether most elements of a float64 result are off, but none by more than float32 would be."""
    if not c.floating or c.spread.unit >= FINER_THAN_SINGLE:
        return False
    return bool(c.beyond.mean() > 1 / 2 and c.ratios.max() < _SINGLE_RATIO)


def _explains(c: Comparison, fit: Fit) -> bool:
    """Whether this shared error is nearly all that there is."""
    rest = c.errors - fit.value * fit.basis
    allowance = c.allowance if fit.form == "bias" else c.allowance * (1 + abs(fit.value))
    remaining = np.count_nonzero(np.abs(rest) > allowance)
    is_halved = root_mean_square(rest / c.scale) < root_mean_square(c.errors / c.scale) / 2
    return bool(remaining <= c.beyond.sum() / patterns.ELEMENTS_PER_EXCEPTION and is_halved)


def _only_small_elements(c: Comparison) -> bool:
    """Whether the errors look like roundings of larger terms that cancel, as in a convolution by FFT."""
    errors = c.errors[c.beyond]
    truth = c.shaped(c.truth)
    relative = errors / c.truth[c.beyond]
    has_both_signs = np.count_nonzero(relative > 0) > 1 and np.count_nonzero(relative < 0) > 1
    if not has_both_signs or truth.size != c.truth.size:
        return False
    typical = np.full(truth.shape, _SMALL_ELEMENT * root_mean_square(truth))
    if np.median(np.abs(relative)) > _LOST_DIGITS:  # then it must be small among its own row and column too
        for axis in np.flatnonzero(np.greater(truth.shape, 1)):
            typical = np.minimum(typical, root_mean_square(truth, int(axis)))
    return bool((np.abs(errors) < c.sigmas * c.spread.unit * typical.ravel()[c.beyond]).all())


def _noise(c: Comparison, is_mild: bool) -> Finding | None:
    """The finding, if the elements beyond their allowance are the tail of errors that many have."""
    multiple = c.noise().multiple
    is_slight = root_mean_square(c.errors) < _SLIGHT * root_mean_square(c.truth)
    is_widespread = np.mean(np.abs(c.errors) > c.scale) > _NOISY_SHARE
    if multiple > _NOISY and is_slight and is_widespread:
        return _errors_throughout(c, multiple, is_mild)
    # Noise has many elements that are nearly as far off as the worst, where a fault in one stands alone.
    nearly_beyond = np.count_nonzero((c.ratios > _NEARLY_BEYOND) & ~c.beyond)
    if is_mild and nearly_beyond >= 2 * (c.beyond.sum() + 1):
        return Finding("imprecise", "noise", "A few elements are a little further off than rounding explains")
    return None


def _errors_throughout(c: Comparison, multiple: float, is_mild: bool) -> Finding:
    """Unlike rounding's errors, those of another formula are alike for elements that are alike."""
    signs = np.sign(c.errors[c.sampled.places])
    size = float(root_mean_square(c.errors) / root_mean_square(c.truth))
    if signs.size >= _FEWEST_FOR_A_TREND and np.mean(signs[1:] * signs[:-1] > 0) > _SAME_SIGN_SHARE:
        return Finding("fail", None, patterns.smooth(size))
    return Finding("imprecise" if is_mild else "fail", "noise", patterns.noise(size, multiple))


def _below_a_rounding(c: Comparison, fit: Fit) -> Finding | None:
    """A kernel that rounds just once, at its end, shows errors far smaller than that rounding."""
    has_rounded_factor = c.spread.scaled or fit.sigma > _WIDE_SPREAD * c.spread.unit
    if has_rounded_factor and abs(fit.value) < _ONE_ROUNDED_FACTOR * fit.sigma:
        return None
    if abs(fit.value) < _FAINTEST * unit_of(c.grid):
        return None
    if finding := _truncation(c):
        return finding
    places = c.sampled.places

    def distances(factor: float) -> np.ndarray:
        """From the correctly rounded values, if the truth had this error."""
        return np.abs(c.actual[places] - c.rounded(c.truth[places] + factor * fit.basis[places])) / c.scale[places]

    missed = distances(0)
    is_explained = distances(fit.value).sum() < missed.sum() / 3
    if np.count_nonzero(missed) < _FEWEST_MISSED or not is_explained:
        return None
    pattern = patterns.shared(fit.form, fit.value, abs(fit.value) / patterns.PARTS_OF_AN_ERROR)
    detail = f"{pattern.words}. That is about a rounding or less, but it is the same in every element"
    return Finding("fail", pattern.name, detail)


def _truncation(c: Comparison) -> Finding | None:
    shrunk = (c.errors * np.sign(c.truth) < 0) & (np.abs(c.errors) <= c.gaps)
    others = np.count_nonzero(~shrunk & (c.errors != 0))
    is_one_sided = shrunk.mean() > _TRUNCATED_SHARE and others < shrunk.sum() / _TRUNCATED_PER_OTHER
    if is_one_sided and np.unique(c.truth[shrunk]).size >= _FEWEST_TRUNCATED:
        return Finding("imprecise", "truncated", "It is rounded toward zero, and not to nearest, which biases it")
    return None
