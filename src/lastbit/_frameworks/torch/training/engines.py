"""Which engine runs the fused optimizer step on each type of device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

from ...._arithmetic.optimizers.optimizer_step import Plan, TensorUpdate
from .. import access, gpu_queue

Engine = Callable[[Plan, Sequence[TensorUpdate]], None]
"""Runs a plan's updates in place. All the tensors of one call are on one device."""


def update_on_cpu(plan: Plan, updates: Sequence[TensorUpdate]) -> None:
    from ...._engines.cpu.optimizer_step import update

    update(plan, updates)


def update_on_gpu(plan: Plan, updates: Sequence[TensorUpdate]) -> None:
    from ...._engines.gpu.optimizer_step import update

    queue = gpu_queue.Queue(updates[0].tensors[0].device, deferred=True)
    try:
        update(queue, plan, updates)
    except gpu_queue.CompileError:  # nothing has been written
        return update_by_way_of_host(plan, updates)
    return queue.flush()


def update_by_way_of_host(plan: Plan, updates: Sequence[TensorUpdate]) -> None:
    for update in updates:
        copies = [x.to("cpu", copy=True) for x in update.tensors]  # a dense tensor keeps its strides
        update_on_cpu(plan, [update._replace(tensors=copies, addresses=[x.data_ptr() for x in copies])])
        for x, copy in zip(update.tensors[1:], copies[1:], strict=True):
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
