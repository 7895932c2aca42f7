"""The orders of real numbers that NumPy leaves open, and which its kernels for each processor settle in their own ways.

`argsort` keeps equal elements in order, `argpartition` those of each part, and `partition` sorts throughout. NumPy's
functions call these methods. Each first lets NumPy's own check the arguments. To partition at several places, NumPy
has the same code for every processor.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from .compat import set_methods, stepped_out

_STOCK: dict[str, Callable[..., Any]] = {
    name: vars(np.ndarray)[name] for name in ("argsort", "argpartition", "partition")
}
# For these numbers of elements, mending the ties of NumPy's quickest sort beats its stable one, and fits an int64.
_MENDABLE = range(1 << 10, 1 << 31)


def _varies(array: np.ndarray) -> bool:
    return array.dtype.kind in "iuf" and array.size > 1 and not stepped_out()


def _lines(array: np.ndarray, axis: int | None) -> np.ndarray:
    """With that axis last. It is a view, if the array is one of NumPy's results."""
    return np.asarray(array).reshape(-1) if axis is None else np.asarray(array).swapaxes(axis, -1)


def _less(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NaN comes last."""
    return (x < y) | ((y != y) & (x == x))


@wraps(_STOCK["argsort"])
def _argsort(array: np.ndarray, /, axis: Any = -1, *args: Any, **options: Any) -> Any:
    result = _STOCK["argsort"](array, axis, *args, **options)
    if _varies(array):
        places, values = _lines(result, axis), _lines(array, axis)
        if array.size in _MENDABLE:
            _order_ties(places, np.take_along_axis(values, places, -1))
        else:
            places[...] = _STOCK["argsort"](values, kind="stable")
    return result


def _order_ties(places: np.ndarray, ascending: np.ndarray) -> None:
    rises = _less(ascending[..., :-1], ascending[..., 1:])
    if not rises.all():
        offsets = rises.cumsum(-1) * places.shape[-1]  # which keep each run of ties apart
        places[..., 1:] += offsets
        places.sort()
        places[..., 1:] -= offsets


@wraps(_STOCK["argpartition"])
def _argpartition(array: np.ndarray, /, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    result = _STOCK["argpartition"](array, kth, axis, *args, **options)
    if _varies(array) and np.size(kth) == 1:
        places, values = _lines(result, axis), _lines(array, axis)
        bound = np.take_along_axis(values, places[..., np.ravel(kth)], -1)
        parts = (~_less(values, bound)).astype(np.uint8) + _less(bound, values)
        places[...] = _STOCK["argsort"](parts, kind="stable")
    return result


@wraps(_STOCK["partition"])
def _partition(array: np.ndarray, /, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> None:
    _STOCK["partition"](array, kth, axis, *args, **options)
    if _varies(array) and np.size(kth) == 1:
        np.ndarray.sort(array, axis)


def install() -> None:
    set_methods(np.ndarray, {"argsort": _argsort, "argpartition": _argpartition, "partition": _partition})


def uninstall() -> None:
    set_methods(np.ndarray, _STOCK)
