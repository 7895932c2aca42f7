"""`**` on NumPy's scalars, which calls the C library and no ufunc."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np

from .compat import power_slot, set_power, stepped_out

_NUMBERS = float, int, np.floating, np.integer, np.bool_
_LEAST_NORMAL = {np.float16: 2.0**-14, np.float32: 2.0**-126, np.float64: 2.0**-1022}


class _Power(NamedTuple):
    """The C function behind a type's `**`, and its two methods."""

    slot: int
    methods: dict[str, Any]


def _corrected(stock: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    """NumPy still chooses the type, defers to other classes, warns, and gives the special values."""

    def power(self: Any, other: Any, modulus: None = None) -> Any:
        result = stock(self, other, modulus)
        kind = type(result)
        if kind not in _LEAST_NORMAL or not isinstance(other, _NUMBERS) or not 0 < abs(result) < inf or stepped_out():
            return result
        base, exponent = (other, self) if reflected else (self, other)
        if abs(result) > _LEAST_NORMAL[kind]:
            return np.power(kind(base), kind(exponent))
        with np.errstate(all="ignore"):  # it has warned already
            return np.power(kind(base), kind(exponent))

    return power


class _InPython:
    def __pow__(self, other: object) -> None:
        """Python's own slot, which calls a type's methods, is found on any class that has one."""


_STOCK = {
    kind: _Power(power_slot(kind), {name: vars(kind)[name] for name in ("__pow__", "__rpow__")})
    for kind in _LEAST_NORMAL
}


def install() -> None:
    for kind, stock in _STOCK.items():
        methods = {name: _corrected(method, name == "__rpow__") for name, method in stock.methods.items()}
        set_power(kind, power_slot(_InPython), methods)


def uninstall() -> None:
    for kind, stock in _STOCK.items():
        set_power(kind, *stock)
