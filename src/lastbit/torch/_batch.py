"""Collects the jobs of a step, and hands them to each device's engine."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .._arithmetic.fused import Job, Plan, placement
from .._frameworks.torch.operations import gpu_engine
from ._shards import locate

Engine = Callable[[Plan, Sequence[Job]], None]

FLOAT_NAMES = {getattr(torch, name): name for name in ("bfloat16", "float16", "float32", "float64")}


def _on_cpu(plan: Plan, jobs: Sequence[Job]) -> None:
    from .._engines.cpu.update import update

    update(plan, jobs, torch.Tensor.data_ptr)


def _by_way_of_host(plan: Plan, jobs: Sequence[Job]) -> None:
    for job in jobs:
        copies = [x.to("cpu", copy=True) for x in job.tensors]  # a dense tensor keeps its strides
        _on_cpu(plan, [job._replace(tensors=copies)])
        for x, copy in zip(job.tensors[1:], copies[1:], strict=True):
            x.copy_(copy)


@cache
def engine_for(device_type: str) -> Engine:
    """The function that runs a plan's jobs in place. All the tensors of one call are on one device."""
    if engine := gpu_engine(device_type):
        return engine.update
    if device_type == "cpu":
        return _on_cpu
    if device_type == "meta":
        return lambda plan, jobs: None
    warnings.warn(
        f"lastbit has no optimizer kernel for {device_type} tensors, so each step copies them to the host and back",
        stacklevel=2,
    )
    return _by_way_of_host


class Batch:
    """In-place updates. Nothing is written before `run`, so an error on the way there changes nothing."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[Plan, Any], list[Job]] = defaultdict(list)
        self._copies: list[tuple[Any, Any]] = []
        self._written: list[Any] = []

    def add(self, plan: Plan, tensors: Sequence[Any], coefficients: tuple[float, ...], key: tuple[int, int]) -> None:
        """Add a job. The tensors have the dtypes of `plan.operands`, and any layout."""
        parameter = tensors[1]
        model, base, strides = locate(parameter, parameter)
        shape, layout, device = model.shape, model.stride(), model.device
        if 0 in shape:
            return
        where = placement(shape, layout, base, strides)
        if where is None:
            if any(stride == 0 and length > 1 for stride, length in zip(layout, shape, strict=True)):
                raise ValueError("this tensor is expanded, so its elements share memory; update its .clone()")
            model = torch.empty(shape, device="meta")
            layout = model.stride()
            where = placement(shape, layout, base, strides)
            assert where is not None
        parts: list[Any] = []
        for x in tensors:
            if x is model:
                parts.append(x)
                continue
            part = x if strides is None and type(x) is torch.Tensor else locate(x, parameter)[0]
            if part.shape != shape or part.device != device:
                raise ValueError(
                    f"{plan.operands[len(parts)].name} has shape {tuple(part.shape)} on {part.device}, but its "
                    f"parameter has {tuple(shape)} on {device}; create the optimizer after the model is in place"
                )
            if part.is_neg() or (part.stride() != layout and placement(shape, part.stride(), base, strides) != where):
                original, part = part, torch.empty_like(model, dtype=part.dtype, device=device).copy_(part)
                if parts:
                    self._copies.append((original, part))
            parts.append(part)
        self._jobs[plan, device].append(Job(parts, coefficients, key, where))
        self._written.append(parameter)

    def run(self) -> None:
        for (plan, device), jobs in self._jobs.items():
            engine_for(device.type)(plan, jobs)
        for original, copy in self._copies:
            original.copy_(copy)
        # So that autograd refuses a graph that saved the old weights.
        torch.autograd.graph.increment_version(self._written)
