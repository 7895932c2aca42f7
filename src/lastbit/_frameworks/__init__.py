"""The only place that tells frameworks apart. Each has a folder, whose modules load on demand."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .base import Framework
from .versions import require, too_old

P = ParamSpec("P")
R = TypeVar("R")

# Each framework's array classes, which are looked up only once the user has imported it.
_ARRAY_CLASSES = {
    "torch": ("Tensor", "SymInt"),
    "jax": ("Array",),
    "tensorflow": ("Tensor", "Variable", "SparseTensor", "RaggedTensor", "IndexedSlices"),
}
NAMES = ("numpy", *_ARRAY_CLASSES)


def installed() -> list[str]:
    """The names of the frameworks that can be imported. A mere folder of that name has no origin."""
    return [name for name in NAMES if (spec := find_spec(name)) and spec.origin]


def part(framework: str, module: str) -> ModuleType:
    """One module of a framework's folder."""
    if framework == "dask" and module != "arrays":
        raise TypeError("Dask arrays have no gradients, and cannot be updated in place; pass x.compute()")
    name = f"{__name__}.{framework}.{module}"
    if name not in sys.modules:
        require(framework)
    return import_module(name)


@cache
def framework_named(name: str) -> Framework:
    """The framework of this name, which is imported if need be."""
    return part(name, "arrays").FRAMEWORK


def framework_of(x: Any) -> Framework:
    """The framework that `x` belongs to. Lists, numbers and anything unknown count as NumPy."""
    if type(x) is not np.ndarray:
        for name, classes in _ARRAY_CLASSES.items():
            module = sys.modules.get(name)
            if module is not None and isinstance(x, tuple(getattr(module, c, ()) for c in classes)):
                return framework_named(name)
        # Dask has no gradients or optimizers of its own, so it is not among NAMES.
        if hasattr(type(x), "__dask_graph__") and x.__dask_graph__() is not None:
            return framework_named("dask")
    return framework_named("numpy")


def common_framework(arrays: Iterable[Any]) -> Framework:
    """The one framework of all these arrays."""
    first, *others = dict.fromkeys(map(framework_of, arrays))
    if others:
        raise TypeError(f"got both {first.name} and {others[0].name} arrays; convert them all to one framework first")
    return first


def to_numpy(x: Any) -> Any:
    """The values of any framework's array, as a NumPy array that may share its memory."""
    return framework_of(x).to_numpy(x)


def compiling() -> bool:
    """Whether any framework is tracing the calling code."""
    return _in_dynamo() or any(
        framework_named(name).compiling() for name in _ARRAY_CLASSES if sys.modules.get(name) and _usable(name)
    )


@cache
def _usable(name: str) -> bool:
    return hasattr(sys.modules[name], "__version__") and not too_old(name)


def _in_dynamo() -> bool:
    # This and `_watched_by_dynamo` run for NumPy's arrays too, beside a torch of any age.
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()


def _watched_by_dynamo() -> bool:
    """Whether Dynamo, having left this frame alone after a graph break, would still rewrite those that it calls."""
    hooks = sys.modules.get("torch._C._dynamo.eval_frame")
    return hooks is not None and hasattr(hooks, "get_eval_frame_callback") and bool(hooks.get_eval_frame_callback())


ENTRIES: dict[str, Callable[..., Any]] = {}


def entry(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a public function of arrays, so that `torch.compile` and `tf.function` call it instead of rewriting it."""
    name = function.__name__
    ENTRIES[name] = function
    untouched = eager(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _in_dynamo():
            from .torch.dynamo import record_call

            return record_call(name, args, kwargs)
        return (untouched if _watched_by_dynamo() else function)(*args, **kwargs)

    vars(call)["autograph_info__"] = None  # what tf.autograph.experimental.do_not_convert sets
    return call


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a public function that reads values, so that `torch.compile` does not rewrite its NumPy calls as torch's."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _in_dynamo() or _watched_by_dynamo():
            from .torch.dynamo import call_eagerly

            return call_eagerly(function, args, kwargs)
        return function(*args, **kwargs)

    return call
