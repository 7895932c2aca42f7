"""Quantiles. Their ranks are computed in the input's dtype, though some versions of torch use float64."""

from functools import partial

import torch
from torch import Tensor

from ...._frameworks.torch.compat import in_functorch
from ..table import route
from .common import WIDE

# float32 counts no further.
_MOST = 1 << 24
_CHOOSING = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
_METHODS = *_CHOOSING, "linear", "midpoint"


def _ranks(rows: Tensor, shares: Tensor, skips_nan: bool) -> Tensor:
    """In a sorted row, any NaNs come last."""
    if skips_nan:
        ranks = shares * ((~rows.isnan()).sum(-1, True) - 1)
        return ranks.masked_fill(ranks < 0, 0)
    last = rows.shape[-1] - 1
    return torch.where(rows.isnan().any(-1, True), last, shares * last)


def _at_ranks(rows: Tensor, ranks: Tensor, method: str) -> Tensor:
    if method in _CHOOSING:
        return rows.gather(-1, _CHOOSING[method](ranks).long())
    below = rows.gather(-1, ranks.long())
    weights = ranks - ranks.long() if method == "linear" else torch.full_like(ranks, 0.5)
    return below.lerp(rows.gather(-1, ranks.ceil().long()), weights)


def _checked(shares: Tensor | float, x: Tensor) -> Tensor:
    """torch checks a tensor's values on the CPU, but not under a dispatch mode."""
    if not isinstance(shares, Tensor):
        in_range = 0 <= shares <= 1
        shares = torch.scalar_tensor(shares, dtype=x.dtype, device=x.device)
    else:
        in_range = not shares.is_cpu or in_functorch() or bool(((shares >= 0) & (shares <= 1)).all())
    if not in_range:
        raise ValueError("a quantile must be from 0 to 1")
    return shares


def _quantile(
    skips_nan: bool,
    x: Tensor,
    shares: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor:
    if x.dtype not in WIDE or not x.numel() or interpolation not in _METHODS:
        return NotImplemented
    shares = _checked(shares, x)
    if shares.ndim > 1 or not shares.numel() or (shares.dtype, shares.device) != (x.dtype, x.device):
        return NotImplemented
    rows = x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, -1)
    if rows.shape[-1] > _MOST:
        return NotImplemented
    rows = rows.sort().values
    found = _at_ranks(rows, _ranks(rows, shares, skips_nan), interpolation)
    if keepdim and x.ndim:
        found = found.view(*[1] * x.ndim, -1) if dim is None else found.unsqueeze(dim % x.ndim)
    return found.movedim(-1, 0) if shares.ndim else found.squeeze(-1)


route("quantile")(partial(_quantile, False))
route("nanquantile")(partial(_quantile, True))
