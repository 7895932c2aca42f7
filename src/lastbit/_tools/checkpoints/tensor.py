"""Tensors that stay on disk until they are read, and the files that hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from .errors import UserError

PIECE = 1 << 18
"""Elements read at a time: few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Tensor:
    """`pieces()` gives the elements in C order and native byte order, as vectors of `PIECE` with a shorter last one."""

    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[np.ndarray]]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> np.ndarray:
        whole = np.empty(self.size, self.dtype)
        for index, piece in enumerate(self.pieces()):
            whole[index * PIECE : (index + 1) * PIECE] = piece
        return whole.reshape(self.shape)


@dataclass
class Checkpoint:
    """A file, or a folder of shards.

    Attributes:
        unreadable: Why each of these entries can't be read. It matters only if the entry is asked for.
        metadata: What the file holds beside tensors.
        nest: Puts arrays, by name, back among the containers and other values of a torch file.
        shards: The files of a folder.
        index: The file that lists those shards.
    """

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    nest: Callable[[Mapping[str, np.ndarray]], Any] | None = None
    shards: list["Checkpoint"] = field(default_factory=list)
    index: Path | None = None

    def select(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> dict[str, Tensor]:
        """The tensors whose names pass the filters."""
        for name, reason in self.unreadable.items():
            if wanted(name, include, exclude):
                raise UserError(f"{self.path}: can't read {name!r}: {reason}")
        return {name: tensor for name, tensor in self.tensors.items() if wanted(name, include, exclude)}


def wanted(name: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    """Whether a name matches one of `include`, if there are any, and none of `exclude`."""

    def matches(patterns: Sequence[str]) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)

    return (not include or matches(include)) and not matches(exclude)


def read_pieces(stream: IO[bytes], dtype: np.dtype, size: int, step: int = PIECE) -> Iterator[np.ndarray]:
    """The next `size` elements of a stream."""
    for start in range(0, size, step):
        piece = np.empty(min(step, size - start), dtype)
        if stream.readinto(piece.view(np.uint8)) != piece.nbytes:  # type: ignore[attr-defined]
            raise EOFError("it ends inside a tensor")
        yield piece if dtype.isnative else piece.astype(dtype.newbyteorder("="))


def split(array: np.ndarray) -> Iterator[np.ndarray]:
    """The pieces of an array that is already in memory."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, PIECE):
        yield flat[start : start + PIECE]


def write_pieces(stream: IO[bytes], tensor: Tensor) -> None:
    for piece in tensor.pieces():
        stream.write(np.ascontiguousarray(piece).view(np.uint8).data)
