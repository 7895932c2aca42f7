"""Notices when a gradient that is meant to be exact would be rounded after all, since a parameter says nothing of that.

A model may be wrapped, or have its parameters replaced, where the user cannot see it, as inside a trainer.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from . import compat
from .accumulator import Accumulator
from .tensors import thawed

FLATTENED = "FullyShardedDataParallel rounds gradients where exact_gradients cannot reach; use fully_shard instead"


@cache
def start() -> None:
    """It lasts as long as the process, and leaves other parameters alone."""
    torch.nn.modules.module.register_module_parameter_registration_hook(_on_assignment)
    compat.after_swapping(_on_swap)
    if dist.is_available():
        from . import ddp

        compat.before_ddp_pass(ddp.make_exact)
        compat.after_sharding(_on_replacement)
        compat.before_flattening(_refuse_flattening)


def _on_swap(x: Tensor) -> None:
    if Accumulator.find(x):
        with thawed(x):
            compat.reconnect_hooks(x)


def _on_assignment(module: torch.nn.Module, name: str, new: Tensor) -> None:
    if (old := compat.own_parameter(module, name)) is not None:
        _on_replacement(old, new)


def _on_replacement(old: Tensor, new: Tensor) -> None:
    """Only a backward pass shows that the new one is to be trained."""
    accumulator = Accumulator.find(old)
    if accumulator and new is not old and new.requires_grad and not torch.nn.parameter.is_lazy(new):
        check = partial(_check_covered, accumulator.name)
        accumulator.hooks.append(new.register_post_accumulate_grad_hook(check))


@torch.compiler.disable
def _check_covered(name: str, parameter: Tensor) -> None:
    if Accumulator.find(parameter) is None:
        raise RuntimeError(
            f"{name} of exact_gradients has been replaced, so its gradient would be rounded; call exact_gradients "
            "after any fully_shard or load_state_dict(assign=True), or remove() the earlier one"
        )


def _refuse_flattening(parameters: Sequence[Tensor]) -> None:
    if any(Accumulator.find(x) for x in parameters):
        raise TypeError(FLATTENED)
