"""Sums of the rows that share an id."""

import operator
from functools import lru_cache
from typing import Any

import numpy as np

from .._frameworks import Framework, framework_of
from .._operations.segments import SegmentSum, mismatch
from .arguments import companion, source_name
from .reductions import result_dtype
from .types import Array, ArrayLike, DType, array_function


def _count(num_segments: Any) -> int:
    try:
        if isinstance(num_segments, bool):
            raise TypeError
        count = operator.index(num_segments)
    except TypeError:
        raise TypeError(
            f"num_segments must be an integer, not {num_segments!r}; it sets the result's shape, so a compiled "
            "function needs it as a constant"
        ) from None
    if count < 0:
        raise ValueError(f"num_segments must be 0 or more, not {count}")
    return count


def _ids(framework: Framework, data: Any, ids: Any) -> Any:
    """The ids as integers of the data's framework."""
    own = framework_of(ids)
    if isinstance(ids, list | tuple | range) and not ids:
        ids = np.empty(0, np.int32)
    ids = own.accept(ids)
    if (dtype := own.dtype(ids)).kind not in "iu":
        raise TypeError(f"segment_ids must be integers of 8 to 64 bits, not {dtype}; convert them first")
    if own is not framework and own.name != "numpy" and own.is_symbolic(ids):
        raise TypeError(f"segment_ids are traced by {own.name}, but data is not; convert data to a {own.name} array")
    if own is not framework and not framework.has_dtype(dtype):  # JAX would wrap them round, perhaps into range
        wide = own.to_numpy(ids)
        if (lost := wide != (ids := wide.astype(np.int32))).any():
            raise ValueError(f"segment_ids holds {wide[lost][0]}, which {framework.name}'s int32 cannot; drop that row")
    return ids if own is framework else companion(framework, data, ids)


def _operation(framework: Framework, source: np.dtype, dtype: DType, count: int, rank: int) -> SegmentSum:
    source_name(source, "segment_sum", takes_complex=True)
    return SegmentSum(result_dtype(framework, "sum", (source,), dtype), count, -rank)


_remembered = lru_cache(maxsize=256)(_operation)


@array_function
def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, dtype: DType = None) -> Array:
    """Correctly rounded sums of the rows that share an id: row `i` has the bits of `sum(data[segment_ids == i], 0)`.

    `segment_ids` has an integer from 0 to `num_segments - 1` for each row of `data`, in any order. Any other id is an
    error. A segment with no rows gives +0. Dtypes and special values are as for `sum`.

    Under a compiler the ids may be traced, and are checked when the call runs; `num_segments` must be a constant.
    Compiled XLA code cannot raise an error, so there a bad id makes the whole result NaN. The gradient of each row is
    that of its segment, and `vmap` may map the data, the ids or both.

    Beyond its result, a call on the CPU takes about 8 bytes a row and one for each element of the result. It copies
    `data` only if the elements of a row are not adjacent in memory.

    >>> segment_sum(np.array([1e8, 5, 1, -1e8], np.float32), [0, 2, 0, 0], 3).tolist()
    [1.0, 0.0, 5.0]
    """
    framework = framework_of(data)
    data = framework.accept(data)
    ids, count = _ids(framework, data, segment_ids), _count(num_segments)
    shape, given = framework.shape(data), framework.shape(ids)
    if not shape:
        raise ValueError("segment_sum needs data with at least one axis, not a scalar; give it an axis of length one")
    if len(given) != 1 or (shape[0] is not None and given[0] is not None and shape[0] != given[0]):
        raise ValueError(mismatch(shape, given))
    # The commonest calls skip the checks, which cost more than a small sum. Integers' results depend on settings.
    source = framework.dtype(data)
    build = _remembered if dtype is None and source.kind == "f" else _operation
    return framework.apply(build(framework, source, dtype, count, len(shape)), data, ids)
