"""Tells kinds of array apart in any framework, and finds those that a check cannot reach, so that it can name them."""

import inspect
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from logging import Logger
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..._frameworks import framework_of

DIFFERENTIABLE = ("float64", "float32", "float16", "bfloat16", "complex128", "complex64")

# These bound a search that has wandered into a data set or a library.
_MOST_OBJECTS = 50_000
_MOST_ENTRIES = 10_000
_MOST_DEPTH = 24

_MOST_DEPTH_OF_GLOBALS = 2
"""The globals of deeper functions are mostly libraries' own."""
_MODULE_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
"""Where a torch module keeps what its users reach as attributes."""
_WITHOUT_ARRAYS = (str, int, float, np.generic, type, ModuleType, Logger, *weakref.ProxyTypes)


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) or framework_of(x).name != "numpy"


def dtype_of(x: Any) -> str:
    """The name of an array's dtype, in any framework."""
    dtype = getattr(x, "dtype", None)
    return getattr(dtype, "name", str(dtype).rpartition(".")[2])


def is_data(x: Any) -> bool:
    """Whether `x` is an array of numbers, and not of strings or random keys."""
    return is_array(x) and any(kind in dtype_of(x) for kind in ("float", "complex", "int", "bool"))


def is_differentiable(x: Any) -> bool:
    """Whether `x` is an array of a dtype that has gradients."""
    return is_array(x) and dtype_of(x) in DIFFERENTIABLE


def is_floating(x: Any) -> bool:
    """Whether `x` is an array, dense or sparse, of real or complex floats of any width."""
    return (is_array(x) or hasattr(type(x), "todense")) and any(kind in dtype_of(x) for kind in ("float", "complex"))


def _entries(x: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(type(x), dict):
        return dict.items(x)
    kinds: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
    return next((enumerate(kind.__iter__(x)) for kind in kinds if issubclass(type(x), kind)), ())


def _parts(name: str, x: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """What an object holds. None of its own code is run, since a property or a lazy mapping may load anything."""
    if isinstance(x, FunctionType):
        with suppress(ValueError):  # a cell is empty
            used = inspect.getclosurevars(x)
            yield from used.nonlocals.items()
            yield from used.globals.items() if depth <= _MOST_DEPTH_OF_GLOBALS else ()
        yield from ((f"a default of {name}", value) for value in (x.__defaults__, x.__kwdefaults__))
    elif isinstance(x, MethodType):
        yield name, x.__self__
    elif isinstance(x, partial):
        yield from ((f"{name}.{part}", getattr(x, part)) for part in ("func", "args", "keywords"))
    else:
        yield from ((f"{name}[{key!r}]", child) for key, child in islice(_entries(x), _MOST_ENTRIES))
        with suppress(AttributeError, TypeError):
            yield from ((f"{name}.{key}", value) for key, value in object.__getattribute__(x, "__dict__").items())
        for kind in type(x).__mro__:
            for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):
                        yield f"{name}.{key}", slot.__get__(x)


def arrays_within(
    roots: Iterable[tuple[str, Any]], known: Iterable[Any] = (), closed: Callable[[Any], bool] = lambda x: False
) -> dict[str, Any]:
    """The floating-point arrays that these named objects lead to, nearest first, by name.

    The search stops at `known` objects, and at those for which `closed` is true.
    """
    seen = {id(x): x for x in known}
    queue = deque((name, x, 0) for name, x in roots)
    found = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, x, depth = queue.popleft()
        if x is None or id(x) in seen or issubclass(type(x), _WITHOUT_ARRAYS):
            continue
        seen[id(x)] = x
        if is_floating(x):
            found[_MODULE_TABLE.sub(r".\1", name)] = x
        elif depth < _MOST_DEPTH and not is_array(x) and not closed(x):
            queue.extend((inner, child, depth + 1) for inner, child in _parts(name, x, depth))
    return found
