"""The file of one thread's operators.

It has a line with its version, a line of JSON (`About`), and then chunks. A chunk is its length and then zlib's
compression of a `Chunk`. So a file that was cut short is whole up to its last chunk, and each step ends a chunk.
Numbers are little-endian. A row refers to an entry of a table by its number, which counts on from chunk to chunk.
"""

import struct
import zlib
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

MAGIC = b"lastbit log "
VERSION = 1
LENGTH = struct.Struct("<I")
_HEAD = struct.Struct("<IiB6I")
_LARGEST_CHUNK = 1 << 28
Kind = Literal["plain", "collective", "sharded", "readout", "fill"]
Phase = Literal["forward", "backward", "optimizer"]


class About(NamedTuple):
    """Whose file it is.

    Attributes:
        process: A name that no other process of the run has.
        parent: That of the process that started it.
        birth: Sorts the processes in the order in which the program started them.
        thread: Likewise for the threads of a process. That which began the log is 0.
        worker: Whether it is a daemon, as a DataLoader's worker is. Those may be stopped at any point.
    """

    process: str
    parent: str
    birth: list[int]
    thread: int
    worker: bool
    torch: str


class Operator(NamedTuple):
    """An entry of a table, in JSON, as are `Place` and `Form`.

    Attributes:
        kind: A "collective" has only its inputs hashed, as its results may come later. A "sharded" one may have
            exchanged values with other ranks. A "readout" gives a Python number. A "fill" draws in place.
    """

    name: str
    kind: Kind


class Place(NamedTuple):
    """Where an operator was called.

    Attributes:
        line: The innermost line of the user's own code, as "file:number".
        within: The line of a library that made the call for it.
        site: A hash of the text of those lines, which stays when they move.
        path: The same, with the text of each line that led there.
        forward: In a backward pass, the number of the place that recorded this part of it.
        with_grad: Whether autograd was recording.
        in_mode: Whether the thread was in the reproducible mode.
    """

    line: str
    within: str | None
    module: str | None
    site: int
    path: int
    phase: Phase
    forward: int | None
    with_grad: bool
    in_mode: bool


class Form(NamedTuple):
    dtype: str
    shape: list[int]
    strides: list[int]


class Role(IntEnum):
    READ = 0
    WRITTEN = 1
    GENERATOR = 2  # the state from which the operator drew
    REPLACED = 3  # what it wrote over, whole and unread


class Ending(IntEnum):
    NONE = 0  # the last chunk of a run that was killed has this too
    FINISHED = 1
    FAILED = 2


# The settings are the text of the other arguments, and each call has the next `tensors` rows of TENSOR.
CALL = np.dtype([("operator", "<u4"), ("settings", "<u4"), ("place", "<u4"), ("tensors", "<u4")])
TENSOR = np.dtype(
    [
        ("role", "u1"),
        ("hashed", "u1"),
        ("form", "<u4"),
        ("offset", "<u4"),  # in its storage
        ("source", "<u4"),  # how many calls ago this thread last wrote it, or 0
        ("entered", "<u4"),  # with no source, one more than the number of the place where it became a tensor, or 0
        ("values", "<u8"),  # this and the rest are from `_arithmetic/digests.py`
        ("order", "<u4"),
        ("projection", "<f8"),
        ("length", "<u2"),  # the root of the sum of squares, as a bfloat16
    ]
)


class Chunk(NamedTuple):
    """Some calls of one step, and the entries that they add to each table, a line each.

    Attributes:
        step: How many optimizer steps the process had finished.
        rank: The process's rank, or -1 if it has none yet.
    """

    step: int
    rank: int
    ending: int
    operators: bytes
    settings: bytes
    places: bytes
    forms: bytes
    calls: bytes
    tensors: bytes


def pack(chunk: Chunk) -> bytes:
    parts = chunk[3:]
    data = zlib.compress(b"".join([_HEAD.pack(*chunk[:3], *map(len, parts)), *parts]), 1)
    return LENGTH.pack(len(data)) + data


def unpack(data: bytes) -> Chunk:
    """From the bytes that follow the length."""
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(data, _LARGEST_CHUNK)
    step, rank, ending, *lengths = _HEAD.unpack_from(data)
    if not decompressor.eof or _HEAD.size + sum(lengths) != len(data):
        raise ValueError("a chunk has the wrong length")
    parts = []
    start = _HEAD.size
    for length in lengths:
        parts.append(data[start : start + length])
        start += length
    return Chunk(step, rank, ending, *parts)
