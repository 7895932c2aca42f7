"""Operators on DTensors, with the bits of the same operators on the whole tensors.

torch's own rules would round each rank's part of a sum. Here a cut stays only along an axis whose pieces an operator
works on apart (`axes.py`). The values are moved until all other axes are whole, and each rank then runs the mode's
ordinary operator. So an operator that no rule names is right too: it runs on whole tensors.
"""

import torch
from torch.autograd.graph import Node

from ..settings import Change

TYPES: frozenset[type] = frozenset()
"""Those of the tensors that `entry.py` takes. A torch that was built without torch.distributed has none."""
WHILE_ON: list[Change] = []

if torch.distributed.is_available():
    from . import compat, draws, entry, gradient_order, regions, transformers_compat  # noqa: F401

    TYPES = frozenset([torch.Tensor, torch.nn.Parameter, compat.DTensor, compat.Arriving])
    WHILE_ON = [*draws.WHILE_ON, *transformers_compat.WHILE_ON]


has_conversions = False
"""Whether autograd has recorded a `to_local` or the like in the mode. Until then, no graph need be searched for one."""


def note_function(context: Node) -> None:
    global has_conversions
    has_conversions = has_conversions or (bool(TYPES) and compat.is_conversion(context))
