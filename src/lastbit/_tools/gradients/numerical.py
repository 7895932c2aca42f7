"""`numerical_gradient`: the Jacobian by differences alone, a column at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .finite_differences import FiniteDifferences, Slopes
from .flat_function import Direction, FlatFunction, Slot, norm, product
from .side_effects import MOST_VARIATION, make_repeatable
from .user_function import UserFunction

_MOST_ELEMENTS = 100_000
"""More would take many minutes."""
_SIGMAS = 3
"""A larger step is refused if it contradicts a smaller one by more error estimates than this."""


def repeatable_function(user_fn: UserFunction) -> FlatFunction:
    function, variation = make_repeatable(FlatFunction(user_fn))
    if variation > MOST_VARIATION * function.eps:
        raise ValueError(
            "fn is non-deterministic, so its differences mean nothing; seed any generator of its own inside it"
        )
    return function


@contextmanager
def widest(own: FlatFunction) -> Iterator[FlatFunction]:
    with own.user_fn.autodiff.allow_float64():
        wide = next(own.in_wider_dtypes(), None)
        if wide:
            yield wide
    if not wide:
        yield own


def jacobian_column(function: FlatFunction, slot: Slot, place: int) -> Slopes:
    """Each output's derivative by one input element."""
    function.user_fn.begin_stage(slot.name, place, function.x.size)
    size, scale = abs(function.x[place]), function.scales[slot.name]
    best = Slopes(np.zeros(function.y.size), np.full(function.y.size, np.inf), np.zeros(function.y.size))
    # The element's own size is the safest unit. Larger ones are tried if rounding swamps its steps.
    for unit in dict.fromkeys([size or scale, max(size, scale), max(size, scale, 1.0)]) if np.isfinite(size) else ():
        v = np.eye(1, slot.size, place - slot.span.start)[0] * 2 ** np.round(np.log2(unit))
        slopes = FiniteDifferences(function, Direction(slot.span, v)).central()
        value, error = slopes.value / v.max(), slopes.error / v.max()
        better = (error < best.error) & ~(np.abs(value - best.value) > _SIGMAS * best.error)
        best = Slopes(np.where(better, value, best.value), np.where(better, error, best.error), slopes.step)
        if norm(best.error) <= np.sqrt(function.eps) * norm(best.value):
            break
    return best


class NumericalGradient(NamedTuple):
    """A gradient by differences, and an estimate of each element's absolute error."""

    gradient: Any
    error: Any


def numerical_gradient(fn: Callable[..., Any], inputs: Any, *, seed: int = 0) -> NumericalGradient:
    """The gradient of the sum of `fn(*inputs)` by differences alone, with an error estimate. It needs no autodiff.

    Each element gets the step size that suits it, at dozens of calls an element. Differences are taken in float64 if
    the function accepts it. At a kink the result is about the mean of the two slopes. Where there is no derivative to
    find, it is NaN with an infinite error.

    Returns:
        `(gradient, error)`. Each is arranged as `inputs` is, in its framework and dtypes, with None for what isn't
        a floating-point array. The error includes the rounding to that dtype.

    The inputs may have up to 100,000 elements.

    >>> import numpy as np
    >>> gradient, error = numerical_gradient(lambda x: x**3, np.array([1.0, 2.0]))
    >>> gradient.round(6), bool(error.max() < 1e-6)
    (array([ 3., 12.]), True)
    """
    user_fn = UserFunction(fn, inputs, autodiff=False)
    with user_fn.replay_randomness(seed):
        own = repeatable_function(user_fn)
        if own.x.size > _MOST_ELEMENTS:
            raise ValueError(
                f"numerical_gradient takes up to {_MOST_ELEMENTS:,} elements, not {own.x.size:,}; "
                "to verify a gradient, use check_gradients, which has no limit"
            )
        used, found = np.isfinite(own.y) * 1.0, np.empty((2, own.x.size))
        with widest(own) as wide:
            for slot in own.inputs:
                for place in range(slot.span.start, slot.span.stop):
                    column = jacobian_column(wide, slot, place)
                    # The rounding of outputs that this element doesn't reach is no error of its own.
                    reached = used * ((column.value != 0) | np.isinf(column.error))
                    weights = reached if reached.any() else used
                    found[:, place] = product(weights, column.value).sum(), product(weights, column.error).sum()
        gradients, errors = [], []
        for slot, argument in zip(own.inputs, (a for a in user_fn.arguments if a.checked), strict=True):
            value, error = found[:, slot.span]
            gradient = slot.array(np.where(np.isfinite(error), value, np.nan))
            gradients.append(user_fn.framework.from_numpy(gradient, argument.original))
            error = slot.array(error + np.abs(value) * float(slot.limits.eps) / 2)
            errors.append(user_fn.framework.from_numpy(error, argument.original))
    results = user_fn.as_inputs(gradients), user_fn.as_inputs(errors)
    return NumericalGradient(*(results if type(inputs) in (tuple, list) else (result[0] for result in results)))
