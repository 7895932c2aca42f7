"""A rule's operations in terms of an engine's floats, with subnormals flushed to zero as x86 does it."""

import operator
from typing import Protocol

from ..formats import Format
from ..ops import CodeOps, Mask, Real, RealOps, Word
from ..symbolic import Value
from .rule import Ops

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class FloatOps(RealOps, CodeOps, Protocol):
    """What an engine supplies."""


class FloatArithmetic(Ops[Value]):
    """Each `Value` holds one of the engine's floats, in the format `working`."""

    def __init__(self, ops: FloatOps, working: Format, flushes: bool) -> None:
        self.ops, self.flushes = ops, flushes
        # The codes of the smallest normal value, and of 1.
        self._tiny, self._one = 1 << working.mantissa_bits, working.bias << working.mantissa_bits

    def _may_flush(self, x: Real) -> bool:
        """An engine that can see its values may skip the work where none is small."""
        return self.flushes

    def _result(self, x: Real) -> Value:
        """An engine may round each result again here, to a narrower format."""
        return Value(self, x)

    def _magnitude(self, x: Real) -> Word:
        return self.ops.bits_of(self.ops.abs(x))

    def _zero_where(self, condition: Mask, x: Real) -> Real:
        code = self.ops.bits_of(x)
        return self.ops.from_bits(self.ops.select(condition, code ^ self._magnitude(x), code))

    def _constant(self, code: int, like: Real) -> Real:
        return self.ops.from_bits((self.ops.bits_of(like) & 0) + code)

    def flush(self, x: Real) -> Real:
        return self._zero_where(self._magnitude(x) < self._tiny, x) if self._may_flush(x) else x

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        operation = _OPERATORS[symbol]
        x = operation(a.raw, b.raw)
        if self._may_flush(x):
            small = self._magnitude(x) < self._tiny
            if symbol in "*/":  # these are flushed if they would be subnormal when rounded to full precision
                small = small | (self._magnitude(operation(a.raw + a.raw, b.raw)) < 2 * self._tiny)
            x = self._zero_where(small, x)
        return self._result(x)

    def unary(self, symbol: str, x: Value) -> Value:
        return Value(self, -x.raw)

    def abs(self, x: Value) -> Value:
        return Value(self, self.ops.abs(x.raw))

    def sqrt(self, x: Value) -> Value:
        return self._result(self.ops.sqrt(x.raw))

    def rsqrt(self, x: Value) -> Value:
        return self._result(self._constant(self._one, x.raw) / self.ops.sqrt(x.raw))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self._result(self.flush(self.ops.fma(a.raw, b.raw, c.raw)))

    def maximum(self, a: Value, b: Value) -> Value:
        return Value(self, self.ops.select((a.raw > b.raw) | (a.raw != a.raw), a.raw, b.raw))

    def select_positive(self, test: Value, a: Value, b: Value) -> Value:
        return Value(self, self.ops.select(test.raw > self._constant(0, test.raw), a.raw, b.raw))
