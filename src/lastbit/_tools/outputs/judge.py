"""The verdict on one output: each element is held to its own allowance, and then all are together."""

from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..._frameworks.interception import holds_floats, widen
from ..checks.verdicts import MOST_LEFT_OUT
from .allowance import RUNS, Spread
from .comparison import Comparison
from .faults import Finding, element_fault, shared_fault
from .report import OutputResult
from .roundings import unit_of

_FEWEST_RUNS = RUNS // 2
"""With fewer runs than this, the allowances are guesses."""


class Judgement(NamedTuple):
    """An output's row of the report, and each element's allowance."""

    row: OutputResult
    allowance: np.ndarray


@np.errstate(all="ignore")
def judge(name: str, actual: np.ndarray, spread: Spread) -> Judgement:
    if row := _by_form(name, actual, spread):
        return Judgement(row, np.zeros(0))
    c = Comparison(actual, spread)
    return Judgement(_with_resolution(_row(name, c), c), c.allowance)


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
    left_out = {
        "are at near ties, where a rounding may change them": ~c.judged,
        "are NaN in both": np.isnan(c.truth) & np.isnan(c.actual),
    }
    return OutputResult(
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


def _with_resolution(row: OutputResult, c: Comparison) -> OutputResult:
    if not c.floating and not c.allowance[c.judged].any():
        return replace(row, resolution=0.0, element_resolution=0.0)
    live = c.judged & np.isfinite(c.truth) & (c.truth != 0)
    if not live.any():
        return row
    relative = c.allowance[live] / np.abs(c.truth[live])
    limits = [fit.sure_limit for fit in c.fits if fit.form == "factor"]
    return replace(row, resolution=float(min([relative.min(), *limits])), element_resolution=float(np.median(relative)))


def _verdict(c: Comparison) -> Finding:
    if c.spread.runs < _FEWEST_RUNS and c.errors.any():
        return _inconclusive("The reference raises, or changes shape, when its values move by a rounding")
    if finding := element_fault(c) or shared_fault(c):
        return _too_narrow(c) or finding
    if c.unconfirmed.any() or (c.vague.mean() > MOST_LEFT_OUT and c.errors.any()):
        return _inconclusive("A rounding may change its elements in too many ways; choose inputs without ties")
    if c.floating and (words := _out_of_range(c)):
        return _inconclusive(f"It is {words} in both, so too little was compared; choose other inputs")
    return Finding("pass", None, "")


def _inconclusive(reason: str) -> Finding:
    return Finding("inconclusive", None, reason)


def _too_narrow(c: Comparison) -> Finding | None:
    """The likely cause of any fault in an output whose dtype has too few digits."""
    dtype = c.given.dtype
    if c.floating and not holds_floats(c.given):
        return Finding("fail", "dtype", f"It is {dtype.name}, and the reference's is floating-point")
    if c.floating and unit_of(dtype) > unit_of(c.grid):
        detail = f"It is {dtype.name}, where the inputs call for {c.grid.name}"
        return Finding("fail", "dtype", f"{detail}. If that is meant, pass precision={dtype.name!r}")
    return None


def _out_of_range(c: Comparison) -> str:
    """Words for an output that has too few numbers. Infinities may be meant, as in a mask, if any number remains."""
    if (undefined := np.isnan(c.truth).mean()) > MOST_LEFT_OUT:
        return "all NaN" if undefined == 1 else "nearly all NaN"
    in_range = np.abs(c.truth) <= float(ml_dtypes.finfo(c.grid).max)
    return "" if in_range.any() else f"beyond the range of {c.grid.name}"
