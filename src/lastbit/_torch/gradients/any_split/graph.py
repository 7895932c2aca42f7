"""Finds where a backward pass leaves the examples for the parameters, and refuses any way that would round there.

A gradient that has been summed over the examples may only go on through nodes that move it or add it up. Those are
the nodes of tensors that are a parameter in another form, or that were gathered or expanded from one.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .. import compat
from ..compat import Node
from . import nodes
from .borders import Border
from .nodes import UNROUNDED, Edge, Kind, name_of
from .refusals import refuse
from .shared import SharedTensors
from .terms import Shape


class Origin(NamedTuple):
    """Of a node's results: their kind, and the nearest parameter that they depend on."""

    kind: Kind
    parameter: Tensor


class Crossing(NamedTuple):
    """A node that hands on unrounded gradients.

    Attributes:
        kind: That of its results.
        edges: Those of its operands that take them.
    """

    node: Node
    name: str
    kind: Kind
    edges: list[Edge]

    @property
    def is_relay(self) -> bool:
        return self.name in nodes.RELAYS


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Each node, after all that it hands gradients to."""
    is_listed: dict[Node, bool] = {}
    listed = []
    waiting = list(roots)
    while waiting:
        node = waiting[-1]
        if node not in is_listed:
            is_listed[node] = False
            waiting += [parent for parent, _ in node.next_functions if parent is not None and parent not in is_listed]
        elif not is_listed[waiting.pop()]:
            is_listed[node] = True
            listed.append(node)
    return listed


def is_relayed(node: Node, shape: Shape) -> bool:
    """Whether a tensor passes through a relay beside a batch, and is shared by its examples."""
    if name_of(node) not in nodes.RELAYS or not nodes.may_be_batched(shape):
        return False
    return any(result[0] > 1 for result in compat.result_shapes(node) if result)


class Graph:
    """The nodes of one backward pass that lead to parameters. It starts from all its nodes, and the leaves' origins."""

    def __init__(self, ordered: Iterable[Node], origins: dict[Node, Origin]) -> None:
        self.origins = dict(origins)
        self.crossings: list[Crossing] = []
        self._users: dict[tuple[Node, int], Node] = {}  # of computed tensors
        self._shared = SharedTensors()
        for node in ordered:
            if node not in origins and (edges := self._edges(node)):
                self._visit(node, edges)
        self._shared.finish()

    def _edges(self, node: Node) -> list[Edge]:
        edges = []
        for place, (parent, output) in enumerate(node.next_functions):
            if origin := self.origins.get(parent):
                edge = Edge(place, parent, output, *origin)
                if name_of(parent) in nodes.RELAYS and is_relayed(parent, edge.shape):
                    edge = edge._replace(kind=Kind.SPREAD)
                edges.append(edge)
        return edges

    def _visit(self, node: Node, edges: list[Edge]) -> None:
        for edge in edges:
            if edge.kind is Kind.COMPUTED and self._users.setdefault((edge.node, edge.output), node) is not node:
                refuse(edge.parameter, "is summed over the uses of a tensor that is computed from it, and rounded")
        name = name_of(node)
        nearest = min(edges, key=lambda edge: edge.kind)
        kind = _kind_if_exact(node, name, edges)
        unrounded = edges
        if kind is None:
            border = Border(node, name, edges)
            unrounded = border.unrounded_edges()
            kind = border.kind()
        self._shared.visit(node, name, edges, kind)
        self.origins[node] = Origin(kind, nearest.parameter)
        if unrounded or name in nodes.RELAYS:
            self.crossings.append(Crossing(node, name, kind, unrounded))


def _kind_if_exact(node: Node, name: str, edges: list[Edge]) -> Kind | None:
    """For a node that only moves or adds up what goes to parameters."""
    kind = max(edge.kind for edge in edges)
    if kind not in UNROUNDED or nodes.count_trained(node) > len(edges):
        return None
    if name in nodes.MOVING:
        return kind
    shape = compat.result_shapes(node)[0]
    keeps_shape = all(edge.shape == shape for edge in edges)
    if name in nodes.ADDING or name == "Expand":
        return kind if keeps_shape and not nodes.may_be_batched(shape) else Kind.SPREAD
    if name in nodes.CONVERSIONS:
        return kind if keeps_shape and kind is Kind.PARAMETER else None
    return Kind.SPREAD if name in nodes.SPREADING else None
