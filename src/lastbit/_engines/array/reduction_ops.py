"""The array operations that exact reductions need, beyond those on words."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..._arithmetic.symbolic import Value
from .word_ops import ArrayOps


class ReductionOps(ArrayOps, ABC):
    """Axes count from the end. Sums and maxima of integers are the only operations that mix elements, so a compiler may
    order and shard them as it likes.

    Two ways to save memory would make XLA gather a sharded array, and so are options.

    Attributes:
        sliced: Whether arrays may be cut into slices, or joined.
        grouped: Whether to join neighbours first, which XLA does on the fly. On a CPU, it writes out whatever it
            reduces along an axis of over 32 elements.
    """

    def __init__(self, sliced: bool = False, grouped: bool = False) -> None:
        self.sliced, self.grouped = sliced, grouped

    def as_one_step(self, function: Callable[..., Value], arrays: Sequence[Any]) -> Value:
        """Call a function that reads these arrays many times."""
        return self.fused(function, arrays)

    def codes(self, raw: Any, step: Value | None = None) -> Value:
        """An array's bits, in 32-bit words. In a loop, pass its `step`, or XLA stores what follows before the loop."""
        codes = self.resize(Value(self, self.bitcast(raw, f"uint{self.bits(Value(self, raw))}")), 32)
        return codes if step is None else codes | (step >> 31)

    def dtype(self, raw: Any) -> str:
        return str(raw.dtype.name)

    def known_length(self, raw: Any, axis: int) -> int | None:
        """An axis's length, unless it is decided when the graph runs."""
        return length if isinstance(length := raw.shape[axis], int) else None

    def length(self, raw: Any, axis: int) -> Value:
        return Value(self, self.astype(self.xp.asarray(raw.shape[axis]), "uint64"))

    def constant(self, values: int | np.ndarray, bits: int) -> Value:
        return Value(self, self.xp.asarray(np.asarray(values, f"uint{bits}")))

    def quotient(self, a: Value, b: Value) -> Value:
        return Value(self, a.raw // b.raw)

    def sum(self, x: Value, axes: Sequence[int]) -> Value:
        """Modulo the range of a word."""
        return Value(self, self.xp.sum(x.raw, tuple(axes), x.raw.dtype))

    def largest(self, x: Value, axes: Sequence[int]) -> Value:
        """Of no elements, 0."""
        return Value(self, self.xp.max(x.raw, tuple(axes), initial=0))

    def sum_limbs(self, x: Value, axes: Sequence[int]) -> Value:
        """The `sum` of 64-bit words."""
        pieces = (Value(self, self.bitcast(piece.raw, "int64")) for piece in self._pieces(x, axes, self.sum))
        return reduce(operator.add, (Value(self, self.bitcast(self.sum(p, axes).raw, "uint64")) for p in pieces))

    def largest_size(self, x: Value, axes: Sequence[int]) -> Value:
        """The `largest` of 32-bit words that are under 2**16."""
        pieces = (self.resize(piece, 16) for piece in self._pieces(x, axes, self.largest))
        return reduce(self.maximum, (self.resize(self.largest(piece, axes), 32) for piece in pieces))

    def _pieces(self, x: Value, axes: Sequence[int], join: Callable[[Value, Sequence[int]], Value]) -> list[Value]:
        """Arrays that reduce to what this one does. A change of dtype must follow, or XLA merges the two steps."""
        long = [axis for axis in axes if (self.known_length(x.raw, axis) or 0) > 32]
        if not (self.grouped and long):
            return [x]
        groups, rest = self.groups(x.raw, long[-1], 8)
        return [join(Value(self, groups), long[-1:]), *[Value(self, rest)] * (self.known_length(rest, long[-1]) != 0)]

    def groups(self, raw: Any, axis: int, size: int) -> tuple[Any, Any]:
        """Split an axis of known length in two, of which the second has this length; and what is left over."""
        shape, count = raw.shape, raw.shape[axis] // size
        after = (slice(None),) * (-1 - axis)
        whole, rest = raw[(..., slice(count * size), *after)], raw[(..., slice(count * size, None), *after)]
        return whole.reshape(*shape[:axis], count, size, *shape[len(shape) + axis + 1 :]), rest

    def expand(self, x: Value, axis: int) -> Value:
        return Value(self, self.xp.expand_dims(x.raw, axis))

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        return Value(self, self.xp.squeeze(x.raw, tuple(axes)))

    def joined(self, arrays: Sequence[Any]) -> Any:
        """All the elements in one vector."""
        return self.xp.concatenate([raw.ravel() for raw in arrays])

    def item(self, x: Value, index: Value) -> Value:
        """One item along the first axis."""
        return Value(self, x.raw[index.raw])

    def loop(self, stop: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """Replace the state by `step(k, *state)` for each `k` in `range(stop)`."""

        def body(raws: tuple[Any, ...]) -> tuple[Any, ...]:
            k, *words = (Value(self, raw) for raw in raws)
            return tuple(x.raw for x in (k + 1, *step(k, *words)))

        start = tuple(x.raw for x in (stop & 0, *state))
        end = self.while_loop(lambda raws: (Value(self, raws[0]) < stop).raw, body, start)
        return [Value(self, raw) for raw in end[1:]]

    @abstractmethod
    def sum_segments(self, x: Value, ids: Any, segments: int) -> Value:
        """The sum of the rows with each id. `ids` has the shape of `x` up to its axis of rows, and all are in range."""

    @abstractmethod
    def largest_of_segments(self, x: Value, ids: Any, segments: int) -> Value:
        """Likewise, the largest word, or 0."""

    @abstractmethod
    def gather(self, x: Value, ids: Any) -> Value:
        """For each id, the row of that number."""

    @abstractmethod
    def in_slices(self, function: Callable[..., Value], arrays: Sequence[Any], axis: int, size: int) -> Value:
        """Join what a function gives for slices of the arrays. The axis's length is known, and the result keeps it."""

    def require(self, condition: Value, message: str) -> Value:
        """The condition, which raises an error if it is false and the framework can raise one."""
        return condition
