"""The hook that gives DistributedDataParallel the exact totals.

DDP overwrites `.grad` with the total. Each rank keeps its own sum beside that, so that a later pass can add to it.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ..._frameworks.torch import unseen
from ..distributed.link import Link, finished
from . import compat, exchange
from .accumulator import Accumulator
from .by_hand import describe
from .sums import Sums
from .tensors import plain_work

# DDP takes one hook and cannot give it up, so each wrapper has one reducer for life.
_REDUCERS: "WeakKeyDictionary[DistributedDataParallel, Reducer]" = WeakKeyDictionary()


class Reducer:
    """On the CPU, one thread exchanges the buckets in turn while the backward pass goes on.

    Attributes:
        asked: Whether the user has called `attach`, and has not undone that.
    """

    def __init__(self, model: DistributedDataParallel) -> None:
        if compat.ddp_bypasses_hook(model):
            raise ValueError(
                "this DistributedDataParallel rounds gradients where exact_gradients cannot reach; "
                "leave out delay_all_reduce_named_params, and torch.compile's python_reducer"
            )
        self.asked = False
        self.op = "mean"
        self._accumulators: dict[int, Accumulator] = {}
        self.group = model.process_group
        self.worker = _worker_for(self.group)
        self._own: list[tuple[Accumulator, Sums | None]] = []
        self._failure: Exception | None = None
        try:
            model.register_comm_hook(self, _hook)
        except RuntimeError as error:
            raise RuntimeError(
                "this DistributedDataParallel has a communication hook, which would get rounded gradients; "
                "leave out that hook or exact_gradients"
            ) from error
        _REDUCERS[model] = self

    def __reduce__(self) -> tuple[object, ...]:
        """DDP lists its hook's state among its attributes, though a copy or pickle of it has no hook."""
        return tuple, ()

    @property
    def is_exact(self) -> bool:
        """After `remove`, the hook goes on with the gradients as they are rounded."""
        return not any(each.released for each in self._accumulators.values())

    def cover(self, model: DistributedDataParallel, accumulators: Mapping[int, Accumulator]) -> None:
        self._accumulators = {id(x): accumulators[id(x)] for x in _reduced(model).values() if id(x) in accumulators}
        for each in self._accumulators.values():
            each.by_value = model.gradient_as_bucket_view

    def detach(self) -> None:
        self.asked = False

    @torch.compiler.disable
    def reduce(self, bucket: torch.distributed.GradBucket) -> Future[Tensor]:
        buffer = bucket.buffer()
        accumulators = [self._accumulators[id(x)] for x in bucket.parameters()]
        link = Link(self.group, buffer.device, background=True)
        sums = []
        if bucket.index() == 0:
            self._own = []
            self._failure = None
        with plain_work():
            sizes = [each.parameter.numel() * (1 + each.parameter.is_complex()) for each in accumulators]
            outs = buffer.detach().view(-1).split(sizes)
            for each in accumulators:
                # Outside a backward pass, `Join` is standing in for a rank that has run out of data.
                sums.append(_take(each) if compat.in_backward() and each.held is not None else None)
        if compat.in_backward():
            self._own += [(each, own) for each, own in zip(accumulators, sums, strict=True) if not each.released]
            if bucket.is_last():  # DDP writes the totals in a callback that it has yet to queue
                compat.at_end_of_backward(partial(compat.at_end_of_backward, partial(self._keep, link.rank)))
        unseen.note_exact_gradient(buffer, to_come=True)
        work = partial(self._exchange, link, accumulators, sums, outs)
        if not (link.is_gloo and buffer.is_cpu):  # NCCL needs one order of all its calls, and so one thread
            work()
            return finished(buffer, [buffer])
        done: Future[Exception | None] = Future()

        def in_worker() -> None:
            try:
                if self._failure is None:
                    work()
            except Exception as error:  # DDP must hear of any, or it would wait for ever
                self._failure = error
            done.set_result(self._failure)

        def outcome(future: Future[Exception | None]) -> Tensor:
            if (failure := future.value()) is not None:
                raise failure
            return buffer

        result = done.then(outcome)
        self.worker.submit(in_worker)
        return result

    def _exchange(
        self, link: Link, accumulators: list[Accumulator], sums: list[Sums | None], outs: list[Tensor]
    ) -> None:
        with plain_work():
            agreement = exchange.agree(link, describe(accumulators, self.op), sums)
            exchange.all_reduce(link, agreement, accumulators, sums, outs, link.ranks if self.op == "mean" else 1)

    @torch.compiler.disable
    def _keep(self, rank: int) -> None:
        own = self._own
        self._own = []
        with plain_work():
            for each, sums in own:
                if each.held is not None:
                    vector = each.vector()
                    each.keep(sums or each.nothing(vector), vector)
                    each.copies = int(self.op == "mean" or rank == 0)


def _worker_for(group: torch.distributed.ProcessGroup) -> ThreadPoolExecutor:
    """The wrappers of one group share a thread, since their messages have one tag and must keep their order."""
    for reducer in list(_REDUCERS.values()):
        if reducer.group is group:
            return reducer.worker
    return ThreadPoolExecutor(1, "lastbit-gradients")


def plan(model: torch.nn.Module, accumulators: Mapping[int, Accumulator], op: str) -> list[Callable[[], Reducer]]:
    """What makes the reducer of each DistributedDataParallel in a model."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if any(wrapper in _REDUCERS and _REDUCERS[wrapper].asked for wrapper in wrappers):
        raise ValueError("the model is attached to DDP already; call attach once")
    return [partial(_attach, wrapper, accumulators, op) for wrapper in wrappers]


def _attach(model: DistributedDataParallel, accumulators: Mapping[int, Accumulator], op: str) -> Reducer:
    reducer = _REDUCERS.get(model) or Reducer(model)
    reducer.cover(model, accumulators)
    reducer.op = op
    reducer.asked = True
    return reducer


def make_exact(model: DistributedDataParallel) -> None:
    """Before a pass whose gradients DDP will join, see that it joins any exact ones unrounded, or raise."""
    reducer = _REDUCERS.get(model)
    if (reducer and reducer.is_exact) or not (torch.is_grad_enabled() and model.require_backward_grad_sync):
        return
    found = {id(x): each for x in model.parameters() if (each := Accumulator.find(x))}
    if not found:
        return
    reduced = _reduced(model)
    if not (any(id(x) in found for x in reduced.values()) or compat.ddp_bypasses_hook(model)):
        return
    for name, x in reduced.items():
        if x.requires_grad and id(x) not in found:
            raise ValueError(
                f"DistributedDataParallel would round the exact gradients as it joins them with that of {name}; "
                "pass all of model.parameters() to exact_gradients"
            )
    (reducer or Reducer(model)).cover(model, found)


def _reduced(model: DistributedDataParallel) -> dict[str, Tensor]:
    return {name: x for name, x in model.module.named_parameters() if name not in model.parameters_to_ignore}


def _take(accumulator: Accumulator) -> Sums:
    vector = accumulator.vector()
    sums = accumulator.take(vector)
    if sums.high is vector:
        sums.high = vector.clone()
    return sums


def _hook(reducer: Reducer, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return reducer.reduce(bucket)
