"""The forward pass, with the dispatch modes off."""

import math
from functools import cache

import torch
from torch import Tensor

from ....._arithmetic.formulas.graph import FLOAT32, working
from ....._frameworks.torch import gpu_queue
from ....._operations.softmax import Softmax
from ...fusion import Term, fused, where
from ..common import dtype_name, kernel, narrow, positive_zeros
from ..dropout import scale_for
from .blocks import Blocks, dropped, groups_in, lines_in, lines_of, most_scores
from .planned import plain_product
from .problem import Block, Problem, cuts

_dropped = fused(dropped)


@cache
def _softmax(dtype: torch.dtype) -> Softmax:
    return Softmax(dtype_name(dtype), (-1,), False)


@fused
def _unless_empty(weights: Term, scores: Term, flags: str) -> tuple[Term, Term]:
    """The weights, and which are not zero."""
    weights = where(scores.max() == -math.inf, 0, weights)
    return weights, (weights != 0).to(flags)


@fused
def _sorted_out(values: Term, flags: str) -> tuple[Term, Term, Term]:
    """The finite values, and which of the others count as +∞ and as −∞. NaN counts as both."""
    rising, falling = ~(values < math.inf), ~(values > -math.inf)
    return where(rising | falling, 0, values.to(working(values.dtype))), rising.to(flags), falling.to(flags)


@fused
def _with_infinities(out: Term, rising: Term, falling: Term) -> Term:
    out = where(rising > 0, out + math.inf, out + 0)
    return where(falling > 0, out - math.inf, out)


def _without_zero_weights(blocks: Blocks, weights: Tensor, scores: Tensor, values: Tensor) -> Tensor:
    """The product, where a weight of zero takes nothing from a value that is not finite.

    torch's own quick product counts those that have a weight. However it rounds, a count is zero only if it should be.
    """
    flags = FLOAT32 if weights.is_cpu else "float16"
    weights, counted = _unless_empty(weights, scores, flags, over=(-1,))
    finite, *infinite = _sorted_out(values, flags)
    out = blocks.times(weights, finite)
    counted = counted.view(len(values), -1, counted.shape[-1])
    return _with_infinities(out, *(torch.bmm(counted, chosen).view(out.shape) for chosen in infinite))


def _may_look(x: Tensor) -> bool:
    """To look at a GPU's values, the host would have to wait."""
    return x.is_cpu and not gpu_queue.available("cpu")


def _unless_nan(scores: Tensor, out: Tensor) -> Tensor | None:
    """The plain product is the result if it has no NaN, but in rows with no keys."""
    if not torch.equal(out, out):
        out.masked_fill_(scores.amax(-1, True) == -math.inf, 0)
        if not torch.equal(out, out):
            return None
    return positive_zeros(out)


def _results(blocks: Blocks, block: Block) -> Tensor:
    problem = blocks.problem
    scores = blocks.scores(block)
    weights = kernel(_softmax(scores.dtype), scores)
    if problem.dropout:
        weights = _dropped(weights, problem.kept(block), scale_for(problem.dropout))
    values = lines_of(blocks.values, block.columns)
    out = _unless_nan(scores, blocks.times(weights, values)) if _may_look(scores) else None
    return _without_zero_weights(blocks, weights, scores, values) if out is None else out


def _in_one_block(problem: Problem) -> Tensor:
    plain = plain_product(problem) if _may_look(problem.queries) and not problem.dropout else None
    out = plain and _unless_nan(*plain)
    return _results(Blocks(problem), problem.block_of(slice(0, problem.rows))) if out is None else out


def _keeps_layout(problem: Problem) -> bool:
    """Whether torch would use a fused kernel. Its result has the queries' layout, so that swapping heads and positions
    back needs no copy."""
    queries, mask = problem.queries, problem.mask
    if queries.is_contiguous():
        return False
    tensors = queries, problem.keys, problem.values
    regular = all(x.ndim == 4 and x.stride(-1) == 1 and x.shape[-1] == queries.shape[-1] for x in tensors)
    learned_mask = mask is not None and mask.requires_grad
    return regular and not (queries.is_cpu and (problem.dropout or learned_mask))


def result_of(problem: Problem) -> Tensor:
    queries = problem.queries
    scores = most_scores(problem)
    rows, columns = problem.rows, problem.columns
    if problem.heads * rows * columns <= scores and rows <= lines_in(scores, problem, columns):
        found = _in_one_block(problem)
        return torch.empty_like(queries).copy_(found) if _keeps_layout(problem) else narrow(found, queries.dtype)

    shape = *queries.shape[:-1], problem.values.shape[-1]
    out = torch.empty_like(queries) if _keeps_layout(problem) else queries.new_empty(shape)
    for part, of_queries, _ in problem.parts(groups_in(scores, problem)):
        blocks, own = Blocks(part), out[of_queries]
        for some in cuts(rows, lines_in(scores, part, columns)):
            own[..., some, :] = _results(blocks, part.block_of(some))
    return out
