"""Matrix products, for the formulas that go on from a factorisation."""

import numpy as np

from .routines import Lines, Routine, in_shares, line
from .sums import dot

_LINES_AT_ONCE = 16  # for the cache: no result depends on it


@Routine
def _add_products(out: Lines, x: Lines, y: Lines, conjugate: int) -> None:
    for first in range(0, x.number, _LINES_AT_ONCE):
        for j in range(y.number):
            for i in range(first, min(first + _LINES_AT_ONCE, x.number)):
                line(out, i)[j] = dot(line(out, i)[j], line(x, i), line(y, j), x.length, conjugate != 0)


def inner_products(x: np.ndarray, y: np.ndarray, conjugate: bool = False, plus: np.ndarray | None = None) -> np.ndarray:
    """outᵢⱼ = ⟦plusᵢⱼ + Σ xᵢₖyⱼₖ⟧, or with x̄ for x. It overwrites `plus`. The operands may have any layout."""
    if x.shape[2] != y.shape[2]:
        raise ValueError(f"cannot multiply lines of {x.shape[2]} by lines of {y.shape[2]}")
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
    out = np.zeros((len(x), x.shape[1], y.shape[1]), x.dtype) if plus is None else plus
    in_shares(lambda share: _add_products(out[:, share], x[:, share], y, conjugate), out, x.shape[1])
    return out
