"""The backward pass, with the dispatch modes off.

Each sum is whole within one block: those over keys in blocks of rows, and those over queries in blocks of columns.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...fusion import Term, fused, where
from ..common import dtype_name, narrow, positive_zeros, widen
from ..direct import multiply, total
from ..dropout import scale_for
from .blocks import Blocks, dropped, groups_in, lines_in, lines_of, most_scores
from .problem import Block, Problem, cuts

# The scores of up to this many blocks are kept, and so need not be found twice.
_KEPT = 4


class Gradients(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None


class _Statistics(NamedTuple):
    """What each row must know for any block of its columns.

    Attributes:
        total: Of the powers of its scores, less the top one.
        mean: Of its weights' gradients.
    """

    top: Tensor
    total: Tensor
    mean: Tensor


class _Found(NamedTuple):
    """For one block: the weights after dropout, and the scores' gradient."""

    weights: Tensor
    of_scores: Tensor


@fused
def _powers(scores: Term) -> tuple[Term, Term, Term]:
    top = scores.max()
    top = where(top == -math.inf, 0, top)
    powers = (scores - top).exp()
    return powers, top, powers.sum().clamp(1)


@fused
def _powers_below(scores: Term, top: Term) -> Term:
    return (scores - top).exp()


@fused
def _through_softmax(
    powers: Term, total: Term, of_weights: Term, kept: Term | None, scale: Term, known_mean: Term | None
) -> tuple[Term, Term, Term | None]:
    shares = powers / total
    of_shares = dropped(of_weights + 0, kept, scale)
    mean = (shares * of_shares).sum() if known_mean is None else known_mean
    return dropped(shares, kept, scale), (of_shares - mean) * shares, mean if known_mean is None else None


@fused
def _over_group(of_each_head: Term, dtype: str) -> Term:
    """As for keys or values that were repeated: each head's gradient is rounded, and then they are added up."""
    return of_each_head.to(dtype).sum(dtype)


def _summed_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As `sum_to_size`."""
    axes = tuple(axis for axis in range(-x.ndim, 0) if axis < -len(shape) or shape[axis] != x.shape[axis])
    return total(x, over=axes).reshape(shape) if axes else x


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Blocks of rows."""
    return torch.cat(list(parts), -2) if parts[1:] else parts[0]


def _like(x: Tensor, gradient: Tensor) -> Tensor:
    """In its dtype and its layout, as a fused kernel gives it."""
    return narrow(gradient, x.dtype) if x.is_contiguous() else torch.empty_like(x).copy_(gradient)


def _stored(problem: Problem) -> int:
    """About how many scores one head of keys has in all its blocks."""
    scores = problem.group * problem.rows * problem.columns
    is_triangle = problem.causal and problem.queries.is_cpu and problem.rows <= problem.columns
    return scores // 2 if is_triangle else scores


class _Pass(Blocks):
    def __init__(self, problem: Problem, gradient: Tensor, mask_wanted: bool) -> None:
        super().__init__(problem)
        self._gradient = widen(gradient)
        self._mask = problem.mask if mask_wanted else None
        self._room = _KEPT * most_scores(problem)
        self._keeps_all = len(self.keys) * _stored(problem) <= self._room
        self._blocks = [problem.block_of(rows) for rows in cuts(problem.rows, self._lines(problem.columns))]
        self._found: list[_Found] = []
        self._statistics: list[_Statistics] = []

    def _lines(self, across: int) -> int:
        return lines_in(self._room, self.problem, across)

    def _find(self, block: Block, known: _Statistics | None) -> tuple[_Found, _Statistics]:
        problem = self.problem
        if known is None:
            powers, top, total = _powers(self.scores(block), over=(-1,))
        else:
            top, total, _ = known
            powers = _powers_below(self.scores(block), top)
        of_weights = self.times(lines_of(self._gradient, block.rows), lines_of(self.values, block.columns).mT)
        operands = powers, total, of_weights, problem.kept(block), scale_for(problem.dropout), known and known.mean
        weights, of_scores, mean = _through_softmax(*operands, over=() if known else (-1,))
        return _Found(weights, of_scores), known or _Statistics(top, total, mean)

    def _by_rows(self) -> tuple[Tensor, list[Tensor]]:
        """The queries' gradient, and each row's sum if the mask needs it."""
        of_queries, row_sums = [], []
        for block in self._blocks:
            found, statistics = self._find(block, None)
            of_queries.append(self.times(found.of_scores, lines_of(self.keys, block.columns)))
            if self._mask is not None and self._mask.shape[-1] == 1:
                row_sums.append(total(found.of_scores, over=(-1,)))
            if self._keeps_all or not self._blocks[1:]:
                self._found.append(found)
            self._statistics.append(statistics)
            del found
        return positive_zeros(_joined(of_queries)).mul_(self.problem.scale), row_sums

    def _by_columns(self) -> Iterator[tuple[Block, _Found]]:
        problem = self.problem
        seen = self._blocks[-1].columns.stop
        if not self._blocks[1:]:
            yield self._blocks[0], self._found[0]
        elif self._found:
            for number, columns in enumerate(cuts(seen, self._blocks[0].rows.stop if problem.causal else seen)):
                each_field = zip(*self._found[number:], strict=True)
                found = _Found(*(_joined([x[..., columns] for x in parts]) for parts in each_field))
                yield Block(slice(columns.start, problem.rows), columns), found
        else:
            whole = [_joined(parts) for parts in zip(*self._statistics, strict=True)]
            for columns in cuts(seen, self._lines(problem.rows)):
                block = Block(slice(columns.start if problem.causal else 0, problem.rows), columns)
                yield block, self._find(block, _Statistics(*(lines_of(x, block.rows) for x in whole)))[0]

    def _over_queries(self, x: Tensor, y: Tensor, scale: float = 1) -> Tensor:
        """A matrix for each head of keys."""
        keys = self.problem.keys
        of_each_head = positive_zeros(multiply(x.reshape(-1, *x.shape[-2:]).mT, y.reshape(-1, *y.shape[-2:])))
        if scale != 1:
            of_each_head.mul_(scale)
        matrix = of_each_head.shape[1:]
        if self.problem.group > 1:
            groups = of_each_head.view(len(self.keys), -1, *matrix)
            of_each_head = _over_group(groups, dtype_name(keys.dtype), over=(-3,))
        return of_each_head.view(*keys.shape[:-2], *matrix)

    def run(self) -> Gradients:
        problem = self.problem
        of_queries, row_sums = self._by_rows()
        of_mask = None
        if self._mask is not None:
            shape = self._mask.shape
            of_mask = _summed_to(_joined(row_sums), shape) if row_sums else torch.zeros_like(widen(self._mask))
        queries = widen(problem.queries)
        of_keys, of_values = [], []
        for (rows, columns), (weights, of_scores) in self._by_columns():
            of_keys.append(self._over_queries(of_scores, lines_of(queries, rows), problem.scale))
            of_values.append(self._over_queries(weights, lines_of(self._gradient, rows)))
            if of_mask is not None and not row_sums:
                part = of_mask[..., rows if of_mask.shape[-2] > 1 else slice(None), columns]
                part.copy_(_summed_to(of_scores, part.shape))
            del weights, of_scores
        if unseen := problem.columns - self._blocks[-1].columns.stop:
            for parts in (of_keys, of_values):
                parts.append(parts[0].new_zeros(*parts[0].shape[:-2], unseen, parts[0].shape[-1]))
        return Gradients(of_queries, _joined(of_keys), _joined(of_values), of_mask)


def gradients_of(problem: Problem, gradient: Tensor, mask_wanted: bool) -> Gradients:
    """A mask's gradient may be a sum over heads, which are then taken together."""
    operands = problem.queries, problem.keys, problem.values
    scores = most_scores(problem)
    groups = min(groups_in(scores, problem), _KEPT * scores // max(_stored(problem), 1))
    if mask_wanted or groups * problem.group >= problem.heads:
        found = _Pass(problem, gradient, mask_wanted).run()
        of_queries, of_keys, of_values = map(_like, operands, (found.queries, found.keys, found.values))
        return Gradients(of_queries, of_keys, of_values, found.mask)
    of_queries, of_keys, of_values = map(torch.empty_like, operands)
    for part in problem.parts(groups):
        found = _Pass(part.problem, gradient[part.of_queries], False).run()
        of_queries[part.of_queries] = found.queries
        of_keys[part.of_keys] = found.keys
        of_values[part.of_keys] = found.values
    return Gradients(of_queries, of_keys, of_values, None)
