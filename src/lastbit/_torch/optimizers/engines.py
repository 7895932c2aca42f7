"""Which engine runs the fused optimizer step on each type of device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..._arithmetic.optimizers.optimizer_step import Plan, Updates
from ..._frameworks.torch import access, gpu_queue

Engine = Callable[[Plan, Sequence[Tensor], Updates, np.ndarray], None]
"""Runs a plan's updates in place, given their tensors in the order of the addresses, and their `pack_scalars`."""


def update_on_cpu(plan: Plan, tensors: Sequence[Tensor], updates: Updates, scalars: np.ndarray) -> None:
    from ..._engines.cpu.optimizer_step import update

    update(plan, updates, scalars)


def update_on_gpu(plan: Plan, tensors: Sequence[Tensor], updates: Updates, scalars: np.ndarray) -> None:
    def from_the_host(queue: gpu_queue.Queue) -> np.ndarray:
        advice = "give an optimizer capturable=True, or else call it outside the graph"
        queue.refuse_capture("takes its noise and its step count from the host", advice)
        return scalars

    try:
        queue_on_gpu(plan, tensors[0].device, updates, from_the_host)
    except gpu_queue.CompileError:
        update_by_way_of_host(plan, tensors, updates, scalars)


def queue_on_gpu(
    plan: Plan, device: torch.device, updates: Updates, scalars: Callable[[gpu_queue.Queue], np.ndarray | int]
) -> None:
    """`scalars` may queue work that leaves them on the device. After a `CompileError`, nothing has been written."""
    from ..._engines.gpu.optimizer_step import update

    queue = gpu_queue.Queue(device, deferred=True)
    rows = scalars(queue)
    if updates.placements:
        update(queue, plan, updates, rows)
    queue.flush()


def update_by_way_of_host(plan: Plan, tensors: Sequence[Tensor], updates: Updates, scalars: np.ndarray) -> None:
    for column, where in enumerate(updates.placements):
        own = tensors[column :: len(updates.placements)]
        copies = [x.to("cpu", copy=True) for x in own]  # a dense tensor keeps its strides
        addresses = np.array([[x.data_ptr()] for x in copies], np.uint64)
        update_on_cpu(plan, copies, Updates([where], addresses, {}), scalars[column : column + 1])
        for x, copy in zip(own[1:], copies[1:], strict=True):
            access.write(x, copy)


_ENGINES: dict[str, Engine] = {"cpu": update_on_cpu, "gpu": update_on_gpu}


@cache
def engine_for(device_type: str) -> Engine:
    if engine := _ENGINES.get("gpu" if gpu_queue.available(device_type) else device_type):
        return engine
    warnings.warn(
        f"lastbit has no optimizer kernel for {device_type} tensors, so each step copies them to the host and back",
        stacklevel=2,
    )
    return update_by_way_of_host
