"""Some inputs hide a wrong backward pass: where the gradient is zero, any factor agrees. So others are tried too."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..checks.blanks import Arrays, hidden_fault, is_blank
from ..checks.verdicts import worst
from .flat_function import FlatFunction, norm
from .report import InputReport
from .shared_gradients import SharedGradients
from .side_effects import MOST_VARIATION
from .user_function import UserFunction

_MEASURED_ELSEWHERE = "the gradient is zero at these inputs, so that was measured at random ones"
_FAILS_ELSEWHERE = "these inputs may hide a fault, as the gradient fails at random ones; choose other inputs"

RowsAt = Callable[[Arrays], list[InputReport]]
"""Checks reverse mode with these values in some arguments. It gives no rows if the function refuses them."""


def confirm_trivial_gradients(
    rows: list[InputReport], shared: SharedGradients, rows_at: RowsAt, rng: np.random.Generator
) -> list[InputReport]:
    """The rows, once each gradient that is zero, or is just the cotangent, has been checked at random inputs.

    Those may be outside the function's domain, so a failure there proves nothing, but it leaves a doubt.
    """
    function = shared.function
    zero = {row.name for row in rows if row.resolution == np.inf}
    copies = {
        slot.name
        for slot in function.inputs
        if any(np.array_equal(shared.g[slot.span], shared.u[out.span]) for out in function.outputs)
    }
    if not zero and not copies:
        return rows
    elsewhere = {row.name: row for row in rows_at(_random_values(function.user_fn, rng))}

    def confirmed(row: InputReport) -> InputReport:
        other = elsewhere.get(row.name)
        if other and other.verdict == "fail" and row.name in zero | copies:
            return replace(row, verdict="inconclusive", notes=(_FAILS_ELSEWHERE,))
        if other and other.verdict == "pass" and other.resolution < 1 and row.name in zero:
            return replace(other, notes=(_MEASURED_ELSEWHERE,))
        return row

    return [*map(confirmed, rows)]


def hidden_by_blanks(user_fn: UserFunction, rows_at: RowsAt, rng: np.random.Generator) -> str | None:
    """A note, if the gradient is wrong with other values in the arguments that are all zeros or all ones."""
    arguments = [a for a in user_fn.arguments if a.checked or a.name in user_fn.named_leaves]
    blanks = {a.name: a.values for a in arguments if is_blank(a.values)}
    return hidden_fault(blanks, lambda values: worst(row.verdict for row in rows_at(values)), rng)


def responds_to_inputs(function: FlatFunction, rng: np.random.Generator) -> bool:
    """Whether its outputs are any different at other values."""
    try:
        with function.user_fn.at(_random_values(function.user_fn, rng)):
            change = FlatFunction(function.user_fn).y - function.y
    except Exception:  # it refuses those values, or changes shape
        return True
    finite = np.isfinite(change)
    return norm(change[finite]) > MOST_VARIATION * function.eps * norm(function.y[finite])


def _random_values(user_fn: UserFunction, rng: np.random.Generator) -> Arrays:
    """What is held constant, such as a mask or a variance, stays as it is, unless it is all zeros."""
    return {
        a.name: np.asarray(rng.standard_normal(a.values.shape), a.values.dtype)
        for a in user_fn.arguments
        if a.checked or not a.values.any()
    }
