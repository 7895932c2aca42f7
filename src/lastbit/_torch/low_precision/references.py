"""Refuses an optimizer that holds its parameters anywhere but in its groups, where they are swapped for copies."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._frameworks.torch import access
from . import compat


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def check_not_held(optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
    """Raise if it holds one of these, a view of one, or one's id or address.

    Through a parameter, a step would reach the 16-bit values. Through a copy, the next step would reach stale ones.
    """
    ids = set(map(id, tensors))
    memory = set(map(_memory, tensors)) - {None}
    groups = optimizer.param_groups
    holders = [(f".{name}", x) for name, x in compat.own_attributes(optimizer).items() if name != "state"]
    holders += [(f"a group's {name!r}", x) for group in groups for name, x in group.items()]
    holders += [(".state", pair) for pair in optimizer.state.items() if not isinstance(pair[0], Tensor)]
    seen = set(map(id, (optimizer, groups, *groups, *(group["params"] for group in groups))))
    for name, holder in holders:
        for x in _contents(holder, optimizer, seen):
            if (id(x) in ids or _memory(x) in memory) if isinstance(x, Tensor) else (x in ids or x in memory):
                raise TypeError(
                    f"{type(optimizer).__name__} also holds its parameters in {name}, so it cannot be given float32 "
                    "copies of them; if it wraps another optimizer, apply low_precision to that one"
                )


def _contents(root: object, optimizer: Optimizer, seen: set[int]) -> Iterator[Tensor | int]:
    """The tensors and integers in collections and other objects, short of those whose ids are `seen`, which grows."""
    waiting = [root]
    while waiting:
        if isinstance(x := waiting.pop(), Tensor | int):
            yield x
        elif id(x) not in seen and not isinstance(x, float | type | ModuleType | logging.Logger):
            seen.add(id(x))
            if isinstance(x, torch.nn.Module):
                waiting += x.parameters()
            elif isinstance(x, Optimizer):
                is_its_wrapper = vars(x).get("optimizer") is optimizer
                waiting += [] if is_its_wrapper else parameters_of(x)
            elif isinstance(x, dict):
                waiting += [*x, *x.values()]
            else:
                waiting += x if isinstance(x, list | tuple | set | deque) else getattr(x, "__dict__", {}).values()


def _memory(x: Tensor) -> int | None:
    return x.untyped_storage().data_ptr() if access.span(x) else None
