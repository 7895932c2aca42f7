"""Draws `nn.init.trunc_normal_` by rejection, as torch 2.13 does. torch 2.11 inverts the error function instead.

Vision transformers start from these numbers, so with the older way their whole training would differ.
"""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from .. import compat
from ..settings import Patch
from . import compat as private

Fill = Callable[[Tensor, float, float, float, float, Generator | None], Tensor]
# With no more than this share of a normal distribution between the bounds, candidates are uniform between them.
_SMALL_SHARE = 0.3


def _share_below(deviations: float) -> float:
    return (1 + math.erf(deviations / math.sqrt(2))) / 2


@torch.no_grad()
def truncated_normal(
    x: Tensor, mean: float, std: float, low: float, high: float, generator: Generator | None = None
) -> Tensor:
    """Each round draws a whole tensor of candidates, and an element keeps its first that is accepted."""

    def normal() -> tuple[Tensor, Tensor]:
        found = torch.empty_like(x).normal_(mean, std, generator=generator)
        least, most = (x.new_tensor(bound, device="cpu").item() for bound in (low, high))
        return found, (found < least) | (found > most)

    def uniform() -> tuple[Tensor, Tensor]:
        found = torch.empty_like(x).uniform_(low, high, generator=generator)
        at_peak = -0.5 * ((max(low, min(mean, high)) - mean) / std) ** 2
        log_chance = ((found - mean) / std) ** 2 * -0.5 - at_peak
        return found, torch.empty_like(x).uniform_(generator=generator).log() > log_chance

    is_wide = _share_below((high - mean) / std) - _share_below((low - mean) / std) > _SMALL_SHARE
    draw = normal if is_wide else uniform
    values, rejected = draw()
    while rejected.any():
        candidates, again = draw()
        values = torch.where(rejected, candidates, values)
        rejected &= again
    return x.copy_(values)


def _in_the_mode(theirs: Fill) -> Fill:
    def fill(x: Tensor, mean: float, std: float, a: float, b: float, generator: Generator | None = None) -> Tensor:
        chosen = truncated_normal if compat.current_block() and not x.is_meta else theirs
        return chosen(x, mean, std, a, b, generator)

    return fill


WHILE_ON = [Patch(torch.nn.init, private.TRUNCATED_NORMAL, _in_the_mode)] if private.IS_OLDER else []
