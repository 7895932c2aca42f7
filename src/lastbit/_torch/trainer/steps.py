"""Wraps the methods of one trainer, and follows its micro-batches through each step."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..distributed.link import Link
from . import data, losses
from .clipping import clip_mixed_gradients
from .losses import Part
from .micro_batch import MicroBatch, Step
from .positions import number_from_first_token

Method = Callable[..., Any]
"""One of the trainer's, as it was before."""


def _wrap(owner: object, name: str, wrapper: Method) -> None:
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


class Steps:
    """`make_exact` takes the model as Trainer has wrapped it, before its first pass."""

    def __init__(self, trainer: Any, any_split: bool, make_exact: Callable[[torch.nn.Module], object]) -> None:
        self._trainer = trainer
        self._any_split = any_split
        self._make_exact = make_exact
        self._exact_model: torch.nn.Module | None = None
        self._parts: list[list[Part]] = []  # of this rank's micro-batches so far in the step
        self._uses_count: bool | None = None
        self._epoch = data.Epoch(0)
        _wrap(trainer, "get_train_dataloader", self._get_train_dataloader)
        _wrap(trainer, "_get_train_sampler", self._get_train_sampler)
        _wrap(trainer, "get_batch_samples", self._begin_step)
        _wrap(trainer, "training_step", self._training_step)
        _wrap(trainer, "call_model_init", self._new_model)
        trainer._mixed_mesh_grad_norm = clip_mixed_gradients
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            number_from_first_token(model)

    @property
    def _ranks(self) -> int:
        """Those that take other data. With tensor parallelism, several processes are one such rank."""
        return int(self._trainer.accelerator.num_processes // self._trainer.get_tp_size())

    @property
    def _examples(self) -> int:
        """In a whole step."""
        args = self._trainer.args
        return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * self._ranks)

    def _new_model(self, method: Method, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model: torch.nn.Module = method(*args, **kwargs)
        number_from_first_token(model)
        return model

    def _get_train_dataloader(self, method: Method) -> object:
        args = self._trainer.args
        self._epoch = data.Epoch(args.seed if args.data_seed is None else args.data_seed)
        collator = data.Collator(self._trainer.data_collator, self._epoch, may_draw=not self._any_split)
        with patch.object(self._trainer, "data_collator", collator):
            return method()

    def _get_train_sampler(self, method: Method, *args: Any, **kwargs: Any) -> object:
        drop_last = self._trainer.args.dataloader_drop_last
        return data.in_whole_steps(method(*args, **kwargs), self._epoch, self._examples, drop_last)

    def _begin_step(self, method: Method, *args: Any, **kwargs: Any) -> object:
        self._parts = []
        return method(*args, **kwargs)

    def _training_step(self, method: Method, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self._trainer
        if model is not self._exact_model:
            self._make_exact(model)
            self._exact_model = model
            self._uses_count = None
        step = Step(trainer.state.global_step, self._ranks, self._examples, self._any_split)
        rank = trainer.accelerator.process_index // trainer.get_tp_size()
        micro_batch = MicroBatch(trainer, step, len(self._parts) * step.ranks + rank, self._uses_count)
        loss = micro_batch.run(partial(method, model, *args, **kwargs))
        self._uses_count = micro_batch.uses_count
        self._parts.append(micro_batch.losses.parts)
        if self._any_split and trainer.accelerator.sync_gradients:
            self._end_step(model)
        return loss

    def _parts_of_all_ranks(self) -> list[list[Part]]:
        """Of each micro-batch in the step."""
        trainer = self._trainer
        if self._ranks == 1:
            return self._parts
        link = Link(None, trainer.args.device)
        own = torch.frombuffer(bytearray(json.dumps(self._parts).encode()), dtype=torch.uint8)
        texts = link.swap(dict.fromkeys(link.peers, own)) | {link.rank: own}
        lists = [json.loads(bytes(texts[rank].tolist())) for rank in range(0, link.ranks, trainer.get_tp_size())]
        return [[Part(*fields) for fields in parts] for micro_batches in lists for parts in micro_batches]

    def _end_step(self, model: torch.nn.Module) -> None:
        factor = losses.correction(self._parts_of_all_ranks(), self._examples)
        if factor != 1:
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
