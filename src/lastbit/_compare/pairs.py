"""Walks two nested collections side by side."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from .._frameworks import to_numpy
from .._tree import Path, format_path


def _is_numbers(node: Any) -> bool:
    """Whether a list or tuple is just an array written out."""

    def shape(item: Any) -> tuple[int, ...] | None:
        if not isinstance(item, list | tuple):
            return () if isinstance(item, Number | np.bool_) else None
        inner = {shape(child) for child in item}
        return None if len(inner) != 1 or None in inner else (len(item), *(inner.pop() or ()))

    return shape(node) is not None


def walk(
    a: Any, b: Any, visit: Callable[[Path, Any, Any, Any], Any], mismatch: Callable[[str], Any], path: Path = ()
) -> Any:
    """A tree of `visit(path, a's leaf, a's values, b's values)`. Each difference of form goes to `mismatch`."""
    where = f" at {format_path(path)}" if path else ""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for side, mine, theirs in (("first", a, b), ("second", b, a)):
            if extra := [key for key in mine if key not in theirs]:
                mismatch(f"keys differ{where}: only the {side} has {', '.join(map(repr, extra))}")
        return {key: walk(a[key], b[key], visit, mismatch, (*path, key)) for key in a if key in b}
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and not (_is_numbers(a) and _is_numbers(b)):
        if len(a) != len(b):
            return mismatch(f"lengths differ{where}: {len(a)} against {len(b)}")
        results = [walk(x, y, visit, mismatch, (*path, i)) for i, (x, y) in enumerate(zip(a, b, strict=True))]
        return results if isinstance(a, list) else tuple(results)
    if any(x is None or isinstance(x, Mapping | str | bytes) for x in (a, b)):
        if type(a) is not type(b):
            return mismatch(f"kinds differ{where}: {type(a).__name__} against {type(b).__name__}")
        return None if a == b else mismatch(f"values differ{where}: {a!r} against {b!r}")
    x, y = to_numpy(a), to_numpy(b)
    if x.shape != y.shape:
        return mismatch(f"shapes differ{where}: {x.shape} against {y.shape}")
    return visit(path, a, x, y)
