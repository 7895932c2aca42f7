"""How a kernel keeps each kind of reduction. A state is a few vectors, so that loops can carry it."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...._arithmetic.formulas import tally
from ...._arithmetic.formulas.graph import Graph
from ...._arithmetic.formulas.steps import Result
from ...._arithmetic.formulas.tally import Run, Tally
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F32, F64, U32, LlvmOps

State = Sequence[Value]


class Reducer(ABC):
    """Terms go into a run, which `end_run` adds to the state of the whole row."""

    padding: float  # a term that changes nothing

    def __init__(self, ops: LlvmOps, graph: Graph, number: int, lanes: int) -> None:
        self._ops, self._lanes = ops, lanes
        self._node = graph.nodes[number]
        self._terms_dtype = graph.nodes[self._node.operands[0]].dtype
        self.number = number
        self.operand = self._node.operands[0]

    @abstractmethod
    def start(self) -> State: ...

    @abstractmethod
    def start_run(self, state: State) -> State: ...

    @abstractmethod
    def add(self, run: State, term: Value) -> State: ...

    @abstractmethod
    def end_run(self, state: State, run: State) -> State: ...

    @abstractmethod
    def join(self, state: State, other: State) -> State:
        """Two parts of one row."""

    @abstractmethod
    def result(self, state: State, length: Value, along: bool) -> Result:
        """If the lanes lie `along` one row, they are joined, and the result is a scalar."""


class _Maximum(Reducer):
    padding = float("-inf")

    def start(self) -> State:
        return [self._ops.constant(self.padding, F32, self._lanes)]

    def start_run(self, state: State) -> State:
        return state

    def add(self, run: State, term: Value) -> State:
        return [tally.larger(self._ops, run[0], term)]

    def end_run(self, state: State, run: State) -> State:
        return run

    def join(self, state: State, other: State) -> State:
        return self.add(state, other[0])

    def result(self, state: State, length: Value, along: bool) -> Result:
        ops, [top] = self._ops, state
        if along:
            top = ops.fold(top, lambda a, b: tally.larger(ops, a, b))
        return Result(top + 0)


class _Sum(Reducer):
    """Or a mean."""

    padding = 0.0

    def start(self) -> State:
        zero = self._ops.constant(0, F64, self._lanes)
        return Tally(zero, zero, zero, self._ops.constant(tally.NO_TERMS, U32, self._lanes))

    def start_run(self, state: State) -> State:
        total, size = (self._ops.constant(0, element, self._lanes) for element in (F64, F32))
        return Run(total, size, Tally(*state).key)

    def add(self, run: State, term: Value) -> State:
        return Run(*run).add(self._ops, term)

    def end_run(self, state: State, run: State) -> State:
        return Tally(*state).add(self._ops, Run(*run))

    def join(self, state: State, other: State) -> State:
        return Tally(*state).join(self._ops, Tally(*other))

    def result(self, state: State, length: Value, along: bool) -> Result:
        ops, whole = self._ops, Tally(*state)
        total, size, key = whole.total(ops), whole.size, whole.key
        if along:
            total, size = ops.fold(total, operator.add), ops.fold(size, operator.add)
            key = ops.fold(key, ops.minimum)
        divisor = ops.to_float(length, F64, signed=True) if self._node.step == "mean" else None
        return tally.round_sum(ops, total, size, key, self._terms_dtype, self._node.dtype, divisor)


def reducer(ops: LlvmOps, graph: Graph, number: int, lanes: int) -> Reducer:
    return (_Maximum if graph.nodes[number].step == "max" else _Sum)(ops, graph, number, lanes)


def flatten(states: Sequence[State]) -> list[Value]:
    return [part for state in states for part in state]


def shaped_like(states: Sequence[State], flat: Sequence[Value]) -> list[State]:
    """The reverse of `flatten`."""
    parts = iter(flat)
    return [[next(parts) for _ in state] for state in states]
