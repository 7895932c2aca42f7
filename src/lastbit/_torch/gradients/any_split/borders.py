"""Judges a node whose own gradient autograd has rounded, which is right only if that is each example's own."""

import math

from torch.autograd.function import BackwardCFunction

from .. import compat
from ..compat import Node
from . import nodes
from .nodes import UNROUNDED, Edge, Kind
from .refusals import refuse, rounded_in, summed_in
from .terms import Shape


class Border:
    """A node, and those of its operands that lead to parameters."""

    def __init__(self, node: Node, name: str, edges: list[Edge]) -> None:
        self._node = node
        self._name = name
        self._edges = edges
        self._layer = nodes.LAYERS.get(name)
        self._operands = len(node.next_functions)
        self._is_elementwise = name in nodes.BROADCASTING and self._operands > 1
        self._kinds = {edge.place: edge.kind for edge in edges}

    @property
    def _shape(self) -> Shape:
        return compat.result_shapes(self._node)[0]

    def unrounded_edges(self) -> list[Edge]:
        """The operands whose gradients must stay unrounded. It raises for any that would need to, and cannot."""
        found = []
        for edge in self._edges:
            is_written = self._name in nodes.WRITING and edge.place > 0  # only its gradient will show a broadcast
            if is_written or (edge.kind in UNROUNDED and self._keeps_exact(edge)):
                found.append(edge)
            elif edge.kind is Kind.PARAMETER:
                refuse(edge.parameter, rounded_in(self._name))
            elif self._is_summed(edge):
                refuse(edge.parameter, summed_in(self._name))
        return found

    def kind(self) -> Kind:
        """That of its result."""
        if self._name in nodes.TILING and self._is_broadcast(self._edges[0]):
            return Kind.TILED
        if self._passes_tiles_on() and Kind.TILED in self._kinds.values():
            return Kind.TILED
        return Kind.COMPUTED if self._has_no_examples() else Kind.EXAMPLES

    def _passes_tiles_on(self) -> bool:
        return self._operands == 1 and (self._name in nodes.MOVING or self._name in nodes.TILING)

    def _keeps_exact(self, edge: Edge) -> bool:
        if self._name in nodes.RELAYS:
            return edge.kind is Kind.SPREAD
        if self._layer:
            is_by_parameter = edge.kind is Kind.PARAMETER and self._other_factor(edge) is Kind.PARAMETER
            return edge.place in self._layer.exact and not (is_by_parameter or self._is_input(edge))
        if self._is_elementwise and len(self._edges) == self._operands:
            return any(kind is not Kind.PARAMETER for kind in self._kinds.values())
        return self._is_elementwise or self._name in ("Cat", "Stack")

    def _other_factor(self, edge: Edge) -> Kind | None:
        if not self._layer or edge.place not in self._layer.factors:
            return None
        [other] = set(self._layer.factors) - {edge.place}
        return self._kinds.get(other)

    def _is_input(self, edge: Edge) -> bool:
        """Whether it is what a layer with a parameter for its weight is applied to."""
        assert self._layer is not None
        first, second = self._layer.factors or (0, 1)
        return edge.place == first and self._kinds.get(second) is Kind.PARAMETER

    def _is_summed(self, edge: Edge) -> bool:
        """Whether this operand's gradient may take in several examples."""
        if edge.kind is Kind.TILED:  # which is safe if it has a copy for each of some weights, such as experts
            return not (self._passes_tiles_on() or self._other_factor(edge) is Kind.PARAMETER)
        if edge.kind is Kind.COMPUTED:
            return self._sums_computed(edge)
        if self._layer and edge.place != self._layer.added:
            return edge.place in self._layer.weights and self._other_factor(edge) is not Kind.PARAMETER
        if self._layer or self._name in nodes.BROADCASTING or self._name in nodes.LOSSES:
            return self._is_broadcast(edge) and not self._starts_with_weights()
        if isinstance(self._node, BackwardCFunction) and self._name not in nodes.RELAYS:
            return edge.kind is Kind.SPREAD and self._is_broadcast(edge)
        return self._name == "Embedding"

    def _sums_computed(self, edge: Edge) -> bool:
        """With no axis for examples, any sum may be over them."""
        if self._layer:
            return not self._is_input(edge)
        if self._name in nodes.BROADCASTING or self._name in nodes.LOSSES or self._name in nodes.TILING:
            return math.prod(edge.shape) < math.prod(self._shape)
        return isinstance(self._node, BackwardCFunction) or self._name in nodes.SPREADING or self._operands > 1

    def _is_broadcast(self, edge: Edge) -> bool:
        """Along the first axis, which is the examples'."""
        shape = self._shape
        return bool(shape) and shape[0] > 1 and (len(edge.shape) < len(shape) or edge.shape[0] == 1)

    def _starts_with_weights(self) -> bool:
        """Whether the result's first axis is one of a parameter's, and so not the examples'."""
        parameters = (edge for edge in self._edges if edge.kind is Kind.PARAMETER)
        return self._is_elementwise and any(not self._is_broadcast(edge) for edge in parameters)

    def _has_no_examples(self) -> bool:
        if self._layer or self._name in nodes.WRITING or nodes.count_trained(self._node) > len(self._edges):
            return False
        if not set(self._kinds.values()) <= {Kind.PARAMETER, Kind.COMPUTED}:
            return False
        if not self._is_elementwise or len(self._edges) == self._operands:
            return True
        return not nodes.may_be_batched(self._shape) and any(edge.shape == self._shape for edge in self._edges)
