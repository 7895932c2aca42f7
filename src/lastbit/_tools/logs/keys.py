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
    DRAWS = 32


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
        turn: Of that and its module, if the order in which it meets its inputs matters. Otherwise 0.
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
    turn: np.ndarray
    step: np.ndarray
    flags: np.ndarray

    def having(self, flag: Flag) -> np.ndarray:
        return self.flags & np.uint8(flag) != 0


class Links(NamedTuple):
    """Each of `readers` took a result of the call beside it in `sources`. The `replaced` calls were written over."""

    readers: np.ndarray
    sources: np.ndarray
    replaced: np.ndarray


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


class KeyMaker:
    """For the batches of one file, in order."""

    def __init__(self, file: ThreadFile) -> None:
        self._file = file
        self._done = 0
        self.first_inputs: list[np.ndarray] = []  # the hashes of what it took from outside before its first step ended
        self._operators = _Columns(file.operators.__len__, self._of_operator, 2)
        self._settings = _Columns(file.settings.__len__, lambda number: (zlib.crc32(file.settings[number]),), 1)
        self._places = _Columns(file.places.__len__, self._of_place, 4)
        self._forms = _Columns(file.forms.__len__, self._of_form, 2)

    def _of_operator(self, number: int) -> tuple[int, ...]:
        name, kind = self._file.operator(number)
        return _hash(family(name)), {"readout": Flag.READOUT, "fill": Flag.FILL}.get(kind, 0)

    def _of_place(self, number: int) -> tuple[int, ...]:
        place = self._file.place(number)
        module = _hash(place.module) if place.phase == "forward" and place.module else 0
        is_direct = place.phase == "forward" and place.within is None
        return place.site, module, is_direct, Flag.OPTIMIZER if place.phase == "optimizer" else 0

    def _of_form(self, number: int) -> tuple[int, ...]:
        dtype, shape, _ = self._file.form(number)
        return _hash(dtype, shape), math.prod(shape) % 2**32

    def describe(self, batch: Batch) -> tuple[Keys, Links]:
        calls, tensors = batch.calls, batch.tensors
        owners = np.repeat(np.arange(len(calls)), calls["tensors"])
        within = np.arange(len(tensors)) - batch.starts[owners]

        def total(terms: np.ndarray | int, chosen: np.ndarray) -> np.ndarray:
            """Over each call's chosen tensors."""
            running = np.zeros(len(tensors) + 1, np.uint64)
            np.cumsum(np.where(chosen, terms, 0).astype(np.uint64, copy=False), out=running[1:])
            return running[batch.starts[1:]] - running[batch.starts[:-1]]

        role, values, order = tensors["role"], tensors["values"].copy(), tensors["order"].copy()
        is_read, is_state = role == Role.READ, role == Role.GENERATOR
        is_result = (role == Role.WRITTEN) & (tensors["hashed"] != 0)
        has_source = tensors["source"] != 0
        name, flags = self._operators.at(calls["operator"])
        (settings,) = self._settings.at(calls["settings"])
        site, module, is_direct, phase = self._places.at(calls["place"])
        shape, size = self._forms.at(tensors["form"])

        results, draws = total(1, is_result), total(1, is_state) > 0
        telling = np.where(results[owners] > 0, is_result, is_read)
        own_values, own_order = total(values, telling), total(order, telling)
        # Any two permutations, and many masks, have the same values.
        own_values += np.where(draws, mix(own_order), 0) + np.where(results == 0, mix(name), 0)
        each_input = mix(values, order, np.where(is_state, 0, within))
        reads, made = total(each_input, is_read | is_state), total(each_input, is_read & has_source)
        counted = is_read | (role == Role.WRITTEN)
        counted_within = np.cumsum(counted) - np.concatenate([[0], np.cumsum(counted)])[batch.starts[owners]]
        shapes, sizes = (total(mix(each, counted_within), counted) for each in (shape, size))

        is_copy = (results == 1) & (total(1, is_read) == 1) & (total(values, is_read) == own_values)
        is_trivial = (own_values == 0) | (total(size, is_result) <= results)
        flags = flags | phase | is_copy * Flag.COPY | is_trivial * Flag.TRIVIAL | draws * Flag.DRAWS
        takes_data = (is_direct != 0) & (total(1, is_read & ~has_source) > 0)
        turn = np.where(((module != 0) | takes_data) & ~is_copy, mix(name, site, module), 0)

        short = own_order, reads, made, mix(name, settings, reads, shapes), shapes, sizes, name, mix(name, site), turn
        steps = batch.steps.astype(np.int32)
        keys = Keys(own_values, *(x.astype(np.uint32) for x in short), steps, flags.astype(np.uint8))  # type: ignore[call-arg]
        readers = (owners + self._done).astype(np.int32)
        sources = (readers - tensors["source"]).astype(np.int32)
        if len(sources) and sources.min() < 0:
            raise ValueError("a tensor comes from before its start")
        self._done += len(calls)
        self.first_inputs.append(np.unique(values[is_read & ~has_source & (size > 1) & (steps[owners] == 0)]))
        linked = is_read & has_source
        return keys, Links(readers[linked], sources[linked], sources[role == Role.REPLACED])
