"""Turns the arguments of the original model into the inputs of a graph."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ..._tree import leaves
from .. import is_array, to_numpy
from .runtime import dtype_of
from .traced import Value

_CACHE = re.compile(r"past(_key_values|_key|_value)?([._].*)?")  # what exporters call a decoder's cache
_HAS_CACHE = "use_cache_branch"  # the switch of a decoder that Optimum has merged


def _described(arguments: Sequence[ort.NodeArg]) -> str:
    shown = [f"{x.name} {x.shape}".replace("'", "") for x in arguments]
    return ", ".join(shown if len(shown) <= 6 else [*shown[:5], f"and {len(shown) - 5} more"])


def _arrays_in(x: Any) -> Iterator[Any]:
    """In their order. A cache of transformers' gives the keys and then the values of each layer."""
    for _, leaf in leaves(x):
        if is_array(leaf):
            yield leaf
        for layer in getattr(leaf, "layers", ()):
            yield from _arrays_in((layer.keys, layer.values))


def _by_name(wanted: Sequence[ort.NodeArg], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A keyword that the graph lacks is left out: an exporter drops an input that it does not use."""
    found = {x.name: keywords[x.name] for x in wanted if keywords.get(x.name) is not None}
    for key, value in keywords.items():
        parts = [x.name for x in wanted if x.name not in found and re.match(rf"{re.escape(key)}[._]", x.name)]
        if key not in found and not is_array(value) and len(arrays := list(_arrays_in(value))) == len(parts):
            found.update(zip(parts, arrays, strict=True))
    arrays = list(_arrays_in(keywords))
    return {wanted[0].name: arrays[0]} if not found and len(wanted) == len(arrays) == 1 else found


def _by_place(wanted: Sequence[ort.NodeArg], arguments: Sequence[Any]) -> dict[str, Any]:
    """An exporter makes a Python number an input, or builds it in."""
    if any(dtype_of(x) is None for x in wanted):
        given = list(arguments)
    elif len(given := [x for _, x in leaves(arguments) if is_array(x) or isinstance(x, int | float)]) != len(wanted):
        given = list(_arrays_in(arguments))
    if len(given) > len(wanted):
        raise ValueError(
            f"the ONNX model takes {len(wanted)} inputs ({_described(wanted)}), but got {len(given)} arrays; "
            "pass a dict by name, whose other keys are left out"
        )
    return {argument.name: x for argument, x in zip(wanted, given, strict=False)}


def _empty_cache(missing: Sequence[ort.NodeArg], batch: int) -> dict[str, np.ndarray]:
    """No cache means an empty one, as it does to the original. Its free axes are the batch and then the length."""
    found = {}
    for argument in missing:
        free = [axis for axis, size in enumerate(argument.shape) if not isinstance(size, int)]
        if _CACHE.fullmatch(argument.name) and len(free) in (1, 2) and free[-1] > 0:
            sizes = dict(zip(reversed(free), (0, batch), strict=False))
            found[argument.name] = np.zeros([sizes.get(*axis) for axis in enumerate(argument.shape)], np.float32)
    return found


def _converted(x: Any, argument: ort.NodeArg) -> Value:
    if (dtype := dtype_of(argument)) is None:
        return [np.asarray(to_numpy(item)) for item in x] if argument.type.startswith("seq(tensor") else x
    values, shape = np.asarray(to_numpy(x) if is_array(x) else x), argument.shape
    fits = len(shape) == values.ndim and all(
        size == n or not isinstance(size, int) for size, n in zip(shape, values.shape, strict=True)
    )
    if shape and not fits:  # the runtime gives no shape both to a scalar and to an array of any rank
        raise ValueError(
            f"the ONNX model takes {_described([argument])}, but got the shape {list(values.shape)}; "
            "pass that shape, or export it with dynamic axes"
        )
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, order="C", copy=False)
    if dtype.kind in "biu" and not np.array_equal(converted, values):
        raise ValueError(
            f"the ONNX model takes {argument.name} as {dtype}, which can't hold the {values.dtype} values that it got; "
            "check the order of the inputs, or pass a dict by name"
        )
    return converted


def feeds_for(session: ort.InferenceSession, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Value]:
    """Each input of the graph, in its own dtype."""
    wanted = session.get_inputs()
    if len(args) == 1 and isinstance(args[0], Mapping) and any(x.name in args[0] for x in wanted):
        kwargs = {**args[0], **kwargs}
        args = ()
    found = _by_place(wanted, args)
    found |= _by_name([x for x in wanted if x.name not in found], kwargs)
    has_cache = any(map(_CACHE.fullmatch, found))
    if found and not has_cache:
        batch = next((size for x in found.values() if is_array(x) for size in x.shape), 1)
        found |= _empty_cache([x for x in wanted if x.name not in found], batch)
    found.setdefault(_HAS_CACHE, np.array([has_cache]))
    if missing := [x for x in wanted if x.name not in found]:
        given = ", ".join(kwargs) or f"{len(args)} by position"
        raise ValueError(f"the ONNX model also needs {_described(missing)}; add that to inputs, which has {given}")
    defaults = [x for x in session.get_overridable_initializers() if x.name in kwargs]
    values = {**kwargs, **found}
    return {x.name: _converted(values[x.name], x) for x in (*wanted, *defaults)}
