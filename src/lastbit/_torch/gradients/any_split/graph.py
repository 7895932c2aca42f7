"""Finds where a backward pass leaves the examples for the parameters, and refuses any way that would round there.

A gradient that has been summed over the examples may only go on through nodes that move it or add it up. Those are
the nodes of tensors that are a parameter in another form, or that were gathered or expanded from one.
"""

import math
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...mode.operators.attention import entry as attention
from .. import compat
from ..compat import Node
from .refusals import refuse, rounded_in, summed_in
from .terms import Shape


class Kind(Enum):
    """What a tensor of the forward pass was."""

    PARAMETER = auto()  # or a view or cast of one, or its sum with a constant
    SPREAD = auto()  # gathered or expanded from such a tensor
    COMPUTED = auto()  # from parameters and from tensors that may be constants, with no axis for examples
    EXAMPLES = auto()


UNROUNDED = Kind.PARAMETER, Kind.SPREAD


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Nodes, by their operators' names.
_MOVING = _names(
    "Alias Cat Clone ConstantPadNd Flip Neg Permute ReshapeAlias Roll Select Slice Split SplitWithSizes Squeeze Stack "
    "T ToCopy Transpose Tril Triu Unbind UnsafeSplit UnsafeView Unsqueeze View"
)
_ADDING = _names("Add MaskedFill Rsub Sub Where")
_SPREADING = _names("Embedding Expand Gather Index IndexSelect Repeat")
_BROADCASTING = _ADDING | _names(
    "Addcdiv Addcmul Atan2 CopyBackwards Div Hypot Lerp Maximum Minimum Mul Pow PreluKernel Xlogy"
)
_LOSSES = _names("BinaryCrossEntropyWithLogits HuberLoss MseLoss SmoothL1Loss")
# These return what an inner backward pass left, or what they were given.
_RELAYS = _names("BackwardHookFunction CheckpointFunction RegisterPostBackwardFunction")
# These change where a DTensor's values lie. Terms are made whole, or cut to a shard, only at the parameter.
CONVERSIONS = _names("Redistribute.apply _FromTorchTensor.apply")
ATTENTION = "Attention"
_ATTENTION_MASK = 3
# The node of any write into a view. Its first operand is the base, and the others are those of a hidden operator.
IN_VIEW = "CopySlices"
_WRITING = frozenset([IN_VIEW, "IndexPut"])


class _Layer(NamedTuple):
    """The places of a node's operands.

    Attributes:
        exact: Those whose gradients can stay unrounded.
        weights: Those whose gradients are sums over the examples.
        factors: The two that are multiplied, of which the first usually holds the examples.
        added: One that is broadcast.
    """

    exact: tuple[int, ...]
    weights: tuple[int, ...] = ()
    factors: tuple[int, ...] = ()
    added: int | None = None


_WITH_BIAS = _Layer(exact=(1, 2), weights=(1, 2))
_LAYERS = {
    "Mm": _Layer(exact=(0, 1), weights=(1,), factors=(0, 1)),
    "Addmm": _Layer(exact=(0, 1, 2), weights=(2,), factors=(1, 2), added=0),
    "Bmm": _Layer(exact=(0, 1), factors=(0, 1)),
    "Baddbmm": _Layer(exact=(0, 1, 2), factors=(1, 2), added=0),
    "Mv": _Layer(exact=(1,), weights=(1,), factors=(0, 1)),
    "GroupedMm": _Layer(exact=(1,), weights=(1,), factors=(0, 1)),
    "Convolution": _WITH_BIAS,
    "NativeBatchNorm": _WITH_BIAS,
    "NativeGroupNorm": _WITH_BIAS,
    "NativeLayerNorm": _WITH_BIAS,
    ATTENTION: _Layer(exact=(_ATTENTION_MASK,), added=_ATTENTION_MASK),
}


class Origin(NamedTuple):
    """Of a tensor: its kind, and the nearest parameter that it depends on."""

    kind: Kind
    parameter: Tensor


class Edge(NamedTuple):
    """An operand of a node."""

    place: int
    node: Node
    output: int
    kind: Kind
    parameter: Tensor

    @property
    def shape(self) -> Shape:
        return compat.result_shapes(self.node)[self.output]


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
        return self.name in _RELAYS


@cache
def _name_of_type(kind: type) -> str:
    if compat.module_of_function(kind) == attention.__name__:
        return ATTENTION
    name = kind.__name__.rstrip("0123456789").removesuffix("Backward")
    is_users = issubclass(kind, BackwardCFunction) and name not in _RELAYS
    return f"{name}.apply" if is_users else name


def _name_of(node: Node) -> str:
    kind: type = type(node)
    return _name_of_type(kind)


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Each node, after all that it hands gradients to."""
    done: dict[Node, bool] = {}
    nodes = []
    waiting = list(roots)
    while waiting:
        node = waiting[-1]
        if node not in done:
            done[node] = False
            waiting += [parent for parent, _ in node.next_functions if parent is not None and parent not in done]
        elif not done[waiting.pop()]:
            done[node] = True
            nodes.append(node)
    return nodes


def _may_be_batched(shape: Shape) -> bool:
    """Whether a larger micro-batch might have been broadcast against it."""
    return bool(shape) and shape[0] == 1


def _is_shared_by_examples(operand: Shape, result: Shape) -> bool:
    return bool(result) and result[0] > 1 and (len(operand) < len(result) or operand[0] == 1)


class Graph:
    """The nodes of one backward pass that lead to parameters, given all its nodes in order, and some of their origins."""

    def __init__(self, nodes: Iterable[Node], origins: dict[Node, Origin]) -> None:
        self.origins = dict(origins)
        self.crossings: list[Crossing] = []
        self._users: dict[tuple[Node, int], Node] = {}  # of computed tensors
        for node in nodes:
            if node not in origins:
                self._visit(node)

    def _edges(self, node: Node) -> list[Edge]:
        edges = []
        for place, (parent, output) in enumerate(node.next_functions):
            if origin := self.origins.get(parent):
                edge = Edge(place, parent, output, *origin)
                if _name_of(parent) in _RELAYS and is_relayed(parent, edge.shape):
                    edge = edge._replace(kind=Kind.SPREAD)
                edges.append(edge)
        return edges

    def _visit(self, node: Node) -> None:
        if not (edges := self._edges(node)):
            return
        name = _name_of(node)
        for edge in edges:
            if edge.kind is Kind.COMPUTED and self._users.setdefault((edge.node, edge.output), node) is not node:
                refuse(edge.parameter, "is summed over the uses of a tensor that is computed from it, and rounded")
        nearest = min(edges, key=lambda edge: edge.kind.value)
        kind = _kind_if_exact(node, name, edges)
        taking = edges
        if kind is None:
            kind, taking = _Border(node, name, edges).judge()
        self.origins[node] = Origin(kind, nearest.parameter)
        if taking or name in _RELAYS:
            self.crossings.append(Crossing(node, name, kind, taking))


def is_relayed(relay: Node, shape: Shape) -> bool:
    """Whether a tensor passes through a relay beside a batch, and is shared by its examples."""
    batches = (result[0] for result in compat.result_shapes(relay) if result)
    return _name_of(relay) in _RELAYS and _may_be_batched(shape) and max(batches, default=0) > 1


def _operands(node: Node) -> list[Node | None]:
    """None stands for a tensor that needs no gradient."""
    return [parent for parent, _ in node.next_functions]


def _kind_if_exact(node: Node, name: str, edges: list[Edge]) -> Kind | None:
    """For a node that only moves or adds up what goes to parameters."""
    if not all(edge.kind in UNROUNDED for edge in edges) or sum(map(bool, _operands(node))) > len(edges):
        return None
    if name in _SPREADING:
        return Kind.SPREAD
    if name in CONVERSIONS:
        [edge] = edges
        return Kind.PARAMETER if edge.kind is Kind.PARAMETER and [edge.shape] == compat.result_shapes(node) else None
    if name not in _MOVING and name not in _ADDING:
        return None
    if any(edge.kind is Kind.SPREAD for edge in edges):
        return Kind.SPREAD
    if name in _ADDING:
        [shape] = compat.result_shapes(node)
        if _may_be_batched(shape) or any(edge.shape != shape for edge in edges):
            return Kind.SPREAD
    return Kind.PARAMETER


class _Border:
    """A node whose own gradient autograd has rounded, which is right only if that is each example's own."""

    def __init__(self, node: Node, name: str, edges: list[Edge]) -> None:
        self._node = node
        self._name = name
        self._edges = edges
        self._layer = _LAYERS.get(name)
        self._is_elementwise = name in _BROADCASTING and len(node.next_functions) > 1
        self._kinds = {edge.place: edge.kind for edge in edges}

    def judge(self) -> tuple[Kind, list[Edge]]:
        """The kind of its result, and the operands whose gradients stay unrounded."""
        taking = []
        for edge in self._edges:
            is_written = self._name in _WRITING and edge.place > 0  # only its gradient will tell if it was broadcast
            if is_written or (edge.kind in UNROUNDED and self._keeps_exact(edge)):
                taking.append(edge)
            elif edge.kind is Kind.PARAMETER:
                refuse(edge.parameter, rounded_in(self._name))
            elif self._is_summed(edge):
                refuse(edge.parameter, summed_in(self._name))
        return Kind.COMPUTED if self._has_no_examples() else Kind.EXAMPLES, taking

    def _keeps_exact(self, edge: Edge) -> bool:
        if self._name in _RELAYS:
            return edge.kind is Kind.SPREAD
        if self._layer:
            factors = [self._kinds.get(place) for place in self._layer.factors]
            if edge.place in self._layer.factors and factors == [Kind.PARAMETER] * 2:
                return False
            return edge.place in self._layer.exact and not self._is_input(edge)
        if self._is_elementwise and len(self._edges) == len(self._node.next_functions):
            return any(kind is not Kind.PARAMETER for kind in self._kinds.values())
        return self._is_elementwise or self._name in ("Cat", "Stack")

    def _is_input(self, edge: Edge) -> bool:
        """Whether it is what a layer with a parameter for its weight is applied to."""
        assert self._layer is not None
        first, second = self._layer.factors or (0, 1)
        return edge.place == first and self._kinds.get(second) is Kind.PARAMETER

    def _is_summed(self, edge: Edge) -> bool:
        """Whether this operand's gradient may take in several examples."""
        if self._name in _RELAYS:
            return edge.kind is Kind.COMPUTED
        if self._layer and edge.place != self._layer.added:
            factors = self._layer.factors
            if edge.kind is Kind.COMPUTED:
                return not self._is_input(edge)
            weight_comes_first = bool(factors) and self._kinds.get(factors[0]) is Kind.PARAMETER
            return edge.place in self._layer.weights and not weight_comes_first
        if self._layer or self._name in _BROADCASTING or self._name in _LOSSES or self._name in ("Expand", "Repeat"):
            return self._is_broadcast(edge)
        if self._name == "Embedding":
            return True
        is_unknown = isinstance(self._node, BackwardCFunction)
        if edge.kind is Kind.COMPUTED:
            return is_unknown or self._name in _SPREADING or len(self._node.next_functions) > 1
        return is_unknown and edge.kind is Kind.SPREAD and self._is_broadcast(edge)

    def _is_broadcast(self, edge: Edge) -> bool:
        shape = compat.result_shapes(self._node)[0]
        if edge.kind is Kind.COMPUTED:
            return math.prod(edge.shape) < math.prod(shape)
        return _is_shared_by_examples(edge.shape, shape)

    def _has_no_examples(self) -> bool:
        if self._layer or self._name in _WRITING or not set(self._kinds.values()) <= {Kind.PARAMETER, Kind.COMPUTED}:
            return False
        if sum(map(bool, _operands(self._node))) > len(self._edges):
            return False
        if not self._is_elementwise or len(self._edges) == len(self._node.next_functions):
            return True
        [shape] = compat.result_shapes(self._node)
        return not _may_be_batched(shape) and any(edge.shape == shape for edge in self._edges)
