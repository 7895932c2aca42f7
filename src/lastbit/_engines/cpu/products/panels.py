"""Keeps an operand's packed columns from one product to the next, for a loop that multiplies many rows by it."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..memory import address, new_array

if TYPE_CHECKING:
    from .plan import Block

MOST_ELEMENTS = 1 << 21
"""The packed form of a larger operand leaves the cache, and then costs as much to read as to make."""
_CACHE_LINE = 64


class Room(NamedTuple):
    """For the packed columns of one block."""

    address: int
    is_packed: bool
    memory: np.ndarray


class Panels:
    """For one plan, and columns whose values do not change. Threads may share it."""

    def __init__(self) -> None:
        self._rooms: dict[Hashable, Room] = {}

    def find(self, block: "Block") -> Room | None:
        return self._rooms.get((block.y, block.items, block.columns))

    def keep(self, block: "Block", room: Room) -> None:
        """Call this once all the block's columns are packed."""
        if not room.is_packed:
            self._rooms[block.y, block.items, block.columns] = room._replace(is_packed=True)


def new_room(size: int) -> Room:
    """Of this many bytes."""
    memory = new_array((size + _CACHE_LINE,), np.dtype(np.uint8))
    return Room(address(memory) + -address(memory) % _CACHE_LINE, False, memory)
