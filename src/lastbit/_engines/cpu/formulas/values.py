"""Emits a graph's nodes for one vector of elements, and reads and writes them."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from ...._arithmetic.formulas import steps
from ...._arithmetic.formulas.graph import BOOL, FLOAT32, FLOAT64, NARROW, Graph, Node
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F32, F64, U16, LlvmOps, word_type

SIZES = {BOOL: 1, **dict.fromkeys(NARROW, 2), FLOAT32: 4, FLOAT64: 8}


class Vector(NamedTuple):
    """Some elements that lie side by side.

    Attributes:
        places: For each input and output, the address of the first; and last, its row's number.
        steps: For each of those, how far it is to the next element. In an input that is zero, or its size.
        width: How many elements are left, which may be more than the lanes.
        ahead: How many bytes further on to ask for the inputs.
    """

    places: Sequence[Value]
    steps: Sequence[Value]
    width: Value
    ahead: Value | int = 1024


class Emitter:
    """What stays the same throughout a kernel."""

    def __init__(
        self, ops: LlvmOps, graph: Graph, lanes: int, numbers: Sequence[Value], tables: Sequence[Value]
    ) -> None:
        self.ops, self.graph, self.lanes = ops, graph, lanes
        self._numbers, self._tables = numbers, tables

    def evaluate(self, wanted: Iterable[int], known: dict[int, Value], vector: Vector | None) -> "Values":
        """Some nodes, from those that are known, among which are the reductions that they need. One that is the same
        in every lane may be a scalar."""
        values, doubts = dict(known), []

        def value_of(number: int) -> Value:
            if number not in values:
                node = self.graph.nodes[number]
                values[number], doubt = self._emit(node, [value_of(n) for n in node.operands], vector)
                if doubt is not None:
                    doubts.append(doubt)
            return values[number]

        for number in wanted:
            value_of(number)
        return Values(values, reduce(or_, doubts) if doubts else None)

    def _emit(self, node: Node, operands: list[Value], vector: Vector | None) -> steps.Result:
        ops = self.ops
        if operands:
            return steps.apply(ops, node, operands, self.graph.nodes[node.operands[0]].dtype)
        if node.step == "constant":
            return steps.Result(ops.constant(float.fromhex(str(node.detail)), F64))
        if node.step == "number":
            assert isinstance(node.detail, int)
            return steps.Result(ops.from_bits(self._numbers[node.detail]))
        assert vector is not None
        if isinstance(node.detail, tuple):
            return steps.Result(self._look_up(*node.detail, vector))
        assert isinstance(node.detail, int)
        return steps.Result(steps.from_code(ops, node.dtype, self._codes(node.detail, vector)))

    def _look_up(self, input: int, table: int, vector: Vector) -> Value:
        """Loading the codes one by one is faster than the CPU's own gather."""
        ops = self.ops

        def entries(offsets: Iterable[Value | int]) -> list[Value]:
            codes = (ops.resize(ops.load(vector.places[input] + offset, U16), 64) for offset in offsets)
            return [ops.load_each([self._tables[table] + code * 4 for code in codes], F32)]

        step = vector.steps[input]
        return ops.branch(
            (step == 0) | (vector.width < self.lanes),
            lambda: entries(ops.minimum(vector.width - 1, lane) * step for lane in range(self.lanes)),
            lambda: entries(range(0, 2 * self.lanes, 2)),
        )[0]

    def _codes(self, input: int, vector: Vector) -> Value:
        """One kernel serves inputs that broadcast and those that don't. The branch always goes the same way."""
        ops, place = self.ops, vector.places[input]
        element = word_type(8 * SIZES[self.graph.inputs[input]])

        def adjacent() -> list[Value]:
            for line in range(0, self.lanes * element.width // 8, 64):
                ops.prefetch(place + vector.ahead + line)
            return [ops.load_padded(place, element, self.lanes, vector.width)]

        return ops.branch(
            vector.steps[input] == 0, lambda: [ops.splat(ops.load(place, element), self.lanes)], adjacent
        )[0]

    def write(self, slot: int, values: "Values", place: Value, count: Value) -> None:
        """Store one of the graph's outputs."""
        number = self.graph.outputs[slot]
        code = steps.to_code(self.ops, self.graph.nodes[number].dtype, values.of[number])
        self.ops.store_some(place, self.ops.splat(code, self.lanes), count)


class Values(NamedTuple):
    """Of some nodes, by number; and the lanes in which one of those just found is in doubt, if any can be."""

    of: dict[int, Value]
    doubt: Value | None
