"""The shapes of the multiplying kernel's work, and what it is told."""

from typing import NamedTuple

from ....._arithmetic.ops import Word
from ..vectors import VECTOR
from .instructions import HEIGHT, WORDS

STRIPS = 3
WIDTH = STRIPS * WORDS
GROUP = 64  # the rows whose doubts are redone together
TILE_SIZE = HEIGHT * STRIPS * VECTOR
CODE = 2  # the bytes of a result


class Job(NamedTuple):
    """The product of some packed rows and columns.

    Attributes:
        length: How many products a result has.
        listed: The address of the workspace's list of doubts.
        progress: The address of a `Progress`, which the kernel updates.
        terms: For results that go by way of float32, the address of a float32 to add to each row's.
        item_terms: How many of those lie between one item's and the next's.
        segment: How many words each segment of such a sum has.
    """

    out: Word
    items: Word
    rows: Word
    columns: Word
    item_stride: Word
    row_stride: Word
    length: Word
    listed: Word
    progress: Word
    terms: Word
    item_terms: Word
    segment: Word


class Progress(NamedTuple):
    """
    Attributes:
        credit: How many more results may be redone, before a float64 product would have been the quicker.
        item, column, row: The corner at which the credit ran out, if it did.
    """

    credit: Word
    item: Word
    column: Word
    row: Word


class Group(NamedTuple):
    """Up to GROUP rows by WIDTH columns of one item.

    Attributes:
        x_line, y_line: The numbers of its first packed row and column.
    """

    out: Word
    rows: Word
    columns: Word
    x_line: Word
    y_line: Word
    terms: Word
