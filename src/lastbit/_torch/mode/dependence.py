"""Notes the layers that make an example's result depend on its micro-batch, for `split="any"` to refuse.

One that no gradient passes through leaves no trace in autograd's graph. So a note holds the number of the next node.
"""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from . import compat
from .blocks import Block, Note
from .reach_compat import next_node_number

T = TypeVar("T")

DROPOUT = (
    "active dropout, whose draws depend on an example's place in its micro-batch; "
    "set each dropout's probability to 0, or put those layers in eval mode"
)
BATCH_NORM = (
    "batch norm in training, whose statistics depend on the micro-batch; "
    "put those layers in eval mode, or use group norm"
)
DRAWS = (
    "random numbers from the global generator within a forward pass, as in stochastic depth, since they depend on an "
    "example's place in its micro-batch; switch that off, or give each example its own generator"
)


class _Thread(threading.local):
    is_excused = False


_THREAD = _Thread()


def note(cause: str) -> None:
    if torch.is_grad_enabled() and not _THREAD.is_excused and (block := compat.current_block()):
        block.notes.append(Note(next_node_number(), cause))


def excused(work: Callable[[], T]) -> T:
    """For work that uses such a layer on each example alone."""
    try:
        _THREAD.is_excused = True
        return work()
    finally:
        _THREAD.is_excused = False


def cause_among(blocks: Iterable[Block], nodes: range) -> str | None:
    """Of a layer that ran in one of the blocks, while autograd was making the nodes with these numbers."""
    notes = (each for block in blocks for each in block.notes.copy())
    after_the_first = nodes[1:]  # what was drawn before that may be the whole step's data, or the model's weights
    causes = (cause for node, cause in notes if node in (after_the_first if cause == DRAWS else nodes))
    return next(causes, None)
