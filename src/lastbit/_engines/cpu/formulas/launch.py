"""Decides once how a formula runs on inputs of some layouts, and then launches its kernel."""

import math
import struct
import threading
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from ...._arithmetic.formulas.graph import Graph
from ...._arithmetic.formulas.walks import Axis, Walk
from ..memory import address
from ..threads import GRAIN, split, thread_count
from . import loops
from .loops import CHUNK, MOST_DOUBTS, Header
from .values import SIZES

# In the time of one element of a sum.
_FUNCTION_COST = 4


class _Doubts(threading.local):
    """Each thread's list."""

    def __init__(self) -> None:
        self.listed = np.empty(MOST_DOUBTS + 2, np.int64)
        self.address = address(self.listed)


_DOUBTS = _Doubts()


def strided_inputs(graph: Graph, walk: Walk) -> list[int]:
    """Those that must be copied first, since their elements neither adjoin nor repeat along the lanes."""
    return [n for n, stride in enumerate(walk.axes[-1].strides[: len(graph.inputs)]) if stride > 1]


class Launch:
    """For inputs that are not empty, and of which none is strided. A `team` (loops.Header) needs all the lanes to
    be in one CHUNK."""

    def __init__(self, graph: Graph, walk: Walk, team: int = 1) -> None:
        *outer, lanes = walk.axes
        summed = [axis for axis in reversed(outer) if axis.summed]
        kept = [axis for axis in reversed(outer) if not axis.summed]
        single = Axis(1, True, (0,) * len(lanes.strides))
        terms = summed.pop(0) if summed else single
        header = Header(
            length=team * math.prod(axis.size for axis in walk.axes if axis.summed),
            stretches=math.prod(axis.size for axis in summed),
            summed_rank=len(summed),
            kept_rank=len(kept),
            team=team,
        )
        dtypes = [*graph.inputs, *(graph.nodes[n].dtype for n in graph.outputs)]
        sizes = [*(SIZES[dtype] for dtype in dtypes), 1]
        rows = ([axis.size, *map(int.__mul__, axis.strides, sizes)] for axis in (lanes, terms, *summed, *kept))
        self._table = np.array([*header, *(word for row in rows for word in row)], np.int64)
        self._address = address(self._table)
        self._kernel = loops.formula(graph, lanes.summed)
        self._units = math.prod(axis.size for axis in kept) * (1 if lanes.summed else -(-lanes.size // CHUNK))
        functions = sum(node.step == "function" for node in graph.nodes)
        self._work = math.prod(walk.shape) * (len(graph.passes()) + _FUNCTION_COST * functions)
        self._is_small = self._work < GRAIN
        self._floats = struct.Struct(f"{graph.numbers}d")
        self._words = struct.Struct(f"{graph.numbers}q")

    def __call__(self, addresses: Iterable[int], numbers: Sequence[float]) -> Sequence[int] | None:
        """Given those of the inputs, the outputs and the tables. Returns the numbers of the rows that are in doubt,
        or None if they are too many to list."""
        arguments = tuple(addresses)
        if numbers:
            arguments += self._words.unpack(self._floats.pack(*numbers))
        if self._is_small:
            return self._run(arguments, 0, self._units)
        found = split(partial(self._run, arguments), self._units, thread_count(self._work))
        return None if None in found else [row for rows in found for row in rows or ()]

    def _run(self, arguments: tuple[int, ...], start: int, stop: int) -> Sequence[int] | None:
        count = self._kernel((self._address, start, stop, _DOUBTS.address, *arguments))
        if not count:
            return ()
        return None if count > MOST_DOUBTS else _DOUBTS.listed[1 : 1 + count].tolist()
