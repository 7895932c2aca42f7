"""Arrays of all zeros or all ones, such as a fresh layer's, hide whole terms of a formula. These values stand in."""

from collections.abc import Callable, Mapping

import numpy as np

from ..._frameworks.interception import holds_floats
from ..wording import first_few
from .verdicts import Verdict

Arrays = Mapping[str, np.ndarray]

# Positive powers of two, which suit a weight, a bias, a variance and a block's scale alike.
_FOR_ONES = (0.5, 2.0, 0.25)
_FOR_ZEROS = (0.25, 0.0625, 0.125, 0.03125)


def is_blank(x: np.ndarray) -> bool:
    return bool(x.size) and (not x.any() or bool((x == 1).all()))


def hidden_fault(blanks: Arrays, verdict_at: Callable[[Arrays], Verdict], rng: np.random.Generator) -> str | None:
    """A note, if the function fails once these arrays hold other values.

    A right function may take one for a mask, and then owes nothing at other values. So a pass with a mask clears it.
    """
    if not blanks:
        return None
    weights = {name: _as_weight(x, rng) if holds_floats(x) else _as_mask(x) for name, x in blanks.items()}
    if verdict_at(weights) != "fail":
        return None
    masks = [name for name, x in blanks.items() if holds_floats(x) and x.size > 1 and not name.startswith("fn.")]
    if any(verdict_at(weights | {name: _as_mask(blanks[name])}) == "pass" for name in masks):
        return None
    return (
        f"The zeros or ones in {first_few(blanks, 4)} may hide a fault: fn fails when other values stand there. "
        "Pass other values, to see how."
    )


def _as_weight(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(rng.choice(_FOR_ONES if x.any() else _FOR_ZEROS, x.shape)).astype(x.dtype)


def _as_mask(x: np.ndarray) -> np.ndarray:
    """With its last column masked, as by padding. Zeros are a mask to add, and ones are a mask to multiply by."""
    mask = np.atleast_1d(x.copy())
    mask[..., -1] = 0 if x.any() else -np.inf if holds_floats(x) else 1
    return mask.reshape(x.shape)
