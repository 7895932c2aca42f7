"""Dask arrays of NumPy chunks."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from ..._operations.base import Operation, Shape
from ..base import Framework
from . import operations


class Dask(Framework):
    name = "dask"

    def accept(self, x: Any) -> Any:
        if not isinstance(x, da.Array):
            raise TypeError(
                f"a lazy {type(x).__name__} is not an array; pass the Dask array in it, "
                "such as x.to_dask_array(lengths=True) or x.data"
            )
        operations.checked_chunk(x._meta, x.dtype)
        if x.size == 0:  # Dask cannot align two ways of cutting nothing
            return da.empty(x.shape, dtype=x.dtype, chunks=-1)
        # Dask would take an axis of length one as broadcast, even if an empty chunk lies beside its element.
        padded = {axis: -1 for axis, sizes in enumerate(x.chunks) if len(sizes) > sum(sizes) == 1}
        return x.rechunk(padded) if padded else x

    def to_numpy(self, x: Any) -> np.ndarray:
        raise TypeError("this needs the values of a Dask array, which lastbit never computes; pass x.compute()")

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return da.from_array(array)

    def dtype(self, x: Any) -> np.dtype:
        return x.dtype

    def has_dtype(self, dtype: np.dtype) -> bool:
        return True

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        return operations.apply(operation, *arrays)

    def shape(self, x: Any) -> Shape:
        return tuple(None if math.isnan(n) else int(n) for n in x.shape)

    def broadcast_arrays(self, x: Any, y: Any) -> Sequence[Any]:
        if str(x.chunks) == str(y.chunks):  # an unknown size is NaN
            return x, y
        if math.isnan(x.size + y.size):
            raise ValueError("broadcasting Dask arrays needs their sizes; pass x.compute_chunk_sizes()")
        return da.broadcast_arrays(x, y)


FRAMEWORK = Dask()
