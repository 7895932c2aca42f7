"""Lets a parameter's `.grad` be worked out when it is first read, and not after each backward pass."""

from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

from torch import Tensor

from .. import compat


class Debtor(Protocol):
    """It has more to put in a `.grad` than that shows."""

    def settle(self) -> None: ...

    def forget(self) -> None: ...


# By the id of a parameter, whose hooks keep its debtor alive.
OWED: WeakValueDictionary[int, Debtor] = WeakValueDictionary()


def _get(x: Tensor) -> Any:
    if debtor := OWED.get(id(x)):
        debtor.settle()
    return compat.GRAD.__get__(x)


def _set(x: Tensor, value: Tensor | None) -> None:
    compat.GRAD.__set__(x, value)
    if debtor := OWED.get(id(x)):
        debtor.forget()


@cache
def watch(kind: type[Tensor]) -> None:
    """It lasts as long as the process, and changes nothing for the other tensors of this type."""
    compat.replace_grad(kind, property(_get, _set, lambda x: _set(x, None), compat.GRAD.__doc__))
