"""Which call last wrote each part of a storage, and which parts nothing has written."""

import numpy as np
from torch import Tensor

_MOST_PARTS = 1024
Part = tuple[int, int]
"""The bytes of a storage from a tensor's first to its last."""


class Memory:
    """What a log knows of one storage, which keeps it as an attribute.

    Attributes:
        entered: One more than the number of the place where it came from NumPy or from a list, or 0.
    """

    __slots__ = ("_blank", "_writers", "_written", "entered", "owner")

    def __init__(self, owner: object, blank: bool = False) -> None:
        self.owner = owner  # the stream whose calls the numbers count
        self.entered = 0
        self._writers: dict[Part, int] = {}  # from the oldest
        self._blank = blank
        self._written: np.ndarray | None = None  # a flag for each element, while a blank one is being filled

    def writer_of(self, part: Part) -> int | None:
        for (start, stop), number in reversed(self._writers.items()):
            if start < part[1] and part[0] < stop:
                return number
        return None

    def writer_of_just(self, part: Part) -> int | None:
        return self._writers.get(part)

    def note_writer(self, owner: object, part: Part, number: int, whole: bool) -> None:
        if whole or owner is not self.owner:
            self.owner = owner
            self._writers = {part: number}
            return
        self._writers.pop(part, None)
        self._writers[part] = number
        if len(self._writers) > _MOST_PARTS:
            del self._writers[next(iter(self._writers))]

    def is_untouched(self) -> bool:
        return self._blank and self._written is None

    def is_written(self, x: Tensor, size: int) -> bool:
        """Whether each element of `x` has been. Its storage has `size` bytes."""
        if not self._blank:
            return True
        if self._written is None:
            return False
        flags = self._flags(x, size)
        return flags is None or bool(flags.all())

    def mark(self, x: Tensor, size: int, written: bool) -> None:
        """Note that the elements of `x` now have values, or have been given those of unwritten ones."""
        if x.nbytes == size:
            self._blank = not written
            self._written = None
        elif self._blank or not written:
            if self._written is None:
                self._written = (np.zeros if self._blank else np.ones)(size // x.itemsize, bool)
                self._blank = True
            if (flags := self._flags(x, size)) is not None:
                flags[...] = written

    def _flags(self, x: Tensor, size: int) -> np.ndarray | None:
        """Those of the elements of `x`. A storage that is resized, or used for other dtypes too, counts as written."""
        assert self._written is not None
        if len(self._written) != size // x.itemsize:
            self._blank = False
            self._written = None
            return None
        return np.ndarray(tuple(x.shape), bool, self._written, int(x.storage_offset()), x.stride())
