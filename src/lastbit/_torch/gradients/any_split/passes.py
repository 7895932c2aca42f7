"""Runs a backward pass with hooks on the nodes that lead to parameters, which keep their reductions unrounded."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ...._engines.cpu.interrupts import followed_by
from ...._frameworks.torch.compat import AccumulateGrad
from ...._frameworks.torch.memory import is_dtensor
from ...mode import compat as mode_compat
from ...mode import dependence, reach_compat, sharing
from ...mode.arguments import tensors_in
from ...mode.blocks import Block
from ...mode.reach.backward import blocks_of
from .. import compat
from ..compat import Node
from . import moves, reductions  # noqa: F401  (they fill the rules)
from .graph import Crossing, Graph, Origin, in_order, is_relayed
from .nodes import ATTENTION, CONVERSIONS, IN_VIEW, UNROUNDED, Edge, Kind
from .refusals import OR_FIXED, describe, refuse, refuse_write, rounded_in, summed_in
from .terms import Term
from .unrounded import GivingInView, GoingFirst, Unrounded, rounded

T = TypeVar("T")
Gradients = Sequence[Tensor | None]
Roots = Sequence[Tensor | GradientEdge]


class Receiver(Protocol):
    """It takes the unrounded gradients of a leaf, which is a parameter or stands in for one."""

    parameter: Tensor


# By the id of a leaf, whose hooks keep its receiver alive. torch cannot swap a tensor that has a weak reference.
RECEIVERS: WeakValueDictionary[int, Receiver] = WeakValueDictionary()
# The pass that each node of an `autograd.Function` is in. Such a node may run a pass of its own, as a checkpoint does.
_OUTER: dict[Node, "_Pass"] = {}


def add_receiver(leaf: Tensor, receiver: Receiver) -> None:
    _start()
    RECEIVERS[id(leaf)] = receiver
    sharing.hold(leaf)
    sharing.FOLLOWING.is_on = True


def remove_receiver(leaf: Tensor | None) -> None:
    RECEIVERS.pop(id(leaf), None)
    sharing.FOLLOWING.is_on = bool(RECEIVERS)


@cache
def _start() -> None:
    """It lasts as long as the process."""
    compat.around_backward(_run_backward)


def _parameter_of(leaf: Tensor) -> Tensor | None:
    receiver = RECEIVERS.get(id(leaf))
    return receiver.parameter if receiver else None


def _node_of(root: Tensor | GradientEdge) -> Node | None:
    if isinstance(root, GradientEdge):
        return root.node
    return torch.autograd.graph.get_gradient_edge(root).node if root.requires_grad else None


@torch.compiler.disable
def _run_backward(roots: Roots, with_graph: bool, work: Callable[[], T]) -> T:
    if not RECEIVERS:
        sharing.FOLLOWING.is_on = False
        return work()
    for root in tensors_in(roots):
        sharing.mark_node(root)
    nodes = in_order(filter(None, map(_node_of, roots)))
    leaves = {node: _parameter_of(node.variable) for node in nodes if isinstance(node, AccumulateGrad)}
    origins = {node: Origin(Kind.PARAMETER, parameter) for node, parameter in leaves.items() if parameter is not None}
    running: Node = reach_compat.current_node()
    if outer := _OUTER.get(running):
        inputs = [node for node in leaves if node not in origins]
        origins |= outer.origins_of_inputs(running, inputs, next(iter(origins.values()), None))
    if origins and with_graph:
        raise RuntimeError(
            'backward(create_graph=True) would give the gradients a graph, and with split="any" they have none; '
            f"use torch.autograd.grad, {OR_FIXED}"
        )
    own = _Pass(roots, nodes, origins)
    return followed_by(partial(own.run, work), own.end)


def _check_in_mode(graph: Graph, blocks: dict[Node, Block | None]) -> None:
    for node, origin in graph.origins.items():
        if not (blocks.get(node) or isinstance(node, AccumulateGrad) or _is_of_numbers(node)):
            raise RuntimeError(
                f'split="any" needs the reproducible mode, but {describe(origin.parameter)} was used outside it, by '
                f"way of {node.name()}; run the forward pass and the loss inside lastbit.torch.reproducible(), "
                f"{OR_FIXED}"
            )


def _check_layers(blocks: dict[Node, Block | None]) -> None:
    """Each example's own gradients must not depend on its micro-batch."""
    numbers = [reach_compat.node_number(node) for node in blocks if not isinstance(node, AccumulateGrad)]
    made = range(min(numbers, default=0), max(numbers, default=-1) + 1)
    if cause := dependence.cause_among(filter(None, set(blocks.values())), made):
        raise RuntimeError(f'split="any" cannot take {cause}, {OR_FIXED}')


def _is_of_numbers(node: Node) -> bool:
    """Such as the scaling of a loss, which is the same for any micro-batch."""
    operands = [compat.result_shapes(parent)[output] for parent, output in node.next_functions if parent]
    return not any([*compat.result_shapes(node), *operands])


class _Pass:
    """One backward pass and its hooks. Making it raises for whatever can be refused before any gradient changes."""

    def __init__(self, roots: Roots, nodes: list[Node], origins: dict[Node, Origin]) -> None:
        self._roots = roots
        self._nodes = nodes
        self._graph = self._checked(origins)
        self._functions = [node for node in nodes if isinstance(node, BackwardCFunction)]
        self._handles: list[RemovableHandle] = []
        self._promised: dict[tuple[Node, int], Tensor] = {}  # where an unrounded gradient was sent, and for whom
        self._converting: dict[Node, Sequence[Term]] = {}  # the terms that go round a node

    def _checked(self, origins: dict[Node, Origin]) -> Graph:
        if not origins:
            return Graph([], origins)
        blocks = blocks_of(self._roots)
        _check_layers(blocks)
        graph = Graph(self._nodes, origins)
        _check_in_mode(graph, blocks)
        return graph

    def origins_of_inputs(self, node: Node, inputs: list[Node], inner: Origin | None) -> dict[Node, Origin]:
        """For the leaves that stand for a node's inputs in a pass of its own, which may have a parameter too."""
        origin = self._graph.origins.get(node)
        if origin is None and inner:  # so this pass has not known that the node leads to one
            origin = Origin(Kind.EXAMPLES, inner.parameter)
            self._checked({node: origin})
        if origin is None:
            return {}
        kinds = (Kind.SPREAD if is_relayed(node, leaf.variable.shape) else Kind.EXAMPLES for leaf in inputs)
        return {leaf: Origin(kind, origin.parameter) for leaf, kind in zip(inputs, kinds, strict=True)}

    def run(self, work: Callable[[], T]) -> T:
        _OUTER.update(dict.fromkeys(self._functions, self))
        for crossing in self._graph.crossings:
            node = crossing.node
            self._handles.append(node.register_prehook(partial(self._before, crossing)))
            self._handles.append(node.register_hook(partial(self._after, crossing)))
            if crossing.name == ATTENTION:
                node.take_mask_terms = Unrounded.given
        for node, origin in self._graph.origins.items():
            if isinstance(node, AccumulateGrad) and origin.kind is Kind.SPREAD:
                self._handles.append(node.register_prehook(partial(self._relay, node)))
        return work()

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for node in self._functions:
            _OUTER.pop(node, None)
            vars(node).pop("take_mask_terms", None)

    def _check_arrival(self, node: Node, gradients: Gradients) -> None:
        for output, gradient in enumerate(gradients):
            parameter = self._promised.pop((node, output), None)
            if parameter is not None and not isinstance(gradient, Unrounded):
                refuse(parameter, "is rounded by a hook, or as its uses are joined, before it has been summed")
            if isinstance(gradient, Unrounded) and gradient.is_changed:
                refuse_write(self._graph.origins[node].parameter)

    def _relay(self, node: Node, gradients: Gradients) -> tuple[None] | None:
        """A checkpoint returns the `.grad` of its inputs' stand-ins."""
        self._check_arrival(node, gradients)
        if not isinstance(gradients[0], Unrounded):
            return None
        node.variable.grad = gradients[0]
        return (None,)

    def _before(self, crossing: Crossing, gradients: Gradients) -> Gradients | None:
        self._check_arrival(crossing.node, gradients)
        if crossing.is_relay or crossing.name == ATTENTION:
            return None
        if crossing.name == IN_VIEW:
            mode_compat.push_mode(GivingInView())  # autograd takes a mode away after the node
            return None
        parameter = crossing.edges[0].parameter
        plain = [x for x in gradients if x is not None and not isinstance(x, Unrounded)]
        if plain and crossing.kind is Kind.PARAMETER:
            refuse(parameter, "comes from a hook or from the call to backward, and not from a layer")
        if crossing.name in CONVERSIONS and isinstance(gradients[0], Unrounded):
            self._converting[crossing.node] = gradients[0].terms
            return (gradients[0].rounded(),)
        if is_dtensor(parameter) or any(map(is_dtensor, plain)):
            mode_compat.push_mode(GoingFirst())
        return tuple(x if x is None or isinstance(x, Unrounded) else Unrounded.given(x) for x in gradients)

    def _after(self, crossing: Crossing, results: Gradients, _: Gradients) -> Gradients:
        edges = {edge.place: edge for edge in crossing.edges}
        if (terms := self._converting.pop(crossing.node, None)) is not None and results[0] is not None:
            results = (Unrounded.given(results[0]).at_stage("exact", terms),)
        handed_on = []
        for place, x in enumerate(results):
            if x is not None and place in edges:
                x = self._hand_on(crossing, edges[place], x)
            elif crossing.is_relay and isinstance(x, Unrounded) and (origin := self._origin(crossing.node, place)):
                refuse(origin.parameter, summed_in(crossing.name))
            handed_on.append(x if x is None or place in edges else rounded(x))
        return tuple(handed_on)

    def _origin(self, node: Node, place: int) -> Origin | None:
        return self._graph.origins.get(node.next_functions[place][0])

    def _hand_on(self, crossing: Crossing, edge: Edge, x: Tensor) -> Tensor:
        if not isinstance(x, Unrounded):
            if crossing.is_relay or edge.kind not in UNROUNDED:
                return x
            refuse(edge.parameter, rounded_in(crossing.name))
        if edge.kind is Kind.PARAMETER:
            if any(term.has_weights for term in x.terms):
                refuse(edge.parameter, rounded_in(f"{crossing.name} with a frozen parameter"))
            return x.at_stage("exact")
        if edge.kind is not Kind.SPREAD:
            if any(term.adds if edge.kind is Kind.COMPUTED else term.adds_examples for term in x.terms):
                refuse(edge.parameter, summed_in(crossing.name))
            return x.rounded()
        if all(term.values is not None and not term.adds for term in x.terms):
            return x.rounded()  # which is each example's own
        self._promised[edge.node, edge.output] = edge.parameter
        return x.at_stage("by example", [term.by_example(x.dtype) for term in x.terms])
