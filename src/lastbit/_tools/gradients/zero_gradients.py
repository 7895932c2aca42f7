"""Where a gradient is zero, a backward pass with any factor agrees. So the function is tried at other inputs too."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from .flat_function import FlatFunction, norm
from .numerical import widest
from .search import Search, SearchResult
from .shared_gradients import SharedGradients, random_weights
from .user_function import UserFunction

_ROUNDINGS = 8
"""A change in the outputs of fewer roundings than this is no effect."""


@contextmanager
def _at_random_inputs(user_fn: UserFunction, rng: np.random.Generator) -> Iterator[FlatFunction]:
    """What is held constant, such as a mask or a variance, stays as it is, unless it is all zeros."""
    values = [
        np.asarray(rng.standard_normal(a.values.shape), a.values.dtype) if a.checked or not a.values.any() else a.values
        for a in user_fn.arguments
    ]
    with user_fn.at(values):
        yield FlatFunction(user_fn)


def search_elsewhere(
    user_fn: UserFunction, names: Collection[str], rng: np.random.Generator
) -> dict[str, SearchResult]:
    """The results for those of these inputs in which the function has a slope at other values. `round` has none."""
    try:
        with _at_random_inputs(user_fn, rng) as own, widest(own) as function:
            shared = SharedGradients(function, random_weights(rng, function.y.size), rng)
            results = {slot.name: Search(shared, slot, rng).run() for slot in function.inputs if slot.name in names}
    except Exception:  # it refuses those values
        return {}
    return {name: result for name, result in results.items() if result.failure or result.resolution < 1}


def responds_to_inputs(function: FlatFunction, rng: np.random.Generator) -> bool:
    """Whether its outputs are any different at other values."""
    try:
        with _at_random_inputs(function.user_fn, rng) as other:
            change = other.y - function.y
    except Exception:  # it refuses those values, or changes shape
        return True
    finite = np.isfinite(change)
    return norm(change[finite]) > _ROUNDINGS * function.eps * norm(function.y[finite])
