"""How the float64 routes lay out a workspace. Their kernels find its parts at fixed offsets.

A strip holds LANES lines of an operand as float64, interleaved: a vector for each step along the summed axis.
"""

from itertools import accumulate

from ...._arithmetic.ops import Word
from .vectors import VECTOR, whole_vectors
from .workspace import ARENA, ARENA_SIZE

MOST_LINES = 8192  # of either operand in a block
X_BYTES, Y_BYTES, SUM_BYTES = 7 << 20, 1 << 20, 18 << 20

# What is known of each line, in a plane each: the sum of its squares, or its largest finite size if it is wide; its
# largest `unit_key`; its norm; and the power of two by which it is scaled.
_PLANE = 8 * (MOST_LINES + 40)
MEASURES = 4 * _PLANE
SIZE, KEY, NORM, SHIFT = range(0, MEASURES, _PLANE)

X_LINES, Y_LINES, Y_STRIPS, X_STRIPS, Y_SIZES, X_SIZES, SUMS, _END = accumulate(
    [ARENA, MEASURES, MEASURES, Y_BYTES, X_BYTES, Y_BYTES, 1 << 16, SUM_BYTES]
)
assert _END <= ARENA + ARENA_SIZE


def strip_size(length: Word) -> Word:
    """In bytes. The spare vector keeps neighbouring strips in different sets of the cache."""
    return (whole_vectors(length) + 1) * VECTOR
