"""The array operations that exact reductions need, beyond those on words."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arithmetic.symbolic import Value
from .word_ops import ArrayOps


class ReductionOps(ArrayOps, ABC):
    """Axes count from the end. Sums and maxima of integers are the only operations that mix elements, so a compiler may
    order and shard them as it likes."""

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

    def expand(self, x: Value, axis: int) -> Value:
        return Value(self, self.xp.expand_dims(x.raw, axis))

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

    def require(self, condition: Value, message: str) -> Value:
        """The condition, which raises an error if it is false and the framework can raise one."""
        return condition
