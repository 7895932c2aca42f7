"""Host scalars that round to a format after each operation, with the same bits on every machine."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from ..formats import FLOAT32, FLOAT64, Format
from .powers import pow_double, pow_single

Power = Callable[[float, float, bool], float]
"""A library's own `pow`, given the base, the exponent and whether to work in float64."""


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _operators(function: Callable[[float, float], float]) -> tuple[Any, Any]:
    # A double has over twice the digits of the narrower formats, so rounding its result again does no harm.
    def forward(self: "Scalar", other: float) -> "Scalar":
        T = type(self)
        return T(function(float(self), float(T(other))))

    return forward, lambda self, other: forward(type(self)(other), self)


class Scalar(float):
    """A number in one format. A plain number that meets it is rounded to that format first."""

    __slots__ = ()
    format: ClassVar[Format]
    _flushes: ClassVar[bool]
    _power: ClassVar[Power | None]
    _grid: ClassVar[tuple[int, int, float, float]]

    def __new__(cls, value: float) -> "Scalar":
        if type(value) is cls:
            return value
        x = float(value)
        digits, lowest, tiny, largest = cls._grid
        if digits < 53 and x and abs(x) < 2 * largest:
            quantum = max(math.frexp(x)[1] - digits, lowest)
            x = math.copysign(math.ldexp(round(math.ldexp(x, -quantum)), quantum), x)
        if abs(x) > largest:
            x *= math.inf
        return float.__new__(cls, x * 0.0 if abs(x) < tiny else x)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(_divide)

    def __neg__(self) -> "Scalar":
        return type(self)(-float(self))

    def sqrt(self) -> "Scalar":
        return type(self)(math.sqrt(self) if self >= 0 else math.nan)

    def pow(self, exponent: float) -> "Scalar":
        """A power of a base from 0 to 1. The 16-bit formats go by way of float32, as the libraries do."""
        T = type(self)
        x, y, double = float(self), float(T(exponent)), T._grid[0] == 53
        if T._power is not None:
            return T(T._power(x, y, double))
        return T(pow_double(x, y) if double else T.of(FLOAT32)(pow_single(x, y)))

    @classmethod
    def of(cls, format: Format) -> "type[Scalar]":
        """The same library's scalars in another format."""
        return scalar_type(format, cls._flushes, cls._power)

    @classmethod
    def single(cls, value: float) -> "Scalar":
        """A number that the library keeps in float32 and casts when it needs it."""
        return cls(cls.of(FLOAT32)(value))


@cache
def scalar_type(format: Format, flushes: bool, power: Power | None) -> type[Scalar]:
    """The scalars of a format. float16 is computed in float32, where its subnormals are too large to be flushed."""
    tiny = 2.0 ** (FLOAT64 if format == FLOAT64 else FLOAT32)._min_exponent if flushes else 0.0
    grid = (format.mantissa_bits + 1, format._min_exponent - format.mantissa_bits, tiny, format.max)
    fields = {"__slots__": (), "format": format, "_flushes": flushes, "_power": power, "_grid": grid}
    return type(format.name, (Scalar,), fields)
