"""The hook that gives DistributedDataParallel the exact totals.

DDP overwrites `.grad` with the total. Each rank keeps its own sum beside that, so that a later pass can add to it.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..training.link import Link
from . import compat, exchange
from .accumulator import Accumulator, plain_work
from .by_hand import describe
from .sums import Sums


class Reducer:
    """On the CPU, one thread exchanges the buckets in turn while the backward pass goes on."""

    def __init__(self, model: Any, accumulators: Mapping[int, Accumulator], op: str) -> None:
        named = model.module.named_parameters()
        held = [id(x) for name, x in named if name not in model.parameters_to_ignore and id(x) in accumulators]
        self._accumulators, self._op, self._group = {key: accumulators[key] for key in held}, op, model.process_group
        self._worker = ThreadPoolExecutor(1, "lastbit-gradients")
        self._own: list[tuple[Accumulator, Sums | None]] = []
        self._failure: Exception | None = None
        self._attached = True
        model.register_comm_hook(self, _hook)
        for each in self._accumulators.values():
            each.attached, each.by_value = "DDP", model.gradient_as_bucket_view

    def detach(self) -> None:
        """DDP cannot give up a hook, so this one goes on, with the gradients as they are rounded."""
        self._attached = False
        for each in self._accumulators.values():
            each.attached, each.by_value = "", False

    @torch.compiler.disable
    def reduce(self, bucket: Any) -> Any:
        buffer, accumulators = bucket.buffer(), [self._accumulators[id(x)] for x in bucket.parameters()]
        link, sums = Link(self._group, buffer.device), []
        if bucket.index() == 0:
            self._own, self._failure = [], None
        with plain_work():
            sizes = [each.parameter.numel() * (1 + each.parameter.is_complex()) for each in accumulators]
            outs = buffer.detach().view(-1).split(sizes)
            for each in accumulators:
                # Outside a backward pass, `Join` is standing in for a rank that has run out of data.
                sums.append(_take(each) if compat.in_backward() and each.parameter.grad is not None else None)
        if self._attached and compat.in_backward():
            self._own += zip(accumulators, sums, strict=True)
            if bucket.is_last():  # DDP writes the totals in a callback that it has yet to queue
                compat.at_end_of_backward(partial(compat.at_end_of_backward, partial(self._keep, link.rank)))
        done = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])
        work = partial(self._exchange, link, describe(accumulators, self._op), sums, outs)
        if not (link.is_gloo and buffer.is_cpu):  # NCCL needs one order of all its calls, and so one thread
            work()
            done.set_result(buffer)
            return done

        def in_worker() -> None:
            try:
                if self._failure is None:
                    work()
            except Exception as error:  # DDP must hear of any, or it would wait for ever
                self._failure = error
            done.set_result(self._failure)

        def outcome(future: Any) -> Tensor:
            if (failure := future.value()) is not None:
                raise failure
            return buffer

        result = done.then(outcome)
        self._worker.submit(in_worker)
        return result

    def _exchange(self, link: Link, description: list[str], sums: list[Sums | None], outs: list[Tensor]) -> None:
        with plain_work():
            agreement = exchange.agree(link, description, sums)
            exchange.all_reduce(link, agreement, sums, outs, link.ranks if self._op == "mean" else 1)

    @torch.compiler.disable
    def _keep(self, rank: int) -> None:
        own, self._own = self._own, []
        with plain_work():
            for each, sums in own:
                if each.parameter.grad is not None:
                    vector = each.vector()
                    each.keep(sums or Sums(torch.full_like(vector, -0.0)), vector)
                    each.copies = int(self._op == "mean" or rank == 0)


def plan(model: Any, accumulators: Mapping[int, Accumulator], op: str) -> list[Callable[[], Any]]:
    """What makes the reducer of each DistributedDataParallel in a model."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    return [partial(Reducer, wrapper, accumulators, op) for wrapper in wrappers]


def _take(accumulator: Accumulator) -> Sums:
    sums = accumulator.take(vector := accumulator.vector())
    if sums.high is vector:
        sums.high = vector.clone()
    return sums


def _hook(reducer: Reducer, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return reducer.reduce(bucket)
