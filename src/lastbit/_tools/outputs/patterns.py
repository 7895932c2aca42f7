"""Says in what way an output is wrong."""

import numpy as np

from ..checks.patterns import Pattern, factor, is_isolated, trailing_zeros
from ..checks.wording import amount, shortest
from .places import region, slices

ELEMENTS_PER_EXCEPTION = 100
"""An explanation may leave one in so many of the wrong elements unexplained."""
PARTS_OF_AN_ERROR = 20
"""An error whose uncertainty is unknown is shown to one part in so many."""

# A shared error is shown to within `_SIGMAS` of its uncertainty, but between these parts of itself.
_SIGMAS = 3
_COARSEST = 1 / 8
_FINEST = 1e-3

# So many wrong elements, all above this quantile, are not there by chance.
_FEWEST_LARGE = 16
_LARGE_QUANTILE = 0.75

_FEWEST_PER_ROW = 4
"""Any row of fewer wrong elements might fit a factor."""

# Sorted values are close by chance when there are many. So nearly all must match, far better than unsorted.
_ERRORS_PER_GAP = 20
_SORTED_SHARE = 0.999


def shared(form: str, error: float, sigma: float) -> Pattern:
    """An error in every element, which is relative unless it is a bias. `sigma` is its uncertainty."""
    blur = _SIGMAS * sigma * (1 if form == "bias" else abs(1 + error))
    blur = min(blur, _COARSEST * abs(error)) + _FINEST * abs(error)
    if form == "bias":
        return Pattern("bias", f"It is too {'high' if error > 0 else 'low'} by {shortest(abs(error), blur)} throughout")
    ratio = shortest(1 + error, blur)
    if form == "before a bias":
        return Pattern("factor", f"Each channel's distance from its mean is {ratio} times what it should be")
    return factor("It", ratio)


def noise(size: float, multiple: float) -> str:
    times = f"{multiple:.1f}" if multiple < 10 else f"{float(f'{multiple:.2g}'):,.0f}"
    return (
        f"The errors are spread throughout: {amount(size)} of the norm, or {times} times what rounding gives. "
        "Look for a lost term, a narrow accumulator, a cast or TF32. If that is meant, pass precision="
    )


def smooth(size: float) -> str:
    return f"The errors, {amount(size)} of the norm, follow the values. Look for another formula or constant"


def not_finite(actual: np.ndarray, truth: np.ndarray, wrong: np.ndarray) -> str:
    if (~np.isfinite(actual) & np.isfinite(truth)).any():
        detail = "It is NaN or infinite where the reference is finite"
    else:
        detail = "It lacks the reference's NaN or infinity"
    return detail + _only_in(wrong)


def _only_in(wrong: np.ndarray) -> str:
    places = slices(wrong, np.ones_like(wrong))
    return f", only in {places.words}" if places else ""


def describe(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray, allowance: np.ndarray) -> Pattern:
    """The pattern of the `wrong` elements."""
    if wrong.size == 1:
        return Pattern(None, "")
    count = int(wrong.sum())
    is_zeroed = not actual[wrong].any()
    state = "zero" if is_zeroed else "wrong"
    if count > 1 and is_zeroed and (tail := _zero_tail(wrong, actual, truth)):
        return tail
    if count > 1 and (order := _reordering(wrong, actual, truth, allowance)):
        return Pattern("permuted", order)
    if is_isolated(wrong):
        subject = ("one element is", "two elements are", "three elements are")[count - 1]
        return Pattern("isolated", f"Only {subject} {state}")
    if not is_zeroed and (factors := _factors(wrong, actual, truth, allowance)):
        return Pattern("row_factors", factors)
    if places := slices(wrong, truth != 0 if is_zeroed else np.ones_like(wrong)):
        return Pattern(places.name, f"It is {state} only in {places.words}")
    if places := region(wrong):
        return Pattern(places.name, f"It is {state} only {places.words}")
    sizes = np.abs(truth[wrong])
    if is_zeroed:
        return Pattern("zeros", f"The wrong elements are all zero. The largest should be {sizes.max():.3g}")
    if count >= _FEWEST_LARGE and sizes.min() > np.quantile(np.abs(truth), _LARGE_QUANTILE):
        return Pattern(None, f"Only large elements are wrong, from {sizes.min():.3g} up")
    if (np.abs(actual - truth)[wrong] == 1).all():
        return Pattern(None, "Each wrong element is off by 1")
    return Pattern(None, "")


def _zero_tail(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray) -> Pattern | None:
    tail = trailing_zeros(actual)
    if wrong.ravel()[: wrong.size - tail].any():
        return None
    places = slices(wrong, truth != 0) if wrong.ndim > 1 else None
    where = f", in {places.words}" if places else ""
    return Pattern("zero_tail", f"It is zero in the last {tail:,} of {wrong.size:,} elements{where}")


def _factors(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray, allowance: np.ndarray) -> str:
    """Words for rows, or columns, that are each a multiple of the right one."""
    if wrong.ndim < 2:
        return ""
    weights = np.nan_to_num(truth / allowance, posinf=0.0, neginf=0.0)
    for axis, noun in ((-1, "row"), (-2, "column")):
        ratios = (weights * np.nan_to_num(actual / allowance)).sum(axis, keepdims=True)
        ratios /= np.square(weights).sum(axis, keepdims=True)
        remaining = np.abs(actual - ratios * truth) > allowance * np.maximum(np.abs(ratios), 1)
        hit = wrong.any(axis, keepdims=True)
        is_explained = remaining.sum() <= wrong.sum() / ELEMENTS_PER_EXCEPTION and np.isfinite(ratios[hit]).all()
        if is_explained and wrong.sum() >= _FEWEST_PER_ROW * hit.sum():
            ends = float(ratios[hit].min()), float(ratios[hit].max())
            low, high = (shortest(ratio, abs(ratio - 1) / PARTS_OF_AN_ERROR) for ratio in ends)
            where = _only_in(np.broadcast_to(hit, wrong.shape))
            if low == high:
                return f"It is {low} times what it should be{where}"
            return f"Each {noun} is off by a factor of its own, from {low} to {high}{where}"
    return ""


def _reordering(wrong: np.ndarray, actual: np.ndarray, truth: np.ndarray, allowance: np.ndarray) -> str:
    is_square = actual.ndim >= 2 and actual.shape[-1] == actual.shape[-2]
    if is_square and (np.abs(actual.swapaxes(-1, -2) - truth) <= allowance).all():
        return "Its last two axes are swapped"
    order = np.argsort(truth, axis=None)
    gaps = np.abs(np.sort(actual, axis=None) - truth.ravel()[order])
    has_moved = np.abs(actual - truth)[wrong].sum() > _ERRORS_PER_GAP * gaps.sum()
    has_the_values = (gaps <= allowance.ravel()[order]).mean() > _SORTED_SHARE
    if has_moved and has_the_values and np.unique(truth[wrong]).size > 1:
        return "It has the right values in the wrong places"
    return ""
