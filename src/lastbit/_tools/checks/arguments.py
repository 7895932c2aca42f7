"""The arguments that a check passes on to the user's function."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._frameworks import framework_named, framework_of
from ..._frameworks.base import Framework
from ..._tree import leaves, node_of
from .arrays import is_array, is_differentiable


def check_seed(seed: Any) -> None:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, not {seed!r}")


def as_arguments(inputs: Any, keep_integers: bool = False) -> tuple[Any, ...]:
    """The arguments of a call. With no array among them, Python's floats and lists of floats count as NumPy's.

    Arrays that have no gradient count only with `keep_integers`.
    """
    arguments = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    if any((is_array if keep_integers else is_differentiable)(leaf) for _, leaf in leaves(arguments)):
        return arguments
    return tuple(map(_numbers_as_arrays, arguments))


def _numbers_as_arrays(x: Any) -> Any:
    def plain(item: Any) -> bool:
        return all(map(plain, item)) if type(item) in (list, tuple) else type(item) in (float, int)

    if not any(type(leaf) is float for _, leaf in leaves(x)):
        return x
    node = None if plain(x) else node_of(x)
    return np.array(x) if node is None else node.rebuild([_numbers_as_arrays(child) for _, child in node.items])


def framework_among(values: Sequence[Any]) -> Framework:
    names = sorted({framework_of(x).name for x in values} - {"numpy"})
    if len(names) > 1:
        raise TypeError(f"the inputs mix arrays of {' and '.join(names)}; convert them to one framework")
    return framework_named(names[0] if names else "numpy")


def argument_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(fn, "forward", fn)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"inputs[{i}]" for i in range(count)]
