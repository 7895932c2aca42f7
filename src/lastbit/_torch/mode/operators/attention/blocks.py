"""What the forward and the backward pass share. All of it runs with the dispatch modes off."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ....._arithmetic.formulas.graph import BOOL
from ....._engines.cpu.threads import thread_count
from ...fusion import Term, fused, where
from ..common import widen
from ..direct import multiply
from ..dropout import scaled
from .problem import Block, Problem

# A block has about this many scores, or this many queries or keys if that is more. No result depends on them.
CPU_SCORES, DEVICE_SCORES, LINES = 1 << 18, 1 << 26, 128
# One thread's block stays in the cache, but has too little work to share.
SHARED_SCORES = 1 << 21


def most_scores(problem: Problem) -> int:
    if not problem.queries.is_cpu:
        return DEVICE_SCORES
    threads = thread_count(problem.heads * problem.rows * problem.columns)
    return SHARED_SCORES if threads > 1 else CPU_SCORES


def lines_in(scores: int, problem: Problem, across: int) -> int:
    """How many rows or columns of this length make a block. On a CPU, narrow ones skip most of a causal mask's half."""
    if problem.causal and problem.queries.is_cpu:
        return LINES
    return max(scores // (problem.heads * across), LINES)


def groups_in(scores: int, problem: Problem) -> int:
    """How many heads of keys make a block."""
    rows = min(problem.rows, LINES) if problem.causal else problem.rows
    return max(scores // (problem.group * rows * problem.columns), 1)


def dropped(x: Term, kept: Term | None, scale: Term) -> Term:
    return x if kept is None else scaled(x, kept, scale)


@fused
def _masked(products: Term, scale: Term, mask: Term) -> Term:
    scores = products * scale
    return where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask


def _triangle(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.ones(rows, columns, dtype=torch.bool, device=device).triu_(1)


_small_triangle = lru_cache(64)(_triangle)


def finished_scores(problem: Problem, block: Block, products: Tensor) -> Tensor:
    """Scaled and masked, perhaps in place. They are contiguous."""
    is_whole = products.shape[-2:] == (problem.rows, problem.columns)
    mask = problem.mask if is_whole else problem.mask_of(block)
    scores = products.mul_(problem.scale) if mask is None else _masked(products, problem.scale, mask).contiguous()
    if problem.causal and (width := block.columns.stop - block.rows.start) > 1:
        corner = scores if scores.shape[-2:] == (width, width) else scores[..., :width, -width:]
        triangle = _small_triangle if scores.is_cpu and width <= LINES else _triangle
        rows, columns = corner.shape[-2:]
        corner.masked_fill_(triangle(rows, columns, scores.device), -math.inf)
    return scores


def lines_of(x: Tensor, lines: slice) -> Tensor:
    """Some rows of each matrix."""
    return x if lines.stop - lines.start == x.shape[-2] else x[..., lines, :]


class Blocks:
    """A problem whose keys and values are a matrix for each of their heads."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        keys, values = problem.keys, problem.values
        # One query reads each of them once, and so a copy would cost as much as the products.
        if not (keys.is_cpu and keys.itemsize == 2 and problem.rows == 1):
            keys, values = widen(keys), widen(values)
        self.keys = keys.reshape(-1, *keys.shape[-2:])
        self.values = values.reshape(-1, *values.shape[-2:])

    def times(self, x: Tensor, matrices: Tensor) -> Tensor:
        """`x` has the queries' leading axes, as the result has. A zero may be −0."""
        shape = x.shape
        return multiply(widen(x).reshape(matrices.shape[0], -1, shape[-1]), matrices).view(*shape[:-1], -1)

    def scores(self, block: Block) -> Tensor:
        products = self.times(lines_of(self.problem.queries, block.rows), lines_of(self.keys, block.columns).mT)
        return finished_scores(self.problem, block, products)
