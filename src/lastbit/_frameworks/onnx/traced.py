"""What passes between the pieces of a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..layers import Site

Value = Any
"""An array; a list of them, for a sequence; or the runtime's own value, if its elements are packed."""


class Traced(NamedTuple):
    """A value, with a bit for each layer that it was computed from."""

    value: Value
    bits: int = 0


Operand = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes an input of a product and its weights, and returns the input to use."""

Show = Callable[[Site, Traced], Traced]
"""Takes a layer's result, and returns what the graph goes on with."""
