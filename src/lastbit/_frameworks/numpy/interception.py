"""Runs a NumPy function on a subclass of array that sees each operation, and computes it in float64."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, partialmethod, wraps
from typing import Any

import numpy as np

from ..._tree import leaves, map_leaves, replace_leaves
from ..autodiff import Flat
from ..interception import Arithmetic, Operation, Precision, Runner, Value, is_inexact, operation_named, wide_dtype
from .interception_compat import register_with_autograd

_ARITHMETIC: ContextVar[Arithmetic | None] = ContextVar("arithmetic", default=None)
_CONVERTERS = ("array", "asarray", "ascontiguousarray")
_CREATORS = ("arange", "empty", "full", "linspace", "ones", "zeros")
_REPLACING = threading.RLock()
_LIBRARIES = ("numpy", "lastbit", "jax", "torch", "tensorflow", "keras", "numba", "ml_dtypes")
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def copies(arrays: Sequence[Any], values: Sequence[Any] | None = None) -> list[Any]:
    return list(values or [x.copy("K") if isinstance(x, np.ndarray) else x for x in arrays])


def intercept(fn: Flat, examples: Sequence[Any]) -> Runner:
    def run(arithmetic: Arithmetic, values: Sequence[Value]) -> list[Value]:
        arrays = [_watched(Value(x.data.copy(), x.precision)) for x in values]
        with _watching_new_arrays(), _using(arithmetic):
            results = fn(arrays)
        return [Value(np.asarray(y), y.shared[0] if isinstance(y, _Watched) else None) for y in results]

    return run


@contextmanager
def _using(arithmetic: Arithmetic | None) -> Iterator[Any]:
    """Gives the arithmetic that was in use before."""
    before, token = _ARITHMETIC.get(), _ARITHMETIC.set(arithmetic)
    try:
        yield before
    finally:
        _ARITHMETIC.reset(token)


@contextmanager
def _watching_new_arrays() -> Iterator[None]:
    """NumPy tells no subclass of `np.asarray` or `np.arange`, so they are replaced for the while.

    The replacements change nothing for other threads, nor for the frameworks' own code.
    """
    with _REPLACING:
        originals = {name: getattr(np, name) for name in (*_CONVERTERS, *_CREATORS)}
        try:
            vars(np).update({name: _replacement(name, original) for name, original in originals.items()})
            yield
        finally:
            vars(np).update(originals)


def _replacement(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if _ARITHMETIC.get() is None or caller.partition(".")[0] in _LIBRARIES:
            return original(*args, **kwargs)
        if name in _CONVERTERS and args and isinstance(args[0], _Watched):
            dtype = args[1] if args[1:] else kwargs.get("dtype")
            copy = name == "array" or (name == "ascontiguousarray" and not args[0].flags.c_contiguous)
            return args[0].astype(dtype or args[0].dtype, order="C" if copy else "K", copy=copy)
        return _apply(operation_named("array"), original, args, kwargs)

    return replacement


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and (x.dtype.kind in "biu" or is_inexact(x.dtype))


def _watched(value: Value) -> Any:
    array = np.asarray(value.data).view(_Watched)
    array.shared = [value.precision]
    return array


def _value(arithmetic: Arithmetic, x: Any) -> Value:
    data = np.asarray(x)
    data = data.astype(wide_dtype(data.dtype), copy=False)
    return Value(data, x.shared[0] if isinstance(x, _Watched) else arithmetic.held(data.ndim, is_inexact(data.dtype)))


def _plain(x: Any) -> Any:
    return x.view(np.ndarray) if isinstance(x, _Watched) else x


def _apply(operation: Operation, function: Callable[..., Any], args: Any, kwargs: Any, numbers: bool = False) -> Any:
    """With `numbers`, Python's floats are operands too."""
    with _using(None) as arithmetic:
        if arithmetic is None:
            args, kwargs = map_leaves(_plain, (args, kwargs))
            return function(*args, **kwargs)
        kwargs = dict(kwargs)
        outs = kwargs.pop("out", None)
        outs = outs if isinstance(outs, tuple) else (outs,) * (outs is not None)
        if outs and "where" in kwargs:
            kwargs["out"] = _plain(outs[0]).copy()
        if kwargs.get("dtype") is not None and operation.kind != "exact":
            kwargs["dtype"] = wide_dtype(np.dtype(kwargs["dtype"]))

        def chosen(x: Any) -> bool:
            return _is_array(x) or (numbers and type(x) is float)

        operands = [_value(arithmetic, x) for _, x in leaves((args, kwargs)) if chosen(x)]
        returned = []

        def call(data: list[Any]) -> list[Any]:
            new_args, new_kwargs = replace_leaves((args, kwargs), chosen, data)
            returned.append(function(*new_args, **new_kwargs))
            return [np.asarray(y) for _, y in leaves(returned) if _is_array(y)]

        results = [*map(_watched, arithmetic.apply(operation, operands, call))]
    for i, out in enumerate(outs):
        out[...], results[i] = results[i], out
    return replace_leaves(returned[0], _is_array, results)


class _Watched(np.ndarray):
    """Views share one precision, in a list. A scalar result stays an array, so that it is still watched."""

    shared: list[Precision | None]

    def __array_finalize__(self, source: Any) -> None:
        shared = getattr(source, "shared", [None])
        self.shared = list(shared) if self.base is None else shared

    def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if method == "at":
            args[0][...] = _apply(operation_named("scatteradd"), partial(_at, ufunc), args, kwargs)
            return None
        if method in ("reduce", "accumulate", "reduceat"):
            operation = operation_named(_REDUCTIONS.get(name, "fused"))
            operation = operation.over(np.shape(args[0]), kwargs.get("axis", 0))
        else:
            operation = _describe(name, args, kwargs)
        return _apply(operation, getattr(ufunc, method), args, kwargs, numbers=method == "__call__")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        operation = _describe(name, args, kwargs)
        if name.endswith("_like"):
            return _apply(operation_named("array"), lambda: function(_plain(args[0]), *args[1:], **kwargs), (), {})
        if name in ("var", "std", "outer", "shape", "ndim", "size", "diff", "average", "mean"):
            return super().__array_function__(function, types, args, kwargs)  # they are written in other operations
        result = _apply(operation, function, args, kwargs)
        if (
            isinstance(result, _Watched)
            and isinstance(args[0], _Watched)
            and np.may_share_memory(_plain(result), _plain(args[0]))
        ):
            result.shared = args[0].shared
        return result

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        if isinstance(item, _Watched) and not np.may_share_memory(_plain(item), _plain(self)):
            item.shared = list(self.shared)
        return _watched(Value(item, self.shared[0])) if isinstance(item, np.inexact) else item

    def __setitem__(self, key: Any, new: Any) -> None:
        super().__setitem__(key, new)
        if (arithmetic := _ARITHMETIC.get()) is not None and _is_array(new):
            self.shared[0] = arithmetic.join([p for p in (self.shared[0], _value(arithmetic, new).precision) if p])

    def astype(self, dtype: Any, order: Any = "K", *args: Any, copy: bool = True, **kwargs: Any) -> Any:  # type: ignore[override]
        dtype, arithmetic = np.dtype(dtype), _ARITHMETIC.get()
        if arithmetic is None or not is_inexact(dtype):
            return _apply(operation_named("cast"), lambda x: x.astype(dtype, order, copy=copy), (self,), {})
        given = Value(_plain(self), self.shared[0])
        value = arithmetic.cast(given, dtype)
        return self if value.data is given.data and not copy else _watched(value._replace(data=value.data.copy(order)))


def _by_function(self: _Watched, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(np, name)(self, *args, **kwargs)


for _name in ("argmax", "argmin", "argpartition", "argsort", "dot", "round"):  # as methods, these tell no subclass
    setattr(_Watched, _name, partialmethod(_by_function, _name))


def _at(ufunc: Any, target: np.ndarray, *args: Any) -> np.ndarray:
    target = target.copy()
    ufunc.at(target, *args)
    return target


def _describe(name: str, args: Any, kwargs: Any) -> Operation:
    operation = operation_named(name)
    if name in ("matmul", "dot", "inner", "vecdot", "matvec"):
        return operation.over(np.shape(_plain(args[0])), -1)
    if name in ("sum", "nansum", "nanmean", "cumsum", "prod", "cumprod"):
        return operation.over(np.shape(_plain(args[0])), args[1] if args[1:] else kwargs.get("axis"))
    if name == "argsort" and (kwargs.get("stable") or kwargs.get("kind") in ("stable", "mergesort")):
        return operation_named("argmax")
    return operation


register_with_autograd(_Watched)
