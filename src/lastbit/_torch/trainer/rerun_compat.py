"""Makes a trainer take a step's examples one at a time, and leave no trace of that. It needs private names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy, deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from .split import Split


def without_trace(trainer: Any) -> AbstractContextManager[Any]:
    """It puts back every attribute afterwards, such as TRL's counters, and the values that wait to be logged."""
    tables = {name: x for name, x in vars(trainer).items() if isinstance(x, dict)}
    logs = {name: deepcopy(table) for name, table in tables.items() if name.endswith(("_metrics", "_extra_logs"))}
    return patch.dict(vars(trainer), logs)


@contextmanager
def one_at_a_time(trainer: Any, split: Split) -> Iterator[None]:
    """Each rank is also cut off from the others' examples, so a loss that gathers them will come out otherwise."""
    settings = copy(trainer.args)
    settings.per_device_train_batch_size = 1
    settings.gradient_accumulation_steps *= split.size
    if getattr(settings, "steps_per_generation", None):
        settings.steps_per_generation *= split.size
    accelerator = trainer.accelerator
    processes = accelerator.num_processes
    with (
        without_trace(trainer),
        patch.object(accelerator, "gather", partial(recursively_apply, partial(_gathered_copies, processes))),
        patch.object(accelerator, "reduce", partial(_reduced_copies, processes)),
    ):
        trainer.args = settings
        trainer.current_gradient_accumulation_steps = settings.gradient_accumulation_steps
        try:
            accelerator.gradient_state._set_sync_gradients(False)  # a subclass may take it for the end of a step
            yield
        finally:
            accelerator.gradient_state._set_sync_gradients(True)


def _gathered_copies(processes: int, x: Tensor) -> Tensor:
    return torch.cat([torch.atleast_1d(x.detach())] * processes)


def _reduced_copies(processes: int, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
    factor = processes if reduction == "sum" else 1
    return recursively_apply(lambda x: x * (factor if scale == 1 else factor * scale), tensor)


def without_exchange(trainer: Any, model: torch.nn.Module) -> AbstractContextManager[Any]:
    """What Trainer puts around each micro-batch but the last."""
    context: AbstractContextManager[Any]
    if trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
        context = nullcontext()
    elif trainer.is_distributed_loading_by_transformers and isinstance(trainer.model, FSDPModule):
        context = trainer._defer_fsdp_gradient_reduction()
    else:
        context = trainer.accelerator.no_sync(model)
    return context
