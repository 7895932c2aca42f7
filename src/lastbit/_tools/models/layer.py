"""What a capture holds for each array that a model computed."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..._frameworks.layers import Scales

TAP, OUTPUT = "tap", "output"


@cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


@cache
def unit(precision: str) -> float:
    """The largest relative error of one rounding."""
    return 2.0**-11 if precision == "tf32" else float(ml_dtypes.finfo(np.dtype(precision)).eps) / 2


def is_16_bit(precision: str) -> bool:
    """Whether this format is far coarser than the float32 in which its sums are taken. TF32 is too."""
    return unit(precision) > 2**-20


def coarser(*precisions: str) -> str:
    return max(precisions, key=unit)


@dataclass(frozen=True)
class Noise:
    """How far a layer moved when all before it were moved by a rounding. Squares are means over the runs.

    Attributes:
        square: The mean square of the change.
        largest: The largest change of an element.
        slope: The size of the part of the change that is a factor on the whole layer.
        slices: For each axis longer than 1, the mean square in each slice along it; or nothing if slices are small.
        counted: The part of the squares that counts in 16 bits. The rest is the moved constants', beyond their bound.
        offset: For a product of integers, how far the mean of a typical row may move.
    """

    square: float
    largest: float
    slope: float
    slices: tuple[np.ndarray, ...]
    runs: int = 1
    counted: float = 1.0
    offset: float | None = None


@dataclass(frozen=True)
class Circumstances:
    """What a capture knows beside its layers.

    Attributes:
        notes: Clauses on whatever limits it.
        inputs: The mean magnitude of the inputs of each size. No layout changes it, and other inputs would.
        padded: For a padded batch, whether each position of each sequence is padding.
        scales: The ways in which its layers could be seen to be quantised.
    """

    notes: list[str]
    repeatable: bool
    inputs: dict[str, float]
    padded: list[list[bool]]
    scales: list[Scales]


class Piece(NamedTuple):
    """What `indices` pick along some `axes` of a layer, and which `rows` of a gathered layer that gives."""

    layer: "Layer"
    axes: tuple[int, ...]
    indices: tuple[np.ndarray, ...]
    rows: np.ndarray


class Source(NamedTuple):
    """The pieces of a gathered layer, and the axes of it that their rows fill."""

    pieces: tuple[Piece, ...]
    axes: tuple[int, ...]


@dataclass(eq=False)
class Layer:
    """One result of one call of a layer, or one of the model's outputs.

    Attributes:
        name: The layer's name, with `#2` for its second call.
        part: Which of the call's results this is. It is empty for the main one.
        kind: The layer's class, or `TAP` or `OUTPUT`.
        precision: The coarsest format that the model had used by then.
        index: Its place among the capture's layers.
        ancestors: A bit for the index of each layer that it was computed from, if the framework shows that.
        aliases: The labels of later layers that gave the same values, such as a container that ends in this layer.
        noise: None if no moved value reached it.
        quantised: The quantised format whose noise that is, if it is no float's.
        source: None for a layer as it was recorded. Else what it was gathered from, to be paired.
    """

    name: str
    part: str
    kind: str
    values: np.ndarray
    precision: str
    index: int
    ancestors: int | None = None
    aliases: list[str] = field(default_factory=list)
    noise: Noise | None = None
    quantised: str | None = None
    source: Source | None = None

    @property
    def label(self) -> str:
        return self.name + self.part

    @property
    def is_output(self) -> bool:
        return self.kind == OUTPUT

    @property
    def is_float(self) -> bool:
        return is_float(self.values.dtype)
