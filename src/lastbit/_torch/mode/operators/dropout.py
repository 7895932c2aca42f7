"""Dropout. torch has a fused form for CUDA and another for the CPU, and both become this one."""

import torch
from torch import Tensor

from ..table import formula, route
from .common import in_float32


def scale_kept(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return (x * kept).mul_(1 / (1 - p) if p < 1 else 0)


@route("dropout")
def _dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not 0 <= p <= 1:
        return NotImplemented
    return torch.native_dropout(x, p, True)[0] if training and p else x


@route("dropout_")
def _dropout_in_place(x: Tensor, p: float, training: bool) -> Tensor:
    return x.copy_(_dropout(x, p, training)) if training and 0 < p <= 1 else NotImplemented


@formula("native_dropout")
@in_float32
def _native_dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = torch.empty_like(x, dtype=torch.bool)
    if training is False:
        return x.clone(), kept.fill_(True)
    return scale_kept(x, kept.bernoulli_(1 - p), p), kept


@formula("native_dropout_backward")
@in_float32
def _native_dropout_backward(gradient: Tensor, kept: Tensor, scale: float) -> Tensor:
    return (gradient * kept).mul_(scale)
