"""Remembers what was decided for each layout of tensors."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class Plans(dict[Hashable, T]):
    """It forgets them all when it is full, so that a look-up costs no more than a dict's."""

    def __init__(self, most: int = 1024) -> None:
        super().__init__()
        self._most = most

    def keep(self, key: Hashable, plan: T) -> T:
        if len(self) >= self._most:
            self.clear()
        self[key] = plan
        return plan
