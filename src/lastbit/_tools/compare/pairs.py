"""Walks two nested collections side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np

from ..._frameworks import framework_of, to_numpy
from ..._tree import Field, Node, Path, descend, format_path
from ..caches import cache_contents, is_cache
from .alignment import Alignment


def _is_numbers(node: Any) -> bool:
    """Whether a list or tuple is just an array written out."""

    def shape(item: Any) -> tuple[int, ...] | None:
        if not isinstance(item, list | tuple):
            return () if isinstance(item, Number | np.bool_) else None
        inner = {shape(child) for child in item}
        return None if len(inner) != 1 or None in inner else (len(item), *(inner.pop() or ()))

    return isinstance(node, Sequence) and shape(list(node)) is not None


def _is_setting(x: Any) -> bool:
    """Whether a leaf holds no numbers, as a name, a dtype or a function does."""
    if x is None or isinstance(x, str | bytes | type):
        return True
    if isinstance(x, Number | Sequence) or hasattr(x, "shape") or framework_of(x).name != "numpy":
        return False
    return isinstance(x, Enum) or np.asarray(x).dtype == object


def _by_key(node: Node) -> dict[Any, Any]:
    """A field matches a mapping's entry of the same name."""
    return {key.name if isinstance(key, Field) else key: child for key, child in node.items}


def _equal(a: Any, b: Any) -> bool:
    return a is b or bool(np.all(a == b))


@dataclass
class PairWalker:
    """Calls `visit(path, a's leaf, a's values, b's values)` for each pair of arrays.

    Attributes:
        mismatch: Is told of each difference of form.
        absent: Is told of each place where both sides are None.
        collect: Whether `walk` returns the visits' results, arranged as `a` is.
        alignment: Renames keys and transposes `a`'s leaves, and is told of keys that differ.
        other_shape: Is told of each pair of arrays whose shapes differ, after `mismatch`.
    """

    visit: Callable[[Path, Any, np.ndarray, np.ndarray], Any]
    mismatch: Callable[[str], Any]
    absent: Callable[[Path], None] = lambda path: None
    collect: bool = False
    alignment: Alignment | None = None
    other_shape: Callable[[Path, np.ndarray, np.ndarray], None] = lambda path, x, y: None

    def walk(self, a: Any, b: Any, path: Path = (), parents: tuple[tuple[Any, ...], ...] = ((), ())) -> Any:
        a, b = (cache_contents(x) if is_cache(x) else x for x in (a, b))
        (first, above_a), (second, above_b) = descend(a, parents[0]), descend(b, parents[1])
        if any(a is x and b is y for x, y in zip(*parents, strict=False)):
            return None  # a link back to a pair that is being compared
        where = f" at {format_path(path)}" if path else ""
        if first is None or second is None or (_is_numbers(a) and _is_numbers(b)):
            if any(node and not isinstance(x, Sequence) for x, node in ((a, first), (b, second))):
                return self._kinds_differ(a, b, where)
            return self._leaves(a, b, path, where)
        if isinstance(a, Sequence) and isinstance(b, Sequence):
            if len(first.items) != len(second.items):
                return self.mismatch(f"lengths differ{where}: {len(first.items)} against {len(second.items)}")
        elif any(isinstance(x, Sequence) for x in (a, b)) and any(isinstance(x, Mapping) for x in (a, b)):
            return self._kinds_differ(a, b, where)
        ours, theirs = _by_key(first), _by_key(second)
        if self.alignment:
            ours, theirs = self.alignment.rename(ours), self.alignment.rename(theirs)
            if ours.keys() != theirs.keys():
                self.alignment.note_keys(ours, theirs)
        for side, one, other in (("first", ours, theirs), ("second", theirs, ours)):
            if extra := [key for key in one if key not in other]:
                self.mismatch(f"keys differ{where}: only the {side} has {', '.join(map(repr, extra))}")
        if type(a) is type(b) and not _equal(first.static, second.static):
            self.mismatch(f"static fields differ{where}: {first.static!r} against {second.static!r}")
        results = [
            self.walk(child, theirs[name], (*path, key), (above_a, above_b))
            for (key, child), name in zip(first.items, ours, strict=True)
            if name in theirs
        ]
        return first.rebuild(results) if self.collect else None

    def _kinds_differ(self, a: Any, b: Any, where: str) -> Any:
        return self.mismatch(f"kinds differ{where}: {type(a).__name__} against {type(b).__name__}")

    def _leaves(self, a: Any, b: Any, path: Path, where: str) -> Any:
        if _is_setting(a) or _is_setting(b):
            return self._settings(a, b, path, where)
        x, y = to_numpy(a), to_numpy(b)
        if self.alignment:
            x = self.alignment.orient(path, x, y)
        if x.shape != y.shape:
            self.mismatch(f"shapes differ{where}: {x.shape} against {y.shape}")
            return self.other_shape(path, x, y)
        return self.visit(path, a, x, y)

    def _settings(self, a: Any, b: Any, path: Path, where: str) -> Any:
        if type(a) is not type(b):
            return self._kinds_differ(a, b, where)
        if a is None:
            return self.absent(path)
        if not path and not isinstance(a, str | bytes):
            raise TypeError(
                f"cannot look inside a {type(a).__name__}; pass its arrays in a list or a dict, "
                "as list(x) or x.state_dict() gives"
            )
        if _equal(a, b):
            return None
        if type(a).__eq__ is object.__eq__ and not isinstance(a, Enum) and not hasattr(a, "__name__"):
            return self.mismatch(f"cannot look inside the {type(a).__name__}{where}; leave it out, or pass its arrays")
        return self.mismatch(f"values differ{where}: {a!r} against {b!r}")
