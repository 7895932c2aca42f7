"""Kinds of weight decay that are hard to tell apart."""

from collections.abc import Iterator, Sequence
from typing import Literal

import ml_dtypes
import numpy as np

from .formulas import Formula, misfits, predictions
from .trace import Trace

_UNSCALED = {"before": "unscaled", "after": "after_unscaled"}


def estimates(trace: Trace, base: Formula, rates: Sequence[float]) -> Iterator[Formula]:
    """`base` with each decoupled kind of decay, at the strength that the first known values suggest."""
    row, (value,), (slack,) = next(predictions(trace, [{**base, "weight_decay": 0.0}], rates))
    kept = np.nansum(row * value) / np.nansum(value * value)
    if (
        not np.any(abs(row - value) > slack)
        or not np.nansum((row - kept * value) ** 2) < np.nansum((row - value) ** 2) / 2
    ):
        return  # Whatever is amiss, it is not mainly a shrinking.
    shrink = 1 - kept ** (1 / (1 if trace._stepwise else trace.steps))
    if 0 < shrink < 1 and rates[0]:
        for kinds, strength in ((_UNSCALED, shrink / rates[0]), (_UNSCALED.values(), shrink)):
            for x in dict.fromkeys(float(f"{strength:.{digits}g}") for digits in (1, 2, 3)):
                yield from ({**base, "decay": kind, "weight_decay": x} for kind in kinds)


def with_other_scaling(trace: Trace, fitting: list[Formula], rates: Sequence[float], default: float) -> list[Formula]:
    """At a constant rate, unscaled decay is scaled decay of another strength. This adds the other reading of each.

    The likelier comes first: the one of the `default` strength, or else the scaled one, unless its strength exceeds 1.
    """
    if "weight_decay" in trace.hyperparameters or len(set(rates)) > 1 or not rates[0]:
        return fitting
    opposite = _UNSCALED | {unscaled: scaled for scaled, unscaled in _UNSCALED.items()}
    found: list[Formula] = []
    for formula in fitting:
        readings, rate = [formula], rates[0] * formula["rate_factor"]
        if formula["weight_decay"] and formula["decay"] in opposite:
            strength = formula["weight_decay"] * (rate if formula["decay"] in _UNSCALED else 1 / rate)
            readings.append({**formula, "decay": opposite[formula["decay"]], "weight_decay": float(f"{strength:.9g}")})
        found += sorted(
            readings, key=lambda x: (x["weight_decay"] != default, x["weight_decay"] > 1, x["decay"] not in _UNSCALED)
        )
    return found


def late_decay(trace: Trace, formula: Formula, rates: Sequence[float]) -> Literal["likely", "possible"] | None:
    """Whether a trace that fits decay before the step has it after the step instead; None if it plainly has not.

    That shortens each step by rate × weight_decay, which is 1e-5 by AdamW's defaults and so within rounding's bound.
    But rounding scatters, so the share of that shortening which the trace shows can be found by least squares.
    """
    late = {**formula, "decay": "after"}
    if formula["decay"] != "before" or not formula["weight_decay"] or misfits(trace, [late], rates).any():
        return None
    info, shrink = ml_dtypes.finfo(trace.dtype), max(rates) * formula["weight_decay"]
    products = np.zeros((3, 3))
    for row, (before, after), _ in predictions(trace, [formula, late], rates):
        size = abs(row) + abs(before - row) + 4 * abs(after - before) / shrink
        noise = (size * float(info.eps) / 3 + float(info.tiny)) * (1 if trace._stepwise else trace.steps) ** 0.5
        # The second term takes up the rounding of 1 − rate × weight_decay, which is the same for every element.
        terms = np.stack([after - before, row * float(info.eps), row - before]) / noise
        terms = terms[:, np.isfinite(terms).all(axis=0)]
        products += np.einsum("in,jn->ij", terms, terms)
    (signal, shared, seen), (_, scale, drift), _ = products
    weight = signal - shared * shared / (scale + 1)
    if not weight > 0:
        return None  # No step was taken, so the order makes no difference.
    share, error = (seen - shared * drift / (scale + 1)) / weight, weight**-0.5
    if error < 0.2 and abs(share - 1) < max(0.2, 2 * error):
        return "likely"
    return None if share + 3 * error < 1 and abs(share) < 0.25 else "possible"
