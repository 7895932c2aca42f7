"""Collects one thread's calls, and appends them to its file a chunk at a time."""

import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..._engines.cpu.interrupts import defer_signals
from ..._logs import format
from ..._logs.format import About, Chunk, Ending
from .hashing import Digest, fetch

_MOST_ENTRIES = 1 << 16
NO_SOURCE = -1
_FIELDS = "role", "hashed", "form", "offset", "source", "entered"
Row = tuple[int, bool, int, int, int, int, Digest]
"""The `_FIELDS` of a row of `format.TENSOR` and a digest. Its source is a call's number. A named tuple is slow."""


class Table:
    """Numbers some lines of text. One that is used again after very many others may get a second number."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._count = 0
        self._new: list[str] = []

    def number(self, line: str) -> int:
        number = self._numbers.get(line)
        if number is None:
            if len(self._numbers) >= _MOST_ENTRIES:
                self._numbers.clear()
            self._new.append(line + "\n")
            number = self._numbers[line] = self._count
            self._count += 1
        return number

    def add(self, record: tuple[object, ...]) -> int:
        return self.number(json.dumps(record, separators=(",", ":")))

    def take(self) -> bytes:
        """The lines that are new since the last call."""
        lines, self._new = self._new, []
        return "".join(lines).encode(errors="backslashreplace")


class Writer:
    """Its file is made when there is something to put in it.

    Attributes:
        count: The number of the next call.
    """

    def __init__(self, path: Path, about: About) -> None:
        self.operators, self.settings, self.places, self.forms = Table(), Table(), Table(), Table()
        self.count = 0
        self.waiting_rows = 0
        self._path = path
        self._unwritten = b"%s%d\n%s\n" % (format.MAGIC, format.VERSION, json.dumps(about._asdict()).encode())
        self._calls: list[tuple[int, int, int, list[Row]]] = []

    def add(self, operator: int, settings: int, place: int, rows: list[Row]) -> None:
        self._calls.append((operator, settings, place, rows))
        self.count += 1
        self.waiting_rows += len(rows) + 1

    def flush(self, step: int, rank: int, ending: Ending = Ending.NONE) -> None:
        if not (self._calls or (self.count and ending)):
            return
        with defer_signals():
            calls = np.array([(*call[:3], len(call[3])) for call in self._calls], format.CALL)
            tables = (table.take() for table in (self.operators, self.settings, self.places, self.forms))
            chunk = Chunk(step, rank, ending, *tables, calls.tobytes(), self._tensors(calls).tobytes())  # type: ignore[call-arg]
            self._calls = []
            self.waiting_rows = 0
            self._append(self._unwritten + format.pack(chunk))
            self._unwritten = b""

    def _tensors(self, calls: np.ndarray) -> np.ndarray:
        rows = [row for call in self._calls for row in call[3]]
        out = np.zeros(len(rows), format.TENSOR)
        if not rows:
            return out
        *numbers, digests = zip(*rows, strict=True)
        columns = {name: np.fromiter(each, np.int64, len(rows)) for name, each in zip(_FIELDS, numbers, strict=True)}
        for name in ("role", "hashed", "form", "offset", "entered"):
            out[name] = columns[name]
        sources = columns["source"]
        readers = np.repeat(np.arange(self.count - len(calls), self.count), calls["tensors"])
        out["source"] = np.where(sources == NO_SOURCE, 0, readers - sources)
        sums = np.frombuffer(fetch(list(digests)), np.uint64).reshape(len(rows), -1)
        out["values"] = (sums[:, 0] & 0xFFFFFFFF) | (sums[:, 1] << 32)
        out["order"] = sums[:, 2].astype(np.uint32)
        sums = sums * (columns["role"] == format.Role.WRITTEN)[:, None]  # an input's size is never used
        with np.errstate(all="ignore"):
            out["projection"] = sums[:, 3].view(np.float64)
            out["length"] = np.sqrt(sums[:, 4].view(np.float64)).astype(np.float32).view(np.uint32) >> 16
        return out

    def _append(self, data: bytes) -> None:
        """The file is open only meanwhile, so that no child inherits it, and no number of threads needs too many."""
        size = None
        try:
            with open(self._path, "ab") as file:
                size = file.tell()
                file.write(data)
        except OSError as error:
            if size is not None:
                with suppress(OSError):
                    os.truncate(self._path, size)
            raise OSError(
                error.errno,
                f"cannot write the log of operators ({error.strerror}), so it ends here. What it has so far still "
                "opens. Make room, or log to another folder",
                str(self._path.parent),
            ) from None
