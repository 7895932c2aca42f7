"""Finds an element in each array, from its number along some axes. No shape or stride needs another kernel.

The axes travel as a launch's arguments, which a CUDA graph keeps for itself. Write D for the product of the sizes of
the axes inside one. Each time that the number passes a multiple of D, an offset makes that axis's jump: one stride
forward, and back to the start of the axis inside it. A GPU divides slowly, so the quotient comes from a product
(Granlund and Montgomery).
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

from ...._arithmetic.formulas.walks import Axis
from ...._arithmetic.symbolic import Value
from ..triton_ops import TritonOps

_WORD = 1 << 64


class Room(NamedTuple):
    """For how many axes a kernel has words, and for how many arrays."""

    rank: int
    arrays: int

    @property
    def words(self) -> int:
        return self.arrays + (self.rank - 1) * (2 + self.arrays)

    def fill(self, axes: Sequence[Axis]) -> list[int]:
        """The words for some axes, of which the first is the innermost. Those for an absent axis are zeros."""
        words = list(axes[0].strides[: self.arrays]) if axes else []
        divisor = 1
        for inner, axis in pairwise(axes):
            divisor *= inner.size
            shift = (divisor - 1).bit_length()
            multiplier = (_WORD << shift) // divisor + 1 - _WORD
            jumps = [(axis.strides[n] - inner.size * inner.strides[n]) % _WORD for n in range(self.arrays)]
            words += [multiplier, shift, *jumps]
        return words + [0] * (self.words - len(words))


class _Outer(NamedTuple):
    multiplier: Value
    shift: Value
    jumps: list[Value]


class Places:
    """Takes the words that `Room.fill` gave."""

    def __init__(self, ops: TritonOps, room: Room, words: Iterator[Value]) -> None:
        self._ops = ops
        self._strides = list(islice(words, room.arrays))
        self._outer = [_Outer(next(words), next(words), list(islice(words, room.arrays))) for _ in range(room.rank - 1)]

    def offsets(self, number: Value, arrays: Sequence[int]) -> dict[int, Value]:
        """In elements, for some of the arrays. The number must be under 2**63."""
        ops = self._ops

        def jumped(axes: Sequence[_Outer], offsets: list[Value]) -> list[Value]:
            axis, *others = axes
            quotient = (ops.multiply_high(number, axis.multiplier) + number) >> axis.shift
            return with_jumps(others, [x + quotient * axis.jumps[n] for x, n in zip(offsets, arrays, strict=True)])

        def with_jumps(axes: Sequence[_Outer], offsets: list[Value]) -> list[Value]:
            if not axes or not offsets:
                return offsets
            return ops.branch(axes[0].multiplier != 0, partial(jumped, axes, offsets), lambda: offsets)

        return dict(zip(arrays, with_jumps(self._outer, [number * self._strides[n] for n in arrays]), strict=True))
