"""The patterns of errors that more than one check describes."""

from typing import NamedTuple

import numpy as np

TINY = 1e-300
"""Nearly zero, but safe to divide by."""

# Wrong elements stand alone if they are so few, and the array has this many for each.
_MOST_ISOLATED = 3
_ELEMENTS_PER_ISOLATED = 8


class Pattern(NamedTuple):
    """The form of an error: its name, or None if it has none, and its words."""

    name: str | None
    words: str


def factor(subject: str, ratio: str) -> Pattern:
    """A result that is a constant multiple of the right one."""
    if ratio == "-1":
        return Pattern("sign", "The sign is wrong")
    return Pattern("factor", f"{subject} is {ratio} times what it should be")


def trailing_zeros(x: np.ndarray) -> int:
    """How many zeros end an array that has some other value, as when a kernel skips its last tile."""
    return x.size - 1 - int(np.flatnonzero(x)[-1])


def is_isolated(wrong: np.ndarray) -> bool:
    count = int(wrong.sum())
    return count <= _MOST_ISOLATED and wrong.size >= _ELEMENTS_PER_ISOLATED * count


def indices_hit(wrong: np.ndarray, axis: int) -> np.ndarray:
    """The indices along an axis at which any element is wrong."""
    return np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
