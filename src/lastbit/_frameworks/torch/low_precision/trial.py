"""Finds out whether an optimizer may be given a few parameters at a time."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .... import _tree
from . import compat
from .copies import COUNT
from .step import ELEMENTWISE, Step, is_torchs

# The size of the gradients at each step of the trial. A limit on their joint norm would apply at one of them.
_SIZES = 1.0, 1.0, 1e5, 1e-5, 1.0


def _parameters(optimizer: Any) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _check_no_other_references(optimizer: Any) -> None:
    """Through these, a step would reach the 16-bit parameters themselves, or fail to recognize their copies."""
    ids = set(map(id, _parameters(optimizer)))
    seen = {id(optimizer), id(optimizer.param_groups), *(id(group["params"]) for group in optimizer.param_groups)}

    def reaches(x: Any) -> bool:
        if isinstance(x, Tensor | int):
            return (x if isinstance(x, int) else id(x)) in ids
        if id(x) in seen:
            return False
        seen.add(id(x))
        if isinstance(x, torch.nn.Module | torch.optim.Optimizer):
            return any(map(reaches, x.parameters() if isinstance(x, torch.nn.Module) else _parameters(x)))
        parts = [*x, *x.values()] if isinstance(x, dict) else x if isinstance(x, list | tuple | set) else ()
        return any(map(reaches, parts))

    for name, x in compat.own_attributes(optimizer).items():
        if name != "state" and reaches(x):
            raise TypeError(
                f"{type(optimizer).__name__} also holds its parameters in .{name}, so it cannot be given float32 "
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
        together = list(_outcomes(twin := _miniature(optimizer), True))
        apart = list(_outcomes(_miniature(optimizer), False))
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
        vars(memo[id(x)]).update(vars(x) if type(x) is torch.nn.Parameter else {})
        own = optimizer.state.get(x, {})
        tensors = [leaf for _, leaf in _tree.leaves(own) if isinstance(leaf, Tensor) and leaf.numel() > 1]
        if own and COUNT not in own and all(leaf.shape == x.shape for leaf in tensors):  # the constructor's
            memo |= {id(leaf): torch.zeros_like(small) for leaf in tensors}
            state[x] = own
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(compat.own_attributes(optimizer) | {"state": defaultdict(dict, state)}, memo))
    for group in twin.param_groups:
        if "lr" in group and group["lr"] == 0:  # as at the start of a warm-up
            group["lr"] = 0.01
    return twin


def _outcomes(twin: Any, whole: bool) -> Iterator[list[Any]]:
    """After each step, all the numbers that the optimizer holds, and whether it asked for the loss again."""
    parameters, calls = _parameters(twin), [0]

    takes_closure = len(inspect.signature(compat.bare_step(twin)).parameters) > 1

    def closure() -> Tensor:
        calls[0] += 1
        return torch.tensor(1 / (step + calls[0]))

    with torch.random.fork_rng({x.device for x in parameters if x.is_cuda}), torch.no_grad():
        for step, size in enumerate(_SIZES):
            for number, x in enumerate(parameters):
                x.grad = _values(x, number + 0.3 * step) * size * (1 + number % 3)
            calls[0], given = 0, closure if takes_closure else None
            Step(twin).whole(given) if whole else Step(twin).in_pieces(given, 1)
            others = [x for x in vars(twin).values() if isinstance(x, float | Tensor)]
            shared = [x for key, x in twin.state.items() if not isinstance(key, Tensor)]
            held = [calls[0] > 1, twin.param_groups, [twin.state.get(x, {}) for x in parameters], shared, others]
            numbers = [x for _, x in _tree.leaves(held) if isinstance(x, Tensor | int | float)]
            yield [x.detach().clone() if isinstance(x, Tensor) else x for x in numbers]
