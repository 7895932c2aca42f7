"""A short hash of the names, shapes, dtypes and bits in a model or a collection of arrays."""

import json
from collections.abc import Iterable, Iterator, MappingView
from enum import Enum
from hashlib import sha256
from typing import Any, cast

import numpy as np

from .._arithmetic.formats import FORMATS
from .._frameworks import framework_of, is_array
from .._frameworks.tracing import eager
from .._tree import Field, Path, descend, format_path, leaves
from .caches import cache_contents, is_cache

# Users store fingerprints, so nothing that is hashed may change without a new version, and a way to ask for this one.
_VERSION = b"lastbit fingerprint 1"
_CHUNK = 1 << 20


def _named_values(tree: Any, path: Path = (), parents: tuple[Any, ...] = ()) -> Iterator[tuple[Path, Any]]:
    # A cache comes before the frameworks' registries, which have it only once something has been exported.
    if is_cache(tree):
        yield from _named_values(cache_contents(tree), path)
        return
    node, inside = descend(tree, parents)
    if node is not None:
        for key, child in node.items:
            yield from _named_values(child, (*path, key), inside)
    elif callable(getattr(type(tree), "state_dict", None)):
        yield from _named_values(tree.state_dict(), path)
    elif isinstance(tree, Iterator | MappingView):
        yield from _named_values(list(cast("Iterable[Any]", tree)), path)
    elif hasattr(type(tree), "variables"):  # Keras numbers its layers' names across the whole process
        yield from _named_values(list(tree.variables), path)
    elif _holds_arrays(tree) and not any(tree is parent for parent in parents):
        attributes = {Field(name): x for name, x in vars(tree).items() if type(x).__name__.lower() != "device"}
        yield from _named_values(attributes, path, (*parents, tree))
    else:
        yield path, tree


def _holds_arrays(x: Any) -> bool:
    """Whether it is a plain object with arrays among its attributes, as a VAE's distribution is."""
    if not isinstance(getattr(x, "__dict__", None), dict) or callable(x) or isinstance(x, Enum) or is_array(x):
        return False
    is_array_like = any(hasattr(x, name) for name in ("__array__", "__array_interface__", "__getitem__"))
    return not is_array_like and any(is_array(leaf) or is_cache(leaf) for _, leaf in leaves(vars(x)))


def _array_digest(x: np.ndarray) -> str:
    x = x.astype(x.dtype.newbyteorder("="), copy=False)
    hashed, flat = sha256(f"{x.dtype.name} {list(x.shape)}".encode()), x.reshape(-1)
    flat = np.ascontiguousarray(flat).view(flat.real.dtype) if x.dtype.kind == "c" else flat
    for start in range(0, flat.size, _CHUNK):
        part = np.ascontiguousarray(flat[start : start + _CHUNK])
        with np.errstate(invalid="ignore"):
            codes, missing = part.view(f"u{part.itemsize}"), part != part
        if missing.any():
            codes = np.where(missing, np.array(np.nan).astype(part.dtype).view(codes.dtype), codes)
        hashed.update(codes.astype(codes.dtype.newbyteorder("<"), copy=False).data)
    return hashed.hexdigest()


def _digest(path: Path, value: Any) -> str:
    if value is None or (isinstance(value, int | float | complex | str | bytes) and not isinstance(value, np.generic)):
        return repr(value.value if isinstance(value, Enum) else value)
    if isinstance(value, Enum) or type(value).__name__ in ("dtype", "DType") or isinstance(value, np.dtype):
        return str(getattr(value, "name", value)).removeprefix("torch.")
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    framework = framework_of(value)
    array = framework.to_numpy(framework.seed_data(value) if "key<" in str(getattr(value, "dtype", "")) else value)
    if array.dtype.name not in (*FORMATS, "complex64", "complex128"):
        where = f" at {format_path(path)}" if path else ""
        raise TypeError(f"cannot fingerprint the {type(value).__name__}{where}; leave it out, or pass its arrays")
    return _array_digest(array)


@eager
def fingerprint(tree: Any) -> str:
    """Sixteen hexadecimal digits that change if any name, shape, dtype or bit does.

    The framework, device, layout and sharding don't count, nor does the order of a mapping or the kind of a NaN. −0
    differs from 0. A fingerprint never changes with lastbit's version, so a test may store it.

    Args:
        tree: An array, a model, an optimizer, or any nesting of them and of numbers and strings. An object that has a
            `state_dict()` counts as that, a Keras model as the list of its variables, a cache of transformers' as its
            arrays, and any other object that holds arrays as its attributes. With DTensors among them, every rank
            must make the call.

    >>> fingerprint({"w": np.float32([1, 2])})
    '0d332f3188724ebc'
    """
    entries = sorted(([str(key) for key in path], _digest(path, value)) for path, value in _named_values(tree))
    return sha256(_VERSION + json.dumps(entries).encode()).hexdigest()[:16]
