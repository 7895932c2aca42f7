"""Gives FSDP2 the exact totals, and keeps each sum only on the ranks that hold its shard.

A hook on each unsharded parameter adds up what arrives until FSDP reduces. FSDP's own buffer has been rounded, so its
custom reduce-scatter sends nothing. Its all-reduce hook, which runs next and even on one rank, exchanges the sums.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..distributed.link import Link
from . import compat, exchange
from .accumulator import Accumulator
from .any_split import passes
from .any_split.accumulator import AnySplitAccumulator, add_terms
from .any_split.total import Total
from .by_hand import describe, settings
from .sums import Sums
from .tensors import accumulating_node, check_dense, local, plain_work, thawed


class _NoReduceScatter:
    """FSDP's `ReduceScatter`."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: object, op: object, async_op: bool = False
    ) -> None:
        output_tensor.zero_()


class _Shard:
    """One parameter: the sum of its whole gradient since the last reduction, and the accumulator of its shard."""

    def __init__(self, managed: compat.FsdpParameter, accumulator: Accumulator, ranks: int) -> None:
        self.managed = managed
        self.accumulator = accumulator
        self.parameter = accumulator.parameter
        self._ranks = ranks
        self.waiting: Sums | None = None
        self.aside: Tensor | None = None
        self.hooks: list[RemovableHandle] = []
        self.watched: Tensor | None = None
        with thawed(accumulator.parameter):
            self.hooks.append(accumulator.parameter.register_post_accumulate_grad_hook(self.restore))
        compat.run_first_after_accumulating(accumulator.parameter, self.hooks[0])

    def watch(self) -> None:
        unsharded = self.managed.unsharded
        if unsharded is not None and unsharded is not self.watched:
            self.watched = unsharded
            with thawed(unsharded):
                self.hooks.append(unsharded.register_hook(self._on_gradient))
            self._on_watch(unsharded)

    def _on_watch(self, unsharded: Tensor) -> None:
        pass

    def close_sum(self) -> None:
        """Make `waiting` hold all that has arrived."""

    def detach(self) -> None:
        self.accumulator.attached = False
        self.waiting = None
        while self.hooks:
            self.hooks.pop().remove()

    @torch.compiler.disable
    def _on_gradient(self, gradient: Tensor | None) -> None:
        assert self.watched is not None
        node = accumulating_node(self.watched)
        if self not in node.metadata:
            node.metadata[self] = node.register_prehook(self._add)

    @torch.compiler.disable
    def _add(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        """The vector holds each rank's shard in turn."""
        if gradients[0] is None or not self.hooks:
            return None
        check_dense(gradients[0], self.accumulator.name)
        whole = self.managed.plain_gradient(gradients[0])
        axis = self.managed.axis
        dtype = self.accumulator.dtype
        with plain_work():
            whole = torch.cat(whole.detach().chunk(self._ranks, axis)) if axis else whole.detach()
            vector = torch.empty(whole.shape, dtype=dtype, device=whole.device).copy_(whole).view(-1)
            if self.waiting:
                self.waiting.add(Sums(vector))
            else:
                self.waiting = Sums(vector)
        return None

    def slices(self, device: torch.device) -> list[Sums]:
        """Each rank's part of what is waiting. FSDP cuts as `torch.chunk` does."""
        assert self.watched is not None
        shape = local(self.watched).shape
        size = shape.numel()
        length = shape[self.managed.axis]
        sums = self.waiting or Sums.of_nothing(size, self.accumulator.sum_dtype, device)
        step = -(-length // self._ranks) * (size // length) if size else 0
        return [sums.between(min(rank * step, size), min((rank + 1) * step, size)) for rank in range(self._ranks)]

    @torch.compiler.disable
    def restore(self, *_: object) -> None:
        """FSDP is about to add its buffer to `.grad`, or has just done so, and so `.grad` was set aside."""
        if self.aside is not None:
            self.accumulator.parameter.grad, self.aside = self.aside, None


class _AnySplitShard(_Shard):
    """The terms of the whole gradient wait in a `Total`."""

    accumulator: AnySplitAccumulator
    _total: Total | None = None

    def _on_watch(self, unsharded: Tensor) -> None:
        passes.add_receiver(unsharded, self)

    def detach(self) -> None:
        super().detach()
        self._total = None
        passes.remove_receiver(self.watched)

    @torch.compiler.disable
    def _add(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        unsharded = self.watched
        if gradients[0] is None or unsharded is None or not self.hooks:
            return None
        own = local(unsharded)
        self._total = self._total or Total(own.numel(), own.device, self.accumulator.budget)
        add_terms(self._total, gradients[0], unsharded, self.parameter)
        if unsharded.grad is None:  # FSDP reduces only what has one
            unsharded.grad = torch.zeros_like(unsharded)
        return (None,)

    def close_sum(self) -> None:
        if self._total is None:
            return
        assert self.watched is not None
        self.waiting = self._total.sums()
        self._total = None
        if axis := self.managed.axis:
            own = local(self.watched)
            places = torch.arange(own.numel(), device=own.device).view(own.shape)
            self.waiting = self.waiting.at(torch.cat(places.chunk(self._ranks, axis)).view(-1))


def _shard_of(managed: compat.FsdpParameter, accumulator: Accumulator, ranks: int) -> _Shard:
    return (_AnySplitShard if isinstance(accumulator, AnySplitAccumulator) else _Shard)(managed, accumulator, ranks)


class Reducer:
    """For one `fully_shard`."""

    def __init__(self, modules: Sequence[torch.nn.Module], accumulators: Mapping[int, Accumulator], op: str) -> None:
        [group] = compat.fsdp_groups(modules[0])
        self._op = op
        self._shard_group, self._replica_group = group.process_groups
        ranks = self._shard_group.size() if self._shard_group else 1
        self._shards = [
            _shard_of(each, accumulators[id(each.sharded)], ranks)
            for each in group.parameters
            if id(each.sharded) in accumulators
        ]
        self._undo: list[Callable[[], None]] = [group.customize(modules[0], _NoReduceScatter(), self._reduce)]
        self._undo += [module.register_forward_pre_hook(self._watch).remove for module in modules]
        self._watch()
        for shard in self._shards:
            shard.accumulator.attached = True

    def detach(self) -> None:
        for undo in self._undo:
            undo()
        for shard in self._shards:
            shard.detach()

    @torch.compiler.disable
    def _watch(self, *_: object) -> None:
        for shard in self._shards:
            shard.watch()

    @torch.compiler.disable
    def _reduce(self, buffer: Tensor) -> None:
        if any(shard.watched is None for shard in self._shards):
            raise RuntimeError(
                "FSDP gathered these parameters without a call to their module, so exact_gradients missed their "
                "gradients; call module.unshard() once before gradients.attach(model)"
            )
        with plain_work():
            for shard in self._shards:
                shard.close_sum()
            totals = self._scatter(buffer.device)
            for shard in self._shards:
                shard.waiting = None
        self._publish(totals, buffer.device)
        if buffer.is_cuda:  # this is FSDP's own stream, and the sums came from another's memory
            torch.cuda.current_stream(buffer.device).synchronize()
        for shard in self._shards:
            parameter = shard.accumulator.parameter
            shard.aside, parameter.grad = parameter.grad, None
            if compat.in_backward():  # FSDP passes over a parameter that only other ranks used
                compat.at_end_of_backward(shard.restore)

    def _scatter(self, device: torch.device) -> list[Sums | None]:
        """The total of what was waiting, for this rank's shard of each parameter."""
        waiting = [shard.waiting for shard in self._shards]
        if self._shard_group is None or self._shard_group.size() == 1:
            return waiting
        link = Link(self._shard_group, device)
        accumulators = [shard.accumulator for shard in self._shards]
        description = [settings(accumulators, self._op)]
        description += [f"{each.name} as {each.dtype} of shape {tuple(each.parameter.shape)}" for each in accumulators]
        agreement = exchange.agree(link, description, waiting)
        totals: list[Sums | None] = [None] * len(waiting)
        present = {number: shard for number, shard in enumerate(self._shards) if agreement.present[number]}
        for dtype in dict.fromkeys(shard.accumulator.sum_dtype for shard in present.values()):
            cuts = {
                number: shard.slices(device)
                for number, shard in present.items()
                if shard.accumulator.sum_dtype == dtype
            }
            [total] = exchange.collect(link, agreement, [list(zip(*cuts.values(), strict=True))], True)
            start = 0
            for number, slices in cuts.items():
                stop = start + slices[link.rank].size
                totals[number] = total.between(start, stop)
                start = stop
        return totals

    def _publish(self, totals: Sequence[Sums | None], device: torch.device) -> None:
        """Add to each shard's sum, and round it into `.grad`. Replicas of a shard each keep their own part of it."""
        group = self._replica_group
        replicas = Link(group, device) if group and group.size() > 1 else None
        ranks = self._shard_group.size() if self._shard_group else 1
        divisor = ranks * (replicas.ranks if replicas else 1) if self._op == "mean" else 1
        accumulators = [shard.accumulator for shard in self._shards]
        sums = []
        vectors = []
        with plain_work():
            for each, total in zip(accumulators, totals, strict=True):
                each.copies = ranks if self._op == "mean" else int(not replicas or replicas.rank == 0)
                vector = None if each.parameter.grad is None else each.vector()
                own = None if vector is None else each.take(vector)
                total = total and total.to(each.parameter.device)
                if own and own.high is vector and (replicas or divisor > 1):
                    own.high = vector.clone()
                if own and total:
                    own.add(total)
                sums.append(own or (total and Sums.joined([total])))
                vectors.append(vector)
            agreement = exchange.agree(replicas, describe(accumulators, self._op), sums) if replicas else None
        for number, each in enumerate(accumulators):
            if vectors[number] is None and (agreement.present[number] if agreement else sums[number]):
                each.parameter.grad = torch.empty_like(each.parameter, dtype=each.dtype)
                vectors[number] = each.vector()
        with plain_work():
            if replicas and agreement:
                exchange.all_reduce(replicas, agreement, accumulators, sums, vectors, divisor)
            for each, own, vector in zip(accumulators, sums, vectors, strict=True):
                if vector is None:
                    continue
                own = own or each.nothing(vector)
                if not replicas:
                    own.round_into(vector, divisor)
                    if divisor == 1 and each.split == "fixed":
                        own.high = vector
                each.show(vector)
                each.keep(own, vector)


def plan(model: torch.nn.Module, accumulators: Mapping[int, Accumulator], op: str) -> list[Callable[[], Reducer]]:
    """What makes the reducer of each `fully_shard` in a model, so that every refusal comes before any is made."""
    from torch.distributed.fsdp import FSDPModule

    found: dict[int, list[torch.nn.Module]] = {}
    for module in model.modules():
        groups = compat.fsdp_groups(module) if isinstance(module, FSDPModule) else []
        if len(groups) > 1:
            raise ValueError("FSDP takes no custom reduction with a mesh for each parameter; give each module one mesh")
        for group in groups:
            group.find_replacements()
            if group.is_customized:
                raise ValueError(
                    "this model has an all-reduce hook or a gradient divide factor, which attach would replace; "
                    "remove it, and choose between op='sum' and op='mean'"
                )
            found.setdefault(id(group.inner), []).append(module)
    return [partial(Reducer, modules, accumulators, op) for modules in found.values()]
