"""Quotients that sum to exactly one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._engines.cpu.memory import words
from .base import Math, Operation
from .reductions import PrefixSums, Reduce, working_dtype


@dataclass(frozen=True)
class Normalize(Operation):
    """Round each quotient to nearest. If the row then misses 1, take the other neighbour for those that erred the same
    way as the row, largest first, until it no longer does.

    That always ends. With all of them moved, the sum would be on the other side of 1 or at it. One move changes it by
    at most the spacing below 1, and the sums that round to 1 span one and a half times that.
    """

    axis: int

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        from .._engines.cpu.quotients import quotients

        moved = np.moveaxis(arrays[0], self.axis, -1)
        if not moved.size:
            return np.empty(arrays[0].shape, self.dtype)
        x = moved.astype(np.float64, order="C").reshape(-1, moved.shape[-1])
        if moved.dtype.kind in "iu" and np.abs(x).max() >= 2.0**53:
            raise ValueError("normalize takes integers under 2**53; cast larger ones to float64 first")
        with np.errstate(invalid="ignore"):
            largest = x.max(axis=1)
            undefined = ~((x.min(axis=1) >= 0) & (largest > 0) & (largest < np.inf))
        x[undefined] = 1
        out, sides = quotients(x, np.dtype(self.dtype))
        totals = Reduce(self.dtype, "sum", (-1,)).run(out).astype(np.float64)
        if (missed := np.flatnonzero(totals != 1)).size:
            out[missed] = self._mended(x[missed], out[missed], sides[missed], np.sign(1 - totals[missed, None]))
        out[undefined] = np.nan
        return np.ascontiguousarray(np.moveaxis(out.reshape(moved.shape), -1, self.axis))

    def _mended(self, x: np.ndarray, nearest: np.ndarray, sides: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        other = (words(nearest).astype(np.int64) + np.where(sides == wanted, sides, 0)).astype(words(nearest).dtype)
        other = other.view(nearest.dtype)
        order = np.argsort(-x, axis=1, kind="stable")
        before = nearest.astype(np.float64)
        moves = np.take_along_axis(other.astype(np.float64) - before, order, axis=1)
        totals = PrefixSums(self.dtype, -1).run(np.concatenate([before, moves], axis=1))[:, x.shape[1] :]
        chosen = np.empty(x.shape, bool)
        np.put_along_axis(chosen, order, np.arange(x.shape[1]) <= (totals == 1).argmax(axis=1)[:, None], axis=1)
        return np.where(chosen, other, nearest)

    def _parts(self, xp: Math, x: Any, change: Any) -> tuple[Any, Any, Any, Any]:
        dtype = working_dtype(xp, self.dtype, [x])
        add_up = Reduce(dtype, "sum", (self.axis,), keepdims=True)
        total = xp.apply(add_up, x)
        return xp.astype(x, dtype) / total, total, xp.astype(change, dtype), add_up

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        shares, total, tangent, add_up = self._parts(xp, inputs[0], tangents[0])
        return xp.astype((tangent - shares * xp.apply(add_up, tangent)) / total, self.dtype)

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangent: Any) -> list[Any]:
        shares, total, cotangent, add_up = self._parts(xp, inputs[0], cotangent)
        return [xp.astype((cotangent - xp.apply(add_up, shares * cotangent)) / total, xp.dtype(inputs[0]).name)]
