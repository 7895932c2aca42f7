"""Finds out whether an optimizer may be given a few parameters at a time."""

import copy
import inspect
import logging
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .... import _tree
from .. import access
from . import compat
from .copies import COUNT, marks_for
from .step import ELEMENTWISE, Step, is_torchs

# The size of the gradients at each step of the trial. A limit on their joint norm would apply at one of them.
_SIZES = 1.0, 1.0, 1e5, 1e-5, 1.0, 1.0, 1.0
# The steps at which some gradients are None, and at which one is not finite.
_MISSING, _OVERFLOW = 5, 6


def _parameters(optimizer: Any) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _own_ids(optimizer: Any) -> set[int]:
    groups = optimizer.param_groups
    return set(map(id, (optimizer, groups, *groups, *(group["params"] for group in groups))))


def _contents(root: Any, optimizer: Any, seen: set[int]) -> Iterator[Any]:
    """The tensors and numbers in collections and other objects, short of those whose ids are `seen`, which grows."""
    waiting = [root]
    while waiting:
        if isinstance(x := waiting.pop(), Tensor | int | float):
            yield x
        elif id(x) not in seen and not isinstance(x, type | ModuleType | logging.Logger):
            seen.add(id(x))
            if isinstance(x, torch.nn.Module):
                waiting += x.parameters()
            elif isinstance(x, torch.optim.Optimizer):
                waiting += [] if vars(x).get("optimizer") is optimizer else _parameters(x)  # but for its own wrapper
            elif isinstance(x, dict):
                waiting += [*x, *x.values()]
            else:
                waiting += x if isinstance(x, list | tuple | set | deque) else getattr(x, "__dict__", {}).values()


def _memory(x: Tensor) -> int | None:
    return x.untyped_storage().data_ptr() if access.span(x) else None


def _check_no_other_references(optimizer: Any) -> None:
    """Through these, a step would reach the 16-bit parameters themselves, or fail to recognize their copies."""
    ids, memory = set(map(id, _parameters(optimizer))), set(map(_memory, _parameters(optimizer))) - {None}
    holders = [(f".{name}", x) for name, x in compat.own_attributes(optimizer).items() if name != "state"]
    holders += [(f"a group's {name!r}", x) for group in optimizer.param_groups for name, x in group.items()]
    seen = _own_ids(optimizer)
    for name, holder in holders:
        for x in _contents(holder, optimizer, seen):
            if (id(x) in ids or _memory(x) in memory) if isinstance(x, Tensor) else x in ids:
                raise TypeError(
                    f"{type(optimizer).__name__} also holds its parameters in {name}, so it cannot be given float32 "
                    "copies of them; if it wraps another optimizer, apply low_precision to that one"
                )


def is_separable(optimizer: Any) -> bool:
    """Whether a few steps on small parameters give the same bits one parameter at a time as all at once.

    Raises:
        TypeError: If it cannot be given copies of its parameters at all.
    """
    _check_no_other_references(optimizer)
    if is_torchs(optimizer, f"{ELEMENTWISE} Adafactor Muon SparseAdam"):
        return True
    # An optimizer that fails on a part of its parameters, or on small ones, is given them all.
    twin, separable = optimizer, False
    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        try:
            together = list(_outcomes(twin := _miniature(optimizer), True, missing := True))
        except (AttributeError, TypeError):  # it may count on every parameter having a gradient
            together = list(_outcomes(twin := _miniature(optimizer), True, missing := False))
        apart = list(_outcomes(_miniature(optimizer), False, missing))
        torch.testing.assert_close(apart, together, rtol=0, atol=0, equal_nan=True)
        separable = True
    _check_no_other_references(twin)  # a step may have made some
    return separable


def _values(like: Tensor, phase: float) -> Tensor:
    return (torch.arange(like.numel(), device=like.device) * 2.4 + phase).sin().view(like.shape).to(like.dtype)


def _miniature(optimizer: Any) -> Any:
    """A copy whose parameters have at most 4 elements along each axis. None of them has 16 bits."""
    memo: dict[int, Any] = {}
    state = {key: x for key, x in optimizer.state.items() if not isinstance(key, Tensor)}
    for number, x in enumerate(_parameters(optimizer)):
        shape, dtype = [min(length, 4) for length in x.shape], torch.promote_types(x.dtype, torch.float32)
        small = torch.zeros(shape, dtype=dtype, device="cpu" if x.is_meta else x.device)
        memo[id(x)] = _values(small, number).requires_grad_(x.requires_grad)
        for name, mark in marks_for(small, x).items():  # a tensor among them may be state, which the trial would change
            if isinstance(mark, Tensor):
                mark = torch.zeros_like(small) if mark.shape == x.shape else mark.detach().clone()
            vars(memo[id(x)])[name] = mark
        own = optimizer.state.get(x, {})
        tensors = [leaf for _, leaf in _tree.leaves(own) if isinstance(leaf, Tensor) and leaf.numel() > 1]
        if own and COUNT not in own and all(leaf.shape == x.shape for leaf in tensors):  # the constructor's
            memo |= {id(leaf): torch.zeros_like(small) for leaf in tensors}
            state[x] = own
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(compat.own_attributes(optimizer) | {"state": defaultdict(dict, state)}, memo))
    for number, group in enumerate(twin.param_groups):
        # A scheduler may start from 0, and may give each group a rate of its own.
        if isinstance(rate := group.get("lr"), int | float | Tensor):
            group["lr"] = (rate + 0.01 * (rate == 0)) * (1 + number / len(twin.param_groups))
    return twin


def _outcomes(twin: Any, whole: bool, missing: bool) -> Iterator[list[Any]]:
    """After each step, all the numbers that the optimizer holds, and the weights at which it asked for the loss."""
    parameters, asked = _parameters(twin), list[list[Tensor]]()
    takes_closure = len(inspect.signature(compat.bare_step(twin)).parameters) > 1

    def closure() -> Tensor:
        asked.append([x.detach().clone() for x in parameters])
        return torch.tensor(1 / (step + len(asked)))

    with torch.random.fork_rng({x.device for x in parameters if x.is_cuda}), torch.no_grad():
        for step, size in enumerate(_SIZES):
            for number, x in enumerate(parameters):
                x.grad = _values(x, number + 0.3 * step) * size * (1 + number % 3)
                if missing and step == _MISSING and number % 2 == 0:
                    x.grad = None
                elif step == _OVERFLOW and number == 0:
                    x.grad.view(-1)[:1], x.grad.view(-1)[1:2] = torch.nan, torch.inf
            asked[:] = [[x.detach().clone() for x in parameters]]
            given = closure if takes_closure else None
            try:
                Step(twin).whole(given) if whole else Step(twin).in_pieces(given, 1)
            except Exception:
                if step == _OVERFLOW:  # it may refuse such a gradient, if it does so both ways
                    return
                raise
            groups = [list(group.values()) for group in twin.param_groups]
            states = [twin.state.get(x, {}) for x in parameters]
            states += [x for key, x in twin.state.items() if not isinstance(key, Tensor)]
            # To ignore the closure, as many do, is no different from calling it first.
            held = [asked[1:] or asked, parameters, groups, states, compat.own_attributes(twin) | {"state": None}]
            yield [x.detach().clone() if isinstance(x, Tensor) else x for x in _contents(held, twin, _own_ids(twin))]
