"""Remembers what was decided for each layout of tensors."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

_MOST = 1024


class Plans(dict[Hashable, T]):
    """It forgets them all when it is full, so that a look-up costs no more than a dict's."""

    def keep(self, key: Hashable, plan: T) -> T:
        if len(self) >= _MOST:
            self.clear()
        self[key] = plan
        return plan
