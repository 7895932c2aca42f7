"""PyTorch tensors as an optimizer's variables. The functions are those of ../numpy/variables.py."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from .arrays import FRAMEWORK


def check_variable(x: Any, name: str) -> None:
    check_dense(x, name)
    if x.grad_fn is not None:
        raise ValueError(f"{name} is the result of an operation, not a leaf tensor; pass the parameter itself")
    if any(stride == 0 and length > 1 for stride, length in zip(x.stride(), x.shape, strict=True)) and x.numel():
        raise ValueError(f"{name} is expanded, so its elements share memory; pass its .clone()")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, so it is read-only here; pass its .clone()")


def check_dense(x: Any, name: str) -> None:
    if x.layout != torch.strided:
        raise TypeError(f"{name} is sparse; pass its .to_dense()")


def location(x: Any) -> Hashable:
    return (x.device, x.data_ptr(), x.shape, x.stride(), x.dtype) if x.numel() else id(x)


def assign(x: Any, values: np.ndarray) -> None:
    with torch.no_grad():
        x.copy_(FRAMEWORK.from_numpy(values).reshape(x.shape))


def is_traced(x: Any) -> bool:
    return torch.is_tensor(x)
