"""`tap`. This file imports nothing of lastbit's, since models call it in ordinary runs too."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

LISTENERS: list[Callable[[str, Any], Any]] = []


def tap(name: str, x: T) -> T:
    """Mark `x` as a layer's result, for `compare_models` and `capture`. Modules need no marks; plain functions do.

    Outside those two it returns `x` itself, and adds nothing to a compiled graph. Go on with the result, as in
    `h = lb.tap("mlp", h @ w)`: one run of a capture returns it moved by a rounding, to see how far that spreads.

    Args:
        name: The layer's name in reports. Its later calls are named `name#2`, `name#3` and so on.
        x: An array of any framework, or a collection of them.

    >>> tap("embedding", [1.0, 2.0])
    [1.0, 2.0]
    """
    return LISTENERS[-1](name, x) if LISTENERS else x
