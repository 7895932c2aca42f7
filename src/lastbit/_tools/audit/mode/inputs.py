"""The inputs of the mode's audit. They come from a hash by exact steps, so no library or version can change them."""

import math
from hashlib import shake_256

import numpy as np
import torch
from torch import Tensor

from ..exact import Grid

# The magnitudes of ordinary values spread over this many powers of two, so that the order of a sum matters.
_SPREAD = 4
# Terms this many powers of two above the rest use up float64's spare digits, unless the format cannot hold them.
_CANCELLED = {"float16": 7, "bfloat16": 45, "float32": 45, "float64": 60}


class Inputs:
    """Makes one case's tensors. Each depends on the label, on how many came before it, and on its own arguments.

    Attributes:
        leaves: The float tensors that it has made, whose gradients are checked.
    """

    def __init__(self, label: str, dtype: str, device: str) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.device = device
        self.leaves: list[Tensor] = []
        self._label = label
        self._dtype_name = dtype
        self._count = 0

    def __call__(self, *shape: int, power: int = 1) -> Tensor:
        """Values of either sign, below 2**power in size."""
        return self._leaf(self._values(shape, power))

    def positive(self, *shape: int, power: int = 1) -> Tensor:
        return self._leaf(np.abs(self._values(shape, power)))

    def fixed(self, *shape: int, power: int = 1) -> Tensor:
        """As a call, but with no gradient."""
        return self._tensor(self._values(shape, power))

    def cancelling(self, rows: int, length: int) -> Tensor:
        """In each row, the second third cancels the first, and both dwarf the rest. No quick sum gets that right."""
        large = self._values((rows, length // 3), _CANCELLED[self._dtype_name])
        return self._tensor(np.hstack([large, -large, self._values((rows, length - 2 * (length // 3)), 0)]))

    def extremes(self, length: int) -> Tensor:
        """Zeros, infinities and NaN, then values from all over the format's range, subnormal ones included."""
        grid = Grid.of(np.dtype(self._dtype_name))
        lowest, highest = grid.least + _SPREAD, math.frexp(grid.max)[1] - 1
        powers = lowest + np.arange(length, dtype=np.int32) * (highest - lowest) // (length - 1)
        values = self._values((length,), 0) * np.ldexp(1.0, powers)  # not every `ldexp` rounds a subnormal rightly
        values[:5] = 0.0, -0.0, np.inf, -np.inf, np.nan
        return self._tensor(values)

    def positive_definite(self, size: int) -> Tensor:
        """Symmetric, with a diagonal that outweighs the rest of its row."""
        upper = np.triu(self._values((size, size), 0), 1)
        return self._leaf(upper + upper.T + np.diag(size + np.arange(size)))

    def integers(self, limit: int, *shape: int) -> Tensor:
        """From 0 up to but not including the limit."""
        return torch.from_numpy(self._words(shape) % limit).to(self.device)

    def _words(self, shape: tuple[int, ...]) -> np.ndarray:
        self._count += 1
        stream = shake_256(f"{self._label} {self._count}".encode()).digest(8 * math.prod(shape))
        return np.frombuffer(stream, "<i8").reshape(shape)

    def _values(self, shape: tuple[int, ...], power: int) -> np.ndarray:
        words = self._words(shape)
        significands = (words >> 11).astype(np.float64)  # signed, and below 2**52
        return np.ldexp(significands, (power - 52 - words % _SPREAD).astype(np.int32))

    def _tensor(self, values: np.ndarray) -> Tensor:
        """The values are rounded here, so that torch's conversion is exact."""
        rounded = np.array(Grid.of(np.dtype(self._dtype_name)).nearest(values))
        return torch.from_numpy(rounded).to(self.dtype).to(self.device)

    def _leaf(self, values: np.ndarray) -> Tensor:
        self.leaves.append(self._tensor(values).requires_grad_())
        return self.leaves[-1]
