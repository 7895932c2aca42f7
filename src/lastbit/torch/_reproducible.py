"""The reproducible mode's public face."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from .._program import process
from .._torch.mode import statement

F = TypeVar("F", bound=Callable[..., Any])


class reproducible:
    """Within this context, torch gives the same bits on any batch, layout, thread count, processor or device.

    It covers set-up, inference, the backward pass and the optimizer's step. It reaches threads that start meanwhile,
    DataLoader workers, and the backward pass of what it recorded, even after it has ended.
    It is also a decorator, and it nests. [Reproducible models](../reproducible.md) has the promise and its limits.

    Args:
        strict: Whether an operation that is not covered raises `NotImplementedError`. With False it runs as usual,
            warns once, and is listed in `uncovered`.
        enabled: With False, the block steps out of the mode and runs stock torch and NumPy. So do the threads that it
            starts, and the backward pass of what it records.

    Attributes:
        uncovered: The name of each operation that ran without being covered, and the line that first called it.

    >>> import torch
    >>> with reproducible():
    ...     torch.tensor([1e8, 1, -1e8]).sum().item()
    1.0
    """

    def __init__(self, strict: bool = True, *, enabled: bool = True) -> None:
        if not isinstance(strict, bool):
            advice = "write @reproducible(), with the parentheses" if callable(strict) else "pass True or False"
            raise TypeError(f"strict is {strict!r}; {advice}")
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled is {enabled!r}; pass True or False")
        self.uncovered: dict[str, str] = {}
        self._strict = strict
        self._enabled = enabled

    def _request(self) -> statement.Request:
        return statement.Request(self._strict, self._enabled, self.uncovered)

    def __enter__(self) -> Self:
        statement.enter(self, self._request())
        return self

    def __exit__(self, *exception: object) -> None:
        statement.leave_last(self)

    if not TYPE_CHECKING:
        __exit__ = statement.Exit(__exit__)

    def __call__(self, function: F) -> F:
        """Run a function in the mode. A generator is in it only while it runs, and not between its items."""
        if inspect.isclass(function) or inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "reproducible() decorates plain functions and generators; use `with reproducible():` inside"
            )
        return cast("F", statement.decorate(function, self._request()))

    def __repr__(self) -> str:
        if not self._enabled:
            return "reproducible(enabled=False)"
        return f"reproducible(strict={self._strict}, uncovered={self.uncovered})"


def enable(strict: bool = True) -> None:
    """Put the whole program in the reproducible mode, from now until `disable()`.

    Unlike a `reproducible()` block, it also reaches NumPy's float functions, threads that are running already, and
    every Python process that starts from now on. [Whole programs](../programs.md) has the details.

    Args:
        strict: Whether an operation that is not covered raises `NotImplementedError`. With False it runs as usual,
            and warns once. A second call changes only this.

    >>> import torch
    >>> enable()
    >>> torch.tensor([1e8, 1, -1e8]).sum().item()
    1.0
    >>> disable()
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict is {strict!r}; pass True or False")
    process.set_mode(process.mode_for(strict))


def disable() -> None:
    """Undo `enable()`, or `lastbit run`, in this process and for its later children. Open blocks stay in force."""
    process.set_mode(None)
