"""Exact reductions, and their derivatives."""

import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arithmetic.formats import INTEGERS
from .._arithmetic.summation.statistics import STATISTICS
from .._engines.array.reduction_ops import ReductionOps
from .._engines.cpu.float_mode import ieee_mode
from . import lowered_reductions
from .base import Math, Operation, Shape, is_inexact, kernel
from .splitting import Split

if TYPE_CHECKING:
    from .._engines.cpu.partial_sums import PartialRows
    from .._engines.gpu.compiler import Device, Tensor
    from .._engines.gpu.reduce import Reducer
    from .._engines.gpu.shards import Ranks


@cache
def _engine() -> ModuleType:
    from .._engines.cpu import reduce

    return reduce


_SPARE_BITS = 16  # enough for the root of any length


def working_dtype(xp: Math, dtype: str, inputs: Sequence[Any]) -> str:
    """The dtype in which derivatives are computed."""
    names = {dtype, *(xp.dtype(x).name for x in inputs)}
    return next((name for name in ("complex128", "complex64", "float64") if name in names), "float32")


def safe_divide(xp: Math, x: Any, divisor: Any) -> Any:
    """`x / divisor`, or zero where that is 0/0: the subgradient of a norm at its tip."""
    return x / xp.where(divisor == 0, divisor + 1, divisor)


def in_range(xp: Math, x: Any, size: Any) -> Any:
    """`x`, times a power of two if its norm or deviation is near either end of the dtype's range. The slopes of those
    are the same for it, and can be found with no overflow and no subnormal divisor."""
    limits = np.finfo(xp.dtype(x))
    factor = 2.0 ** (limits.nmant + _SPARE_BITS)
    large = size > float(limits.max) / factor
    small = (size > 0) & (size < float(limits.smallest_normal) * factor)
    one = xp.astype(~(large | small), limits.dtype.name)
    return x * xp.where(large, one + 1 / factor, xp.where(small, one + factor, one))


@dataclass(frozen=True)
class Reduction(Operation):
    """An operation whose change is the sum, over some axes of each input, of a slope times that input's change."""

    faster_on_host = True

    @abstractmethod
    def axes_of(self, index: int) -> tuple[int, ...]:
        """The reduced axes of an input, in rising order."""

    @abstractmethod
    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        """For each input, an array or number that broadcasts to it."""

    def zero_unchosen(self, xp: Math, inputs: Sequence[Any], x: Any) -> Any:
        """`x` at the elements that count, and zero elsewhere."""
        return x

    @property
    def keeps_axes(self) -> bool:
        return False

    def _remaining(self, entries: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        """What is left of a value for each axis of the first input."""
        axes, numbered = self.axes_of(0), enumerate(entries, -len(entries))
        return tuple(filler if i in axes else entry for i, entry in numbered if self.keeps_axes or i not in axes)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [self._remaining(inputs[0], 1)]

    def restore_axes(self, xp: Math, result: Any, index: int) -> Any:
        for axis in () if self.keeps_axes else reversed(self.axes_of(index)):
            result = xp.expand(result, axis)
        return result

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dtype = working_dtype(xp, self.dtype, inputs)
        changes = [
            xp.apply(
                Reduce(dtype, "sum", self.axes_of(index), self.keeps_axes),
                self.zero_unchosen(xp, inputs, xp.astype(tangent, dtype) * slope),
            )
            for index, (tangent, slope) in enumerate(zip(tangents, self.slopes(xp, inputs, dtype), strict=True))
            if tangent is not None and slope is not None
        ]
        return xp.astype(reduce(operator.add, changes), self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        dtype = working_dtype(xp, self.dtype, inputs)
        cotangent = xp.astype(cotangents[0], dtype)
        return [
            xp.broadcast(
                xp.astype(
                    self.zero_unchosen(xp, inputs, self.restore_axes(xp, cotangent, index) * slope), xp.dtype(x).name
                ),
                x,
            )
            if is_inexact(xp.dtype(x))
            else None
            for index, (x, slope) in enumerate(zip(inputs, self.slopes(xp, inputs, dtype), strict=True))
        ]


@dataclass(frozen=True)
class Reduce(Reduction, stored_name="reduce"):
    """One of `STATISTICS` over some axes."""

    name: str
    axes: tuple[int, ...]
    keepdims: bool = False
    correction: float = 0

    def axes_of(self, index: int) -> tuple[int, ...]:
        return self.axes

    @property
    def keeps_axes(self) -> bool:
        return self.keepdims

    @property
    def title(self) -> str:
        return self.name

    @property
    def linear(self) -> bool:
        return self.name in ("sum", "mean")

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", *tensors: "Tensor") -> "Tensor | None":
        return _gpu_reducer(self, tensors[0].shape)(device, tensors)

    def lowers(self, *dtypes: str) -> bool:
        return lowered_reductions.takes(self.dtype, dtypes, self.correction)

    @kernel("array")
    def lower(self, ops: ReductionOps, *arrays: Any) -> Any:
        return lowered_reductions.reduce(ops, self.name, arrays, self.axes, self.dtype, self.keepdims, self.correction)

    @kernel("cpu")
    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return self._reduce(arrays)

    def _reduce(self, arrays: Sequence[np.ndarray], lengths: np.ndarray | None = None) -> np.ndarray:
        x, dtype = arrays[0], np.dtype(self.dtype)
        if self.dtype in INTEGERS:
            result = self._integers(arrays)
        elif dtype.kind == "c":
            pairs, axes, lengths = _as_pairs(x, self.axes, lengths)
            parts = _engine().reduce_rows(self.name, pairs, axes, _real(dtype), lengths=lengths)
            result = parts.view(dtype)[..., 0]
        else:
            result = _engine().reduce_rows(self.name, arrays, self.axes, dtype, self.correction, lengths)
        return result.reshape(self.shapes(x.shape)[0]) if self.keepdims else result

    def _integers(self, arrays: Sequence[np.ndarray]) -> Any:
        x = arrays[0]
        if self.name == "sum" and cannot_overflow(x, math.prod(x.shape[axis] for axis in self.axes)):
            return in_integer_dtype(np.asarray(x.sum(self.axes, np.int64)), self.dtype)
        return replace(self, keepdims=False).finish(Reduce.partial(self, *arrays))

    def split(self, *ranks: int) -> Split:
        labels = range(-ranks[0], 0)
        return Split([labels] * len(ranks), [self._remaining(labels, None)])

    def partial(self, *pieces: np.ndarray, rough: bool = False) -> "PartialRows":
        return self._partial(pieces, math.prod(pieces[0].shape[axis] for axis in self.axes), rough)

    def _partial(self, pieces: Sequence[np.ndarray], lengths: int | np.ndarray, rough: bool) -> "PartialRows":
        from .._engines.cpu.partial_sums import PartialRows, exact_sums, rough_sums

        x, axes, dtype = pieces[0], self.axes, np.dtype(self.dtype)
        shape = tuple(n for axis, n in enumerate(x.shape, -x.ndim) if axis not in axes)
        if dtype.kind == "c":
            pieces, axes, lengths = _as_pairs(x, axes, lengths)
        if not isinstance(lengths, int):
            lengths = lengths.ravel()
        terms = STATISTICS[self.name].exact_terms
        with ieee_mode():
            if rough and dtype.name not in INTEGERS:
                target = _real(dtype).name
                return PartialRows(shape, lengths, tuple(rough_sums(term, pieces, axes, target) for term in terms))
            return PartialRows(shape, lengths, tuple(exact_sums(term, pieces, axes) for term in terms))

    def merge_on_gpu(
        self, device: "Device", whole: Shape, groups: Sequence[tuple["Ranks", Sequence["Tensor"]]]
    ) -> "Tensor | None":
        from .._engines.gpu.reduce import Reduction
        from .._engines.gpu.shards import reduce_shards

        [(ranks, tensors)], reduction = groups, Reduction(self.name, self.dtype, self.correction)
        return reduce_shards(device, reduction, ranks, tensors, self.axes, whole, self.shapes(tensors[0].shape)[0])

    def finish(self, partial: "PartialRows") -> np.ndarray | None:
        dtype = np.dtype(self.dtype)
        with ieee_mode():
            if self.dtype in INTEGERS:
                result = in_integer_dtype(partial.sums[0].whole_numbers(), self.dtype)
            elif (found := partial.round(STATISTICS[self.name], _real(dtype), self.correction)) is not None:
                result = found.view(dtype)
            else:
                return None
        return np.expand_dims(result.reshape(partial.shape), self.axes if self.keepdims else ())

    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        if self.name == "sum":
            return [1]
        if self.name == "vecdot":
            return [xp.astype(x, dtype) for x in reversed(inputs)]
        count = math.prod(xp.length(inputs[0], axis, dtype) for axis in self.axes)
        if self.name == "mean":
            return [1 / (max(count, 1) if isinstance(count, int) else count)]
        x = xp.astype(inputs[0], dtype)
        wide = replace(self, dtype=dtype, keepdims=True)
        if self.name != "var":
            x = in_range(xp, x, xp.apply(wide, x))
        if self.name == "norm":
            return [safe_divide(xp, x, xp.apply(wide, x))]
        # The second centring removes the rounding error of the first mean, which can be as large as the deviations.
        mean = replace(wide, name="mean", correction=0)
        centred = x - xp.apply(mean, x)
        slope = (centred - xp.apply(mean, centred)) / (count - self.correction)
        return [2 * slope if self.name == "var" else safe_divide(xp, slope, xp.apply(wide, x))]


@lru_cache(maxsize=1024)
def _gpu_reducer(operation: Reduce, shape: Shape) -> "Reducer":
    from .._engines.gpu.reduce import Reducer, Reduction

    reduction = Reduction(operation.name, operation.dtype, operation.correction)
    return Reducer(reduction, operation.axes, operation.shapes(shape)[0])


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _as_pairs(x: np.ndarray, axes: tuple[int, ...], lengths: Any) -> tuple[list[np.ndarray], tuple[int, ...], Any]:
    """Complex numbers as two rows of real ones."""
    lengths = np.stack([lengths] * 2, -1) if isinstance(lengths, np.ndarray) else lengths
    return [x[..., None].view(x.real.dtype)], tuple(axis - 1 for axis in axes), lengths


def cannot_overflow(x: np.ndarray, count: int) -> bool:
    """Whether every sum of `count` of these integers fits in int64."""
    if x.itemsize < 8 and count < 1 << 31:
        return True
    return x.size == 0 or max(-int(x.min()), int(x.max())) * count < 1 << 63


def in_integer_dtype(sums: np.ndarray, dtype: str) -> np.ndarray:
    """Exact integers in an integer dtype."""
    if sums.size and sums.dtype != dtype:
        for extreme in (int(sums.min()), int(sums.max())):
            if not INTEGERS[dtype].min <= extreme <= INTEGERS[dtype].max:
                raise OverflowError(
                    f"the exact sum {extreme} does not fit in {dtype}; ask for a float dtype to round it"
                )
    return sums.astype(dtype, copy=False)
