"""What the accumulators, and the ways to join ranks, ask of a parameter or a gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._engines.cpu.threads import borrowing
from ..._frameworks.torch.layouts import is_permuted
from ..._frameworks.torch.memory import is_dtensor
from ..team import TEAM
from . import compat


@contextmanager
def plain_work() -> Iterator[None]:
    """For work on plain tensors, which no dispatch mode need see, on torch's own threads."""
    with compat.without_modes(), borrowing(TEAM):
        yield


def local(x: Tensor) -> Tensor:
    return compat.local_tensor(x) if is_dtensor(x) else x


def accumulating_node(parameter: Tensor) -> Any:
    """The node of this backward pass that adds to `.grad`."""
    if compat.in_compiled_autograd():
        raise RuntimeError(
            "compiled autograd adds to .grad by itself, and rounds; with exact_gradients, "
            "set torch._dynamo.config.compiled_autograd = False. torch.compile works without it"
        )
    return torch.autograd.graph.get_gradient_edge(parameter).node


def check_dense(gradient: Tensor, name: str) -> None:
    if gradient.layout is not torch.strided:
        raise TypeError(
            f"{name} has a sparse gradient, which exact_gradients does not take; create its layer with sparse=False, "
            "or leave it out of the parameters"
        )


def memory_order(x: Tensor) -> tuple[int, ...] | None:
    """A plain tensor's axes, outermost first, unless that is C order."""
    if x.is_contiguous() or not is_permuted(x):
        return None
    return tuple(sorted(range(x.ndim), key=lambda axis: (x.shape[axis] > 1, -x.stride()[axis])))


def is_zero(vector: Tensor) -> bool:
    """Whether every element is +0. A look at a few usually settles it."""
    size = vector.nbytes
    codes = vector.view(torch.uint8)
    sample = codes[1 :: size // 128 * 2 + 2]
    return not size or not (sample.max() or codes.max())


@contextmanager
def thawed(parameter: Tensor) -> Iterator[None]:
    """torch lets no hook onto a frozen parameter, though that may be trained later."""
    before = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        yield
    finally:
        parameter.requires_grad_(before)
