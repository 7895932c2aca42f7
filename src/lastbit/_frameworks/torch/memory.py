"""Tensors as NumPy arrays and back, sharing memory."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from .access import readable

_WORDS = {1: "uint8", 2: "int16"}


@cache
def has_dtype(dtype: np.dtype) -> bool:
    # torch names 2- and 4-bit integers, but can do nothing with them.
    return hasattr(torch, dtype.name) and not dtype.name.endswith(("int2", "int4"))


@cache
def numpy_dtype(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in np.sctypeDict or not has_dtype(np.dtype(name)):
        raise TypeError(f"{dtype} tensors are not supported; dequantize or convert them to a float dtype first")
    return np.dtype(name)


def is_dtensor(x: Any) -> bool:
    return type(x) is not torch.Tensor and isinstance(
        x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def to_numpy(x: Any) -> np.ndarray:
    dtype, x = numpy_dtype(x.dtype), readable(x)
    if dtype.isbuiltin == 1:
        return x.numpy(force=True)
    return x.detach().resolve_neg().view(getattr(torch, _WORDS[dtype.itemsize])).numpy(force=True).view(dtype)


def from_numpy(array: np.ndarray, device: Any = None) -> Any:
    array = np.require(array, array.dtype.newbyteorder("="), ["W", "C"])
    if array.dtype.kind in "biuc" or array.dtype.char in "efd":
        tensor = torch.from_numpy(array)
    else:
        tensor = torch.from_numpy(array.view(_WORDS[array.itemsize])).view(getattr(torch, array.dtype.name))
    return tensor if device is None else tensor.to(device)
