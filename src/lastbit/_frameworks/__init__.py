"""The only place that tells frameworks apart. Each has a folder, whose modules load on demand."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .base import Framework

# Each framework's array classes, which are looked up only once the user has imported it.
_ARRAY_CLASSES = {
    "torch": ("Tensor",),
    "jax": ("Array",),
    "tensorflow": ("Tensor", "Variable", "SparseTensor", "RaggedTensor", "IndexedSlices"),
}
NAMES = ("numpy", *_ARRAY_CLASSES)


def installed() -> list[str]:
    """The names of the frameworks that can be imported."""
    return [name for name in NAMES if find_spec(name) is not None]


def part(framework: str, module: str) -> ModuleType:
    """One module of a framework's folder."""
    return import_module(f"{__name__}.{framework}.{module}")


@cache
def framework_named(name: str) -> Framework:
    """The framework of this name, which is imported if need be."""
    return part(name, "arrays").FRAMEWORK


def framework_of(x: Any) -> Framework:
    """The framework that `x` belongs to. Lists, numbers and anything unknown count as NumPy."""
    for name, classes in _ARRAY_CLASSES.items():
        module = sys.modules.get(name)
        if module is not None and isinstance(x, tuple(getattr(module, c) for c in classes)):
            return framework_named(name)
    return framework_named("numpy")


def to_numpy(x: Any) -> Any:
    """The values of any framework's array, as a NumPy array that may share its memory."""
    return framework_of(x).to_numpy(x)
