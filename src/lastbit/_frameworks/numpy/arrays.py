"""NumPy arrays, and whatever converts to them, on autograd's tape or off it."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._operations.base import Operation
from ..base import Framework


def _on_tape(x: Any) -> bool:
    tracer = sys.modules.get("autograd.tracer")
    return tracer is not None and isinstance(x, tracer.Box)


class NumPy(Framework):
    name = "numpy"

    def accept(self, x: Any) -> Any:
        if type(x) is np.ndarray or _on_tape(x):
            return x
        if hasattr(x, "filled") and hasattr(x, "mask"):
            raise TypeError(
                "masked arrays are not supported, as the mask would be lost; pass x.compressed() or x.filled(0)"
            )
        if hasattr(x, "todense"):
            raise TypeError("sparse arrays are not supported; pass x.todense(), or the stored values x.data")
        return np.asarray(x)

    def to_numpy(self, x: Any) -> np.ndarray:
        if _on_tape(x):
            from .compat import getval

            x = getval(x)
        return self.accept(x)

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return array

    def dtype(self, x: Any) -> np.dtype:
        return x.dtype if type(x) is np.ndarray else self.accept(x).dtype

    def has_dtype(self, dtype: np.dtype) -> bool:
        return True

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        for x in arrays:
            if type(x) is not np.ndarray:
                from .operations import on_tape

                return on_tape(operation, *arrays)
        result = operation(*arrays)
        return result if isinstance(result, tuple) or result.ndim else result[()]

    def broadcast_arrays(self, x: Any, y: Any) -> Sequence[Any]:
        shape = np.broadcast_shapes(x.shape, y.shape)
        return [a * np.ones(shape, a.dtype) if _on_tape(a) else np.broadcast_to(a, shape) for a in (x, y)]


FRAMEWORK = NumPy()
