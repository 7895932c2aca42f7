"""Values with Python's operators, for engines that run a rule by tracing it."""

from collections.abc import Callable
from typing import Any


def _operator(symbol: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        return self.ops.binary(symbol, other, self) if reflected else self.ops.binary(symbol, self, other)

    return method


class Value:
    """An engine's `raw` value. Operators go to `ops.binary(symbol, a, b)` and `ops.unary(symbol, a)`."""

    __slots__ = ("ops", "raw")
    __array_ufunc__ = None  # so that a NumPy scalar on the left acts as a constant

    def __init__(self, ops: Any, raw: Any) -> None:
        self.ops = ops
        self.raw = raw

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__: Any = _operator("==")
    __ne__: Any = _operator("!=")

    def __neg__(self) -> "Value":
        return self.ops.unary("-", self)

    def __invert__(self) -> "Value":
        return self.ops.unary("~", self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value; use ops.select")
