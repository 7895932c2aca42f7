"""Calls a model on fresh copies of its inputs, under the watchers."""

import copy
import inspect
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from ..._frameworks import framework_named, framework_of, is_array
from ..._frameworks.layers import Inputs, Scales, Site, watchers_for
from ..._frameworks.opening import opened
from ..._tree import leaves, map_leaves
from .layer import TAP, is_float
from .recording import Run, outputs_of
from .tap import LISTENERS

_ONE_AT_A_TIME = threading.RLock()  # hooks and wrapped methods are the whole process's
_MUTABLE = ("numpy", "torch")


class TapError(TypeError):
    """A wrong call of `tap`, which only a capture checks."""


class Caller:
    """A model with its inputs."""

    def __init__(self, model: Any, inputs: Any) -> None:
        if not callable(model := opened(model)):
            raise TypeError(
                f"a model must be a module or a function, not {type(model).__name__}; "
                "or else an ONNX model, a program of torch.export's, or the path of an .onnx or .pt2 file"
            )
        if inputs is None:
            raise TypeError("a model needs inputs: pass a tuple of its arguments, such as (x,), or () if it has none")
        arguments = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        self.model, self.watchers = model, watchers_for(model, arguments)
        owner = model
        while isinstance(owner, partial) or inspect.ismethod(owner):
            owner = owner.func if isinstance(owner, partial) else owner.__self__
        wanted = next(filter(None, (watcher.inputs_of(owner) for watcher in reversed(self.watchers))), None)
        by_keyword = isinstance(inputs, Mapping) and (wanted is None or wanted.keywords)
        tree = ((), dict(inputs)) if by_keyword else (arguments, {})
        if wanted and owner is model and wanted.by_place and tree[1].keys() >= set(wanted.by_place):
            tree = tuple(tree[1].pop(name) for name in wanted.by_place), tree[1]
        self._given = tree
        self._tree = tree if wanted is None else _converted(tree, wanted)
        self._wanted = wanted

    def summary(self) -> dict[str, float]:
        """The mean magnitude of the inputs of each size."""
        found = {}
        for _, x in leaves(self._given):
            with suppress(TypeError, ValueError):
                if is_array(x) and (values := np.asarray(framework_of(x).to_numpy(x))).size:
                    found[str(values.size)] = float(np.nan_to_num(np.abs(values).mean(dtype=np.float64)))
        return found

    def padded(self) -> list[list[bool]]:
        """Where an argument named `attention_mask` marks positions as padding, if there is one."""
        (args, kwargs), mask = self._given, None
        with suppress(TypeError, ValueError):
            signature = inspect.signature(getattr(self.model, "forward", self.model))
            mask = signature.bind_partial(*args).arguments.get("attention_mask")
        mask = kwargs.get("attention_mask", mask)
        if mask is None or not is_array(mask) or len(mask.shape) != 2:
            return []
        values = np.asarray(framework_of(mask).to_numpy(mask))
        return (values == 0).tolist() if set(np.unique(values).tolist()) == {0, 1} else []

    def scales(self) -> list[Scales]:
        """The ways in which the model's layers can be seen to be quantised."""
        return list(dict.fromkeys(scales for watcher in self.watchers for scales in watcher.scales()))

    def _in_float32(self) -> Any:
        if self._wanted is None or self._wanted.dtype is None:
            return self._tree
        return _converted(self._given, self._wanted._replace(dtype=np.dtype(np.float32)))

    def __call__(self, observer: Run | None, read: Any) -> Any:
        """Run the model once, and return `read` of its result."""
        thread = threading.get_ident()

        def listen(name: str, x: Any) -> Any:
            if not isinstance(name, str) or not name:
                given = "an empty name" if isinstance(name, str) else f"a {type(name).__name__} as the name"
                raise TapError(f"tap takes a name and then a value, but got {given}")
            return observer.see(Site(name, TAP), x) if observer and threading.get_ident() == thread else x

        def fresh(x: Any) -> Any:
            x = _copy(x)
            return observer.enter(x) if observer and is_array(x) else x

        with _ONE_AT_A_TIME, ExitStack() as stack:
            args, kwargs = map_leaves(fresh, self._in_float32() if observer and observer.widens else self._tree)
            for watcher in self.watchers:
                stack.enter_context(watcher.run(observer))
            if observer:
                LISTENERS.append(listen)
                stack.callback(LISTENERS.pop)
            return read(self.model(*args, **kwargs))


def _copy(x: Any) -> Any:
    """A model may write to its inputs: an in-place first layer does, and attention extends a cache."""
    if is_array(x):
        return copy.deepcopy(x.detach() if hasattr(x, "detach") else x) if framework_of(x).name in _MUTABLE else x
    if not callable(x) and (hasattr(x, "__dict__") or next(outputs_of(x), None)):
        with suppress(TypeError, RuntimeError):
            return copy.deepcopy(x)
    return x


def _converted(tree: Any, wanted: Inputs) -> Any:
    """Each array as the module takes it. Beside larger floats, a vector such as time steps keeps its width."""
    target = framework_named(wanted.framework)

    def has_floats(x: Any) -> bool:
        with suppress(TypeError, AttributeError):
            return is_array(x) and is_float(np.dtype(framework_of(x).dtype(x)))
        return False

    has_larger = any(has_floats(x) and len(x.shape) > 1 for _, x in leaves(tree))

    def convert(x: Any) -> Any:
        if not is_array(x):
            return x
        source, dtype = framework_of(x), None
        if has_floats(x) and wanted.dtype is not None:
            dtype = wanted.dtype if len(x.shape) > 1 or not has_larger else np.promote_types(wanted.dtype, np.float32)
        if source is target and (dtype is None or dtype == source.dtype(x)):
            return x
        values = np.asarray(source.to_numpy(x))
        if values.dtype.kind in "OSU":
            return x
        return target.from_numpy(values.astype(dtype or values.dtype), wanted.like)

    return map_leaves(convert, tree)
