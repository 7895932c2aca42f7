"""What the frameworks' `autodiff` modules share. NumPy's documents the interface."""

from collections.abc import Callable, Sequence
from typing import Any

Flat = Callable[[list[Any]], Sequence[Any]]
"""A function from a list of floating-point arrays to a list of them."""

Pullback = Callable[[Sequence[Any]], list[Any]]
