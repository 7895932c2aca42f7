"""Copies tensors to the stacks on which the factorisations work, and their results back."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...table import formula
from ..common import narrow

on_host = partial(formula, in_mode=False, complex=True)
"""Enter a function of this package."""

_CPU = torch.device("cpu")


def array_of(x: Tensor) -> np.ndarray:
    """A contiguous copy, in float64 or complex128."""
    dtype = torch.complex128 if x.is_complex() else torch.float64
    return x.to(_CPU, dtype, copy=True, memory_format=torch.contiguous_format).numpy()


def rows_of(x: Tensor) -> np.ndarray:
    return array_of(x).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def columns_of(x: Tensor) -> np.ndarray:
    return rows_of(x.mT)


def tensor_of(array: np.ndarray, like: Tensor, keep_zeros: bool = False) -> Tensor:
    """A copy in the array's layout, on the tensor's device. Floats take its precision, and −0 becomes +0 first."""
    if array.dtype.kind == "i":
        return torch.from_numpy(array).to(like.device, copy=True)
    values = torch.from_numpy(array if keep_zeros else np.add(array, 0.0, out=array))
    dtype = like.dtype if array.dtype.kind == "c" else like.dtype.to_real()
    return narrow(values, dtype).to(like.device, copy=dtype is values.dtype)


def for_each(stack: np.ndarray, matrices: Tensor) -> Tensor:
    """A result for each of these matrices, with their batch's shape."""
    return tensor_of(stack.reshape(matrices.shape[:-2] + stack.shape[1:]), matrices)


def from_columns(columns: np.ndarray, matrices: Tensor) -> Tensor:
    return for_each(columns.transpose(0, 2, 1), matrices)


def nothing(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What torch returns for a result that was not asked for."""
    return like.new_empty(0, dtype=dtype)


def are_vectors(sides: Tensor, matrices: Tensor) -> bool:
    """Whether torch takes these right-hand sides for vectors."""
    return sides.ndim == 1 or sides.shape == matrices.shape[:-1]


class Sides:
    """Right-hand sides as a stack, with an entry for each matrix of a batch that they broadcast with.

    Where the matrices would repeat, the entries get more columns instead.
    """

    def __init__(self, sides: Tensor, batch: Sequence[int]) -> None:
        self._like = sides
        shape = sides.shape[:-2] if sides.shape[:-2] == batch else np.broadcast_shapes(sides.shape[:-2], batch)
        padded = [1] * (len(shape) - len(batch)) + list(batch)
        self._order = sorted(range(len(shape)), key=lambda axis: padded[axis] == 1)
        columns = array_of(sides.expand(*shape, -1, -1).permute(*self._order, -1, -2))
        self._shape = columns.shape[:-1]
        repeats = math.prod(length for length, own in zip(shape, padded, strict=True) if own == 1)
        self.columns = columns.reshape(math.prod(batch), repeats * sides.shape[-1], sides.shape[-2])

    def tensor_of(self, columns: np.ndarray, keep_zeros: bool = False) -> Tensor:
        """A column, of any length, for each of the sides."""
        axes = [self._order.index(axis) for axis in range(len(self._order))]
        return tensor_of(
            columns.reshape(*self._shape, columns.shape[2]).transpose(*axes, -1, -2), self._like, keep_zeros
        )


def first_zeros(diagonals: np.ndarray) -> np.ndarray:
    """As LAPACK's `info`: the place of each line's first zero, counted from 1, or else 0."""
    is_zero = diagonals == 0
    leading = np.logical_and.accumulate(~is_zero, 1).sum(1)
    return np.where(is_zero.any(1), leading + 1, 0).astype(np.int32)


def check(info: Tensor, name: str) -> None:
    """Raise torch's error for LAPACK's `info`. The function's name chooses its words."""
    torch.ops.aten._linalg_check_errors(info, name, is_matrix=info.ndim == 0)
