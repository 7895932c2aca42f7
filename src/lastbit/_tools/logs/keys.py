"""Boils each call down to a few numbers, so that millions can be paired in NumPy."""

import math
import zlib
from array import array
from collections.abc import Callable
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from ..._logs.format import Role
from .files import Batch, ThreadFile


class Flag(IntFlag):
    READOUT = 1  # it gives a Python number, and is never paired
    FILL = 2  # it draws in place
    COPY = 4  # its one result is its one input
    OPTIMIZER = 8
    TRIVIAL = 16  # it gives one number, or only zeros
    UNHASHED = 32  # none of its results is hashed
    DRAWS = 64
    WITH_GRAD = 128


class Keys(NamedTuple):
    """An array for each, with an element for each call. All but the last two are hashes.

    Attributes:
        values: Of its results, whatever their order. A call whose results were not hashed has that of its inputs.
        order: Of their order.
        reads: Of its inputs, in order.
        made: Of those inputs that a logged call made.
        whole: Of all that decides its results.
        shapes: Of its tensors' shapes and dtypes.
        sizes: Of their numbers of elements.
        name: Of its operator, whether in place, on a list or neither.
        site: Of that and the text of its lines.
        path: Of that and the text of the lines that led there.
        turn: Of its site and its module, if the order in which it meets its inputs matters. Otherwise 0.
    """

    values: np.ndarray
    order: np.ndarray
    reads: np.ndarray
    made: np.ndarray
    whole: np.ndarray
    shapes: np.ndarray
    sizes: np.ndarray
    name: np.ndarray
    site: np.ndarray
    path: np.ndarray
    turn: np.ndarray
    step: np.ndarray
    flags: np.ndarray

    def having(self, flag: Flag) -> np.ndarray:
        return self.flags & np.uint8(flag) != 0


class Links(NamedTuple):
    """Each of `readers` took a result of the call beside it in `sources`. The `replaced` calls were written over.

    Each of `editors` changed in place a result of the call beside it in `edited`.
    """

    readers: np.ndarray
    sources: np.ndarray
    replaced: np.ndarray
    editors: np.ndarray
    edited: np.ndarray


class Weights(NamedTuple):
    """Hashes by which a resumed run is known.

    Attributes:
        first: Of each tensor that was read or written before the first step.
        updated: Of each that an optimizer wrote, at the step beside it in `steps`. Only a call's first result counts.
    """

    first: np.ndarray
    updated: np.ndarray
    steps: np.ndarray


def mix(*parts: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row of some arrays of integers, by splitmix64's finalizer."""
    x = np.full(len(parts[0]), 0x9E3779B97F4A7C15, np.uint64)
    for part in parts:
        x += part.astype(np.uint64, copy=False)
        x ^= x >> 30
        x *= np.uint64(0xBF58476D1CE4E5B9)
        x ^= x >> 27
        x *= np.uint64(0x94D049BB133111EB)
        x ^= x >> 31
    return x


def _hash(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode(errors="replace"))


def family(name: str) -> str:
    return name.replace("._foreach_", ".").removesuffix("_")


class _Columns:
    """Some numbers for each entry of a table, which grows."""

    def __init__(self, count: Callable[[], int], describe: Callable[[int], tuple[int, ...]], width: int) -> None:
        self._count = count
        self._describe = describe
        self._width = width
        self._numbers = array("I")

    def at(self, entries: np.ndarray) -> np.ndarray:
        for number in range(len(self._numbers) // self._width, self._count()):
            self._numbers.extend(self._describe(number))
        return np.frombuffer(self._numbers, np.uint32).reshape(-1, self._width)[entries].T


class _Rows:
    """A batch's tensors, with the number of each one's call in `owners`."""

    def __init__(self, batch: Batch) -> None:
        self._starts = batch.starts
        self.tensors = tensors = batch.tensors
        self.owners = np.repeat(np.arange(len(batch.calls)), batch.calls["tensors"])
        self.values = tensors["values"].copy()
        self.order = tensors["order"].copy()
        self.has_source = tensors["source"] != 0
        self.is_read = tensors["role"] == Role.READ
        self.is_state = tensors["role"] == Role.GENERATOR
        self.is_written = tensors["role"] == Role.WRITTEN
        self.is_result = self.is_written & (tensors["hashed"] != 0)

    def _running(self, terms: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(terms) + 1, np.uint64)
        np.cumsum(terms.astype(np.uint64, copy=False), out=sums[1:])
        return sums

    def total(self, terms: np.ndarray | int, chosen: np.ndarray) -> np.ndarray:
        """For each call, over its chosen tensors."""
        return np.diff(self._running(np.where(chosen, terms, 0))[self._starts])

    def places_among(self, chosen: np.ndarray) -> np.ndarray:
        """For each tensor, how many chosen ones of its call come before it."""
        counts = self._running(chosen)
        return counts[:-1] - counts[self._starts[self.owners]]


class KeyMaker:
    """For the batches of one file, in order."""

    def __init__(self, file: ThreadFile) -> None:
        self._file = file
        self._done = 0
        self._operators = _Columns(file.operators.__len__, self._of_operator, 2)
        self._settings = _Columns(file.settings.__len__, lambda number: (zlib.crc32(file.settings[number]),), 1)
        self._places = _Columns(file.places.__len__, self._of_place, 5)
        self._forms = _Columns(file.forms.__len__, self._of_form, 2)

    def _of_operator(self, number: int) -> tuple[int, ...]:
        name, kind = self._file.operator(number)
        return _hash(family(name)), {"readout": Flag.READOUT, "fill": Flag.FILL}.get(kind, 0)

    def _of_place(self, number: int) -> tuple[int, ...]:
        place = self._file.place(number)
        module = _hash(place.module) if place.phase == "forward" and place.module else 0
        is_direct = place.phase == "forward" and place.within is None
        flags = Flag.OPTIMIZER * (place.phase == "optimizer") | Flag.WITH_GRAD * place.with_grad
        return place.site, place.path, module, is_direct, flags

    def _of_form(self, number: int) -> tuple[int, ...]:
        dtype, shape, _ = self._file.form(number)
        return _hash(dtype, shape), math.prod(shape) % 2**32

    def describe(self, batch: Batch) -> tuple[Keys, Links, Weights]:
        rows = _Rows(batch)
        keys = self._keys(batch, rows)
        found = keys, self._links(rows), self._weights(rows, keys)
        self._done += len(batch.calls)
        return found

    def _keys(self, batch: Batch, rows: _Rows) -> Keys:
        name, kind = self._operators.at(batch.calls["operator"])
        (settings,) = self._settings.at(batch.calls["settings"])
        site, path, module, is_direct, state = self._places.at(batch.calls["place"])
        shape, size = self._forms.at(batch.tensors["form"])
        results = rows.total(1, rows.is_result)
        draws = rows.total(1, rows.is_state) > 0

        telling = np.where(results[rows.owners] > 0, rows.is_result, rows.is_read)
        order = rows.total(rows.order, telling)
        values = rows.total(rows.values, telling) + np.where(results == 0, mix(name), 0)
        values += np.where(draws, mix(order), 0)  # any two permutations, and many masks, have the same values

        inputs = mix(rows.values, rows.order, np.where(rows.is_state, 0, rows.places_among(rows.is_read)))
        reads = rows.total(inputs, rows.is_read | rows.is_state)
        counted = rows.is_read | rows.is_written
        positions = rows.places_among(counted)
        shapes = rows.total(mix(shape, positions), counted)

        has_one_of_each = (results == 1) & (rows.total(1, rows.is_read) == 1)
        is_copy = has_one_of_each & (rows.total(rows.values, rows.is_read) == values)
        is_copy &= rows.total(rows.order, rows.is_read) == order
        flags = kind | state | draws * Flag.DRAWS | is_copy * Flag.COPY | (results == 0) * Flag.UNHASHED
        is_trivial = (values == 0) | (rows.total(size, rows.is_result) <= results)
        takes_data = (is_direct != 0) & (rows.total(1, rows.is_read & ~rows.has_source) > 0)
        has_turns = ((module != 0) | takes_data) & ~is_copy
        return Keys(
            values=values,
            order=_short(order),
            reads=_short(reads),
            made=_short(rows.total(inputs, rows.is_read & rows.has_source)),
            whole=_short(mix(name, settings, reads, shapes)),
            shapes=_short(shapes),
            sizes=_short(rows.total(mix(size, positions), counted)),
            name=_short(name),
            site=_short(mix(name, site)),
            path=_short(mix(name, path)),
            turn=_short(np.where(has_turns, mix(name, site, module), 0)),
            step=batch.steps.astype(np.int32),
            flags=(flags | is_trivial * Flag.TRIVIAL).astype(np.uint8),
        )

    def _links(self, rows: _Rows) -> Links:
        readers = (rows.owners + self._done).astype(np.int32)
        sources = readers - rows.tensors["source"].astype(np.int64)
        if sources.min(initial=0) < 0:
            raise ValueError("a tensor comes from before its start")
        sources = sources.astype(np.int32)
        linked = rows.is_read & rows.has_source
        replaced = rows.tensors["role"] == Role.REPLACED
        edits = rows.is_result & rows.has_source
        return Links(readers[linked], sources[linked], sources[replaced], readers[edits], sources[edits])

    def _weights(self, rows: _Rows, keys: Keys) -> Weights:
        steps = keys.step[rows.owners]
        in_optimizer = keys.having(Flag.OPTIMIZER)[rows.owners]
        is_rich = (self._forms.at(rows.tensors["form"])[1] > 1) & (rows.values != 0) & ~rows.is_state
        updated = is_rich & in_optimizer & rows.is_result & (rows.places_among(rows.is_result) == 0)
        first = np.unique(rows.values[is_rich & ~in_optimizer & (steps == 0)])
        return Weights(first, rows.values[updated], steps[updated])


def _short(hashes: np.ndarray) -> np.ndarray:
    """32 bits are enough for a key that is compared only among neighbours."""
    return hashes.astype(np.uint32)
