"""Tensors that stay on disk until they are read, and the files that hold them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from .errors import parse_errors

PIECE = 1 << 18
"""Elements read at a time: few enough to stay in the processor's cache."""

FileFormat = Literal["safetensors", "npy", "npz", "torch"]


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
        """As stored: files pack two float4 values into a byte."""
        return self.size // 2 if self.dtype.name == "float4_e2m1fn" else self.size * self.dtype.itemsize

    def read(self) -> np.ndarray:
        whole = np.empty(self.size, self.dtype)
        for index, piece in enumerate(self.pieces()):
            whole[index * PIECE : (index + 1) * PIECE] = piece
        return whole.reshape(self.shape)


class RawEntry(NamedTuple):
    """An entry as its file stores it, which can be copied to another file of that format."""

    header: dict[str, Any]
    data: Tensor


@dataclass
class Checkpoint:
    """A file, or an index with its shards.

    Attributes:
        format: That of the file, or of the first shard.
        unreadable: Why each of these entries can't be read. It matters only if the entry is asked for.
        raw: The bytes of those entries, unless `nest` keeps them.
        metadata: What the file holds beside tensors.
        nest: Puts arrays, by name, back among the containers and other values of a torch file.
        shards: The files that the index lists.
    """

    path: Path
    format: FileFormat
    tensors: dict[str, Tensor] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    raw: dict[str, RawEntry] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    nest: Callable[[Mapping[str, np.ndarray]], Any] | None = None
    shards: list["Checkpoint"] = field(default_factory=list)

    @property
    def values(self) -> dict[str, str]:
        """The metadata, less the mark that says which framework saved the file."""
        return {key: value for key, value in self.metadata.items() if key != "format"}


class Source(NamedTuple):
    """A file or a member of an archive, with the words that name it in errors."""

    path: Path
    kind: str
    open: Callable[[], IO[bytes]]

    def tensor(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], step: int = PIECE) -> Tensor:
        """The elements that start at this offset."""

        def pieces() -> Iterator[np.ndarray]:
            with parse_errors(self.path, self.kind), self.open() as stream:
                stream.seek(offset)
                for start in range(0, prod(shape), step):
                    piece = np.empty(min(step, prod(shape) - start), dtype)
                    if stream.readinto(piece.view(np.uint8)) != piece.nbytes:  # type: ignore[attr-defined]
                        raise EOFError("it ends inside a tensor")
                    yield piece if dtype.isnative else piece.astype(dtype.newbyteorder("="))

        return Tensor(dtype if dtype.isnative else dtype.newbyteorder("="), shape, pieces)


def unpack_float4(packed: np.ndarray) -> np.ndarray:
    """Two values from each byte of a vector, the low half first."""
    return np.stack([packed & 15, packed >> 4], axis=1).reshape(-1).view("float4_e2m1fn")


def pack_float4(values: np.ndarray) -> np.ndarray:
    codes = values.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def write_pieces(stream: IO[bytes], tensor: Tensor) -> None:
    for piece in tensor.pieces():
        stored = pack_float4(piece) if piece.dtype.name == "float4_e2m1fn" else piece
        stream.write(np.ascontiguousarray(stored).view(np.uint8).data)
