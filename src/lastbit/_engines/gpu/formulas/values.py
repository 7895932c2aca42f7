"""Emits a graph's nodes for one tile of elements, and reads and writes them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from ...._arithmetic.formats import FLOAT32
from ...._arithmetic.formulas import steps
from ...._arithmetic.formulas.graph import BOOL, Graph, Node
from ...._arithmetic.functions.rules import RULES
from ...._arithmetic.symbolic import Value
from ..functions import settle
from ..triton_ops import F64, TritonOps

Values = dict[int, Value]
"""Of some nodes, by number."""
Offsets = Mapping[int, Value]
"""Of a tile's elements, in some of the arrays. Those are numbered through the inputs, and on through the outputs."""


def _word(dtype: str) -> str:
    return "uint8" if dtype == BOOL else f"uint{dtype[-2:]}"


class Emitter:
    """Takes the address of each input and output, and then the bits of each number."""

    def __init__(self, ops: TritonOps, graph: Graph, words: Iterator[Value]) -> None:
        self._ops = ops
        self._graph = graph
        dtypes = [*graph.inputs, *(graph.nodes[n].dtype for n in graph.outputs)]
        self._arrays = [ops.array(next(words), _word(dtype)) for dtype in dtypes]
        self._numbers = list(islice(words, graph.numbers))

    def arrays_for(self, wanted: Iterable[int], slots: Iterable[int] = ()) -> list[int]:
        """The inputs that some nodes read, and some of the outputs."""
        graph = self._graph
        needed = (graph.nodes[n] for n in graph.needed_by(wanted, through_reductions=False))
        inputs = [node.detail for node in needed if node.step == "input" and isinstance(node.detail, int)]
        return inputs + [len(graph.inputs) + slot for slot in slots]

    def evaluate(self, wanted: Iterable[int], known: Values, offsets: Offsets, inside: Value) -> Values:
        """Some nodes, from those that are known, among which are the reductions that they need.

        Inputs come first in a graph, so all the loads are under way before any is needed.
        """
        values = dict(known)
        for number in self._graph.needed_by(wanted, through_reductions=False):
            node = self._graph.nodes[number]
            if number in values:
                continue
            if node.operands:
                values[number] = self._step(node, [values[n] for n in node.operands], inside)
            else:
                values[number] = self._leaf(node, offsets, inside)
        return values

    def _leaf(self, node: Node, offsets: Offsets, inside: Value) -> Value:
        ops = self._ops
        if node.step == "constant":
            return ops.constant(float.fromhex(str(node.detail)), F64)
        assert isinstance(node.detail, int)
        if node.step == "number":
            return ops.from_bits(self._numbers[node.detail])
        index, mask = self._in_a_line(inside, offsets[node.detail], inside)
        codes = ops.reshape(ops.load(self._arrays[node.detail], index, mask), inside.raw.shape)
        return steps.from_code(ops, node.dtype, codes)

    def _in_a_line(self, like: Value, *tiles: Value) -> list[Value]:
        """With strides that it does not know, Triton 3.6 would lay a warp's threads down a tile's first axis."""
        shape = like.raw.shape
        return [self._ops.reshape(self._ops.spread(x, shape), (1, math.prod(shape))) for x in tiles]

    def _step(self, node: Node, operands: list[Value], inside: Value) -> Value:
        ops = self._ops
        value, doubt = steps.apply(ops, node, operands, self._graph.nodes[node.operands[0]].dtype)
        if doubt is None:
            return value
        arguments = [ops.to_float64(operands[0])]
        code, _ = settle(ops, RULES[str(node.detail)], arguments, FLOAT32, (ops.bits_of(value), doubt), inside)
        return ops.from_bits(code)

    def write(self, slots: Iterable[int], values: Values, offsets: Offsets, inside: Value) -> None:
        """Store some of the graph's outputs."""
        for slot in slots:
            number = self._graph.outputs[slot]
            array = len(self._graph.inputs) + slot
            code = steps.to_code(self._ops, self._graph.nodes[number].dtype, values[number])
            self._ops.store(self._arrays[array], *self._in_a_line(inside, offsets[array], code, inside))
