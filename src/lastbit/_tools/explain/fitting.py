"""Finds an uncommon value of one hyper-parameter, digit by digit, from the common value that fits least badly."""

import math
from collections.abc import Callable

import numpy as np

from .formulas import Formula

StartingPoint = tuple[str, Formula]
"""A hyper-parameter, and a formula in which it may be nearly right."""

_FRACTIONS = ("momentum", "rho", "beta1", "beta2")
_FITTED = (*_FRACTIONS, "epsilon", "initial_accumulator", "weight_decay")
_KINDS = {"weight_decay": "decay", "epsilon": "epsilon_place"}
_HIGHEST = 0.9999  # Nearer to 1, a fraction's own rounding to float32 could excuse almost any trace.
_DIGITS = 3
_KEPT = 3


def starting_points(bases: list[Formula], trials: list[Formula], totals: np.ndarray) -> list[StartingPoint]:
    """For each hyper-parameter, the best of the trials that changed it to a value other than zero, one of each kind."""
    found: dict[tuple[str, str | None], StartingPoint] = {}
    for name in _FITTED:
        known = {0, *(base[name] for base in bases)}
        for trial in (trials[i] for i in np.argsort(totals, kind="stable") if trials[i][name] not in known):
            found.setdefault((name, trial.get(_KINDS.get(name, ""))), (name, trial))
    return list(found.values())


def fit_values(
    starts: list[StartingPoint], bases: list[Formula], score: Callable[[list[Formula]], np.ndarray]
) -> list[Formula]:
    """The best values near the starts, each set in every base and in its own formula. A score of 0 is a fit."""
    for digits in range(1, _DIGITS + 1):
        groups = [[(name, {**start, name: x}) for x in _near(name, start[name], digits)] for name, start in starts]
        if not groups:
            return []
        totals = score([formula for group in groups for _, formula in group])
        scores = np.split(totals, np.cumsum([len(group) for group in groups])[:-1])
        ranked = sorted(zip(scores, groups, strict=True), key=lambda pair: pair[0].min())
        starts = [group[group_scores.argmin()] for group_scores, group in ranked[:_KEPT]]
        if not totals.min():
            break
    return [{**base, name: start[name]} for name, start in starts for base in bases] + [start for _, start in starts]


def _near(name: str, value: float, digits: int) -> list[float]:
    """`value`, then the ten numbers of so many digits on each side. Near 1, a fraction's digits are those of 1 − it."""
    flipped = name in _FRACTIONS and value > 0.5
    x = 1 - value if flipped else value
    exponent, low = math.floor(math.log10(x) + 1e-9) - digits + 1, 10 ** (digits - 1)
    grid = [float(f"{m}e{e}") for e in range(exponent - 1, exponent + 2) for m in range(low, 10 * low)]
    place = int(np.searchsorted(grid, x * (1 - 1e-9)))
    near = [round(1 - y, 12) if flipped else y for y in grid[max(place - 10, 0) : place + 11]]
    return [value, *(y for y in near if name not in _FRACTIONS or 0 < y <= _HIGHEST)]
