"""The modified Bessel functions I₀ and I₁, in float64, and the Kaiser window that is made of the first."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..fusion import Term, fused, where
from ..table import formula
from .special import in_float64

# Up to here the power series is used, and from here on the asymptotic one. Each has the terms for float64.
_LARGE = 20
_POWER_TERMS = 36
_ASYMPTOTIC_TERMS = 28


def _series(ratios: Iterable[float], x: Term) -> Term:
    """1 + r₁x(1 + r₂x(1 + …))"""
    total = x.tracer.term(1)
    for ratio in reversed(list(ratios)):
        total = total * x * ratio + 1
    return total


@fused
def _of_order(x: Term, first: bool, scaled: bool) -> Term:
    """If `scaled`, it is divided by exp |x|. If not, ∞ gives NaN, as in torch."""
    order = int(first)
    size = x.abs()
    small = _series((1 / (4 * k * (k + order)) for k in range(1, _POWER_TERMS)), x * x)
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, _ASYMPTOTIC_TERMS))
    large = _series(ratios, 1 / size) / size.sqrt() / math.sqrt(math.tau)
    if scaled:
        small = small * (-size).exp()
    else:
        root = (size / 2).exp()
        large = large * root * root
    if first:
        return where(size < _LARGE, small * x / 2, where(x < 0, -large, large))
    return where(size < _LARGE, small, large)


in_float64("i0")(lambda x: _of_order(x, False, False))
in_float64("special_i1")(lambda x: _of_order(x, True, False))
in_float64("special_i0e")(lambda x: _of_order(x, False, True))
in_float64("special_i1e")(lambda x: _of_order(x, True, True))


@formula("kaiser_window", integers=True)
def _kaiser(length: int, periodic: bool = True, beta: float = 12, **options: Any) -> Tensor:
    out = torch.empty(length, **options)
    if length <= 1:
        return out.fill_(1)
    span = length if periodic else length - 1
    places = torch.arange(length, device=out.device).double()
    heights = (places * (span - places)).sqrt() * 2 / span
    return out.copy_((heights * beta).i0() / heights.new_full((), beta).i0())
