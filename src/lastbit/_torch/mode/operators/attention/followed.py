"""Attention as separate operators, for autograd, a transform or a tensor subclass to follow."""

import math

import torch
from torch import Tensor

from ..common import widen
from ..dropout import scale_kept
from .problem import Block, Problem, cuts

# A block has this many scores on a CPU or on another device, or this many queries if that is more. Autograd adds up the
# blocks' gradients, so their bits depend on these.
_CPU_SCORES, _DEVICE_SCORES, _LINES = 1 << 18, 1 << 26, 64


def for_each_head(queries: Tensor, x: Tensor) -> Tensor:
    """Keys or values, repeated if heads of queries share them."""
    if x.ndim < 3 or x.shape[-3] == queries.shape[-3]:
        return x
    return x.repeat_interleave(queries.shape[-3] // x.shape[-3], -3)


def _matrices(x: Tensor) -> Tensor:
    return widen(x).reshape(-1, *x.shape[-2:])


def _times(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(_matrices(x), matrices).view(*x.shape[:-1], matrices.shape[-1])


def _weights(problem: Problem, block: Block, keys: Tensor) -> Tensor:
    rows, columns = block
    scores = _times(problem.queries[..., rows, :], keys[:, columns].transpose(1, 2)).mul_(problem.scale)
    if (mask := problem.mask_of(block)) is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    if problem.causal and columns.stop > rows.start + 1:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        scores.masked_fill_(later.triu_(rows.start + 1), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if (kept := problem.kept(block)) is not None:
        weights = scale_kept(weights, kept, problem.dropout)
    return weights.masked_fill(scores.amax(-1, True) == -math.inf, 0)


def _without_zero_weights(weights: Tensor, values: Tensor) -> Tensor:
    """The product, where a weight of zero takes nothing from a value that is not finite."""
    out = _times(weights, values.nan_to_num(0, 0, 0))
    counted = (weights != 0).to(weights.dtype)
    specials = (math.inf, values == math.inf), (-math.inf, values == -math.inf), (math.nan, values.isnan())
    for special, chosen in specials:
        out = torch.where(_times(counted, chosen.to(weights.dtype)) > 0, out + special, out)
    return out


def step_by_step(problem: Problem) -> Tensor:
    queries = problem.queries
    keys, values = [for_each_head(queries, x) for x in (problem.keys, problem.values)]
    keys, values = _matrices(keys), _matrices(values)
    scores = _CPU_SCORES if queries.is_cpu else _DEVICE_SCORES
    parts = []
    for rows in cuts(problem.rows, max(scores // (problem.heads * problem.columns), _LINES)):
        block = problem.block_of(rows)
        parts.append(_without_zero_weights(_weights(problem, block, keys), values[:, block.columns]))
    return (torch.cat(parts, -2) if parts[1:] else parts[0]).to(queries.dtype)
