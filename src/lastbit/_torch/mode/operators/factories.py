"""Evenly spaced values, which are computed in float64. torch's own depend on the width of the processor's vectors."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import is_inexact
from ..compat import Operator
from ..table import NotCovered, formula
from .common import composite, widen


def _multiples(count: int, step: float, device: torch.device | None) -> Tensor:
    return torch.arange(count, device=device).double().mul_(step)


@formula("arange range", in_mode=False, takes_operator=True, integers=True)
def _arange(operator: Operator, *ends: float, **options: Any) -> Tensor:
    """torch gives the length and the dtype."""
    out = operator(*ends, **options)
    if not out.is_floating_point():
        return out
    start, step = ends[0] if ends[1:] else 0, ends[2] if ends[2:] else 1
    return out.copy_(_multiples(out.numel(), step, out.device).add_(start).to(widen(out[:0]).dtype))


def _spaced(start: Tensor | float, end: Tensor | float, out: Tensor) -> Tensor:
    """Each from the nearer end. For integers, torch first drops the ends' fractions."""
    if any(torch.as_tensor(x).is_complex() for x in (start, end)):
        raise NotCovered("on complex numbers")
    start, end = float(start), float(end)
    if not is_inexact(out):
        start, end = float(int(start)), float(int(end))
    count = len(out)
    distances = _multiples(count, (end - start) / max(count - 1, 1), out.device)
    half = max(count // 2, 1)
    return torch.cat([distances[:half] + start, end - distances.flip(0)[half:]])


@formula("linspace", integers=True)
def _linspace(start: Tensor | float, end: Tensor | float, count: int, **options: Any) -> Tensor:
    out = torch.empty(count, **options)
    return out.copy_(_spaced(start, end, out))


@formula("logspace", integers=True)
def _logspace(start: Tensor | float, end: Tensor | float, count: int, base: float = 10, **options: Any) -> Tensor:
    out = torch.empty(count, **options)
    return out.copy_(torch.pow(base, _spaced(start, end, out)))


composite("hann_window hamming_window blackman_window bartlett_window fft_fftfreq fft_rfftfreq")
