"""How a kernel keeps each kind of reduction.

A part is a few tiles that say what some terms come to. Each lane adds terms to a part of its own, for one run of a
loop. Then the lanes of each row are folded, and go into the row's state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._arithmetic.formats import FLOAT32, FLOATS
from ...._arithmetic.formulas import steps, tally
from ...._arithmetic.formulas.graph import Graph
from ...._arithmetic.formulas.tally import Run, Tally
from ...._arithmetic.summation.addends import Addend, limb_range
from ...._arithmetic.summation.long_accumulator import round_limbs
from ...._arithmetic.summation.statistics import NOT_NEGATIVE_ZERO, STATISTICS, UNIT
from ...._arithmetic.symbolic import Value
from ..triton_ops import F32, F64, U32, U64, Shape, TritonOps

Part = Sequence[Value]
State = Sequence[Value]

PART_WORDS = 3
LIMBS = limb_range(FLOAT32, False)
_SIGN = 1 << 31
_ALL_BITS = 0xFFFFFFFF


class Tile(NamedTuple):
    """Neighbours in memory lie along its second axis, as do the threads of a warp.

    Attributes:
        summed: Its axes that lie along a row.
    """

    shape: tuple[int, int]
    summed: tuple[int, ...]
    warps: int

    @property
    def rows(self) -> int:
        return 1 if 1 in self.summed else self.shape[1]

    @property
    def lanes(self) -> int:
        """For each row."""
        return self.shape[0] * self.shape[1] // self.rows

    def fold(self, reduce: Callable[[Value, int], Value], x: Value) -> Value:
        for axis in self.summed:
            x = reduce(x, axis)
        return x


# In both, a thread has four elements of one row.
ALONG = Tile((4, 32), (0, 1), warps=1)
ACROSS = Tile((16, 32), (0,), warps=4)

# A term goes through a run and a fold in its segment, and may do so again when segments are joined. All those additions
# together must be no more than the bound in tally.py allows for one run.
RUN = 64
assert all(2 * (RUN + sum(tile.shape[axis] for axis in tile.summed)) <= tally.LONGEST_RUN for tile in (ALONG, ACROSS))


class Reducer(ABC):
    def __init__(self, ops: TritonOps, graph: Graph, number: int, tile: Tile) -> None:
        self._ops = ops
        self._tile = tile
        self._node = graph.nodes[number]
        self.number = number
        self.operand = self._node.operands[0]
        self._terms_dtype = graph.nodes[self.operand].dtype

    @abstractmethod
    def nothing(self, shape: Shape) -> Part: ...

    @abstractmethod
    def add(self, part: Part, term: Value, counted: Value) -> Part: ...

    @abstractmethod
    def join(self, part: Part, other: Part) -> Part: ...

    @abstractmethod
    def start(self) -> State: ...

    @abstractmethod
    def end_run(self, state: State, lanes: Part) -> State: ...

    @abstractmethod
    def whole(self, state: State) -> Part: ...

    @abstractmethod
    def result(self, whole: Part, length: Value) -> steps.Result: ...


class Maximum(Reducer):
    """Its part is a word that is ordered as the values are, with NaN last."""

    def nothing(self, shape: Shape) -> Part:
        return [self._ops.constant(0, U32, shape)]

    def add(self, part: Part, term: Value, counted: Value) -> Part:
        ops = self._ops
        bits = ops.bits_of(term)
        rank = ops.select(term != term, _ALL_BITS, ops.select(bits < _SIGN, bits | _SIGN, ~bits))
        return self.join(part, [ops.select(counted, rank, 0)])

    def join(self, part: Part, other: Part) -> Part:
        return [self._ops.maximum(part[0], other[0])]

    def start(self) -> State:
        return self.nothing((1, self._tile.rows))

    def end_run(self, state: State, lanes: Part) -> State:
        return self.join(state, [self._tile.fold(self._ops.maxima, lanes[0])])

    def whole(self, state: State) -> Part:
        return state

    def result(self, whole: Part, length: Value) -> steps.Result:
        [rank] = whole
        return steps.Result(self._ops.from_bits(self._ops.select(rank < _SIGN, ~rank, rank ^ _SIGN)) + 0)


class Sum(Reducer):
    """Or a mean. Its part is a `Run`, and its state a `Tally`."""

    def nothing(self, shape: Shape) -> Part:
        ops = self._ops
        return Run(ops.constant(0, F64, shape), ops.constant(0, F32, shape), ops.constant(tally.NO_TERMS, U32, shape))

    def add(self, part: Part, term: Value, counted: Value) -> Part:
        return Run(*part).add(self._ops, self._ops.select(counted, term, 0))

    def join(self, part: Part, other: Part) -> Part:
        a, b = Run(*part), Run(*other)
        return Run(a.total + b.total, a.size + b.size, self._ops.minimum(a.key, b.key))

    def start(self) -> State:
        zero, _, key = self.nothing((1, self._tile.rows))
        return Tally(zero, zero, zero, key)

    def end_run(self, state: State, lanes: Part) -> State:
        ops = self._ops
        fold = self._tile.fold
        before = Tally(*state)
        total, size, key = lanes
        least = ops.minimum(before.key, ~fold(ops.maxima, ~key))
        return before.add(ops, Run(fold(ops.sums, total), fold(ops.sums, size), least))

    def whole(self, state: State) -> Part:
        found = Tally(*state)
        return Run(found.total(self._ops), self._ops.to_float32(found.size), found.key)

    def result(self, whole: Part, length: Value) -> steps.Result:
        ops = self._ops
        total, size, key = whole
        divisor = ops.to_float64(length) if self._node.step == "mean" else None
        return tally.round_sum(ops, total, ops.to_float64(size), key, self._terms_dtype, self._node.dtype, divisor)

    # The exact way, for rows whose terms are finite

    def may_touch(self, whole: Part, limb: Value) -> Value:
        """Whether a limb lies between the last place of a row's least term and the first of its size."""
        ops = self._ops
        _, size, key = whole
        lowest = (key >> 23) + (UNIT - 127 - 23)
        highest = (ops.bits_of(size) >> 23) + (UNIT - 126)
        start = ops.resize(limb, 32) * 32
        return (start + 32 > lowest) & (start <= highest)

    def share_of(self, term: Value, limb: Value) -> Value:
        """It is under 2**32 in size, so no row's sum of them overflows."""
        return Addend.of(self._ops, self._ops.to_float64(term), FLOAT32, False).limb(self._ops, limb)

    def exact_result(self, limb: Callable[[Value], Value], length: Value) -> Value:
        ops = self._ops
        target = FLOATS[self._node.dtype]
        flags = ops.constant(NOT_NEGATIVE_ZERO, U64, (1, self._tile.rows))
        code = round_limbs(ops, STATISTICS[self._node.step], target, length, flags, (LIMBS.start, LIMBS.stop), limb)
        return steps.from_code(ops, self._node.dtype, ops.resize(code, target.bits)) + 0


def reducer(ops: TritonOps, graph: Graph, number: int, tile: Tile) -> Reducer:
    return (Maximum if graph.nodes[number].step == "max" else Sum)(ops, graph, number, tile)
