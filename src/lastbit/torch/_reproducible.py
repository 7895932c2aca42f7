"""The reproducible mode's public face."""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class reproducible:
    """Within this context, torch gives the same bits on any batch, layout, thread count, processor or device.

    It covers all the torch code that this thread runs: set-up, inference, the backward pass and the optimizer's step.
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
        self._scopes: dict[int, list[AbstractContextManager[None]]] = {}
        self.uncovered: dict[str, str] = {}

    def __enter__(self) -> Self:
        from .._frameworks.torch.reproducible.scope import scope

        (entered := scope(self._strict, self.uncovered)).__enter__()
        self._scopes.setdefault(threading.get_ident(), []).append(entered)
        return self

    def __exit__(self, *exception: object) -> None:
        self._scopes[threading.get_ident()].pop().__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        """Run a function in the mode. A generator is in it only while it runs, and not between its items."""
        from .._frameworks.torch.reproducible.compat import context_decorator

        if inspect.isclass(function) or inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "reproducible() decorates plain functions and generators; use `with reproducible():` inside"
            )
        return cast("F", context_decorator(lambda: self, function))

    def __repr__(self) -> str:
        return f"reproducible(strict={self._strict}, uncovered={self.uncovered})"
