"""The reproducible mode's public face."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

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

    Attributes:
        uncovered: The name of each operation that ran without being covered, and the line that first called it.

    >>> import torch
    >>> with reproducible():
    ...     torch.tensor([1e8, 1, -1e8]).sum().item()
    1.0
    """

    def __init__(self, strict: bool = True) -> None:
        if not isinstance(strict, bool):
            advice = "write @reproducible(), with the parentheses" if callable(strict) else "pass True or False"
            raise TypeError(f"strict is {strict!r}; {advice}")
        self._strict = strict
        self.uncovered: dict[str, str] = {}

    def __enter__(self) -> Self:
        statement.enter(self, self._strict, self.uncovered)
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
        return cast("F", statement.decorate(function, self._strict, self.uncovered))

    def __repr__(self) -> str:
        return f"reproducible(strict={self._strict}, uncovered={self.uncovered})"
