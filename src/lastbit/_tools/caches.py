"""The arrays in a cache of transformers', which is no container that a framework knows."""

from collections.abc import Iterator
from typing import Any

from .._frameworks import is_array
from .._tree import Path, leaves, map_leaves

# The names that transformers itself gives the layers' keys and values, when it exports a cache.
_LISTS = {"keys": "key_cache", "values": "value_cache"}


def is_cache(x: Any) -> bool:
    """Some models have a class of their own, which does not inherit from `Cache`."""
    bases = type(x).__mro__
    is_theirs = any(base.__module__.startswith("transformers") and "Cache" in base.__name__ for base in bases)
    return is_theirs and not any(hasattr(x, name) for name in ("state_dict", "__dataclass_fields__", "items"))


def cache_contents(cache: Any) -> dict[str, Any]:
    """Its arrays by name. Flags and lengths are left out, since those are one version's bookkeeping."""
    contents: dict[str, Any] = {name: [] for name in _LISTS.values()}
    for path, x in _arrays(cache, (), ()):
        if len(path) == 3 and path[0] == "layers" and path[2] in _LISTS:
            contents[_LISTS[path[2]]].append(x)
        else:
            contents[".".join(map(str, path))] = x
    return contents


def with_caches_opened(tree: Any) -> Any:
    """The same collection, with each cache's contents in its place."""
    if not any(is_cache(x) for _, x in leaves(tree)):
        return tree
    return map_leaves(lambda x: cache_contents(x) if is_cache(x) else x, tree)


def _arrays(holder: Any, path: Path, parents: tuple[Any, ...]) -> Iterator[tuple[Path, Any]]:
    parents = (*parents, holder)
    for keys, x in leaves(vars(holder), path):
        if is_array(x):
            is_length = not len(x.shape) and "int" in str(x.dtype)
            if not is_length:
                yield keys, x
        elif hasattr(x, "__dict__") and not callable(x) and not any(x is parent for parent in parents):
            yield from _arrays(x, keys, parents)
