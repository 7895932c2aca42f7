"""Nested dicts, lists and tuples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]


def children(node: Any) -> Iterator[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for a leaf."""
    if isinstance(node, Mapping):
        return iter(node.items())
    return enumerate(node) if isinstance(node, list | tuple) else None


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it, in the containers' own order."""
    items = children(tree)
    if items is None:
        yield path, tree
        return
    for key, child in items:
        yield from leaves(child, (*path, key))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same shape holding `function(leaf)`, called in the order of `leaves`."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        mapped = [map_leaves(function, child) for child in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*mapped)
        return mapped if isinstance(tree, list) else tuple(mapped)
    return function(tree)


def format_path(path: Path) -> str:
    """A path as Python would index it, such as `['layer'][0]`."""
    return "".join(f"[{key!r}]" for key in path)
