"""Says where an output's wrong elements lie, unless chance could have put them there."""

import numpy as np

from ..checks.patterns import Pattern, indices_hit
from ..wording import first_few, join_with_and

_TILES = (1024, 512, 256, 128, 64, 32, 16, 8, 4, 2)
_SMALLEST_PARTIAL_TILE = 8
"""The last few indices are past some smaller tile by chance."""

# A period must show in so many tiles, and in this share of them.
_FEWEST_TILES = 3
_MOST_TILES = 0.7

_CHANCE = 1e-4
"""How seldom scattered elements may fall into a region that is named."""
_MOST = 0.6
"""The share of a range that counts as most of it."""

# Scattered slices are named if each has so many wrong elements, and this share of all its own.
_FEWEST_PER_SLICE = 4
_SHARE_OF_A_SLICE = 0.3

_MOST_NAMED = 6
"""More would not fit on a line."""

# A border or a triangle is named in a matrix of such sides, with so many wrong elements, up to this share of it.
_SMALLEST_SIDE = 4
_FEWEST_IN_A_REGION = 8
_LARGEST_REGION = 0.7

_BORDER = 3
"""The width that the padding of a 7 × 7 convolution reaches."""


def slices(wrong: np.ndarray, possible: np.ndarray) -> Pattern | None:
    """The indices along each axis to which the wrong elements keep, among those that could have been wrong."""
    found = [pattern for axis in range(wrong.ndim) if (pattern := _along(wrong, possible, axis))]
    if not found:
        return None
    name = "tile_edges" if any(pattern.name == "tile_edges" for pattern in found) else "slices"
    return Pattern(name, join_with_and([pattern.words for pattern in found]))


def _along(wrong: np.ndarray, possible: np.ndarray, axis: int) -> Pattern | None:
    length = wrong.shape[axis]
    hit = indices_hit(wrong, axis)
    if hit.size == length or np.array_equal(hit, indices_hit(possible, axis)):
        return None
    noun = {1: "column", 2: "row"}.get(wrong.ndim - axis, "") if wrong.ndim > 1 else "element"
    plural = f"{noun}s" if noun else "indices"
    suffix = "" if noun else f" of axis {axis}"
    if (tile := _period(hit, length)) is not None:
        offsets = join_with_and([str(offset) for offset in np.unique(hit % tile)])
        return Pattern("tile_edges", f"{plural}{suffix} that are {offsets} modulo {tile}")

    count = int(wrong.sum())
    first = int(hit[0])
    last = int(hit[-1])
    if hit.size == 1 and count >= _FEWEST_PER_SLICE:
        return Pattern("slices", f"{noun or 'index'} {first}{suffix}{_partial_tile(first, last, length)}")
    span = last - first + 1
    is_dense = count > _MOST * hit.size * possible.sum() / length
    is_a_range = hit.size > _MOST * span and (is_dense or span <= _MOST * length)
    if is_a_range and (span / length) ** count < _CHANCE:
        return Pattern("slices", f"{plural} {first} to {last}{suffix}{_partial_tile(first, last, length)}")
    is_full = count >= _FEWEST_PER_SLICE * hit.size and count >= _SHARE_OF_A_SLICE * hit.size * wrong.size / length
    if is_full and hit.size <= length / 2:
        return Pattern("slices", f"{plural} {first_few(map(str, hit), _MOST_NAMED)}{suffix}")
    return None


def _period(hit: np.ndarray, length: int) -> int | None:
    """A tile's size, if the indices keep to one or two places in most tiles."""
    for tile in _TILES:
        offsets = np.unique(hit % tile).size
        tiles = np.unique(hit // tile).size
        is_in_most_tiles = tiles >= max(_FEWEST_TILES, _MOST_TILES * (length // tile))
        is_regular = is_in_most_tiles and hit.size >= _MOST_TILES * offsets * tiles
        # Two places that are half a tile apart are one place in a smaller tile.
        has_two_places = offsets == 2 < tile and np.unique(hit % (tile // 2)).size == 2
        if is_regular and (offsets == 1 or has_two_places):
            return tile
    return None


def _partial_tile(first: int, last: int, length: int) -> str:
    if last != length - 1 or not first:
        return ""
    for tile in _TILES:
        if tile >= _SMALLEST_PARTIAL_TILE and length % tile and first == length - length % tile:
            return f" (past the last whole tile of {tile})"
    return ""


def region(wrong: np.ndarray) -> Pattern | None:
    """The smallest triangle or border of the last two axes that holds all the wrong elements."""
    count = int(wrong.sum())
    if wrong.ndim < 2 or min(wrong.shape[-2:]) < _SMALLEST_SIDE or count < _FEWEST_IN_A_REGION:
        return None
    rows, columns = np.nonzero(wrong)[-2:]
    height, width = wrong.shape[-2:]
    i, j = np.ogrid[:height, :width]
    depth = np.minimum(np.minimum(i, height - 1 - i), np.minimum(j, width - 1 - j))
    regions = {
        Pattern("triangle", "on the diagonal of its last two axes, so look at the mask"): i == j,
        Pattern("triangle", "above the diagonal of its last two axes, so look at the mask"): i < j,
        Pattern("triangle", "below the diagonal of its last two axes, so look at the mask"): i > j,
        Pattern("edges", "at the edges of its last two axes, so look at the padding"): depth < _BORDER,
        Pattern("edges", "on the outermost rows and columns, so look at the padding"): depth == 0,
    }
    for pattern, inside in sorted(regions.items(), key=lambda item: item[1].sum()):
        share = inside.mean()
        if inside[rows, columns].all() and share < _LARGEST_REGION and share**count < _CHANCE:
            return pattern
    return None
