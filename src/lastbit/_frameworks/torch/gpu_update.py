"""An optimizer's step on a GPU."""

from collections.abc import Sequence

import torch

from ..._arithmetic.optimizers.optimizer_step import Job, Plan
from ..._engines.gpu import optimizer_step
from .gpu_queue import CompileError, Queue


def update(plan: Plan, jobs: Sequence[Job]) -> bool:
    """Run an optimizer's jobs in place, on their one GPU. If that cannot be done, write nothing and return False."""
    queue = Queue(jobs[0].tensors[0].device, deferred=True)
    try:
        optimizer_step.update(queue, plan, jobs, torch.Tensor.data_ptr)
    except CompileError:
        return False
    queue.flush()
    return True
