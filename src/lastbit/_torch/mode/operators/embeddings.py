"""Embedding tables."""

import torch
from torch import Tensor

from ..table import formula, rounded, route
from .common import widen
from .scatters import segment_sum

_SUM, _MEAN, _MAX = range(3)


@rounded("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    rows, ids = gradient.reshape(ids.numel(), gradient.shape[-1]), ids.reshape(-1).long()
    if by_frequency:
        sums = (segment_sum(widen(rows), ids, count) / ids.bincount(minlength=count).clamp_(min=1)[:, None]).to(
            rows.dtype
        )
    else:
        sums = segment_sum(rows, ids, count)
    if padding >= 0:
        sums[padding] = 0
    return sums


@formula("embedding_renorm_")
def _limit_norms(table: Tensor, ids: Tensor, most: float, order: float) -> Tensor:
    used = ids.unique()
    table[used] = table[used].renorm(order, 0, most)
    return table


@route("embedding_bag")
def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    starts: Tensor,
    by_frequency: bool = False,
    how: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """The results after the first are for torch's own backward pass, and are empty."""
    bounds = (
        starts.long() if has_end else torch.cat([starts.long(), starts.new_full((1,), len(ids), dtype=torch.int64)])
    )
    if len(starts) and int(starts[0]):
        raise ValueError("the first bag must start at 0")
    count, bags = len(bounds) - 1, torch.repeat_interleave(bounds.diff())
    kept = torch.arange(len(bags), device=ids.device)
    if padding is not None:
        kept = kept[ids[kept] != padding % len(table)]
    rows, bags = widen(torch.embedding(table, ids[kept], -1, by_frequency, sparse)), bags[kept]
    if weights is not None:
        rows = rows * widen(weights[kept, None])
    out = rows.new_zeros(count, table.shape[1])
    if how == _MAX:
        places, values = bags[:, None].expand_as(rows), rows.detach()
        tops = out.scatter_reduce(0, places, values, "amax", include_self=False)
        numbers = torch.arange(len(rows), device=ids.device)[:, None].masked_fill(values < tops[bags], len(rows))
        first = torch.full_like(out, len(rows), dtype=torch.int64).scatter_reduce_(0, places, numbers, "amin")
        out = torch.constant_pad_nd(rows, [0, 0, 0, 1]).gather(0, first)
    else:
        out = out.index_add(0, bags, rows)
    if how == _MEAN:
        out = out / bags.bincount(minlength=count).clamp(min=1)[:, None]
    return out.to(table.dtype), *(starts.new_empty(0) for _ in range(3))
