"""Exact reductions, and their derivatives."""

import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from types import ModuleType
from typing import Any

import numpy as np

from .._arithmetic.formats import INTEGERS
from .._arithmetic.statistics import STATISTICS, UNIT
from .base import Math, Operation, Shape, is_inexact


@cache
def _engine() -> ModuleType:
    from .._engines.cpu import reduce

    return reduce


def working_dtype(xp: Math, dtype: str, inputs: Sequence[Any]) -> str:
    """The dtype in which derivatives are computed."""
    names = {dtype, *(xp.dtype(x).name for x in inputs)}
    return next((name for name in ("complex128", "complex64", "float64") if name in names), "float32")


def _divided(xp: Math, x: Any, divisor: Any) -> Any:
    """`x / divisor`, or zero where that is 0/0: the subgradient of a norm at its tip."""
    return x / xp.where(divisor == 0, divisor + 1, divisor)


@dataclass(frozen=True)
class Reduction(Operation):
    """An operation whose change is the sum, over some axes of each input, of a slope times that input's change."""

    @abstractmethod
    def axes_of(self, index: int) -> tuple[int, ...]:
        """The reduced axes of an input, in rising order."""

    @abstractmethod
    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        """For each input, an array or number that broadcasts to it."""

    @property
    def keeps_axes(self) -> bool:
        return False

    def shape(self, *shapes: Shape) -> Shape:
        axes, rank = self.axes_of(0), len(shapes[0])
        return tuple(
            1 if i - rank in axes else n for i, n in enumerate(shapes[0]) if self.keeps_axes or i - rank not in axes
        )

    def restore_axes(self, xp: Math, result: Any, index: int) -> Any:
        for axis in () if self.keeps_axes else reversed(self.axes_of(index)):
            result = xp.expand(result, axis)
        return result

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dtype = working_dtype(xp, self.dtype, inputs)
        changes = [
            xp.apply(Reduce(dtype, "sum", self.axes_of(index), self.keeps_axes), xp.astype(tangent, dtype) * slope)
            for index, (tangent, slope) in enumerate(zip(tangents, self.slopes(xp, inputs, dtype), strict=True))
            if tangent is not None
        ]
        return xp.astype(reduce(operator.add, changes), self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangent: Any) -> list[Any]:
        dtype = working_dtype(xp, self.dtype, inputs)
        cotangent = xp.astype(cotangent, dtype)
        return [
            xp.broadcast(xp.astype(self.restore_axes(xp, cotangent, index) * slope, xp.dtype(x).name), x)
            if is_inexact(xp.dtype(x))
            else None
            for index, (x, slope) in enumerate(zip(inputs, self.slopes(xp, inputs, dtype), strict=True))
        ]


@dataclass(frozen=True)
class Reduce(Reduction):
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
    def reads_inputs(self) -> bool:
        return self.name not in ("sum", "mean")

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        x, dtype = arrays[0], np.dtype(self.dtype)
        if self.dtype in INTEGERS:
            result = self._integers(arrays)
        elif dtype.kind == "c":
            pairs = x[..., None].view(x.real.dtype)
            axes = tuple(axis - 1 for axis in self.axes)
            result = _engine().reduce_rows(self.name, [pairs], axes, np.finfo(dtype).dtype).view(dtype)[..., 0]
        else:
            result = _engine().reduce_rows(self.name, arrays, self.axes, dtype, self.correction)
        return result.reshape(self.shape(x.shape)) if self.keepdims else result

    def _integers(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        x = arrays[0]
        if self.name == "sum" and cannot_overflow(x, math.prod(x.shape[axis] for axis in self.axes)):
            return fitted(np.asarray(x.sum(self.axes, np.int64)), self.dtype)
        totals = _engine().total_rows(STATISTICS[self.name].term, arrays, self.axes)
        return fitted(np.array([t.units >> UNIT for t in totals.flat], object).reshape(totals.shape), self.dtype)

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
        if self.name == "norm":
            return [_divided(xp, x, xp.apply(wide, x))]
        # The second centring removes the rounding error of the first mean, which can be as large as the deviations.
        mean = replace(wide, name="mean", correction=0)
        x = x - xp.apply(mean, x)
        slope = (x - xp.apply(mean, x)) / (count - self.correction)
        return [2 * slope if self.name == "var" else _divided(xp, slope, xp.apply(wide, inputs[0]))]


@dataclass(frozen=True)
class JointNorm(Reduction):
    """One norm over several arrays, which have these ranks."""

    ranks: tuple[int, ...]

    def axes_of(self, index: int) -> tuple[int, ...]:
        return tuple(range(-self.ranks[index], 0))

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        out = np.empty(self.shape(arrays[0].shape), self.dtype)
        for index in np.ndindex(out.shape):
            out[index] = _engine().joint_norm([x[(*index, ...)] for x in arrays], out.dtype)
        return out

    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        norm = xp.apply(replace(self, dtype=dtype), *inputs)
        return [_divided(xp, xp.astype(x, dtype), self.restore_axes(xp, norm, i)) for i, x in enumerate(inputs)]


@dataclass(frozen=True)
class PrefixSums(Operation):
    axis: int

    @property
    def reads_inputs(self) -> bool:
        return False

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        if self.dtype in INTEGERS:
            safe = cannot_overflow(x, x.shape[self.axis])
            return fitted(
                np.cumsum(x if safe else x.astype(object), self.axis, np.int64 if safe else object), self.dtype
            )
        from .._engines.cpu.scan import prefix_sums

        return prefix_sums(x, self.axis, np.dtype(self.dtype))

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.apply(self, tangents[0])

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangent: Any) -> list[Any]:
        backwards = replace(self, dtype=xp.dtype(inputs[0]).name)
        return [xp.flip(xp.apply(backwards, xp.flip(cotangent, self.axis)), self.axis)]


def cannot_overflow(x: np.ndarray, count: int) -> bool:
    """Whether every sum of `count` of these integers fits in int64."""
    if x.itemsize < 8 and count < 1 << 31:
        return True
    return x.size == 0 or max(-int(x.min()), int(x.max())) * count < 1 << 63


def fitted(sums: np.ndarray, dtype: str) -> np.ndarray:
    """Exact integers in an integer dtype."""
    if sums.size and sums.dtype != dtype:
        for extreme in (int(sums.min()), int(sums.max())):
            if not INTEGERS[dtype].min <= extreme <= INTEGERS[dtype].max:
                raise OverflowError(
                    f"the exact sum {extreme} does not fit in {dtype}; ask for a float dtype to round it"
                )
    return sums.astype(dtype, copy=False)
