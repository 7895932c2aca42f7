"""Wraps the methods of one trainer, and follows its micro-batches through each step."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from . import check, data, sampling_compat
from .clipping import clip_mixed_gradients
from .count import CountUse
from .examples import Collated, Collator, Sources
from .micro_batch import MicroBatch
from .positions import number_from_first_token
from .rerun_compat import one_at_a_time, without_exchange
from .sampling_compat import Sampling
from .split import Split
from .weights import Part, correction

Method = Callable[..., Any]
"""One of the trainer's, as it was before."""


def _wrap(owner: object, name: str, wrapper: Method) -> None:
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


class _Step(NamedTuple):
    """What this rank has had of the current step.

    Attributes:
        sources: Of each micro-batch.
        parts: Of the loss of each micro-batch so far.
        sampling: If the trainer samples its own examples.
    """

    split: Split
    sources: list[Sources]
    parts: list[list[Part]]
    sampling: Sampling | None


def _batches(loader: Iterator[Collated], sources: list[Sources]) -> Iterator[Any]:
    """The loader's batches, whose sources it adds to the list."""
    for collated in loader:
        sources.append(collated.sources)
        yield collated.batch


class Steps:
    """`make_exact` takes the model as Trainer has wrapped it, before its first pass."""

    _count_use: CountUse

    def __init__(self, trainer: Any, any_split: bool, make_exact: Callable[[torch.nn.Module], object]) -> None:
        self._trainer = trainer
        self._any_split = any_split
        self._make_exact = make_exact
        self._exact_model: torch.nn.Module | None = None
        self._schedule = check.Schedule()
        self._schedule_of_rewards = check.Schedule()
        self._step: _Step | None = None
        self._get_batch_samples = trainer.get_batch_samples
        _wrap(trainer, "train", self._train)
        _wrap(trainer, "get_train_dataloader", self._get_train_dataloader)
        _wrap(trainer, "get_resumed_dataloader", self._get_resumed_dataloader)
        _wrap(trainer, "training_step", self._training_step)
        _wrap(trainer, "call_model_init", self._new_model)
        trainer.get_batch_samples = self._begin_step
        trainer._mixed_mesh_grad_norm = clip_mixed_gradients
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            number_from_first_token(model)

    def _train(self, method: Method, *args: Any, **kwargs: Any) -> object:
        self._schedule = check.Schedule()
        self._schedule_of_rewards = check.Schedule()
        try:
            return method(*args, **kwargs)
        finally:
            self._step = None

    @property
    def _collator(self) -> Collator:
        """That of the loader in use, whatever others a callback may have asked for."""
        collator: Collator = self._trainer.callback_handler.train_dataloader.collate_fn
        return collator

    def _new_model(self, method: Method, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model: torch.nn.Module = method(*args, **kwargs)
        number_from_first_token(model)
        return model

    def _get_train_dataloader(self, method: Method) -> object:
        accelerator = self._trainer.accelerator
        with (
            patch.object(accelerator, "prepare_data_loader", partial(self._prepare, accelerator.prepare_data_loader)),
            patch.object(accelerator.dataloader_config, "dispatch_batches", False),  # each rank collates its own
        ):
            loader = method()
        if not isinstance(getattr(loader, "collate_fn", None), Collator):
            raise ValueError(
                "prepare_trainer cannot tell which examples this loader gives to each step; "
                "end get_train_dataloader with `return self.accelerator.prepare(DataLoader(...))`"
            )
        return loader

    def _prepare(self, method: Method, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> object:
        if not isinstance(loader.collate_fn, Collator):  # with tensor parallelism, accelerate prepares it twice
            loader = data.rebuilt(loader, self._trainer.args, Split.of(self._trainer, self._any_split))
        return method(loader, *args, **kwargs)

    def _get_resumed_dataloader(self, method: Method, loader: object, micro_batches: int) -> object:
        stream = data.stream_of(loader)
        if stream is None:
            return method(loader, micro_batches)
        stream.skip(micro_batches, Split.of(self._trainer, self._any_split))
        return loader

    def _begin_step(self, loader: Iterator[Any], *args: Any, **kwargs: Any) -> object:
        trainer = self._trainer
        split = Split.of(trainer, self._any_split)
        sampling = Sampling(trainer, split, self._schedule_of_rewards) if sampling_compat.samples(trainer) else None
        self._step = _Step(split, [], [], sampling)
        with patch.object(self._collator, "names_sources", True):  # the loader's workers start in here, with a copy
            return self._get_batch_samples(_batches(loader, self._step.sources), *args, **kwargs)

    def _training_step(self, method: Method, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self._trainer
        step = self._step
        if step is None:  # the user is trying a batch by hand
            return cast(Tensor, method(model, *args, **kwargs))
        if model is not self._exact_model:
            self._make_exact(model)
            self._exact_model = model
            self._count_use = CountUse(step.split.ranks)
        prepare = partial(step.sampling.prepare_inputs, trainer._prepare_inputs) if step.sampling else None
        with patch.object(trainer, "_prepare_inputs", prepare) if prepare else nullcontext():
            loss = self._run(step, partial(method, model, *args, **kwargs))
        if self._any_split and trainer.accelerator.sync_gradients:
            self._scale(step)
            if self._is_check_due(step):
                rerun = partial(self._rerun, step, method, model)
                check.compare(trainer.model, step.split, self._schedule.has_seen_padding, rerun)
        return loss

    def _run(self, step: _Step, training_step: Callable[[], Tensor]) -> Tensor:
        micro_batch = MicroBatch(self._trainer, step.split, len(step.parts), self._count_use)
        step.parts.append(micro_batch.losses.parts)
        return micro_batch.run(training_step)

    def _scale(self, step: _Step) -> None:
        micro_batches = [parts for of_rank in step.split.from_each_rank(step.parts) for parts in of_rank]
        factor = correction(micro_batches, step.split.examples)
        if factor != 1:
            for parameter in self._trainer.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def _is_check_due(self, step: _Step) -> bool:
        split = step.split
        if split.size == split.ranks == 1:  # that is the split which the others are compared with
            return False
        is_padded = self._schedule.has_seen_padding
        if not is_padded and not step.sampling:
            is_padded = any(split.from_each_rank(any(map(self._collator.has_padded, step.sources))))
        return self._schedule.is_due(is_padded)

    def _rerun(self, step: _Step, training_step: Method, model: torch.nn.Module) -> None:
        """The step again, with one example in each micro-batch."""
        trainer = self._trainer
        split, sources, _, sampling = step
        if sampling:
            batches, count = sampling.examples(), None
        else:
            alone = [self._collator.alone(example) for each in sources for example in each.examples]
            batches, count = self._get_batch_samples(iter(alone), len(alone), trainer.args.device)
        again = _Step(split._replace(size=1, micro_batches=len(batches)), [], [], None)
        with (
            one_at_a_time(trainer, split),
            patch.object(trainer, "_prepare_inputs", lambda batch: batch) if sampling else nullcontext(),
        ):
            for number, batch in enumerate(batches, 1):
                with without_exchange(trainer, model) if number < len(batches) else nullcontext():
                    self._run(again, partial(training_step, model, batch, count))
        self._scale(again)
