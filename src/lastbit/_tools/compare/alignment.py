"""Applies `compare`'s `strip_prefix` and `transpose`, and notes where they would help."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..._tree import Field, Path, format_path
from ..wording import first_few
from .matching import clash, is_named, looks_transposed, patterns_for, strip_prefixes, suggest_prefixes, transposable

_HEAD = 1 << 18


def _texts(argument: str, given: str | Iterable[str]) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        example = "'*'" if argument == "transpose" else "'module.'"
        raise TypeError(f"{argument} takes a string, such as {example}, or a list of strings; not {given!r:.60}")
    return texts


class Alignment:
    """How the leaves of `actual` are set against those of `expected`.

    Attributes:
        transposed: The leaves of `actual` whose last two axes were swapped.
    """

    def __init__(self, strip_prefix: str | Iterable[str] = (), transpose: str | Iterable[str] = ()) -> None:
        self._prefixes, self._patterns = _texts("strip_prefix", strip_prefix), _texts("transpose", transpose)
        self.transposed: list[Path] = []
        self._more_prefixes: dict[str, None] = {}
        self._gain = 0
        self._suspects: dict[Path, None] = {}
        self._transposable: list[Path] = []

    def rename(self, children: dict[Any, Any]) -> dict[Any, Any]:
        """A node's children under the keys by which they are paired."""
        if not self._prefixes:
            return children
        if both := clash((key for key in children if isinstance(key, str)), self._prefixes):
            raise ValueError(
                f"strip_prefix gives {both[0]!r} and {both[1]!r} one name; give a longer prefix, or leave one out"
            )
        return {self._key(key): child for key, child in children.items()}

    def _key(self, key: Any) -> Any:
        key = key.name if isinstance(key, Field) else key
        return strip_prefixes(key, self._prefixes) if isinstance(key, str) else key

    def _name(self, path: Path) -> str:
        return ".".join(str(self._key(key)) for key in path)

    def note_keys(self, *sides: Mapping[Any, Any]) -> None:
        """Take note of two nodes whose keys differ."""
        a, b = ({k: _shape(child) for k, child in side.items() if isinstance(k, str)} for side in sides)
        prefixes, gain = suggest_prefixes(a, b)
        self._more_prefixes |= dict.fromkeys(prefixes)
        self._gain += gain

    def orient(self, path: Path, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """`actual`, transposed if that was asked for and gives it the shape of `expected`."""
        if not transposable(actual.shape, expected.shape):
            return actual
        self._transposable.append(path)
        if not is_named(self._name(path), self._patterns):
            return actual
        self.transposed.append(path)
        return actual.swapaxes(-1, -2)

    def note_values(self, path: Path, actual: np.ndarray, expected: np.ndarray) -> None:
        """Take note of two leaves that are far apart, or whose shapes differ."""
        possible = transposable(actual.shape, expected.shape) and _are_numbers(actual, expected)
        if possible and looks_transposed(actual.flat[:_HEAD], expected.flat[:_HEAD], expected.shape):
            self._suspects[path] = None

    def suggestions(self) -> list[str]:
        lines = []
        if self._gain:
            argument = _argument([*self._prefixes, *self._more_prefixes])
            lines.append(f"compare(..., strip_prefix={argument}) would pair {self._gain:,} more of the keys")
        if self._suspects:
            wanted = self._suspects.keys() ^ set(self.transposed)
            names = [[self._name(p) for p in self._transposable if (p in wanted) is kind] for kind in (True, False)]
            argument = _argument(patterns_for(*names) if wanted else [])
            where = f" at {first_few(map(format_path, self._suspects))}" * any(self._suspects)
            lines.append(f"the two sides look transposed{where}; try compare(..., transpose={argument})")
        return lines


def _shape(child: Any) -> tuple[int, ...]:
    shape = getattr(child, "shape", ())
    return tuple(length or 0 for length in shape) if isinstance(shape, Iterable) else ()


def _are_numbers(*arrays: np.ndarray) -> bool:
    return all(np.can_cast(x.dtype, np.complex128, "same_kind") for x in arrays)


def _argument(texts: list[str]) -> str:
    return repr(texts[0] if len(texts) == 1 else texts)
