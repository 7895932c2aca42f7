"""How long work reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager


class Meter:
    """Where long work says how far it has come. This one shows nothing."""

    def name(self, text: str) -> None:
        pass

    def advance(self, amount: int) -> None:
        pass


Progress = Callable[[int], AbstractContextManager[Meter]]
"""Starts a meter for this many elements."""
