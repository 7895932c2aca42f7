"""What a corpus of ports is made of."""

import copy
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

import lastbit as lb


class Case(NamedTuple):
    """`build(dtype)` gives the port in that dtype, the float32 original, and their inputs.

    `at` is None for a right port. For a wrong one, it lists the original's layers that may be named.
    """

    name: str
    build: Callable[[str], tuple]
    at: tuple[str, ...] | None = None

    def run(self, dtype):
        with warnings.catch_warnings(action="ignore"):
            return lb.compare_models(*self.build(dtype))


def seeded(build, seed=0):
    """A module in evaluation mode, whose norms and biases are not at their defaults."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = build().eval()
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("running_var"):
                x.uniform_(0.02, 0.3)
            elif x.ndim == 1 and x.is_floating_point() and not name.endswith("inv_freq"):
                x += 0.1 * torch.randn_like(x)
    return model


def copy_in(model, dtype):
    return copy.deepcopy(model).to(getattr(torch, dtype))


def weights_of(model):
    return {name: x.numpy() for name, x in model.state_dict().items()}
