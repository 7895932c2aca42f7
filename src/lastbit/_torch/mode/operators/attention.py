"""`scaled_dot_product_attention`, a block of scores at a time.

The result is softmax(q kᵀ × scale + mask) v, with each product and the softmax rounded once to float32. A key with no
weight adds nothing to any sum, so neither padding, nor a cache, nor the size of a block changes a bit. A query with no
keys gives 0.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...._frameworks.torch import compat as torch_compat
from ...._frameworks.torch.access import PLAIN
from .. import compat
from ..table import route
from .common import narrow, widen
from .dropout import scale_kept
from .random import below, draw_key, rows_of_words

# A block has this many scores, or this many queries or keys for each head if that is more.
_SCORES, _LINES = {True: 1 << 18, False: 1 << 26}, 64
# The backward pass takes up to this many blocks as one, and so need not compute their scores twice.
_AT_ONCE = 4


@dataclass
class _Attention:
    """The keys and values have the queries' leading axes, except that several heads of queries may share one of
    theirs."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    dropout: float
    draw: int | Tensor
    """Dropout's key, or its whole mask."""

    def __post_init__(self) -> None:
        self._heads = math.prod(self.keys.shape[:-2])
        self._lead, self._rows, self._columns = self.queries.shape[:-2], self.queries.shape[-2], self.keys.shape[-2]

    def _by_head(self, x: Tensor) -> Tensor:
        """A matrix for each head of keys."""
        return widen(x).reshape(self._heads, -1, x.shape[-1])

    @cached_property
    def _keys(self) -> Tensor:
        return self._by_head(self.keys)

    @cached_property
    def _values(self) -> Tensor:
        return self._by_head(self.values)

    def _times(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch.bmm(self._by_head(x), matrices).view(*x.shape[:-1], matrices.shape[-1])

    def _summed_over_queries(self, x: Tensor, y: Tensor) -> Tensor:
        """A matrix for each head of queries."""
        x, y = (widen(each).reshape(-1, *each.shape[-2:]) for each in (x, y))
        return torch.bmm(x.transpose(1, 2), y)

    def _summed_over_group(self, gradients: Tensor) -> Tensor:
        """As for keys or values that were repeated: each head's gradient is rounded, and then they are added up."""
        if len(gradients) == self._heads:
            return gradients
        return narrow(gradients, self.keys.dtype).unflatten(0, (self._heads, -1)).sum(1)

    def _cuts(self, length: int, across: int, blocks: int = 1) -> list[slice]:
        step = max(blocks * _SCORES[self.queries.is_cpu] // (math.prod(self._lead) * across), _LINES)
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def _blocks_of_rows(self, blocks: int = 1) -> Iterator[tuple[slice, slice]]:
        for rows in self._cuts(self._rows, self._columns, blocks):
            yield rows, slice(0, min(rows.stop, self._columns) if self.causal else self._columns)

    def _scores(self, rows: slice, columns: slice) -> Tensor:
        scores = self._times(self.queries[..., rows, :], self._keys[:, columns].transpose(1, 2)).mul_(self.scale)
        if self.mask is not None:
            mask = self.mask.expand(*self.mask.shape[:-2], self._rows, self._columns)[..., rows, columns]
            scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
        if self.causal and columns.stop > rows.start + 1:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores.masked_fill_(later.triu_(rows.start - columns.start + 1), -math.inf)
        return scores

    def _kept(self, rows: slice, columns: slice) -> Tensor | None:
        """The part of the mask that dropout would draw for all the weights."""
        if not self.dropout:
            return None
        if isinstance(self.draw, Tensor):
            return self.draw[..., rows, columns]
        lines = torch.arange(math.prod(self._lead), device=self.queries.device)[:, None] * self._rows
        starts = (lines + torch.arange(rows.start, rows.stop, device=lines.device)) * self._columns + columns.start
        words = rows_of_words(self.draw, starts.view(-1), columns.stop - columns.start)
        return below(words, 1 - self.dropout).view(*self._lead, rows.stop - rows.start, -1)

    def _dropped(self, x: Tensor, kept: Tensor | None) -> Tensor:
        return x if kept is None else scale_kept(x, kept, self.dropout)

    def forward(self, checked: bool) -> Tensor:
        """If `checked`, it asks whether any result is NaN. Otherwise it always takes the steps that are then needed."""
        parts = []
        for rows, columns in self._blocks_of_rows():
            scores, values = self._scores(rows, columns), self._values[:, columns]
            shares = scores.softmax(-1) if self.mask is None and checked else torch.ops.aten._safe_softmax(scores, -1)
            weights = self._dropped(shares, self._kept(rows, columns))
            if checked and torch.equal(part := self._times(weights, values), part):
                parts.append(part)
            else:
                empty = scores.amax(-1, True) == -math.inf
                parts.append(self._without_zero_weights(weights.masked_fill(empty, 0), values))
        return torch.cat(parts, -2) if parts[1:] else parts[0]

    def _has_fused_kernel(self) -> bool:
        """Whether torch would use one."""
        tensors = self.queries, self.keys, self.values
        regular = all(x.ndim == 4 and x.stride(-1) == 1 and x.shape[-1] == self.queries.shape[-1] for x in tensors)
        learned_mask = self.mask is not None and self.mask.requires_grad
        return regular and not (self.queries.is_cpu and (self.dropout or learned_mask))

    def result(self) -> Tensor:
        """A fused kernel gives it the queries' layout, so that swapping heads and positions back needs no copy."""
        out = self.forward(True)
        if not self.queries.is_contiguous() and self._has_fused_kernel():
            return torch.empty_like(self.queries).copy_(out)
        return narrow(out, self.queries.dtype)

    def _without_zero_weights(self, weights: Tensor, values: Tensor) -> Tensor:
        """The product, where a weight of zero takes nothing from a value that is not finite."""
        out, counted = self._times(weights, values.nan_to_num(0, 0, 0)), (weights != 0).to(weights.dtype)
        for special, chosen in (
            (math.inf, values == math.inf),
            (-math.inf, values == -math.inf),
            (math.nan, values.isnan()),
        ):
            out = torch.where(self._times(counted, chosen.to(weights.dtype)) > 0, out + special, out)
        return out

    def _score_gradients(
        self, gradient: Tensor, rows: slice, columns: slice, known: list[Tensor] | None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The weights after dropout, the scores' gradient, and what each row must know for any block of its columns:
        its top score, the sum of its powers, and the mean of its weights' gradients."""
        scores, kept = self._scores(rows, columns), self._kept(rows, columns)
        top = known[0] if known else scores.amax(-1, True).nan_to_num_(math.nan, math.inf, 0)
        powers = scores.sub_(top).exp()
        total = known[1] if known else powers.sum(-1, True).clamp_(min=1)
        shares = powers.div_(total)
        changes = self._dropped(self._times(gradient[..., rows, :], self._values[:, columns].transpose(1, 2)), kept)
        mean = known[2] if known else (shares * changes).sum(-1, True)
        return self._dropped(shares, kept), changes.sub_(mean).mul_(shares), [top, total, mean]

    def backward(self, gradient: Tensor, mask_wanted: bool) -> list[Tensor | None]:
        """Each sum is whole within one block: those over keys in blocks of rows, and those over queries in blocks of
        columns."""
        blocks = list(self._blocks_of_rows(_AT_ONCE))
        of_queries, statistics, row_sums = [], [], []
        for rows, columns in blocks:
            weights, of_scores, known = self._score_gradients(gradient, rows, columns, None)
            of_queries.append(self._times(of_scores, self._keys[:, columns]).mul_(self.scale))
            statistics.append(known)
            if mask_wanted:
                row_sums.append(of_scores.sum(-1, True))
        of_keys, of_values = torch.zeros_like(self._keys), torch.zeros_like(self._values)
        of_mask = None if self.mask is None or not mask_wanted else torch.zeros_like(widen(self.mask))
        whole, seen = [torch.cat(parts, -2) for parts in zip(*statistics, strict=True)], blocks[-1][1].stop
        for columns in self._cuts(seen, self._rows, _AT_ONCE) if blocks[1:] else [slice(0, seen)]:
            rows = slice(columns.start * self.causal, self._rows)
            if blocks[1:]:
                weights, of_scores, _ = self._score_gradients(gradient, rows, columns, [x[..., rows, :] for x in whole])
            of_each_head = self._summed_over_queries(of_scores, self.queries[..., rows, :]).mul_(self.scale)
            of_keys[:, columns] = self._summed_over_group(of_each_head)
            of_values[:, columns] = self._summed_over_group(self._summed_over_queries(weights, gradient[..., rows, :]))
            if of_mask is not None and of_mask.shape[-1] > 1:
                part = of_mask[..., rows if of_mask.shape[-2] > 1 else slice(None), columns]
                part.copy_(of_scores.sum_to_size(part.shape))
        if of_mask is not None and of_mask.shape[-1] == 1:
            of_mask = torch.cat(row_sums, -2).sum_to_size(of_mask.shape)
        return [torch.cat(of_queries, -2), of_keys.view(self.keys.shape), of_values.view(self.values.shape), of_mask]


def _for_each_head(queries: Tensor, x: Tensor) -> Tensor:
    """Keys or values, repeated if heads of queries share them."""
    if x.ndim < 3 or x.shape[-3] == queries.shape[-3]:
        return x
    return x.repeat_interleave(queries.shape[-3] // x.shape[-3], -3)


def _step_by_step(queries: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    """For autograd or a transform to follow."""
    attention = _Attention(queries, _for_each_head(queries, keys), _for_each_head(queries, values), *rest)
    return attention.forward(False).to(queries.dtype)


class _Function(torch.autograd.Function):
    """It keeps no scores for the backward pass."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        # Selective checkpointing would keep the scores.
        out = compat.below_other_modes(_Attention(*tensors, *settings).result)
        return out.clone() if torch_compat.is_view(out) else out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        with torch.autocast(gradient.device.type, enabled=False):
            if not (torch.is_grad_enabled() or torch_compat.in_functorch()):
                return None, *_Attention(*tensors, *ctx.settings).backward(gradient, wanted[3])
            # For higher derivatives, autograd must record the steps. The views tell apart inputs that are one tensor.
            higher = torch.is_grad_enabled()
            with torch.enable_grad():
                tensors = [x if x is None else x.view_as(x) for x in tensors]
                out = _step_by_step(*tensors, *ctx.settings)
            inputs = [x for x, flag in zip(tensors, wanted, strict=True) if flag]
            found = iter(torch.autograd.grad(out, inputs, gradient, create_graph=higher))
        return None, *(next(found) if flag else None for flag in wanted)


def _repeating_first(
    queries: Tensor, keys: Tensor, values: Tensor, *args: Any, enable_gqa: bool = False, **options: Any
) -> Tensor:
    """If autocast casts shared heads, the sum of their gradients is rounded. That of repeated heads is not."""
    dtype = torch.get_autocast_dtype(queries.device.type)
    learns = torch.is_grad_enabled() and any(x.requires_grad and x.dtype is not dtype for x in (keys, values))
    if not (enable_gqa and learns):
        return NotImplemented
    _check_groups(queries, keys, values)
    repeated = (_for_each_head(queries, x) for x in (keys, values))
    return torch.nn.functional.scaled_dot_product_attention(queries, *repeated, *args, **options)


@route("scaled_dot_product_attention", under_autocast=_repeating_first)
def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtypes = {x.dtype for x in (queries, keys, values)}
    if mask is not None and mask.dtype not in (torch.bool, torch.float32):
        dtypes.add(mask.dtype)
    usable = len(dtypes) == 1 and queries.is_floating_point() and min(x.ndim for x in (queries, keys, values)) > 1
    if not (usable and queries.numel() and keys.numel() and values.numel() and 0 <= dropout <= 1):
        return NotImplemented
    if keys.shape[-2] != values.shape[-2]:
        raise ValueError(f"attention got {keys.shape[-2]} keys but {values.shape[-2]} values; give each key one value")
    scale = 1 / math.sqrt(queries.shape[-1]) if scale is None else scale
    tensors: tuple[Any, ...] = (
        *_broadcast(queries, keys, values, enable_gqa),
        None if mask is None else torch.atleast_2d(mask),
    )
    if mask is not None:
        mask.expand(*tensors[0].shape[:-1], keys.shape[-2])  # which checks its shape
    settings: tuple[Any, ...] = causal, scale, dropout, _draw(tensors[0], keys, dropout)
    given = [x for x in tensors if x is not None]
    if torch_compat.in_functorch() or torch_compat.in_forward_mode() or any(type(x) not in PLAIN for x in given):
        return _step_by_step(*tensors, *settings)
    if torch.is_grad_enabled() and any(x.requires_grad for x in given):
        return _Function.apply(settings, *tensors)
    return _Attention(*tensors, *settings).result()


def _draw(queries: Tensor, keys: Tensor, dropout: float) -> int | Tensor:
    """Under `vmap`, only a random operator follows its `randomness`. It keeps the same weights as its key would."""
    if not dropout:
        return 0
    if not torch_compat.in_functorch():
        return draw_key()
    weights = torch.empty(*queries.shape[:-1], keys.shape[-2], dtype=torch.bool, device=queries.device)
    return torch.bernoulli(weights, 1 - dropout)


def _check_groups(queries: Tensor, keys: Tensor, values: Tensor) -> None:
    if any(not x.shape[-3] or queries.shape[-3] % x.shape[-3] for x in (keys, values)):
        raise ValueError("the heads of keys and of values must each divide those of the queries")


def _broadcast(queries: Tensor, keys: Tensor, values: Tensor, grouped: bool) -> list[Tensor]:
    if grouped:
        _check_groups(queries, keys, values)
    if grouped and keys.shape[-3] != values.shape[-3]:
        keys, values = (_for_each_head(queries, x) for x in (keys, values))
    tensors, own = [queries, keys, values], 3 if grouped else 2
    if len(leads := {x.shape[:-own] for x in tensors}) == 1:
        return tensors
    return [x.expand(*torch.broadcast_shapes(*leads), *x.shape[-own:]) for x in tensors]
