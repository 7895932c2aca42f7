"""Correctly rounded products: take the quickest route, go deeper where many are in doubt, and redo the rest singly."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from ..memory import address, vector_at, words
from ..threads import split, thread_count
from . import doubts, passes
from .chains.route import ChainRoute
from .panels import Panels
from .plan import Block, Plan, Size
from .results import VECTOR_IN_DOUBT
from .route import Route
from .workspace import ARENA, MOST_DOUBTS, Workspace

# Nanoseconds for each step along the summed axis, to redo one result by a compensated sum of adjacent or strided
# elements, or by an exact one. Starts and ends count as more steps.
_ADJACENT, _STRIDED, _EXACT = 0.4, 1.5, 12
_EXTRA_STEPS = 100
# This many doubts never pay for another pass.
_FEW = 8
# If the list overflows, the results are searched for marks, this many at a time. A block of several items is small.
_SEARCHED = Size(MOST_DOUBTS, 256, 512)


Starts = tuple[int, int, int]


def starts_of(plan: Plan, x: int, y: int, out: int) -> Starts:
    return (y, x, out) if plan.swapped else (x, y, out)


def share_blocks(route: Route, starts: Starts, run: Callable[[Iterable[Block]], None]) -> None:
    """Call `run` on each thread, with its share of the blocks."""
    plan = route.plan
    threads = thread_count(plan.work)
    shape = plan.for_threads(route.largest, threads)

    def share(first: int, stop: int) -> None:
        run(islice(plan.blocks(*starts, shape), first, None, 1 if stop - first == threads else threads))

    split(share, threads, threads)


class Multiplier:
    """A plan and its routes.

    It is called with the addresses of the operands, and of a result that is contiguous.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.first = ChainRoute(plan) if ChainRoute.suits(plan) else self.in_float64
        self._one_block = not plan.outer and self.first.largest == plan.size
        adjacent = plan.summed[1:3] == tuple(source.size for source in plan.sources)
        self.single_cost = _EXACT if plan.wide else _ADJACENT if adjacent else _STRIDED

    @cached_property
    def in_float64(self) -> Route:
        """The route that gives nothing up."""
        if self.plan.wide:
            return passes.DeepRoute(self.plan, depth=1, only_doubts=False)
        return passes.StreamRoute(self.plan) if self.plan.streams else passes.TileRoute(self.plan)

    @cached_property
    def compensate(self) -> Callable[..., int]:
        return doubts.compensator(self.plan.sources, self.plan.target)

    def __call__(self, x: int, y: int, out: int, panels: Panels | None = None) -> None:
        """`panels` keeps the packed form of `y`, for later calls with the same values there."""
        plan = self.plan
        panels = None if plan.swapped else panels
        starts = starts_of(plan, x, y, out)
        if self._one_block and thread_count(plan.work) == 1:
            _Worker(self, starts).run([Block(*starts, *plan.size)], panels)
        else:
            share_blocks(self.first, starts, lambda blocks: _Worker(self, starts).run(blocks, panels))


class _Worker:
    """One thread's share of a product."""

    def __init__(self, multiplier: Multiplier, starts: Starts) -> None:
        self._multiplier = multiplier
        self._plan = multiplier.plan
        self._starts = starts
        self._work = Workspace.take()

    @cached_property
    def _out(self) -> np.ndarray:
        count = math.prod(self._plan.size) * math.prod(axis.size for axis in self._plan.outer)
        return vector_at(self._starts[2], count, self._plan.dtype)

    def run(self, blocks: Iterable[Block], panels: Panels | None) -> None:
        multiplier = self._multiplier
        with self._work:
            for block in blocks:
                for rest in self._take(multiplier.first, block, panels):
                    for part in self._plan.cut(rest, multiplier.in_float64.largest):
                        self._take(multiplier.in_float64, part)
            self._settle_listed()

    def _take(self, route: Route, block: Block, panels: Panels | None = None) -> Sequence[Block]:
        """Run a route, and see to its doubts. Returns the parts that it gave up."""
        plan, work = self._plan, self._work
        before = work.doubts.item(0)
        given_up = route.run(work, block) if panels is None else route.run_with(panels, work, block)
        vectors, listed = divmod(work.doubts.item(0), VECTOR_IN_DOUBT)
        if listed == before:
            return given_up
        if route.deeper and self._worth_going_deeper(route.deeper, block, listed - before, vectors):
            work.doubts[0] = before
            for part in plan.cut(block, route.deeper.largest):
                if self._in_doubt(part).any():
                    self._take(route.deeper, part)
        elif listed > MOST_DOUBTS:
            work.doubts[0] = before
            for part in plan.cut(block, _SEARCHED):
                offsets = np.dot(np.argwhere(self._in_doubt(part)), plan.strides)
                self._settle(offsets + part.out)
        else:
            work.doubts[0] = listed
            if listed > MOST_DOUBTS // 2:
                self._settle_listed()
        return given_up

    def _worth_going_deeper(self, deeper: Route, block: Block, count: int, vectors: int) -> bool:
        singly = count * self._multiplier.single_cost * (self._plan.length + _EXTRA_STEPS)
        return count > _FEW and deeper.cost(block, vectors) < singly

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
        if not plan.wide:
            listed = address(addresses), count, self._work.address + ARENA
            count = self._multiplier.compensate(x, y, out, address(plan.table), plan.length, *listed)
        if count:
            doubts.settle_exactly(plan, x, y, self._out, (addresses[:count] - out) // self._out.itemsize)
