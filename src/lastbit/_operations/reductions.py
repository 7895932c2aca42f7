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

from .._arithmetic.formats import FLOATS, INTEGERS
from .._arithmetic.summation.statistics import STATISTICS, UNIT
from .._engines.cpu.memory import words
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

    def counted(self, xp: Math, inputs: Sequence[Any], x: Any) -> Any:
        """`x` at the elements that count, and zero elsewhere."""
        return x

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
            xp.apply(
                Reduce(dtype, "sum", self.axes_of(index), self.keeps_axes),
                self.counted(xp, inputs, xp.astype(tangent, dtype) * slope),
            )
            for index, (tangent, slope) in enumerate(zip(tangents, self.slopes(xp, inputs, dtype), strict=True))
            if tangent is not None and slope is not None
        ]
        return xp.astype(reduce(operator.add, changes), self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangent: Any) -> list[Any]:
        dtype = working_dtype(xp, self.dtype, inputs)
        cotangent = xp.astype(cotangent, dtype)
        return [
            xp.broadcast(
                xp.astype(self.counted(xp, inputs, self.restore_axes(xp, cotangent, index) * slope), xp.dtype(x).name),
                x,
            )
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
        return self._reduce(arrays)

    def _reduce(self, arrays: Sequence[np.ndarray], lengths: np.ndarray | None = None) -> np.ndarray:
        x, dtype = arrays[0], np.dtype(self.dtype)
        if self.dtype in INTEGERS:
            result = self._integers(arrays)
        elif dtype.kind == "c":
            pairs = x[..., None].view(x.real.dtype)
            axes = tuple(axis - 1 for axis in self.axes)
            lengths = None if lengths is None else np.stack([lengths] * 2, -1)
            parts = _engine().reduce_rows(self.name, [pairs], axes, np.finfo(dtype).dtype, lengths=lengths)
            result = parts.view(dtype)[..., 0]
        else:
            result = _engine().reduce_rows(self.name, arrays, self.axes, dtype, self.correction, lengths)
        return result.reshape(self.shape(x.shape)) if self.keepdims else result

    def _integers(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        x = arrays[0]
        if self.name == "sum" and cannot_overflow(x, math.prod(x.shape[axis] for axis in self.axes)):
            return fitted(np.asarray(x.sum(self.axes, np.int64)), self.dtype)
        from .._engines.cpu.partial_sums import total_rows

        totals = [total.units >> UNIT for total in total_rows(STATISTICS[self.name].term, arrays, self.axes)]
        return fitted(np.array(totals, object).reshape(replace(self, keepdims=False).shape(x.shape)), self.dtype)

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
class MaskedReduce(Reduce):
    """The same, of the elements at which the second input, a boolean array of the same shape, is true."""

    @property
    def reads_inputs(self) -> bool:
        return True

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        x, lengths = self.padded(arrays[0], arrays[1], spread=STATISTICS[self.name].term == "moments")
        return self._reduce([x], lengths)

    def padded(self, x: np.ndarray, mask: np.ndarray, spread: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A copy of `x` in which the elements left out add nothing, and how many are left in each row.

        They become −0; or for a `spread`, which is measured from a row's first element, the first that counts.
        """
        if x.itemsize == 1 and x.dtype.name in FLOATS:  # some have no −0
            x = x.astype(np.float32)
        filler = np.asarray(-0.0 if x.dtype.kind != "c" else complex(-0.0, -0.0)).astype(x.dtype)
        if spread and x.size:
            ends = range(-len(self.axes), 0)
            moved = [np.moveaxis(a, self.axes, ends) for a in (x, mask)]
            kept, reduced = moved[0].shape[: x.ndim - len(ends)], moved[0].shape[x.ndim - len(ends) :]
            first = np.unravel_index(moved[1].reshape(*kept, -1).argmax(-1), reduced) if reduced else ()
            filler = np.expand_dims(moved[0][(*np.indices(kept, sparse=True), *first)], self.axes)
        return _select(mask, x, filler), np.asarray(
            np.count_nonzero(mask, self.axes if len(self.axes) < x.ndim else None)
        )

    def counted(self, xp: Math, inputs: Sequence[Any], x: Any) -> Any:
        return xp.where(inputs[1], x, 0)

    def slopes(self, xp: Math, inputs: Sequence[Any], dtype: str) -> list[Any]:
        if self.name == "sum":
            return [1, None]
        mask, wide = inputs[1], replace(self, dtype=dtype, keepdims=True)
        x = self.counted(xp, inputs, xp.astype(inputs[0], dtype))
        if self.name == "norm":
            return [_divided(xp, x, xp.apply(wide, x, mask)), None]
        real = {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)
        count = xp.astype(xp.apply(Reduce(real, "sum", self.axes, True), mask), dtype)
        if self.name == "mean":
            return [_divided(xp, 1, count), None]
        mean = replace(wide, name="mean", correction=0)
        for _ in range(2):
            x = self.counted(xp, inputs, x - xp.apply(mean, x, mask))
        slope = x / xp.where(count == 0, count + 1, count - self.correction)
        if self.name == "var":
            return [2 * slope, None]
        return [_divided(xp, slope, self.counted(xp, inputs, xp.apply(wide, inputs[0], mask))), None]


def _select(mask: np.ndarray, x: np.ndarray, filler: np.ndarray) -> np.ndarray:
    """As `np.where`, which is several times as slow on a mask with no pattern."""
    if x.dtype.kind == "c":
        return np.where(mask, x, filler)
    codes = np.asarray(words(x) ^ words(filler))
    codes *= mask
    codes ^= words(filler)
    return codes.view(x.dtype.newbyteorder("="))


@dataclass(frozen=True)
class JointNorm(Reduction):
    """One norm over several arrays, which have these ranks."""

    ranks: tuple[int, ...]

    def axes_of(self, index: int) -> tuple[int, ...]:
        return tuple(range(-self.ranks[index], 0))

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        from .._engines.cpu.joint_norm import joint_norm

        out = np.empty(self.shape(arrays[0].shape), self.dtype)
        for index in np.ndindex(out.shape):
            out[index] = joint_norm([x[(*index, ...)] for x in arrays], out.dtype)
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
        from .._engines.cpu.prefix_sums import prefix_sums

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
