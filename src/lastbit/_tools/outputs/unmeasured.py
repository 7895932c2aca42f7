"""Finds where the inputs leave a result unmeasured, so that a wrong kernel would have passed too.

Zeros, ones or an input's copy may be right at any inputs. The reference is run at others, to tell that from bad luck.
"""

from collections.abc import Sequence

import numpy as np

from ..._frameworks.interception import holds_floats, widen
from ..wording import first_few
from .allowance import Spread, as_real
from .judge import Judgement, judge
from .report import OutputResult
from .roundings import root_mean_square
from .variations import Variations

_MOST_ERROR = 0.1
"""An error of more than this part of the norm is no pass, whatever rounding explains."""
_FEWEST_ALIKE = 8
"""Fewer values than this may well be all ones, or all integer zeros, by chance."""
_LARGE = 2.0**20
"""Values of this size reach any clamp."""

# At inputs near 1, the most that rounding leaves of a zero in float64, and in float32.
_RESIDUE = 2.0**-33
_SINGLE_RESIDUE = 2.0**-16


@np.errstate(all="ignore")
def judge_and_confirm(
    name: str, actual: np.ndarray, spread: Spread, place: int, variations: Variations, held_zeros: Sequence[str] = ()
) -> Judgement:
    """`judge`, but a pass that shows nothing is "inconclusive".

    `place` is among the reference's results. `held_zeros` names arrays of zeros that it holds and that can't be varied.
    """
    judgement = judge(name, actual, spread)
    if judgement.row.verdict != "pass" or not actual.size:
        return judgement
    reason = _why_unmeasured(actual, spread, judgement.allowance, place, variations, held_zeros)
    if reason is None:
        return judgement
    return judgement._replace(row=inconclusive(judgement.row, reason))


def inconclusive(row: OutputResult, reason: str) -> OutputResult:
    """The row with no claim, and with no worst element, as none is at fault."""
    return OutputResult(row.name, "inconclusive", detail=reason, size=row.size, notes=row.notes)


def _why_unmeasured(
    actual: np.ndarray,
    spread: Spread,
    allowance: np.ndarray,
    place: int,
    variations: Variations,
    held_zeros: Sequence[str],
) -> str | None:
    if not holds_floats(spread.truth) and actual.size < _FEWEST_ALIKE:
        return None
    precision = variations.reference.attempt.truth[place].precision
    is_computed = precision is None or precision.roundings > 0
    may_be_designed = not (held_zeros and is_computed)
    zeros = [*variations.zero_arrays(), *held_zeros]
    advice = f"put other values than zeros in {first_few(zeros)}" if zeros else "choose others"

    def would_pass(answer: np.ndarray) -> bool:
        is_near = not (np.abs(as_real(widen(answer)) - spread.flat) > allowance).any()
        return is_near and judge("", answer, spread).row.verdict == "pass"

    if would_pass(np.zeros_like(actual)):
        if may_be_designed and _is_always(0, variations, place):
            return None
        cause = "rounding could be as large as the result" if spread.flat.any() else "the result is zero"
        return f"Zeros would pass too, since {cause} at these inputs; {advice}"
    if actual.size >= _FEWEST_ALIKE and (actual == 1).all() and not _is_always(1, variations, place):
        return f"Ones would pass too, since the result is within rounding of 1 at these inputs; {advice}"
    for name, x in variations.arrays.items():
        is_alike = (x.shape, x.dtype) == (actual.shape, actual.dtype)
        if is_alike and would_pass(x) and not (may_be_designed and _is_always_a_copy(variations, place, name)):
            cause = "the result is within rounding of it"
            return f"A copy of {name} would pass too, since {cause} at these inputs; {advice}"
    return _swamped(actual, spread, allowance)


def _swamped(actual: np.ndarray, spread: Spread, allowance: np.ndarray) -> str | None:
    errors = as_real(widen(actual)) - spread.flat
    known = np.isfinite(allowance) & np.isfinite(errors) & (np.abs(errors) <= allowance)
    size = float(root_mean_square(spread.flat[known]))
    error = float(root_mean_square(errors[known]))
    if not holds_floats(spread.truth):
        return None
    if error <= _MOST_ERROR * size:
        sizes = np.abs(spread.flat[known])
        is_lost = (allowance[known] > sizes.max(initial=0.0)) & (np.abs(errors[known]) > sizes / 2)
        if is_lost.any() and not spread.jumps:
            return (
                f"Rounding in this formula could explain any value in {is_lost.sum():,} elements; choose other inputs"
            )
        return None
    amount = f"{error / size:.0%} of its norm" if error < size else "more than its norm"
    return f"It is off by {amount}, but rounding in this formula could explain that; use a wider dtype or other inputs"


def _is_residue(variations: Variations, x: np.ndarray, scale: float = 1.0) -> bool:
    sizes = np.abs(x[~np.isnan(x)])
    residue = _RESIDUE if variations.reference.attempt.dtype == np.float64 else _SINGLE_RESIDUE
    return bool(sizes.size and sizes.max() <= residue * scale)


def _is_always(value: int, variations: Variations, place: int) -> bool:
    results = variations.random_results()
    return results is not None and _is_residue(variations, as_real(results[place] - np.float64(value)))


def _is_always_a_copy(variations: Variations, place: int, name: str) -> bool:
    for scale in (1.0, _LARGE):
        results = variations.random_results(scale)
        x = variations.random_inputs(scale).get(name, variations.arrays[name])
        if results is None or results[place].shape != x.shape:
            return False
        if not _is_residue(variations, as_real(results[place]) - as_real(x), scale):
            return False
    return True
