"""What the frameworks' `autodiff` modules share. NumPy's documents their functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._tree import leaves, refill

Flat = Callable[[list[Any]], Sequence[Any]]
"""A function from a list of floating-point arrays to a list of them."""

Pullback = Callable[[Sequence[Any]], list[Any]]


class NoSecondOrder(RuntimeError):
    """The function's gradient can be had, but not on the tape."""


def compiled_on_arrays(
    fn: Callable[..., Any], compiler: Callable[..., Any], is_array: Callable[[Any], bool]
) -> Callable[..., Any]:
    """`fn` under a compiler that sees only flat lists of arrays, so that it takes no collection for a constant.

    All else in the arguments is static, and must be the same at each call.
    """
    latest: dict[str, Any] = {}

    def arrays_of(tree: Any) -> list[Any]:
        return [x for _, x in leaves(tree) if is_array(x)]

    def holding(tree: Any, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return refill(tree, [next(remaining) if is_array(x) else x for _, x in leaves(tree)])

    @compiler
    def flat(arrays: list[Any]) -> list[Any]:
        latest["result"] = fn(*holding(latest["arguments"], arrays))
        return arrays_of(latest["result"])

    def call(*arguments: Any) -> Any:
        latest["arguments"] = arguments
        arrays = flat(arrays_of(arguments))
        return holding(latest["result"], arrays)

    return call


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

    def trainable(self, x: Any) -> bool:
        """Whether `x` is a weight that training would update, as far as the array itself says."""
        return False

    def is_module(self, x: Any) -> bool:
        """Whether `modules` can reach the arrays inside `x`."""
        return False

    def recording(self) -> AbstractContextManager[Any]:
        """A context in which the tape records, whatever the caller has switched off."""
        return nullcontext()

    def off_tape(self, outputs: Sequence[Any]) -> list[int]:
        """The places of the outputs that the tape did not record."""
        return []

    def declares_constants(self, call: Callable[[], Any]) -> bool:
        """Whether an operation in this call declares one of its floating-point outputs non-differentiable."""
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
