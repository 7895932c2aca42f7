"""What the mode must know of an operator's arguments before it chooses how to run it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .table import NotCovered

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def is_ordinary(x: Tensor) -> bool:
    """Whether it is dense, and on a type of device whose arithmetic the table describes."""
    return bool((x.is_cpu or x.is_cuda) and x.layout is torch.strided and not (x.is_nested or x.is_quantized))


def is_ordinary_and_real(x: Tensor) -> bool:
    return is_ordinary(x) and not x.is_complex()


def is_ordinary_float(x: Tensor) -> bool:
    return bool(x.dtype in _FLOATS and (x.is_cpu or x.is_cuda) and x.layout is torch.strided and not x.is_nested)


def is_inexact(x: Tensor) -> bool:
    return bool(x.is_floating_point() or x.is_complex() or x.is_quantized)


def require_ordinary(x: Tensor, complex_allowed: bool) -> None:
    if not is_ordinary(x):
        kind = "quantized, sparse, nested or MKL-DNN" if x.is_cpu or x.is_cuda else x.device.type
        raise NotCovered(f"on {kind} tensors")
    if x.is_complex() and not complex_allowed:
        raise NotCovered("on complex tensors")


def map_tensors(function: Any, values: Iterable[Any]) -> list[Any]:
    """The same arguments with a function applied to each tensor, in lists too."""
    return [
        function(x) if isinstance(x, Tensor) else map_tensors(function, x) if isinstance(x, list) else x for x in values
    ]
