"""The product that convolutions are made of. It is rounded to float32 before the bias is added."""

from functools import reduce

import torch
from torch import Tensor

from ...._frameworks.torch import memory
from .common import narrow, widen


def has_chains(x: Tensor) -> bool:
    """Whether products of such tensors can mostly be settled without their float32 values."""
    return x.dtype is torch.bfloat16 and x.is_cpu


def _by_definition(x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
    sums = (torch.bmm(widen(rows), widen(columns)) for rows, columns in zip(x.unbind(2), y.unbind(1), strict=True))
    total = reduce(Tensor.add_, sums)
    return narrow(total if bias is None else total.add_(widen(bias).unsqueeze(-1)), x.dtype)


def product_in_segments(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each segment's sum is rounded to float32. Those are added in order, and then the bias.

    Args:
        x: Of shape (groups, rows, segments, length).
        y: Of shape (groups, segments, length, columns).
        bias: Of shape (groups, rows).
    """
    from ...._engines.cpu.products.by_float32 import multiply_by_float32

    if not has_chains(x):
        return _by_definition(x, y, bias)
    terms = torch.zeros(x.shape[:2], dtype=torch.float32, device=x.device) if bias is None else widen(bias)
    attempt = multiply_by_float32(*map(memory.borrow, (x, y, terms)))
    if attempt is None:
        return _by_definition(x, y, bias)
    out = memory.from_numpy(attempt.results)
    if not attempt.complete:
        unsettled = out.isnan().any(0)
        rows = unsettled.any(1).nonzero().squeeze(1)
        columns = unsettled.any(0).nonzero().squeeze(1)
        out[:, rows.unsqueeze(1), columns] = _by_definition(x[:, rows], y[..., columns], terms[:, rows])
    return out


def product(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of two batches of matrices, in one segment."""
    return product_in_segments(x.unsqueeze(2), y.unsqueeze(1), bias)
