"""Correctly rounded products: certify plain sums, go deeper where many are in doubt, and redo the rest singly."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice

import numpy as np

from ..memory import address, words
from ..threads import split, thread_count
from . import doubts, passes
from .plan import Block, Plan
from .results import VECTOR_IN_DOUBT
from .vectors import LANES, whole_vectors
from .workspace import MOST_DOUBTS, SUMS, Workspace

# Nanoseconds for each step along the summed axis: to redo one result by a compensated sum of adjacent or strided
# elements, or by an exact one; to pack a line; and to redo a tile at each depth. Starts and ends count as more steps.
_ADJACENT, _STRIDED, _EXACT, _PACK, _TILE = 0.4, 1.5, 12, 1, {1: LANES * 1.3, 2: LANES * 4}
_EXTRA_STEPS = 100
# This many doubts never pay for another pass.
_FEW = 8


Starts = tuple[int, int, int]


def starts_of(plan: Plan, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> Starts:
    return (address(y), address(x), address(out)) if plan.swapped else (address(x), address(y), address(out))


def share_blocks(plan: Plan, starts: Starts, run: Callable[[Iterable[Block]], None]) -> None:
    """Call `run` on each thread, with its share of the blocks."""
    threads = thread_count(plan.work)
    shape = plan.block_shape(plan.depth, threads)

    def share(first: int, stop: int) -> None:
        run(islice(plan.blocks(*starts, shape), first, None, 1 if stop - first == threads else threads))

    split(share, threads, threads)


class Multiplier:
    """A plan and its kernels. Calling it fills `out`, which is contiguous and not empty."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.plain_pass = None if plan.depth else (passes.StreamPass if plan.streams else passes.TilePass)(plan)
        adjacent = plan.summed[1:3] == tuple(source.size for source in plan.sources)
        self.single_cost = _EXACT if plan.depth else _ADJACENT if adjacent else _STRIDED

    @cached_property
    def compensate(self) -> Callable[..., int]:
        return doubts.compensator(self.plan.sources, self.plan.target)

    def __call__(self, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
        plan = self.plan
        starts = starts_of(plan, x, y, out)
        if plan.only_block and thread_count(plan.work) == 1:
            _Worker(self, starts, out).run([Block(*starts, *plan.only_block)])
        else:
            share_blocks(plan, starts, lambda blocks: _Worker(self, starts, out).run(blocks))


class _Worker:
    """One thread's share of a product."""

    def __init__(self, multiplier: Multiplier, starts: Starts, out: np.ndarray) -> None:
        self._multiplier, self._plan, self._starts, self._out = multiplier, multiplier.plan, starts, out
        self._work = Workspace.take()

    def run(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._run_pass(block, self._plan.depth, False)
        self._settle_listed()
        self._work.give_back()

    def _run_pass(self, block: Block, depth: int, only_doubts: bool) -> None:
        plan, work, plain_pass = self._plan, self._work, self._multiplier.plain_pass
        before = int(work.doubts[0])
        if plain_pass and not depth:
            plain_pass(work, block)
        else:
            passes.deep_pass(plan, work, block, depth, only_doubts)
        vectors, listed = divmod(int(work.doubts[0]), VECTOR_IN_DOUBT)
        if not vectors:
            return
        if (
            depth < 2
            and listed - before > _FEW
            and self._worth_going_deeper(block, depth + 1, listed - before, vectors)
        ):
            work.doubts[0] = before
            for part in plan.cut(block, plan.block_shape(depth + 1)):
                if self._in_doubt(part).any():
                    self._run_pass(part, depth + 1, True)
        elif listed > MOST_DOUBTS:
            work.doubts[0] = before
            for part in plan.cut(block, plan.block_shape(1)):
                offsets = np.dot(np.argwhere(self._in_doubt(part)), plan.strides)
                self._settle(offsets + part.out)
        else:
            work.doubts[0] = listed
            if listed > MOST_DOUBTS // 2:
                self._settle_listed()

    def _worth_going_deeper(self, block: Block, depth: int, count: int, vectors: int) -> bool:
        rows, columns, length = whole_vectors(block.rows), whole_vectors(block.columns), self._plan.length
        tiles = min(vectors, block.items * rows * columns // LANES**2)
        deeper = (tiles * _TILE[depth] + block.items * (rows + columns) * _PACK) * (length + 16)
        singly = count * self._multiplier.single_cost * (length + _EXTRA_STEPS)
        return deeper + block.items * rows * columns + 20_000 < singly

    def _in_doubt(self, block: Block) -> np.ndarray:
        codes = words(self._out)
        view = np.ndarray(block[3:], codes.dtype, codes, block.out - self._starts[2], self._plan.strides)
        return view == np.iinfo(codes.dtype).max

    def _settle_listed(self) -> None:
        listed = self._work.doubts
        if listed[0]:
            self._settle(listed[1 : 1 + listed[0]])
            listed[0] = 0

    def _settle(self, addresses: np.ndarray) -> None:
        plan, (x, y, out), count = self._plan, self._starts, len(addresses)
        if not plan.depth:
            listed = address(addresses), count, self._work.address + SUMS
            count = self._multiplier.compensate(x, y, out, address(plan.table), plan.length, *listed)
        if count:
            doubts.settle_exactly(plan, x, y, self._out.reshape(-1), (addresses[:count] - out) // self._out.itemsize)
