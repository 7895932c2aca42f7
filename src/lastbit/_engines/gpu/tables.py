"""Lets one launch work on many arrays: a table has a record for each, and each program looks up its own."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._arithmetic.symbolic import Value
from .compiler import Device, ceiling, kernel, with_words
from .triton_ops import U64, TritonOps

_ARGUMENTS = 128


class Table:
    """Records of one length. In memory, each starts with the number of its first program."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.count = self.programs = 0

    @classmethod
    def of(cls, programs: np.ndarray, *fields: np.ndarray) -> "Table":
        """Many records at once, from an array for each field."""
        table, ends = cls(), programs.cumsum()
        table.words = np.column_stack([ends - programs, *fields]).ravel().tolist()
        table.count, table.programs = len(ends), int(ends[-1])
        return table

    def add(self, programs: int, record: Sequence[int]) -> None:
        self.words += self.programs, *record
        self.count += 1
        self.programs += programs

    def upload(self, device: Device) -> tuple[int, int]:
        """The arguments of `look_up`."""
        return device.upload(self.words), self.count


def look_up(ops: TritonOps, table: Value, count: Value, length: int) -> tuple[Value, Callable[[int], Value]]:
    """This program's number among those of its record, and a function that reads the record's fields."""
    words, program = ops.array(table, U64), ops.program()

    def halve(zeros: Value, found: Value) -> list[Value]:
        trial = ops.minimum(found + (1 << (63 - zeros)), count - 1)
        return [ops.select(ops.load(words, trial * (length + 1)) <= program, trial, found)]

    start = ops.count(ops.leading_zeros(count), 64, halve, count & 0)[0] * (length + 1)
    return program - ops.load(words, start), lambda field: ops.load(words, start + (field + 1))


@kernel
def writer() -> Callable[..., None]:
    def body(ops: TritonOps, out: Value, *words: Value) -> None:
        array, always = ops.array(out, U64), out == out
        for index, word in enumerate(words):
            ops.store(array, ops.constant(index, U64), word, always)

    return with_words(body, 1 + _ARGUMENTS)


def write_words(device: Device, words: Sequence[int]) -> int:
    """As `device.upload`, but the words travel as the arguments of launches, which a CUDA graph keeps for itself."""
    padded = [*words, *[0] * (ceiling(len(words), _ARGUMENTS) * _ARGUMENTS - len(words))]
    out = device.scratch(8 * len(padded))
    for start in range(0, len(padded), _ARGUMENTS):
        device.launch(writer(), 1, out + 8 * start, *padded[start : start + _ARGUMENTS])
    return out
