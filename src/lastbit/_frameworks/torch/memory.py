"""Tensors as NumPy arrays and back, sharing memory."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..._engines.cpu.memory import new_array
from .access import readable, span

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_LARGE = 1 << 16  # bytes
_WORDS = {1: "uint8", 2: "int16", 4: "int32"}
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))  # all of it, since NumPy refuses address 0
_CPU = torch.device("cpu")


@cache
def has_dtype(dtype: np.dtype) -> bool:
    # torch names 2- and 4-bit integers, but can do nothing with them.
    return hasattr(torch, dtype.name) and not dtype.name.endswith(("int2", "int4"))


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in np.sctypeDict or not has_dtype(np.dtype(name)):
        raise TypeError(f"{dtype} tensors are not supported; dequantize or convert them to a float dtype first")
    return np.dtype(name)


def is_dtensor(x: object) -> TypeGuard["DTensor"]:
    return type(x) is not Tensor and isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def maker(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Callable[[], Tensor]:
    """A function that makes room for a dense CPU tensor. A large one comes from NumPy, and its storage cannot grow.

    torch asks for aligned blocks, and glibc cannot give a freed one to the next request of the same size, so the heap
    fills with holes. NumPy also asks for huge pages, without which page faults can outlast the work.
    """
    if math.prod(shape) * dtype.itemsize >= _LARGE:
        return partial(_from_new_array, tuple(shape), strides, numpy_dtype(dtype))
    if strides is None:
        return partial(torch.empty, shape, dtype=dtype, device=_CPU)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=_CPU)


def _from_new_array(shape: tuple[int, ...], strides: Sequence[int] | None, dtype: np.dtype) -> Tensor:
    x = from_numpy(new_array(shape, dtype))
    return x if strides is None else x.as_strided_(shape, strides)


def new_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for a temporary, whose storage may not be resizable."""
    return maker(shape, None, dtype)() if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)


def to_numpy(x: Tensor) -> np.ndarray:
    dtype, x = numpy_dtype(x.dtype), readable(x)
    if dtype.isbuiltin == 1:
        return x.numpy(force=True)
    return x.detach().resolve_neg().view(getattr(torch, _WORDS[dtype.itemsize])).numpy(force=True).view(dtype)


def borrow(x: Tensor) -> np.ndarray:
    """As `to_numpy`, for a kernel's use while `x` lives. `x.numpy()` takes longer, and forbids the storage ever to be
    resized, as FSDP must."""
    if not (x.is_cpu and (found := span(x))):
        return to_numpy(x)
    dtype = numpy_dtype(x.dtype)
    strides = None if x.is_contiguous() else [stride * dtype.itemsize for stride in x.stride()]
    return np.ndarray(x.shape, dtype, _MEMORY, found[0] - 1, strides)


def from_numpy(array: np.ndarray, device: torch.device | None = None) -> Tensor:
    if not (isinstance(array, np.ndarray) and array.flags.carray and array.dtype.isnative):
        array = np.require(array, array.dtype.newbyteorder("="), ["W", "C"])
    if (dtype := _unknown_to_torch(array.dtype)) is None:
        tensor = torch.from_numpy(array)
    else:
        tensor = torch.from_numpy(array.view(_WORDS[array.itemsize])).view(dtype)
    return tensor if device is None or device == _CPU else tensor.to(device)


@cache
def _unknown_to_torch(dtype: np.dtype) -> torch.dtype | None:
    """torch's dtype, if `torch.from_numpy` does not know NumPy's."""
    return None if dtype.kind in "biuc" or dtype.char in "efd" else getattr(torch, dtype.name)
