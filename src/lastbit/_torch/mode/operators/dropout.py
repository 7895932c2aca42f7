"""Dropout. torch has a fused form for CUDA and another for the CPU, and both become this one."""

import torch
from torch import Tensor

from .. import dependence
from ..fusion import Term
from ..table import formula, route
from .distributions import fill_with_share
from .elementwise import elementwise, promoting


def scale_for(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0


def scale_kept(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return (x * kept).mul_(scale_for(p))


@route("dropout")
def _dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not 0 <= p <= 1:
        return NotImplemented
    if not (training and p):
        return x
    dependence.note(dependence.DROPOUT)
    return torch.native_dropout(x, p, True)[0]


@route("dropout_")
def _dropout_in_place(x: Tensor, p: float, training: bool) -> Tensor:
    return x.copy_(_dropout(x, p, training)) if training and 0 < p <= 1 else NotImplemented


@route("alpha_dropout alpha_dropout_ feature_alpha_dropout feature_alpha_dropout_ feature_dropout feature_dropout_")
def _other_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """torch's own formula serves."""
    if training and p:
        dependence.note(dependence.DROPOUT)
    return NotImplemented


@elementwise("native_dropout_backward", "first")
def scaled(x: Term, kept: Term, scale: Term) -> Term:
    return x * kept * scale


_scaled_tensor = promoting(scaled, "first")


@formula("native_dropout", in_mode=False)
def _native_dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = torch.empty_like(x, dtype=torch.bool)
    if training is False:
        return x.clone(), kept.fill_(True)
    return _scaled_tensor(x, fill_with_share(kept, 1 - p), scale_for(p)), kept
