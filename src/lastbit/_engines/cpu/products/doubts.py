"""Settles single results of a product, with the kernels of `vecdot`."""

import numpy as np

from ...._arithmetic.summation.compensated_sum import SHORT
from ...._arithmetic.summation.statistics import STATISTICS
from .. import fast_pass, long_accumulator
from ..fast_pass import TILE, Pass
from ..memory import address
from ..reduce import Counts
from ..rows import BATCH
from .plan import Plan

_DOT = STATISTICS["vecdot"]


def settle(plan: Plan, x: int, y: int, out: np.ndarray, indices: np.ndarray) -> None:
    """Write the results at some indices of the flat array `out`."""
    for first in range(0, len(indices), TILE):
        left = indices[first : first + TILE]
        if not plan.depth and plan.length > SHORT:
            left = _settle_by_compensated_sums(plan, x, y, out, left)
        for start in range(0, len(left), BATCH):
            batch = left[start : start + BATCH]
            results, lengths = np.empty(len(batch), out.dtype), np.ones(len(batch), np.int64)
            cells = exact_cells(plan, x, y, batch, False)
            long_accumulator.finisher(_DOT, plan.target)(address(cells), len(batch), address(lengths), address(results))
            out[batch] = results


def exact_cells(plan: Plan, x: int, y: int, indices: np.ndarray, carried: bool) -> np.ndarray:
    """The long accumulators of some results."""
    cells, add_up = long_accumulator.new_cells(len(indices)), long_accumulator.summer("product", plan.sources)
    add_up(x, y, address(plan.table), address(indices), len(indices), 0, plan.length, address(cells), 0, carried)
    return cells


def _settle_by_compensated_sums(plan: Plan, x: int, y: int, out: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns the indices that are still in doubt."""
    adjacent = plan.summed[1:3] == tuple(source.size for source in plan.sources)
    add_up, table = fast_pass.summer(Pass("product", plan.sources, 1, True, adjacent)), address(plan.table)
    certify, results = fast_pass.certifier(_DOT, plan.target, False, False), np.empty(len(indices), out.dtype)
    with fast_pass.Workspace.take() as work:
        for place, index in enumerate(indices.tolist()):
            add_up(x, y, table, work.address + 8 * place, 0, index, 1, 0, plan.length)
        certify(work.address, len(indices), address(results), *Counts(_DOT, plan.length, 0).words(0), 0, True)
        out[indices] = results
        return indices[work.uncertain[: len(indices)]]
