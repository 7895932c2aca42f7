"""The only place that tells frameworks apart. Each has a folder, whose modules load on demand."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from .base import Framework
from .versions import require

if TYPE_CHECKING:
    from .protocols import AuditOps, Autodiff, Optimizers, Variables

# Each framework's array classes, which are looked up only once the user has imported it.
_ARRAY_CLASSES = {
    "torch": ("Tensor", "SymInt"),
    "jax": ("Array",),
    "tensorflow": ("Tensor", "Variable", "SparseTensor", "RaggedTensor", "IndexedSlices"),
}
NAMES = ("numpy", *_ARRAY_CLASSES)
_BY_TYPE: dict[type, Framework] = {}


def installed() -> list[str]:
    """The names of the frameworks that can be imported. A mere folder of that name has no origin."""
    return [name for name in NAMES if (spec := find_spec(name)) and spec.origin]


@overload
def part(framework: str, module: Literal["autodiff"]) -> "Autodiff": ...
@overload
def part(framework: str, module: Literal["audit_ops"]) -> "AuditOps": ...
@overload
def part(framework: str, module: Literal["variables"]) -> "Variables": ...
@overload
def part(framework: str, module: Literal["optimizers", "keras_optimizers"]) -> "Optimizers": ...
@overload
def part(framework: str, module: str) -> Any: ...
def part(framework: str, module: str) -> object:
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
    if known := _BY_TYPE.get(type(x)):
        return known
    if type(x) is not np.ndarray:
        for name, classes in _ARRAY_CLASSES.items():
            module = sys.modules.get(name)
            if module is not None and isinstance(x, tuple(getattr(module, c, ()) for c in classes)):
                if type(x) is getattr(module, classes[0]):
                    _BY_TYPE[type(x)] = framework_named(name)
                return framework_named(name)
        # Dask has no gradients or optimizers of its own, so it is not among NAMES.
        if hasattr(type(x), "__dask_graph__") and x.__dask_graph__() is not None:
            return framework_named("dask")
    return framework_named("numpy")


def is_array(x: Any) -> bool:
    """Whether it is an array of any framework, and no list or Python number."""
    return isinstance(x, np.ndarray | np.number) or framework_of(x).name != "numpy"


def common_framework(arrays: Iterable[Any]) -> Framework:
    """The one framework of all these arrays."""
    first, *others = dict.fromkeys(map(framework_of, arrays))
    if others:
        raise TypeError(f"got both {first.name} and {others[0].name} arrays; convert them all to one framework first")
    return first


def to_numpy(x: Any) -> Any:
    """The values of any framework's array, as a NumPy array that may share its memory."""
    return framework_of(x).to_numpy(x)
