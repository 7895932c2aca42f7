"""A short hash of the names, shapes, dtypes and bits in a model or a collection of arrays."""

import json
from collections.abc import Iterable, Iterator, MappingView
from enum import Enum
from hashlib import sha256
from typing import Any, cast

import numpy as np

from .._arithmetic.formats import FORMATS
from .._frameworks import framework_of
from .._frameworks.tracing import eager
from .._tree import Path, format_path, leaves

# Users store fingerprints, so nothing that is hashed may change without a new version, and a way to ask for this one.
_VERSION = b"lastbit fingerprint 1"
_CHUNK = 1 << 20


def _named_values(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for place, leaf in leaves(tree, path):
        if callable(getattr(type(leaf), "state_dict", None)):
            yield from _named_values(leaf.state_dict(), place)
        elif isinstance(leaf, Iterator | MappingView):
            yield from _named_values(list(cast("Iterable[Any]", leaf)), place)
        elif hasattr(type(leaf), "variables"):  # Keras numbers its layers' names across the whole process
            yield from _named_values(list(leaf.variables), place)
        else:
            yield place, leaf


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
            `state_dict()` counts as that, and a Keras model as the list of its variables. With DTensors among them,
            every rank must make the call.

    >>> fingerprint({"w": np.float32([1, 2])})
    '0d332f3188724ebc'
    """
    entries = sorted(([str(key) for key in path], _digest(path, value)) for path, value in _named_values(tree))
    return sha256(_VERSION + json.dumps(entries).encode()).hexdigest()[:16]
