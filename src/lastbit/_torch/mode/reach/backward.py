"""The backward pass of what the mode recorded is in the mode, whenever and wherever it runs.

A pass that meets a marked node runs in the mode, with its hooks. Its other nodes step outside, one at a time.
What was recorded with `enabled=False` does so even in a pass that starts inside the mode.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from .... import _numpy
from ...._engines.cpu.interrupts import followed_by
from ...._frameworks.torch.compat import AccumulateGrad
from .. import compat, reach_compat, recorder, scope, sharded
from ..blocks import STOCK, Block, Visit
from ..builds import constructors
from ..settings import Patch

T = TypeVar("T")


@dataclass(eq=False)
class _Pass(Visit):
    """A visit for one backward pass.

    Attributes:
        nodes: The block that recorded each node of its graph, or None.
    """

    nodes: dict[Node, Block | None] = field(default_factory=dict)

    def in_force(self) -> Block | None:
        node = reach_compat.current_node()
        if node in self.nodes:
            return self.nodes[node]
        return (node and recorder.block_of(node)) or self.block


def _is_hosting() -> bool:
    """Whether this thread is in a block that cannot end before its next call returns."""
    mode = compat.current_mode()
    return mode is not None and any(visit.host and visit.in_force() for visit in mode.visits.copy())


def _graph(roots: Iterable[Tensor | GradientEdge]) -> dict[Node, list[Node]]:
    """Each node, and those that it hands gradients to."""
    graph: dict[Node, list[Node]] = {}
    waiting = [root.node if isinstance(root, GradientEdge) else getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in graph:
            graph[node] = [parent for parent, _ in node.next_functions if parent is not None]
            waiting += graph[node]
    return graph


def _is_inside(block: Block | None) -> bool:
    return block is not None and block.enabled


def _recorded(graph: dict[Node, list[Node]]) -> dict[Node, Block | None]:
    """The block that recorded each node. A leaf, and so its hooks, is in the mode if any node that uses it is.

    Each thread numbers its own nodes, so two gaps may claim one. The mode's then wins.
    """
    nodes = {node: recorder.block_of(node) for node in graph}
    unmarked = [node for node, block in nodes.items() if block is None and not isinstance(node, AccumulateGrad)]
    if unmarked:
        unmarked.sort(key=reach_compat.node_number)
        numbers = list(map(reach_compat.node_number, unmarked))
        for block in dict.fromkeys([STOCK, *scope.own_blocks(), *filter(None, nodes.values())]):
            for gap in [gap for gap in block.gaps.copy() if gap.stop > numbers[0]]:
                found = unmarked[bisect_left(numbers, gap.start) : bisect_left(numbers, gap.stop)]
                nodes.update(dict.fromkeys(found, block))
    for node, parents in graph.items():
        for leaf in parents:
            if isinstance(leaf, AccumulateGrad) and not _is_inside(nodes[leaf]):
                nodes[leaf] = nodes[node] or nodes[leaf]
    return nodes


def blocks_of(roots: Iterable[Tensor | GradientEdge]) -> dict[Node, Block | None]:
    """The block that recorded each node of a backward pass in the mode, or None."""
    _mark_last_nodes()
    return {node: block if _is_inside(block) else None for node, block in _recorded(_graph(roots)).items()}


def _mark_last_nodes() -> None:
    scope.mark_last_results()
    if mode := scope.thread_mode():
        mode.catch_up()


def _step_outside(*_: object) -> None:
    """Even an idle mode changes some of torch's derivative formulas. Autograd puts it back after each node."""
    if (mode := scope.thread_mode()) and mode.visits.innermost() is None:
        mode.recorder.mark()
        mode.hide()


def _set_numpy(stock: bool, *_: object) -> None:
    _numpy.step_out(stock)


def _run_pass(nodes: dict[Node, Block | None], work: Callable[[], T]) -> T:
    blocks = [block for block in nodes.values() if block and block.enabled]
    if not blocks and any(nodes.values()):  # those that stepped out do so again, and the others follow the caller
        blocks = list(filter(None, [compat.current_block()]))
    if not blocks:
        return _outside(work)
    own = Block(all(block.strict for block in blocks), blocks[0].uncovered)
    hooks: list[RemovableHandle] = []

    def with_hooks() -> T:
        mode = scope.thread_mode()
        assert mode is not None
        for node, block in nodes.items():
            if not _is_inside(block) and not isinstance(node, AccumulateGrad):  # which other passes may be running
                hooks.append(node.register_prehook(_step_outside))
                hooks.append(node.register_hook(lambda *_: mode.recorder.catch_up(None)))
                if block:  # it stepped out, and its node may be a Function that computes with NumPy
                    hooks.append(node.register_prehook(partial(_set_numpy, True)))
                    hooks.append(node.register_hook(partial(_set_numpy, False)))
        return work()

    def remove_hooks() -> None:
        for hook in hooks:
            hook.remove()
        _set_numpy(False)

    return scope.run_in([_Pass(own, host=True, last=True, nodes=nodes)], partial(followed_by, with_hooks, remove_hooks))


def _outside(work: Callable[[], T]) -> T:
    """Do some work with no mode, unless this thread is in a block for more than a backward pass."""
    mode = scope.thread_mode()
    if mode is None or any(visit.in_force() and not isinstance(visit, _Pass) for visit in mode.visits.copy()):
        return work()
    before, routing = compat.modes(), compat.is_routing()

    def hidden() -> T:
        mode.recorder.mark()
        mode.hide()
        return work()

    def restore() -> None:
        compat.set_modes(before)
        compat.set_routing(routing)
        mode.recorder.catch_up(None)

    return followed_by(hidden, restore)


def _in_mode(block: Block, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function with the settings of a block that may have ended."""
    visits = [] if block.enabled and _is_hosting() else [Visit(block.again(), host=True, last=True)]
    return scope.run_in(visits, partial(function, *args, **kwargs))


class _Engine(reach_compat.Engine):
    """Every backward pass starts here. All of torch's engine objects stand for the same engine."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        work = partial(super().run_backward, *args, **kwargs)
        if not (recorder.MARKING or scope.VISITS):
            return work()
        roots = args[0] if args else kwargs.get("tensors", ())
        if sharded.has_conversions:
            work = partial(sharded.gradient_order.run_backward, roots, recorder.block_of, work)
        return _run_backward(roots, work)


reach_compat.never_compile(_Engine.run_backward)


@torch.compiler.disable
def _run_backward(roots: Iterable[Tensor | GradientEdge], work: Callable[[], T]) -> T:
    if _is_hosting() and not STOCK.gaps:
        return constructors.watching(work)
    _mark_last_nodes()
    nodes = _recorded(_graph(roots)) if recorder.MARKING or STOCK.gaps else {}
    if _is_hosting() and all(block is None or block.enabled for block in nodes.values()):
        return constructors.watching(work)
    return _run_pass(nodes, work)


def _making_function(make: Callable[..., None]) -> Callable[..., None]:
    def make_in_mode(context: Node) -> None:
        if block := compat.current_block():
            recorder.mark_function(context, block)
            sharded.note_function(context)
        make(context)

    return make_in_mode


def _taking_vjp(vjp: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """`torch.func` records its graph on wrappers, which the dispatcher never sees."""

    @wraps(vjp)
    def vjp_in_mode(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        block = scope.governing_block()
        outputs, backward, *others = vjp(*args, **kwargs)
        return outputs, partial(_in_mode, block, backward) if block else backward, *others

    return vjp_in_mode


def _recomputation(_: object) -> property:
    """A checkpoint is recomputed where it began, though the node that asks for it may be on the other side."""
    name = reach_compat.RECOMPUTATION[1]

    def write(frame: object, function: Callable[..., None]) -> None:
        vars(frame).update({name: function, "_lastbit_block": scope.governing_block()})

    def read(frame: object) -> Callable[..., None]:
        function, block = vars(frame)[name], vars(frame).get("_lastbit_block")
        return partial(_in_mode, block, function) if block else lambda *args: _outside(partial(function, *args))

    return property(read, write)


WHILE_ON = [Patch(BackwardCFunction, "__init__", _making_function), Patch(*reach_compat.VJP, _taking_vjp)]
FOR_GOOD = [Patch(*reach_compat.ENGINE, lambda _: _Engine()), Patch(*reach_compat.RECOMPUTATION, _recomputation)]
