"""What the frameworks' `autodiff` modules share. `protocols.Autodiff` lists their functions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._tree import leaves, replace_leaves

Flat = Callable[[list[Any]], Sequence[Any]]
"""A function from a list of floating-point arrays to a list of them."""

Pullback = Callable[[Sequence[Any]], list[Any]]
"""Takes a cotangent for each output to a gradient for each input. It may be called once."""


class NoSecondOrder(RuntimeError):
    """The function's gradient can be had, but not on the tape."""


def compile_on_arrays(
    fn: Callable[..., Any], compiler: Callable[..., Any], is_array: Callable[[Any], bool]
) -> Callable[..., Any]:
    """`fn` under a compiler that sees only flat lists of arrays, so that it takes no collection for a constant.

    All else in the arguments is static, and must be the same at each call.
    """
    latest: dict[str, Any] = {}

    def arrays_of(tree: Any) -> list[Any]:
        return [x for _, x in leaves(tree) if is_array(x)]

    @compiler
    def flat(arrays: list[Any]) -> list[Any]:
        latest["result"] = fn(*replace_leaves(latest["arguments"], is_array, arrays))
        return arrays_of(latest["result"])

    def call(*arguments: Any) -> Any:
        latest["arguments"] = arguments
        arrays = flat(arrays_of(arguments))
        return replace_leaves(latest["result"], is_array, arrays)

    return call


class Generators:
    """A framework's global random generators, as they are now. These defaults suit one that has none."""

    def __init__(self, seed: int) -> None:
        """`seed` is for generators whose state cannot be read."""

    def replay(self, thorough: bool) -> None:
        """Make the next call draw what the last one did. `thorough` asks for steps that are too slow to take always."""
        self.restore()

    def restore(self) -> None:
        """Put the generators back."""

    def follows_layout(self) -> bool:
        """Whether numbers were drawn since the last replay, by a generator that fills arrays in memory order."""
        return False


class Storage:
    """How arrays are handed to a function under test. These defaults suit immutable arrays without strides."""

    mutable = False
    assignable = False  # whether any of its arrays, such as a variable, can be overwritten

    def track(self, x: Any) -> Any:
        """`x` as a training step would pass it."""
        return x

    def is_marked(self, x: Any) -> bool:
        """Whether the user has singled out `x` for a gradient."""
        return False

    def is_trainable(self, x: Any) -> bool:
        """Whether `x` is a weight that training would update, as far as the array itself says."""
        return False

    def is_writable(self, x: Any) -> bool:
        """Whether a function could overwrite `x`."""
        return self.mutable

    def may_share_memory(self, x: Any, y: Any) -> bool:
        return True

    def is_contiguous(self, x: Any) -> bool:
        return True

    def laid_out(self, x: Any, order: Sequence[int]) -> Any:
        """A dense copy of `x`, whose axes run through memory in this order. Only mutable arrays have layouts."""
        raise NotImplementedError

    def padded(self, x: Any) -> Any:
        """A contiguous copy of `x` in the middle of a larger buffer, or None if kernels are handed no such thing."""
        return None

    def written_around(self, copies: Sequence[Any], originals: Sequence[Any]) -> list[int]:
        """The places of the copies whose memory differs from the original's in a part that none of them views."""
        return []

    def without_recompiling(self) -> AbstractContextManager[Any]:
        """A context in which a compiled function does not spend its allowance of compilations on new inputs."""
        return nullcontext()

    def is_module(self, x: Any) -> bool:
        """Whether `modules` can reach the arrays inside `x`."""
        return False

    def enable_tape(self) -> AbstractContextManager[Any]:
        """A context in which the tape records, whatever the caller has switched off."""
        return nullcontext()

    def off_tape(self, outputs: Sequence[Any]) -> list[int]:
        """The places of the outputs that the tape did not record."""
        return []

    def declared_constants(self, call: Callable[[], list[Any]]) -> list[int]:
        """The places of the call's results that come from an output which an operation declares non-differentiable."""
        return []

    def copy(self, x: Any, like: Any) -> Any:
        """A differentiable copy of `x`, laid out as `like` is, which a function may overwrite."""
        return x

    def alias(self, x: Any) -> Any:
        """`x` as an input in its own right, so that an array that is passed twice gets two gradients."""
        return x

    def cast(self, x: Any, like: Any) -> Any:
        """`x` in the dtype of `like`."""
        return x.astype(like.dtype)

    def contents(self, x: Any) -> Any:
        """The array under any tracing wrappers."""
        return x

    def history(self, x: Any) -> Any:
        """An object that is replaced when the tape records a write to `x`."""
        return None

    def strided_view(self, buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """A view of a vector, with strides in elements. Only mutable arrays have them."""
        raise NotImplementedError

    def modules(self, candidates: dict[str, Any]) -> tuple[dict[str, Any], Callable[..., Any]]:
        """The arrays inside any modules among `candidates`, by name, and a way to run with others in their place.

        If the call gives a module a new buffer, that takes the old one's place in the dict.
        """
        return {}, lambda state, call: call()
