"""A small forward pass on a CPU, such as that of one token, as three kernels that are chosen once for its layouts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....._engines.cpu.float_mode import ieee_mode
from ....._frameworks.torch import access
from ....._frameworks.torch.dispatch import plan_for
from ....._frameworks.torch.plans import Plans
from ....._operations.base import Fill
from ....._operations.products import Product
from ....._operations.softmax import Softmax
from .blocks import finished_scores, lines_of
from .problem import Block, Problem

_PRODUCT = Product("float32", "bmk", "bkn", "bmn")
_SOFTMAX = Softmax("float32", (-1,), False)
_CPU = torch.device("cpu")


class _Plan(NamedTuple):
    block: Block
    extents: list[int]
    scores_shape: tuple[int, ...]
    shape: tuple[int, ...]
    fill_scores: Fill
    fill_weights: Fill
    fill_out: Fill


_PLANS: Plans[_Plan | None] = Plans()


def _empty(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=_CPU)


def _new_plan(problem: Problem) -> _Plan | None:
    """None unless the kernels can read the operands where they lie."""
    operands = problem.queries, problem.keys, problem.values
    if problem.queries.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    heads = math.prod(problem.keys.shape[:-2])
    try:
        queries, keys, values = (x.view(heads, -1, x.shape[-1]) for x in operands)
    except RuntimeError:  # torch's way to say that it would need a copy
        return None
    block = problem.block_of(slice(0, problem.rows))
    weights = _empty((*queries.shape[:-1], block.columns.stop))
    first = plan_for(_PRODUCT, [queries, lines_of(keys, block.columns).mT])
    second = plan_for(_SOFTMAX, [weights])
    third = plan_for(_PRODUCT, [weights, lines_of(values, block.columns)])
    if not (first and second and third):
        return None
    lines = problem.queries.shape[:-1]
    return _Plan(
        block=block,
        extents=[access.extent(x) for x in operands],
        scores_shape=(*lines, weights.shape[-1]),
        shape=(*lines, values.shape[-1]),
        fill_scores=first.fill,
        fill_weights=second.fill,
        fill_out=third.fill,
    )


def _plan_of(problem: Problem) -> _Plan | None:
    queries, keys, values = problem.queries, problem.keys, problem.values
    shapes = queries.shape, keys.shape, values.shape
    key = problem.causal, queries.dtype, shapes, queries.stride(), keys.stride(), values.stride()
    try:
        return _PLANS[key]
    except KeyError:
        return _PLANS.keep(key, _new_plan(problem))


def plain_product(problem: Problem) -> tuple[Tensor, Tensor] | None:
    """The scores, and the product of their softmax and the values. It is for one block, with no dropout."""
    plan = _plan_of(problem)
    if not (plan and (starts := access.addresses([problem.queries, problem.keys, problem.values], plan.extents))):
        return None
    queries, keys, values = starts
    products, weights, out = _empty(plan.scores_shape), _empty(plan.scores_shape), _empty(plan.shape)
    with ieee_mode():
        plan.fill_scores(queries, keys, products.data_ptr())
        scores = finished_scores(problem, plan.block, products)
        if plan.fill_weights(scores.data_ptr(), weights.data_ptr()):
            return None
        plan.fill_out(weights.data_ptr(), values, out.data_ptr())
    return scores, out
