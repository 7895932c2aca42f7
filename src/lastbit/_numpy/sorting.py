"""The orders that NumPy leaves open, and which its kernels for each processor settle in their own ways.

Equal elements keep their order, and a partition is sorted throughout. NumPy's functions call these methods.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from .compat import set_methods, stepped_out

_STOCK: dict[str, Callable[..., Any]] = {
    name: vars(np.ndarray)[name] for name in ("argsort", "argpartition", "partition")
}
_UNSTABLE = "q", "h"  # NumPy reads only the first letter of "quicksort" and "heapsort"


@wraps(_STOCK["argsort"])
def _argsort(array: np.ndarray, /, axis: Any = -1, kind: Any = None, order: Any = None, **options: Any) -> Any:
    if not stepped_out():
        if kind is None:
            options["stable"] = True
        elif isinstance(kind, str) and kind.lower().startswith(_UNSTABLE):
            kind = "stable"
    return _STOCK["argsort"](array, axis, kind, order, **options)


@wraps(_STOCK["argpartition"])
def _argpartition(array: np.ndarray, /, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Any:
    theirs = _STOCK["argpartition"](array, kth, axis, kind, order)  # which checks the arguments
    return theirs if stepped_out() else _STOCK["argsort"](array, axis, "stable", order)


@wraps(_STOCK["partition"])
def _partition(array: np.ndarray, /, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> None:
    _STOCK["partition"](array, kth, axis, kind, order)
    if not stepped_out():
        np.ndarray.sort(array, axis, order=order)


def install() -> None:
    set_methods(np.ndarray, {"argsort": _argsort, "argpartition": _argpartition, "partition": _partition})


def uninstall() -> None:
    set_methods(np.ndarray, _STOCK)
