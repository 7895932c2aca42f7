"""How alike layers are: in their values, from a sample of each, and in their names and classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..checks.patterns import TINY
from .layer import Layer
from .layouts import Layout, Shape, layouts, output_layouts, sample_places
from .sums import LARGEST_UNMASKED, MASK

_FAMILIES = {
    "norm": r"Norm(alization)?(\dd)?$",
    "attention": r"Attention$",
    "product": r"Linear|Dense|Conv(\d|$|Tr|_)|Einsum",
    "embedding": r"Embed",
    "pool": r"Pool(ing)?(\d[dD])?$",
    "activation": r"(?i)relu|gelu|silu|swish|tanh|sigmoid|softmax|activation|mish|^elu",
}
_LARGEST = 1e150  # its square is finite

# A correlation counts as a little less than the distance that it implies, and never as no distance at all.
_BY_CORRELATION = 1.1
_ABOVE_ONE = 1.001


@lru_cache(1024)
def family(kind: str) -> str | None:
    """What a class of layers does, as far as its name says."""
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, kind)), None)


def role(layer: Layer) -> str:
    """A layer's name without its numbers, which is the same in each block. A number in its last word stays."""
    head, dot, tail = re.split(r"([./])(?=[^./]*$)", "." + re.sub(r"#\d+", "", layer.name))
    return re.sub(r"\d+", "", head) + dot + (tail if head else re.sub(r"\d+", "", tail)) + layer.part


@lru_cache(4096)
def loose_role(role: str) -> str:
    return re.sub(r"\d+", "", role)


def words(layer: Layer) -> set[str]:
    return {word for name in (layer.label, *layer.aliases) for word in re.findall(r"[a-z]+|\d+", name.lower())}


def same_name(actual: Layer, expected: Layer) -> bool:
    return actual.label == expected.label


def ends_alike(actual: Layer, expected: Layer) -> bool:
    """Whether they have one name, but for a wrapper's prefix. A model is often wrapped to be exported."""
    short, long = sorted((actual.label, expected.label), key=len)
    return f".{long}".endswith(f".{short}")


def same_layer(actual: Layer, expected: Layer) -> bool:
    """Whether these are surely meant to be the same: they have one name and one class, or one family of classes."""
    if not same_name(actual, expected):
        return False
    return actual.kind == expected.kind or family(actual.kind) == family(expected.kind) == "activation"


def sampled(arrays: Sequence[np.ndarray], places: np.ndarray) -> np.ndarray:
    """A row for each array. What is not finite, or is a mask's stand-in for that, counts as zero."""
    with np.errstate(all="ignore"):
        rows = np.array([values.take(places) for values in arrays], np.float64)
    rows[~np.isfinite(rows)] = 0
    low = rows < MASK
    masked = np.where(low, 0, abs(rows)).max(1, keepdims=True) < LARGEST_UNMASKED
    return np.where(low & masked, 0, np.clip(rows, -_LARGEST, _LARGEST))


def distances(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between all rows: the distance, as a part of the larger norm, and the correlation."""
    own, other, dots = (expected**2).sum(1)[:, None], (actual**2).sum(1), expected @ actual.T
    distance = np.sqrt(np.maximum(own + other - 2 * dots, 0) / np.maximum(np.maximum(own, other), TINY))
    expected, actual = (rows - rows.mean(1, keepdims=True) for rows in (expected, actual))
    norms = np.sqrt((expected**2).sum(1))[:, None] * np.sqrt((actual**2).sum(1))
    return distance, expected @ actual.T / np.maximum(norms, TINY)


class Resemblance(NamedTuple):
    """Matrices with a row for each expected layer and a column for each actual one, each in its best layout.

    Attributes:
        distance: Infinite where the sizes differ.
        spread: How far apart the sorted samples are, which no permutation changes.
        choice: The layout's place in `options`.
    """

    distance: np.ndarray
    correlation: np.ndarray
    spread: np.ndarray
    choice: np.ndarray
    options: list[Layout]

    def layout(self, row: int, column: int) -> Layout | None:
        return self.options[self.choice[row, column]] if np.isfinite(self.distance[row, column]) else None


def resemblance(actual: Sequence[Layer], expected: Sequence[Layer], outputs: bool = False) -> Resemblance:
    grid = len(expected), len(actual)
    found = Resemblance(np.full(grid, np.inf), np.zeros(grid), np.ones(grid), np.zeros(grid, np.int32), [])
    columns_by_size: dict[int, dict[Shape, list[int]]] = defaultdict(lambda: defaultdict(list))
    rows_by_shape: dict[Shape, list[int]] = defaultdict(list)
    for column, layer in enumerate(actual):
        columns_by_size[layer.values.size][layer.values.shape].append(column)
    for row, layer in enumerate(expected):
        rows_by_shape[layer.values.shape].append(row)
    for shape, rows in rows_by_shape.items():
        size = expected[rows[0]].values.size
        own = sampled([expected[row].values for row in rows], sample_places(size))
        for other_shape, columns in columns_by_size[size].items():
            cells, best = np.ix_(rows, columns), np.full((len(rows), len(columns)), np.inf)
            for layout in (output_layouts if outputs else layouts)(other_shape, shape):
                other = sampled([actual[column].values for column in columns], layout.places(other_shape, shape))
                distance, correlation = distances(own, other)
                # Among unrelated values some transposition is always a little nearer.
                cost = np.minimum(distance, _BY_CORRELATION * np.sqrt(_ABOVE_ONE - abs(correlation))) * (
                    1 + layout.transposes / 2
                )
                better = cost < best
                best[better] = cost[better]
                new = distance, correlation, distances(np.sort(own), np.sort(other))[0], np.array(len(found.options))
                for matrix, values in zip(found[:4], new, strict=True):
                    matrix[cells] = np.where(better, values, matrix[cells])
                found.options.append(layout)
    return found
