"""Operators that treat a complex tensor as two real ones."""

import math
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from ..table import TABLE
from . import convolution, distributions, resampling  # noqa: F401  (their entries take the real numbers)
from .common import as_real, with_complex


def _part_by_part(real: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For an operator that is linear in its first argument, and uses no more than the shape of any other."""
    return torch.complex(*(real(part, *args, **kwargs) for part in as_real(x).unbind(-1)))


_PADS = [f"{kind}_pad{rank}d_backward" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
for _name in ["unfold_backward", "col2im", *_PADS]:
    with_complex(_name, partial(_part_by_part, TABLE[_name].run))


def _uniform(x: Tensor, *ends: float, generator: Generator | None = None) -> Tensor:
    torch.view_as_real(x).uniform_(*ends, generator=generator)
    return x


def _normal(x: Tensor, mean: float = 0, deviation: float = 1, generator: Generator | None = None) -> Tensor:
    """As in torch, each part has the mean, and half the variance."""
    torch.view_as_real(x).normal_(mean, deviation / math.sqrt(2), generator=generator)
    return x


with_complex("uniform_", _uniform)
with_complex("normal_", _normal)
