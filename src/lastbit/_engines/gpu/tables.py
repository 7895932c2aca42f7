"""Lets one launch work on many arrays: a table has a record for each, and each program looks up its own."""

from collections.abc import Callable, Sequence

from ..._arithmetic.symbolic import Value
from .compiler import Device
from .triton_ops import U64, TritonOps


class Table:
    """Records of one length. In memory, each starts with the number of its first program."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._count = self.programs = 0

    def add(self, programs: int, record: Sequence[int]) -> None:
        self._words += self.programs, *record
        self._count += 1
        self.programs += programs

    def upload(self, device: Device) -> tuple[int, int]:
        """The arguments of `look_up`."""
        return device.upload(self._words), self._count


def look_up(ops: TritonOps, table: Value, count: Value, length: int) -> tuple[Value, Callable[[int], Value]]:
    """This program's number among those of its record, and a function that reads the record's fields."""
    words, program = ops.array(table, U64), ops.program()

    def halve(zeros: Value, found: Value) -> list[Value]:
        trial = ops.minimum(found + (1 << (63 - zeros)), count - 1)
        return [ops.select(ops.load(words, trial * (length + 1)) <= program, trial, found)]

    start = ops.count(ops.leading_zeros(count), 64, halve, count & 0)[0] * (length + 1)
    return program - ops.load(words, start), lambda field: ops.load(words, start + (field + 1))
