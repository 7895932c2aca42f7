"""Marks the nodes that autograd records in the mode, so that their backward pass can be in it too."""

from threading import get_ident
from typing import Any
from weakref import ref

from torch import Tensor
from torch.autograd.graph import Node

from .arguments import tensors_in
from .blocks import Block
from .reach_compat import next_node_number, node_number

_MARK = "_lastbit_block"
# The blocks that have marked nodes, which keep them alive. A WeakSet's callback is Python, and could swallow a Ctrl-C.
MARKING: set[ref[Block]] = set()


def _metadata(node: Any) -> dict[str, Block]:
    """torch declares it as a method of `Node`, but it is an attribute."""
    return node.metadata


def block_of(node: Node) -> Block | None:
    block: Block | None = getattr(node, _MARK, None) or _metadata(node).get(_MARK)
    return block


def mark_function(context: Node, block: Block) -> None:
    """Mark the node of an `autograd.Function` that is being made, and so has no metadata yet."""
    MARKING.add(ref(block, MARKING.discard))
    setattr(context, _MARK, block)


class Recorder:
    """A result gets its node after the dispatcher has returned it. So it waits here until the next operator.

    Autograd's threads share a dispatcher, and so each has its own place.
    """

    def __init__(self) -> None:
        self.waiting: dict[int, tuple[Any, Block]] = {}
        self._expected: dict[int, int] = {}  # the number of the next node, if none is missed

    def catch_up(self, block: Block | None) -> None:
        """Call this as the thread changes sides. The nodes that it has made since the last mark are this block's."""
        self.mark()
        number = next_node_number()
        expected = self._expected.get(get_ident(), number)
        if block and number > expected:
            block.gaps.append(range(expected, number))
        self._expected[get_ident()] = number

    def mark(self) -> None:
        """Mark this thread's last result, and let go of it."""
        thread = get_ident()
        if thread not in self.waiting:
            return
        result, block = self.waiting[thread]
        if node := _mark(result, block):
            number = node_number(node)
            expected = self._expected.get(thread, number)
            if number > expected:
                block.gaps.append(range(expected, number))
            if number >= expected:
                self._expected[thread] = number + 1
        del self.waiting[thread]

    def mark_all(self) -> None:
        """Mark each thread's last result. Another's may have no node yet, so it goes on waiting."""
        for result, block in self.waiting.copy().values():
            _mark(result, block)


def _mark(result: Any, block: Block) -> Node | None:
    """Returns the last node that it marked."""
    last = None
    for x in (result,) if isinstance(result, Tensor) else tensors_in([result]):
        if node := x.grad_fn:
            _metadata(node)[_MARK] = block
            last = node
    if last and ref(block) not in MARKING:
        MARKING.add(ref(block, MARKING.discard))
    return last
