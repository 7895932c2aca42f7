"""NumPy arrays as an optimizer's variables."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..strides import overlaps_itself


def check_variable(x: Any, name: str) -> None:
    """Raise unless `x` can be updated in place."""
    if not isinstance(x, np.ndarray):
        raise TypeError(
            f"{name} is a {type(x).__name__}, which cannot be updated in place; "
            "use a NumPy array, a torch tensor or a tf.Variable"
        )
    check_dense(x, name)
    if overlaps_itself(x.shape, x.strides, x.itemsize):
        raise ValueError(f"{name} is broadcast or overlaps itself, so its elements share memory; pass a copy")
    if not x.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a copy")


def check_dense(x: Any, name: str) -> None:
    """Raise unless every element of `x` can be read."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass its .filled(0)")


def location(x: Any) -> Hashable:
    """Equal for two views of the same elements."""
    return (x.__array_interface__["data"][0], x.shape, x.strides, x.dtype) if x.size else id(x)


def assign(x: Any, values: np.ndarray) -> None:
    x[...] = values


def is_traced(x: Any) -> bool:
    """Whether the result of a loss may depend on the variables."""
    from .compat import isbox

    return isbox(x)
