"""Where the blocks of an array lie."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Tiling(NamedTuple):
    """An array in C order as a stack of matrices, cut into blocks. Those at a matrix's far edges may be smaller.

    The blocks' scales lie in C order too. A band is one row of blocks.
    """

    rows: int
    columns: int
    height: int
    width: int

    @classmethod
    def of(cls, shape: Sequence[int], lengths: Mapping[int, int]) -> "Tiling":
        """For an array that is not empty, whose blocks have these lengths along one axis or along the last two."""
        axis = min(lengths)
        rows, columns = shape[axis], math.prod(shape[len(shape) + axis + 1 :])
        height, width = min(lengths[axis], rows), min(lengths.get(axis + 1, 1), columns)
        if columns == 1:
            rows, columns, height, width = 1, rows, 1, height
        if height == 1 and columns % width == 0:
            rows, columns = 1, math.prod(shape)
        return cls(rows, columns, height, width)

    @property
    def bands(self) -> int:
        """In each matrix."""
        return -(-self.rows // self.height)

    @property
    def across(self) -> int:
        """The number of blocks in a band."""
        return -(-self.columns // self.width)

    def count(self, size: int) -> int:
        """The number of blocks in an array of this many elements."""
        return size // (self.rows * self.columns) * self.bands * self.across
