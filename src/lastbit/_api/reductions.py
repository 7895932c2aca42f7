"""Exact reductions. Each result is the real-number result, rounded once to nearest even."""

import math
import operator
from collections.abc import Iterator, ValuesView
from functools import lru_cache
from typing import Any

import numpy as np

from .._arithmetic.formats import FLOATS, INTEGERS
from .._frameworks import Framework, common_framework, framework_of
from .._frameworks.tracing import entry
from .._operations.joint_norm import JointNorm
from .._operations.masked_reductions import MaskedReduce
from .._operations.normalize import Normalize
from .._operations.prefix_sums import PrefixSums
from .._operations.reductions import Reduce
from .._tree import leaves, node_of
from .arguments import COMPLEX, axes_from_end, broadcast_to, companion, dtype_name, from_end, source_name
from .types import Array, ArrayLike, Axes, DType, array_function

_WHOLE = ("sum", "cumsum", "vecdot", "matmul")


def default_dtype(function: str, sources: list[str]) -> str:
    """The result's dtype when none is asked for."""
    floats = {name if FLOATS[name].bits >= 16 else "float32" for name in sources if name in FLOATS}
    if sources[0] in COMPLEX:
        return sources[0]
    if not floats:
        return "int64" if function in _WHOLE else "float64"
    return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"


def result_dtype(framework: Framework, function: str, inputs: tuple[np.dtype, ...], wanted: Any) -> str:
    sources = [source_name(dtype, function, function in ("sum", "mean")) for dtype in inputs]
    default = default_dtype(function, sources)
    if wanted is None:
        return default if framework.has_dtype(np.dtype(default)) else default.replace("64", "32")
    name = dtype_name(wanted, COMPLEX)
    if (name in COMPLEX) != (default in COMPLEX):
        raise TypeError(f"{function} of {sources[0]} cannot give {name}; complex results go with complex input")
    if name in INTEGERS and default not in INTEGERS:
        raise TypeError(
            f"{function} of {sources[0]} is no whole number; ask for a float dtype, and cast that to {name}"
        )
    framework.require_dtype(np.dtype(name))
    return name


@lru_cache(maxsize=256)
def _plain_reduction(framework: Framework, name: str, source: np.dtype, rank: int, axis: int | None) -> Reduce:
    return Reduce(result_dtype(framework, name, (source,), None), name, axes_from_end(axis, rank))


def _reduce(name: str, x: Any, axis: Axes, dtype: Any, keepdims: bool, where: Any, correction: float = 0) -> Any:
    framework = framework_of(x)
    x = framework.accept(x)
    source, rank = framework.dtype(x), len(framework.shape(x))
    # The commonest calls skip the checks, which cost more than a small sum. Integers' results depend on settings.
    plain = dtype is None and where is None and not (keepdims or correction)
    if plain and (axis is None or type(axis) is int) and source.kind == "f":
        return framework.apply(_plain_reduction(framework, name, source, rank, axis), x)
    fields = (
        result_dtype(framework, name, (source,), dtype),
        name,
        axes_from_end(axis, rank),
        bool(keepdims),
        correction,
    )
    if where is None or where is True:
        return framework.apply(Reduce(*fields), x)
    mask = companion(framework, x, where)
    if framework.dtype(mask).kind != "b":
        raise TypeError(f"where must be booleans, not {framework.dtype(mask)}; pass a comparison, such as mask != 0")
    return framework.apply(MaskedReduce(*fields), x, broadcast_to(framework, mask, x, "where"))


def _correction(correction: float, ddof: float | None) -> float:
    if ddof is not None and correction != 0:
        raise ValueError("correction and ddof mean the same; pass only one")
    value = float(correction if ddof is None else ddof)
    if not math.isfinite(value):
        raise ValueError(f"correction must be finite, not {value}; 0 and 1 are the usual choices")
    return value


@array_function
def sum(
    x: ArrayLike, axis: Axes = None, dtype: DType = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """The correctly rounded sum. No order, layout, thread count or framework changes it.

    The result has x's dtype, or float32 for floats under 16 bits. Nothing overflows or underflows on the way. NaN, or
    infinities of both signs, give NaN. A sum of zero is +0 unless every term is −0. Integers and booleans sum
    exactly in int64, or raise `OverflowError`. Complex numbers sum part by part.

    `where` is a boolean array that broadcasts to `x`. Only the elements at which it is true count, and the result has
    the bits of a call on those alone. The others may be NaN, and get a gradient of zero.

    `dtype` overrides the result's dtype, and the sum is still rounded once. An empty sum is +0. As in torch, a scalar
    takes `axis=0` or `axis=-1`. JAX without x64 gives int32 and float32 in place of int64 and float64.

    >>> float(sum(np.array([1e8, 1, -1e8], np.float32)))
    1.0
    >>> float(sum([1.0, np.nan, 2.0], where=[True, False, True]))
    3.0
    """
    return _reduce("sum", x, axis, dtype, keepdims, where)


@array_function
def mean(
    x: ArrayLike, axis: Axes = None, dtype: DType = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """The exact sum over the count, rounded once. The mean of nothing is NaN, and integers give float64.

    Arguments are as for `sum`.

    >>> float(mean(np.full(65536, 0.25, np.float16)))
    0.25
    """
    return _reduce("mean", x, axis, dtype, keepdims, where)


@array_function
def var(
    x: ArrayLike,
    axis: Axes = None,
    dtype: DType = None,
    *,
    keepdims: bool = False,
    correction: float = 0,
    ddof: float | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The correctly rounded variance: squared deviations from the exact mean, over the count less `correction`.

    `ddof` is another name for `correction`. The result is NaN if the divisor is not positive, or if any element is
    not finite.

    >>> float(var([1e15, 1e15 + 1, 1e15 + 2], correction=1))
    1.0
    """
    return _reduce("var", x, axis, dtype, keepdims, where, _correction(correction, ddof))


@array_function
def std(
    x: ArrayLike,
    axis: Axes = None,
    dtype: DType = None,
    *,
    keepdims: bool = False,
    correction: float = 0,
    ddof: float | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The square root of the exact variance, rounded once. Arguments and special values are as for `var`.

    >>> float(std([1e300, -1e300]))
    1e+300
    """
    return _reduce("std", x, axis, dtype, keepdims, where, _correction(correction, ddof))


@array_function
def norm(
    x: ArrayLike, axis: Axes = None, dtype: DType = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """The correctly rounded 2-norm, over all elements or over some axes. NaN wins over infinity.

    >>> float(norm(np.array([300, 400], np.float16)))
    500.0
    """
    return _reduce("norm", x, axis, dtype, keepdims, where)


@array_function
def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1, dtype: DType = None, keepdims: bool = False) -> Array:
    """Correctly rounded dot products along an axis, which must have one length in both. The other axes broadcast.

    Two float dtypes give one that holds both. Integers are as for `sum`.

    >>> vecdot([[1e200, 1.0, 1e200]], [1e200, 3.0, -1e200]).tolist()
    [3.0]
    """
    framework = common_framework([x1, x2])
    x1, x2 = framework.accept(x1), framework.accept(x2)
    shape1, shape2 = framework.shape(x1), framework.shape(x2)
    if operator.index(axis) >= 0 and len(shape1) != len(shape2):
        raise ValueError(f"axis={axis} is ambiguous for shapes {shape1} and {shape2}; count it from the end")
    axis = from_end(axis, min(len(shape1), len(shape2)))
    for place, (m, n) in enumerate(zip(shape1[::-1], shape2[::-1], strict=False)):
        if m is not None and n is not None and m != n and (place == -1 - axis or (m != 1 and n != 1)):
            raise ValueError(
                f"shapes {shape1} and {shape2} must match along axis {axis}, and broadcast along the others"
            )
    result = result_dtype(framework, "vecdot", (framework.dtype(x1), framework.dtype(x2)), dtype)
    if shape1 != shape2 or any(n is None for n in shape1):
        x1, x2 = framework.broadcast_arrays(framework.with_length_of(x1, x2, axis), x2)
    return framework.apply(Reduce(result, "vecdot", (axis,), bool(keepdims)), x1, x2)


@array_function
def dot(x1: ArrayLike, x2: ArrayLike, *, dtype: DType = None) -> Array:
    """The correctly rounded dot product of two vectors.

    >>> float(dot([1e16, 1.0, -1e16], [1.0, 1.0, 1.0]))
    1.0
    """
    framework = common_framework([x1, x2])
    x1, x2 = framework.accept(x1), framework.accept(x2)
    shapes = framework.shape(x1), framework.shape(x2)
    if len(shapes[0]) != 1 or len(shapes[1]) != 1:
        raise ValueError(
            f"dot takes two vectors, not shapes {shapes[0]} and {shapes[1]}; use lastbit.vecdot for batches"
        )
    return vecdot(x1, x2, dtype=dtype)


@array_function
def cumsum(x: ArrayLike, axis: int | None = None, dtype: DType = None) -> Array:
    """Prefix sums, each of them correctly rounded. With no axis, `x` is flattened. Otherwise as for `sum`.

    >>> cumsum(np.array([1e8, 1, -1e8], np.float32)).tolist()
    [100000000.0, 100000000.0, 1.0]
    """
    framework = framework_of(x)
    x = framework.accept(x)
    result = result_dtype(framework, "cumsum", (framework.dtype(x),), dtype)
    if axis is None:
        x, axis = framework.flatten(x), 0
    return _along_axis(framework, PrefixSums, result, x, axis)


def _along_axis(framework: Framework, kind: type[PrefixSums | Normalize], dtype: str, x: Any, axis: int) -> Any:
    """As in torch, a scalar counts as a vector of one element."""
    if rank := len(framework.shape(x)):
        return framework.apply(kind(dtype, from_end(axis, rank)), x)
    return framework.apply(kind(dtype, from_end(axis, 1)), framework.flatten(x))[0]


@array_function
def normalize(x: ArrayLike, axis: int = -1, *, dtype: DType = None) -> Array:
    """`x` over its sum, rounded so that `lastbit.sum` of the result, in the result's dtype, is exactly 1.

    A float32 result need not sum to 1 in float64. For code that checks the sum in float64, as NumPy's `multinomial`
    does, pass `dtype="float64"`.

    Each element is its exact quotient rounded up or down, so is under one ULP off. Zeros stay zero. A vector with a
    negative or non-finite element, or with a sum of zero, has no such result, and comes back as all NaN. The gradient
    is that of `x / sum(x)`.

    Each quotient is first rounded to nearest. If the total is then too high, elements that were rounded up are rounded
    down instead, until the sum is 1; if it is too low, the reverse. The largest go first, and equal ones in order of
    index, so equal elements can end one ULP apart.

    >>> float(sum(normalize(np.array([0.1, 0.1, 0.7], np.float32))))
    1.0
    """
    framework = framework_of(x)
    x = framework.accept(x)
    result = result_dtype(framework, "normalize", (framework.dtype(x),), dtype)
    if FLOATS[result].bits < 16:
        raise TypeError(f"normalize gives floats of 16 bits or more, not {result}; cast its result")
    return _along_axis(framework, Normalize, result, x, axis)


def global_norm(tree: object, *, dtype: DType = None) -> Any:
    """The correctly rounded 2-norm of all the arrays in a nested collection, or in an iterator.

    Collections are mappings, sequences, dataclasses, and the types that PyTorch, JAX or TensorFlow have registered.
    `None` entries, such as missing gradients, are skipped. The result's dtype holds those of all the float arrays.

    >>> float(global_norm({"w": np.array([[3.0]]), "b": [np.array([4.0]), None]}))
    5.0
    """
    tree = list(tree) if isinstance(tree, (Iterator, ValuesView)) else tree
    if type(tree) is list and all(node_of(x) is None for x in {type(x): x for x in tree}.values()):
        return _joint_norm(tree, dtype)  # walking hundreds of gradients would take longer than their norm
    return _joint_norm([leaf for _, leaf in leaves(tree)], dtype)


@entry
def _joint_norm(found: list[Any], dtype: Any) -> Any:
    arrays = [x for x in found if x is not None] or [np.empty(0)]
    framework = common_framework(arrays)
    arrays, dtypes, ranks = framework.accept_all(arrays)
    return framework.apply(JointNorm(result_dtype(framework, "global_norm", tuple(dtypes), dtype), ranks), *arrays)
