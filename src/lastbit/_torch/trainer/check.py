"""Tests that a step's gradients are those of its examples taken one at a time.

No rule can tell whether a loss reads the padding, or a statistic that it has detached. But two splits that both pass
this test agree with each other, and the test needs no more memory than the step did.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._frameworks.torch.memory import is_dtensor
from .split import Split

# A fault may hide at first, while a layer is still zero or a model equals its reference. So the test is repeated, after
# ever longer runs of steps.
_SPACING = 4

_OF_PADDING = (
    "The model or its loss may read the padding, as the heads for question answering do: pad all examples to one "
    "length, or pad on the right and mask the padding. Or the loss"
)


class Schedule:
    """Steps 1, 4, 16 and so on of a call to `train`, and the first in which the collator has padded an example."""

    def __init__(self) -> None:
        self.has_seen_padding = False
        self._steps = 0
        self._next = 1

    def is_due(self, is_padded: bool) -> bool:
        """Call it once for each step."""
        self._steps += 1
        is_first_padding = is_padded and not self.has_seen_padding
        self.has_seen_padding |= is_padded
        if self._steps < self._next:
            return is_first_padding
        self._next *= _SPACING
        return True


class _Verdict(NamedTuple):
    """Of one process, which may hold only a part of each gradient."""

    is_finite: bool
    differing: list[str]


def _digest(gradient: Tensor) -> bytes | None:
    """None if it is not finite. The sign of a zero is left out, as padding adds zeros."""
    own = gradient.to_local() if is_dtensor(gradient) else gradient
    if not own.isfinite().all():
        return None
    return hashlib.sha256((own + 0.0).reshape(-1).view(torch.uint8).cpu().numpy().data).digest()


def _digests(model: torch.nn.Module) -> dict[str, bytes | None]:
    return {name: _digest(x.grad) for name, x in model.named_parameters() if x.grad is not None}


def compare(model: torch.nn.Module, split: Split, may_be_padding: bool, rerun: Callable[[], None]) -> None:
    """It keeps no copy of the gradients, since `rerun` makes the same ones again."""
    together = _digests(model)
    model.zero_grad()
    try:
        rerun()
    except Exception as error:
        error.add_note("This came as prepare_trainer took the step's examples one at a time, which any split includes.")
        raise
    alone = _digests(model)
    differing = [name for name in together | alone if together.get(name) != alone.get(name)]
    verdicts = split.from_each_process(_Verdict(None not in together.values(), differing))
    names = [name for verdict in verdicts for name in verdict.differing]
    if names and all(verdict.is_finite for verdict in verdicts):  # a loss scaler drops a step that overflows
        raise ValueError(
            f"the gradient of {names[-1]} has other bits when the step's examples are taken one at a time, so it "
            f"depends on the split. {_OF_PADDING if may_be_padding else 'The loss'} may use other examples than its "
            "own, as in whitening, or dividing by a micro-batch's count or maximum: work that out in the dataset. "
            'Or pass split="fixed"'
        )
