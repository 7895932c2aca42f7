"""Follows which tensors of a forward pass the examples have gone into, for `split="any"`.

Autograd's graph shows only what is trained. There, positions that all examples share look like an example's own
conditioning. So while any parameter has `split="any"`, each operator passes a `Use` on from its arguments to its
results. It is kept on their memory, which views share, and on their nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._frameworks.torch.compat import is_view
from . import compat
from .arguments import tensors_in
from .compat import Operator
from .model_call import ModelCall, outermost_call
from .reach_compat import is_in_backward_pass

_USE = "_lastbit_use"
_IS_HELD = "_lastbit_is_held"


class Use(IntEnum):
    """Whom a tensor serves. An operator's result has the greatest among its arguments'."""

    SHARED = auto()  # no example has gone into it, so it is one for all
    COPIED = auto()  # the same, but it was repeated or filled, perhaps to give each example a copy
    EXAMPLES = auto()


@dataclass
class _Switch:
    is_on: bool = False


FOLLOWING = _Switch()

_REPEATING = {"expand", "repeat", "repeat_interleave"}
_FILLING = {"zeros", "full", "new_zeros", "new_ones", "new_full"}  # as for a state that each example starts from
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class _Effect(IntEnum):
    """What an operator does to the use."""

    PASSES = auto()
    VIEWS = auto()
    REPEATS = auto()
    FILLS = auto()
    OVERWRITES = auto()
    IMPORTS = auto()  # from a list or from NumPy
    HIDES = auto()  # random numbers, or memory that a kernel may write


@cache
def _effect_of(operator: Operator) -> _Effect:
    name = operator.overloadpacket.__name__
    if name in _REPEATING:
        return _Effect.REPEATS
    if name in _FILLING:
        return _Effect.FILLS
    if name in _UNWRITTEN or name.startswith(("rand", "normal")):
        return _Effect.HIDES
    if name == "copy_":
        return _Effect.OVERWRITES
    if name == "lift_fresh":
        return _Effect.IMPORTS
    return _Effect.VIEWS if operator.is_view else _Effect.PASSES


def hold(x: Tensor) -> None:
    """Say that it is a part of the model, whatever is written to it."""
    memory = compat.memory_of(x)
    if memory is not None and not hasattr(memory, _IS_HELD):
        vars(memory).update({_IS_HELD: True, _USE: Use.SHARED})


def follow(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    if not torch.is_grad_enabled() and is_in_backward_pass():
        return
    effect = _effect_of(operator)
    operands = tensors_in([*args, *kwargs.values()])
    for x in operands:
        mark_node(x)
    use = _use_after(effect, operands)
    if effect is _Effect.VIEWS:
        return
    for x in tensors_in([result]):
        memory = compat.memory_of(x)
        if memory is not None and (effect is _Effect.REPEATS or not hasattr(memory, _IS_HELD)):
            setattr(memory, _USE, use)


def _use_after(effect: _Effect, operands: list[Tensor]) -> Use:
    if effect is _Effect.HIDES:
        return Use.EXAMPLES
    if effect is _Effect.FILLS:
        return Use.COPIED
    if effect is _Effect.IMPORTS:
        call = outermost_call()
        return Use.COPIED if call and call.takes_only_tensors else Use.EXAMPLES
    uses = list(map(_use_of, operands))
    if effect is _Effect.REPEATS:
        return max(Use.COPIED, *uses)
    if effect is _Effect.OVERWRITES and uses == [Use.COPIED, Use.SHARED] and operands[0].shape == operands[1].shape:
        return Use.SHARED  # a table that began as zeros
    return max(uses, default=Use.SHARED)


def _use_of(x: Tensor) -> Use:
    memory = compat.memory_of(x)
    if memory is None:
        return Use.EXAMPLES
    if isinstance(x, torch.nn.Parameter):
        hold(x)
    known: Use | None = getattr(memory, _USE, None)
    if known is Use.EXAMPLES or x.requires_grad or hasattr(memory, _IS_HELD):
        return known or Use.EXAMPLES
    call = outermost_call()
    if call is None:
        return known or Use.EXAMPLES
    use = _use_within(call, x, known)
    setattr(memory, _USE, use)
    return use


def _use_within(call: ModelCall, x: Tensor, known: Use | None) -> Use:
    """A model's arguments are the examples. So is whatever it may have found in an argument that is no tensor."""
    if call.takes(x):
        return known if known and call.is_one_step else Use.EXAMPLES
    if known:
        return known
    if call.holds(x):
        hold(x)
        return Use.SHARED
    return Use.SHARED if call.takes_only_tensors else Use.EXAMPLES


def mark_node(x: Tensor) -> None:
    """A tensor gets its node only after the dispatcher has returned it. So call this whenever it is used."""
    if not x.requires_grad or (type(x) is not Tensor and is_view(x)):  # autograd may hold the lock of such a view
        return
    node: Any = x.grad_fn
    if node is None:
        return
    marked = marked_use(node)
    if marked is None or isinstance(node, BackwardCFunction):  # whose results may differ in their use
        use = getattr(compat.memory_of(x), _USE, Use.EXAMPLES)
        node.metadata[_USE] = max(use, marked or use)


def marked_use(node: Any) -> Use | None:
    """None if no operator has been seen to use the node's results."""
    use: Use | None = node.metadata.get(_USE)
    return use
