"""PyTorch tensors as an optimizer's variables. The functions are those of ../numpy/variables.py."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from . import access
from .arrays import FRAMEWORK


def check_variable(x: Any, name: str) -> None:
    check_dense(x, name)
    if x.grad_fn is not None:
        raise ValueError(f"{name} is the result of an operation, not a leaf tensor; pass the parameter itself")
    access.check_replaceable(x, name)
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, so it is read-only here; pass its .clone()")


def check_dense(x: Any, name: str) -> None:
    if x.layout != torch.strided:
        raise TypeError(f"{name} is sparse; pass its .to_dense()")
    access.check_readable(x, name)


def location(x: Any) -> Hashable:
    if access.is_wrapper(x) or not x.numel():
        return id(x)
    return x.device, x.data_ptr(), x.shape, x.stride(), x.dtype


def assign(x: Any, values: np.ndarray) -> None:
    access.write(x, FRAMEWORK.from_numpy(values, x).reshape(x.shape))


def is_traced(x: Any) -> bool:
    return torch.is_tensor(x)
