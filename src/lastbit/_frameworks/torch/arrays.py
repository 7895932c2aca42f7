"""PyTorch tensors."""

from typing import Any

import numpy as np
import torch

from ..base import Framework

_WORDS = {1: "uint8", 2: "int16"}


class Torch(Framework):
    name = "torch"

    def to_numpy(self, x: Any) -> np.ndarray:
        dtype = self.dtype(x)
        x = x.detach().cpu().resolve_conj().resolve_neg()
        if dtype.isbuiltin == 1:
            return x.numpy()
        return x.view(getattr(torch, _WORDS[dtype.itemsize])).numpy().view(dtype)

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        array = np.require(array, requirements="WC")
        if array.dtype.isbuiltin == 1:
            tensor = torch.from_numpy(array)
        else:
            tensor = torch.from_numpy(array.view(_WORDS[array.itemsize])).view(getattr(torch, array.dtype.name))
        return tensor if like is None else tensor.to(like.device)

    def dtype(self, x: Any) -> np.dtype:
        return np.dtype(str(x.dtype).removeprefix("torch."))

    def has_dtype(self, dtype: np.dtype) -> bool:
        return hasattr(torch, dtype.name)


FRAMEWORK = Torch()
