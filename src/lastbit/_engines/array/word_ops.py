"""Runs the integer rules as whole-array operations: NumPy's here, and a framework's own in its subclass."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arithmetic.symbolic import Value

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class ArrayOps:
    """The rules' `WordOps` over any library with NumPy's names, and the few array manipulations that casts need."""

    xp: Any = np

    def bits(self, x: Value) -> int:
        return 8 * x.raw.dtype.itemsize

    def _raw_operands(self, a: Any, b: Any) -> list[Any]:
        bits = self.bits(a if isinstance(a, Value) else b)
        return [x.raw if isinstance(x, Value) else np.dtype(f"uint{bits}").type(x % (1 << bits)) for x in (a, b)]

    def binary(self, symbol: str, a: Any, b: Any) -> Value:
        return Value(self, OPERATORS[symbol](*self._raw_operands(a, b)))

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        return Value(self, self.xp.where(condition.raw, *self._raw_operands(if_true, if_false)))

    def maximum(self, a: Any, b: Any) -> Value:
        return Value(self, self.xp.maximum(*self._raw_operands(a, b)))

    def astype(self, raw: Any, dtype: str) -> Any:
        return raw.astype(dtype)

    def resize(self, x: Value, bits: int) -> Value:
        return Value(self, self.astype(x.raw, f"uint{bits}"))

    def leading_zeros(self, x: Value) -> Value:
        count, width = x & 0, self.bits(x)
        for step in (32, 16, 8, 4, 2, 1)[width < 64 :]:
            short = x >> (width - step) == 0
            x, count = self.select(short, x << step, x), self.select(short, count + step, count)
        return count

    def multiply_wide(self, x: Value, constant: int) -> tuple[Value, Value]:
        product = self.resize(x, 64) * constant
        return self.resize(product >> 32, 32), self.resize(product, 32)

    def while_loop(self, test: Callable[[Any], Any], body: Callable[[Any], Any], state: tuple[Any, ...]) -> Any:
        while test(state):
            state = body(state)
        return state

    def repeat(self, step: Callable[..., tuple[Any, ...]], first: int, *state: Value) -> tuple[Any, ...]:
        def body(raws: tuple[Any, ...]) -> tuple[Any, ...]:
            k, *masks = (Value(self, raw) for raw in raws)
            return tuple(x.raw for x in (k + 1, *step(k, *masks)))

        start = self.xp.asarray(np.uint32(first)), *(x.raw for x in state)
        return tuple(Value(self, raw) for raw in self.while_loop(lambda s: self.xp.any(s[1]), body, start)[1:])

    def fused(self, function: Callable[..., Value], arrays: Sequence[Any]) -> Value:
        """Call a function of many cheap operations, which should not each make a pass over memory."""
        return function(*arrays)

    def carrier(self, dtype: str) -> str:
        """The dtype through which this one's values pass, if its bits cannot be reinterpreted; else itself."""
        return dtype

    def bitcast(self, raw: Any, dtype: str) -> Any:
        return raw.view(dtype)

    def positions(self, x: Value, batch: int) -> tuple[Value, Value]:
        """The low and high words of each element's position, in C order, among the axes after the first `batch`."""
        shape = x.raw.shape[batch:]
        low = Value(self, self.xp.arange(np.prod(shape, dtype=int), dtype="uint32").reshape(shape))
        return low, low & 0

    def block_maximum(self, x: Value, axis: int, size: int) -> Value:
        """The largest word of each block along an axis; the last block may be short."""
        return Value(self, np.maximum.reduceat(x.raw, np.arange(0, x.raw.shape[axis], size), axis))

    def spread(self, blocks: Value, axis: int, size: int, like: Value) -> Value:
        """Each block's word at each of its elements."""
        length = like.raw.shape[axis]
        repeats = np.diff(np.arange(0, length, size), append=length)
        return Value(self, np.repeat(blocks.raw, size if length % size == 0 else repeats, axis))
