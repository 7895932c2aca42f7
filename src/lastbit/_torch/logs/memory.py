"""Which call last wrote each part of a storage, and which parts nothing has written."""

import numpy as np
from torch import Tensor

from .hashing import BLANK, Digest
from .writer import NO_SOURCE

_MOST_PARTS = 1024


class Memory:
    """What a log knows of one storage, which keeps it as an attribute. Parts of it are given as ranges of bytes.

    Attributes:
        owner: Names the stream whose calls and places the numbers count.
        entered: One more than the number of the place where it came from NumPy or from a list, or 0.
        has_blanks: Whether any part may never have been written.
        last_hashed: Says when `last_digest` was taken, and of which view.
    """

    owner: object = None
    entered = 0
    has_blanks = False
    last_hashed: object = None
    last_digest: Digest = BLANK
    _last = NO_SOURCE  # the call that last wrote all of it
    _parts: dict[tuple[int, int], int] | None = None  # those that have written some since, from the oldest
    _written: np.ndarray | None = None  # a flag for each element, while it is being filled
    _size = 0

    def clear(self, blank: bool) -> None:
        vars(self).clear()
        self.has_blanks = blank

    def writer_of(self, start: int, stop: int) -> int:
        if self._parts:
            for part, number in reversed(self._parts.items()):
                if part[0] < stop and start < part[1]:
                    return number
        return self._last

    def writer_of_just(self, start: int, stop: int) -> int:
        return (self._parts or {}).get((start, stop), self._last if (start, stop) == (0, self._size) else NO_SOURCE)

    def note_writer(self, owner: object, start: int, stop: int, is_whole: bool, number: int) -> None:
        if is_whole or owner is not self.owner:
            self.owner = owner
            self.entered = 0
            self._last = number if is_whole else NO_SOURCE
            self._size = stop
            self._parts = None
        if not is_whole:
            parts = self._parts = self._parts or {}
            parts.pop((start, stop), None)
            parts[start, stop] = number
            if len(parts) > _MOST_PARTS:
                del parts[next(iter(parts))]

    def is_untouched(self) -> bool:
        return self.has_blanks and self._written is None

    def written_in(self, x: Tensor) -> np.ndarray:
        """Whether each element of `x` has been written, or one flag for them all."""
        if self._written is not None and len(self._written) != _elements_in_storage(x):
            self.has_blanks = False  # it has been resized, or holds other dtypes too
            self._written = None
        if self._written is None:
            return np.array(not self.has_blanks)
        return np.ndarray(tuple(x.shape), bool, self._written, int(x.storage_offset()), x.stride())

    def mark(self, x: Tensor, is_whole: bool, written: bool | np.ndarray) -> None:
        """Note that the elements of `x` now have values, or have been given those of unwritten ones."""
        if is_whole and (written is True or not np.any(written)):
            self.has_blanks = written is not True
            self._written = None
            return
        if self._written is None or len(self._written) != _elements_in_storage(x):
            self._written = (np.zeros if self.is_untouched() else np.ones)(_elements_in_storage(x), bool)
            self.has_blanks = True
        flags = self.written_in(x)
        flags[...] = written if np.shape(written) == flags.shape else np.all(written)


def _elements_in_storage(x: Tensor) -> int:
    return x.untyped_storage().nbytes() // x.itemsize
