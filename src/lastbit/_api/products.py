"""Exact matrix products."""

from functools import lru_cache
from typing import Any

import numpy as np

from .._arithmetic.formats import FLOATS
from .._frameworks import Framework, common_framework
from .._operations.base import Shape
from .._operations.products import Product
from .arguments import name_of
from .reductions import result_dtype
from .types import Array, ArrayLike, DType, array_function

Index = tuple[Any, ...] | None
_COMMON = frozenset(np.dtype(name) for name in FLOATS if name in np.sctypeDict)  # an older ml_dtypes lacks some


def _arrange(shape1: Shape, shape2: Shape) -> tuple[tuple[str, str, str], tuple[Index, Index]]:
    """The labels of a product; and for each operand that is broadcast along some axes, an index that drops them."""
    if not shape1 or not shape2:
        raise ValueError(f"matmul takes vectors and matrices, not shapes {shape1} and {shape2}; use * for a scalar")
    inner = shape1[-1], shape2[-min(len(shape2), 2)]
    if all(n is not None for n in inner) and inner[0] != inner[1]:
        raise ValueError(
            f"matmul cannot multiply shapes {shape1} and {shape2}: the rows of the first have {inner[0]} elements, "
            f"and the columns of the second {inner[1]}; transpose or reshape one of them"
        )
    batches = shape1[:-2], shape2[:-2]
    letters = [chr(ord("0") + axis) for axis in range(max(map(len, batches)))]
    used = [[True] * len(batch) for batch in batches]
    for axis in range(-min(map(len, batches)), 0):
        m, n = batches[0][axis], batches[1][axis]
        ones = [size is not None and bool(size == 1) for size in (m, n)]
        if ones[0] != ones[1]:
            used[ones[1]][axis] = False
        elif m is not None and n is not None and m != n:
            raise ValueError(
                f"matmul cannot multiply shapes {shape1} and {shape2}: their batches, {batches[0]} and {batches[1]}, "
                "do not broadcast; make each pair of lengths equal, or one of them 1"
            )
    x, y = ("".join(c for c, kept in zip(letters[len(letters) - len(own) :], own, strict=True) if kept) for own in used)
    rows, columns = "x" * (len(shape1) > 1), "z" * (len(shape2) > 1)
    first, second = (None if all(own) else tuple(slice(None) if kept else 0 for kept in own) for own in used)
    return (f"{x}{rows}y", f"{y}y{columns}", "".join(letters) + rows + columns), (first, second)


def _operation(
    framework: Framework, shape1: Shape, shape2: Shape, dtype1: np.dtype, dtype2: np.dtype, dtype: DType
) -> tuple[Product, tuple[Index, Index]]:
    labels, indices = _arrange(shape1, shape2)
    return Product(result_dtype(framework, "matmul", (dtype1, dtype2), dtype), *labels), indices


_cached_operation = lru_cache(maxsize=1024)(_operation)


@array_function
def matmul(x1: ArrayLike, x2: ArrayLike, *, dtype: DType = None) -> Array:
    """The correctly rounded matrix product. Each element has the bits of `vecdot` of its row and column.

    So a row's result does not depend on the rest of its batch, nor on the layout, thread count, framework or device.
    Shapes are as for `numpy.matmul`: leading axes are a batch and broadcast, and either argument may be a vector.
    Dtypes are as for `vecdot`. Each gradient is a correctly rounded product too.

    >>> matmul(np.float32([[1e8, 1, -1e8]]), np.ones((3, 2), np.float32)).tolist()
    [[1.0, 1.0]]
    """
    framework = common_framework([x1, x2])
    x1, x2 = framework.accept(x1), framework.accept(x2)
    shapes, dtypes = (framework.shape(x1), framework.shape(x2)), (framework.dtype(x1), framework.dtype(x2))
    # The commonest calls skip the checks, which cost more than a small product. Other results depend on settings.
    plain = dtypes[0] in _COMMON and {*map(type, shapes[0] + shapes[1])} == {int}
    if plain and dtype is not None and (plain := name_of(dtype) == "float32"):
        dtype = "float32"
    operation, indices = (_cached_operation if plain else _operation)(framework, *shapes, *dtypes, dtype)
    return framework.apply(
        operation, x1 if indices[0] is None else x1[indices[0]], x2 if indices[1] is None else x2[indices[1]]
    )
