"""Runs a backward pass with hooks on the nodes that lead to parameters, which keep their reductions unrounded."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ...._engines.cpu.interrupts import followed_by
from ...._frameworks.torch.compat import AccumulateGrad
from ...._frameworks.torch.memory import is_dtensor
from ...mode import compat as mode_compat
from ...mode import dependence, reach_compat
from ...mode.blocks import Block
from ...mode.reach.backward import blocks_of
from .. import compat
from ..compat import Node
from . import moves, reductions  # noqa: F401  (they fill the rules)
from .graph import Crossing, Edge, Graph, Kind, Origin
from .refusals import OR_FIXED, describe, refuse, rounded_in, summed_in
from .unrounded import GoingFirst, Unrounded, rounded

T = TypeVar("T")
Gradients = Sequence[Tensor | None]

# The leaves that take unrounded gradients, by their ids.
COVERED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
_BEYOND = "lastbit parameter"  # a key of a node's metadata


@cache
def start() -> None:
    """It lasts as long as the process."""
    compat.around_backward(_run_backward)


def _is_covered(x: Tensor) -> bool:
    return COVERED.get(id(x)) is x


def _node_of(root: Tensor | GradientEdge) -> Node | None:
    if isinstance(root, GradientEdge):
        return root.node
    return torch.autograd.graph.get_gradient_edge(root).node if root.requires_grad else None


@torch.compiler.disable
def _run_backward(roots: Iterable[Tensor | GradientEdge], with_graph: bool, work: Callable[[], T]) -> T:
    if not COVERED:
        return work()
    running: Node = reach_compat.current_node()
    beyond = running and running.metadata.get(_BEYOND)
    graph = Graph(filter(None, map(_node_of, roots)), _is_covered, None if beyond is None else (running, beyond))
    if not graph.origins:
        return work()
    if with_graph:
        raise RuntimeError(
            'backward(create_graph=True) would give the gradients a graph, and with split="any" they have none; '
            f"use torch.autograd.grad, {OR_FIXED}"
        )
    _check_forward_pass(graph, blocks_of(roots))
    hooks = _Hooks(graph)
    return followed_by(partial(hooks.run, work), hooks.remove)


def _check_forward_pass(graph: Graph, blocks: dict[Node, Block | None]) -> None:
    """Each example's own gradients must not depend on its micro-batch."""
    for node, origin in graph.origins.items():
        if not (blocks.get(node) or isinstance(node, AccumulateGrad) or _is_of_numbers(node)):
            raise RuntimeError(
                f'split="any" needs the reproducible mode, but {describe(origin.parameter)} was used outside it, by '
                f"way of {node.name()}; run the forward pass and the loss inside lastbit.torch.reproducible(), "
                f"{OR_FIXED}"
            )
    numbers = [reach_compat.node_number(node) for node in blocks if not isinstance(node, AccumulateGrad)]
    made = range(min(numbers, default=0), max(numbers, default=-1) + 1)
    if cause := dependence.cause_among(filter(None, set(blocks.values())), made):
        raise RuntimeError(f'split="any" cannot take {cause}, {OR_FIXED}')


def _is_of_numbers(node: Node) -> bool:
    """Such as the scaling of a loss, which is the same for any micro-batch."""
    operands = [compat.result_shapes(parent)[output] for parent, output in node.next_functions if parent]
    return not any([*compat.result_shapes(node), *operands])


class _Hooks:
    """Those of one pass."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._handles: list[RemovableHandle] = []
        self._promised: dict[tuple[Node, int], Tensor] = {}  # where an unrounded gradient was sent, and for whom
        self._attention: list[Node] = []

    def run(self, work: Callable[[], T]) -> T:
        for crossing in self._graph.crossings:
            node = crossing.node
            self._handles.append(node.register_prehook(partial(self._before, crossing)))
            self._handles.append(node.register_hook(partial(self._after, crossing)))
            if crossing.name == "Attention":
                node.take_mask_terms = Unrounded.given
                self._attention.append(node)
        for node, origin in self._graph.origins.items():
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.metadata[_BEYOND] = origin.parameter
            elif isinstance(node, AccumulateGrad) and origin.kind is Kind.SPREAD:
                self._handles.append(node.register_prehook(partial(self._relay, node)))
        return work()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        while self._attention:
            del self._attention.pop().take_mask_terms

    def _check_arrival(self, node: Node, gradients: Gradients) -> None:
        for output, gradient in enumerate(gradients):
            parameter = self._promised.pop((node, output), None)
            if parameter is not None and not isinstance(gradient, Unrounded):
                refuse(parameter, "is rounded by a hook, or as its uses are joined, before it has been summed")

    def _relay(self, node: Node, gradients: Gradients) -> tuple[None] | None:
        """A checkpoint returns the `.grad` of its inputs' stand-ins."""
        self._check_arrival(node, gradients)
        if not isinstance(gradients[0], Unrounded):
            return None
        node.variable.grad = gradients[0]
        return (None,)

    def _before(self, crossing: Crossing, gradients: Gradients) -> Gradients | None:
        self._check_arrival(crossing.node, gradients)
        if crossing.is_relay or crossing.name == "Attention":
            return None
        parameter = crossing.edges[0].parameter
        plain = [x for x in gradients if x is not None and not isinstance(x, Unrounded)]
        if plain and crossing.kind is Kind.PARAMETER:
            refuse(parameter, "comes from a hook or from the call to backward, and not from a layer")
        if is_dtensor(parameter) or any(map(is_dtensor, plain)):
            mode_compat.push_mode(GoingFirst())  # autograd takes it away after this node
        return tuple(x if x is None or isinstance(x, Unrounded) else Unrounded.given(x) for x in gradients)

    def _after(self, crossing: Crossing, results: Gradients, _: Gradients) -> Gradients:
        edges = {edge.place: edge for edge in crossing.edges}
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
            if crossing.is_relay:
                return x
            refuse(edge.parameter, rounded_in(crossing.name))
        if edge.kind is Kind.PARAMETER:
            if any(term.has_weights for term in x.terms):
                refuse(edge.parameter, rounded_in(f"{crossing.name} with a frozen parameter"))
            return x.at_stage("exact")
        if all(term.values is not None and not term.adds for term in x.terms):
            return x.rounded()  # which is each example's own
        self._promised[edge.node, edge.output] = edge.parameter
        return x.at_stage("by example", [term.cast(x.dtype) for term in x.terms])
