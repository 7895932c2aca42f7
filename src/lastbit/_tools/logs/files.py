"""Reads one thread's file: once from end to end, and then again wherever a call's details are wanted."""

import json
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..._logs import format
from ..._logs.format import About, Chunk, Ending, Form, Operator, Place, Role
from ..checkpoints.errors import UserError

_BATCH_BYTES = 1 << 21
_LONGEST_LINE = 1 << 16
_NO_CHECKSUM = bytes(4)


class Lines:
    """A table. It may have millions of entries, so they stay as bytes."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array("Q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._text[self._ends[number] : self._ends[number + 1] - 1])

    def extend(self, text: bytes) -> None:
        for line in text.split(b"\n")[:-1]:
            self._ends.append(self._ends[-1] + len(line) + 1)
        self._text += text


class Batch(NamedTuple):
    """The calls of some chunks in a row.

    Attributes:
        starts: Where each call's rows of `tensors` start, and where the last one's stop.
    """

    calls: np.ndarray
    tensors: np.ndarray
    starts: np.ndarray
    steps: np.ndarray


class Tensor(NamedTuple):
    """A row of `format.TENSOR`, but its source is a call's number, and its form and place have been looked up."""

    hashed: bool
    form: Form
    offset: int
    source: int | None
    entered: Place | None
    values: int
    order: int
    projection: float
    length: float

    def equals(self, other: "Tensor") -> bool:
        return self.values == other.values and self.order == other.order


class Call(NamedTuple):
    operator: Operator
    settings: dict[str, str]
    place: Place
    forward: Place | None
    step: int
    reads: list[Tensor]
    writes: list[Tensor]
    generators: list[Tensor]


class ThreadFile:
    """Its tables are complete once `batches` has been run through.

    Attributes:
        about: None if it was cut short before its first whole chunk.
        rank: None if the process never had one.
        steps: How many optimizer steps it had finished at its last chunk.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            about = self._read_start(file)
            self._start = file.tell()
            last = _last_chunk(file) if about else None
        self.about = about if last else None
        self.rank = last.rank if last and last.rank >= 0 else None
        self.ending = Ending(last.ending) if last else Ending.NONE
        self.steps = last.step if last else 0
        self.operators, self.settings, self.places, self.forms = Lines(), Lines(), Lines(), Lines()
        self._firsts = [0]  # the number of each batch's first call
        self._offsets: list[int] = []
        self._batch = lru_cache(4)(self._read_again)

    def __len__(self) -> int:
        return self._firsts[-1]

    def batches(self, advance: Callable[[int], None]) -> Iterator[Batch]:
        """Each in turn. `advance` is told of the bytes that have been read."""
        with open(self.path, "rb") as file:
            file.seek(self._start)
            while True:
                offset = file.tell()
                if not (chunks := _read_chunks(file)):
                    return
                for chunk in chunks:
                    self._note(chunk)
                batch = _joined(chunks)
                self._offsets.append(offset)
                self._firsts.append(len(self) + len(batch.calls))
                advance(file.tell() - offset)
                yield batch

    def _read_start(self, file: BinaryIO) -> About | None:
        first, second = file.readline(_LONGEST_LINE), file.readline(_LONGEST_LINE)
        if not (first.startswith(format.MAGIC) or format.MAGIC.startswith(first)):
            raise UserError(f"{self.path}: is no part of a log; move it out of the folder")
        if first.endswith(b"\n") and (version := int(first.removeprefix(format.MAGIC))) != format.VERSION:
            raise UserError(f"{self.path}: has version {version}, and this lastbit reads {format.VERSION}; upgrade it")
        return About(**json.loads(second)) if second.endswith(b"\n") else None

    def _note(self, chunk: Chunk) -> None:
        self.operators.extend(chunk.operators)
        self.settings.extend(chunk.settings)
        self.places.extend(chunk.places)
        self.forms.extend(chunk.forms)

    def _read_again(self, index: int) -> Batch:
        with open(self.path, "rb") as file:
            file.seek(self._offsets[index])
            return _joined(_read_chunks(file))

    def operator(self, number: int) -> Operator:
        return Operator(*json.loads(self.operators[number]))

    def place(self, number: int) -> Place:
        return Place(*json.loads(self.places[number]))

    def form(self, number: int) -> Form:
        return Form(*json.loads(self.forms[number]))

    def call(self, number: int, base: int) -> Call:
        """Its sources are counted from `base`."""
        index = bisect_right(self._firsts, number) - 1
        batch = self._batch(index)
        row = number - self._firsts[index]
        operator, settings, place_number, _ = batch.calls[row].item()
        by_role: dict[int, list[Tensor]] = {role: [] for role in Role}
        for fields in batch.tensors[batch.starts[row] : batch.starts[row + 1]].tolist():
            role, hashed, form, offset, distance, entered, values, order, projection, length = fields
            source = base + number - distance if distance else None
            entry = self.place(entered - 1) if entered else None
            length = float(np.uint32(length << 16).view(np.float32))
            tensor = Tensor(bool(hashed), self.form(form), offset, source, entry, values, order, projection, length)
            by_role[role].append(tensor)
        place = self.place(place_number)
        forward = None if place.forward is None else self.place(place.forward)
        texts = filter(None, self.settings[settings].decode(errors="replace").split("\t"))
        named = dict(text.partition("=")[::2] for text in texts)
        tensors = by_role[Role.READ], by_role[Role.WRITTEN], by_role[Role.GENERATOR]
        return Call(self.operator(operator), named, place, forward, int(batch.steps[row]), *tensors)


def _whole_chunks(file: BinaryIO) -> Iterator[int]:
    """The length of each, with the file at its data. A killed run may leave part of one, and lost power zeros."""
    size = os.fstat(file.fileno()).st_size
    while len(head := file.read(format.LENGTH.size)) == format.LENGTH.size:
        (length,) = format.LENGTH.unpack(head)
        if not 0 < length <= size - file.tell() or _ends_in_zeros(file, length):
            file.seek(0, os.SEEK_END)
            return
        yield length


def _ends_in_zeros(file: BinaryIO, length: int) -> bool:
    """Whether the chunk that starts here has lost its checksum."""
    start = file.tell()
    file.seek(start + length - len(_NO_CHECKSUM))
    checksum = file.read(len(_NO_CHECKSUM))
    file.seek(start)
    return checksum == _NO_CHECKSUM


def _last_chunk(file: BinaryIO) -> Chunk | None:
    stop = length = 0
    for length in _whole_chunks(file):
        stop = file.seek(length, os.SEEK_CUR)
    file.seek(stop - length)
    return format.unpack(file.read(length)) if length else None


def _read_chunks(file: BinaryIO) -> list[Chunk]:
    """A batch's worth."""
    chunks = []
    size = 0
    for length in _whole_chunks(file):
        chunks.append(format.unpack(file.read(length)))
        size += len(chunks[-1].calls) + len(chunks[-1].tensors)
        if size >= _BATCH_BYTES:
            break
    return chunks


def _joined(chunks: list[Chunk]) -> Batch:
    calls = np.frombuffer(b"".join(chunk.calls for chunk in chunks), format.CALL)
    tensors = np.frombuffer(b"".join(chunk.tensors for chunk in chunks), format.TENSOR)
    starts = np.concatenate([[0], np.cumsum(calls["tensors"], dtype=np.int64)])
    if starts[-1] != len(tensors):
        raise ValueError("its calls and tensors do not fit together")
    counts = [len(chunk.calls) // format.CALL.itemsize for chunk in chunks]
    return Batch(calls, tensors, starts, np.repeat([chunk.step for chunk in chunks], counts))
