"""PyTorch tensors."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ..._operations.base import Operation
from ..base import Framework
from . import access, compat, memory, operations


class Torch(Framework):
    name = "torch"

    def accept(self, x: Any) -> Any:
        if x.layout != torch.strided or x.is_nested:
            raise TypeError("sparse, nested and MKL-DNN tensors are not supported; pass x.to_dense() or x.values()")
        if isinstance(x, torch.masked.MaskedTensor):
            raise TypeError("masked tensors are not supported, as the mask would be lost; pass x.to_tensor(0)")
        return x

    def accept_all(self, arrays: list[Any]) -> tuple[list[Any], set[np.dtype], tuple[int, ...]]:
        if not access.are_dense(arrays):
            return super().accept_all(arrays)
        dtypes = set(map(attrgetter("dtype"), arrays))
        return arrays, set(map(memory.numpy_dtype, dtypes)), tuple(map(torch.Tensor.dim, arrays))

    def to_numpy(self, x: Any) -> np.ndarray:
        if memory.is_dtensor(x):
            raise TypeError("this needs all the values of a DTensor on one rank; pass x.full_tensor()")
        return memory.to_numpy(self.accept(x))

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return memory.from_numpy(array, None if like is None else like.device)

    def dtype(self, x: Any) -> np.dtype:
        return np.dtype(np.int64) if isinstance(x, torch.SymInt) else memory.numpy_dtype(x.dtype)

    def has_dtype(self, dtype: np.dtype) -> bool:
        return memory.has_dtype(dtype)

    def apply(self, operation: Operation, *arrays: Any) -> Any:
        return operations.apply(operation, *arrays)

    def constant(self, array: np.ndarray, like: Any) -> Any:
        if compat.compiling():
            return torch.tensor(array.tolist(), dtype=getattr(torch, array.dtype.name), device=like.device)
        return self.from_numpy(array, like)

    def shape(self, x: Any) -> tuple[Any, ...]:
        return () if isinstance(x, torch.SymInt) else tuple(x.shape)

    def flatten(self, x: Any) -> Any:
        if not compat.compiling():
            access.check_storage(x, "a tensor")
        return x.reshape(-1)

    def broadcast_arrays(self, x: Any, y: Any) -> Sequence[Any]:
        return torch.broadcast_tensors(x, y)

    def compiling(self) -> bool:
        return compat.compiling()

    def capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def is_symbolic(self, x: Any) -> bool:
        return compat.compiling() or not operations.is_plain(x)

    def split_words(self, x: Any) -> tuple[Any, Any]:
        x = x.long() if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=torch.int64)
        return x & 0xFFFFFFFF, (x >> 32) & 0xFFFFFFFF

    def pack_words(self, words: Sequence[Any]) -> Any:
        tensors = [word for word in words if isinstance(word, torch.Tensor)]
        if not tensors:
            return torch.tensor(words, dtype=torch.int64, device="cpu")
        device = tensors[0].device
        return torch.stack([torch.as_tensor(word, dtype=torch.int64, device=device) for word in words])


FRAMEWORK = Torch()
