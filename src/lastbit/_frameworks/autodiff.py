"""What the frameworks' `autodiff` modules share. NumPy's documents their functions."""

from collections.abc import Callable, Sequence
from typing import Any

Flat = Callable[[list[Any]], Sequence[Any]]
"""A function from a list of floating-point arrays to a list of them."""

Pullback = Callable[[Sequence[Any]], list[Any]]


class Storage:
    """How arrays are handed to a function under test. These defaults suit immutable arrays without strides."""

    mutable = False

    def tracked(self, x: Any) -> Any:
        """`x` as a training step would pass it."""
        return x

    def marked(self, x: Any) -> bool:
        """Whether the user has singled out `x` for a gradient."""
        return False

    def frozen(self, x: Any) -> bool:
        """Whether `x` is left out of training, if it belongs to a module or stands beside a marked array."""
        return False

    def copy(self, x: Any, like: Any) -> Any:
        """A differentiable copy of `x`, laid out as `like` is, which a function may overwrite."""
        return x

    def alias(self, x: Any) -> Any:
        """`x` as an input in its own right, so that an array that is passed twice gets two gradients."""
        return x

    def contents(self, x: Any) -> Any:
        """The array under any tracing wrappers."""
        return x

    def history(self, x: Any) -> Any:
        """An object that is replaced when the tape records a write to `x`."""
        return None

    def strided(self, buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """A view of a vector, with strides in elements. Only mutable arrays have them."""
        raise NotImplementedError

    def modules(self, candidates: dict[str, Any]) -> tuple[dict[str, Any], Callable[..., Any]]:
        """The arrays inside any modules among `candidates`, by name, and a way to run with others in their place."""
        return {}, lambda state, call: call()
