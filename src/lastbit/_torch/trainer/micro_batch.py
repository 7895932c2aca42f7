"""One call of `training_step`. Its loss becomes its share of the whole step's, so that the ranks' gradients add."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from .count import Uses
from .losses import Losses
from .seeds import seeded, without_draws
from .trl_compat import plain_output_layer

_COUNT = "num_items_in_batch"


class Step(NamedTuple):
    """
    Attributes:
        ranks: Those that take other data. With tensor parallelism, several processes are one such rank.
        examples: In the whole step.
    """

    number: int
    ranks: int
    examples: int
    any_split: bool


class MicroBatch:
    """
    Attributes:
        losses: Has the sums in its loss.
        uses_count: Whether the loss uses Trainer's count of labels, or None until that has been seen.
    """

    def __init__(self, trainer: Any, step: Step, number: int, uses_count: bool | None) -> None:
        self.uses_count = uses_count
        self._trainer = trainer
        self._step = step
        self._number = number
        self.losses = Losses()
        self._loss: Any = None
        self._ran_backward = False

    def run(self, training_step: Callable[[], Tensor]) -> Tensor:
        """Returns the loss for the logs."""
        trainer = self._trainer
        accelerator = trainer.accelerator
        with (
            seeded(trainer.args.device, trainer.args.seed, self._step.number, self._number, "sampling"),
            patch.object(trainer, "compute_loss", partial(self._compute_loss, trainer.compute_loss)),
            patch.object(accelerator, "backward", partial(self._backward, accelerator.backward)),
            plain_output_layer(),
            self.losses,
        ):
            loss = training_step()
        if not self._ran_backward:
            raise RuntimeError(
                "prepare_trainer cannot scale this loss; call self.accelerator.backward in training_step"
            )
        return loss.float()

    def _compute_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if _COUNT in inputs:  # GRPO's own, which it divides by the number of ranks
            inputs = {**inputs, _COUNT: torch.as_tensor(inputs[_COUNT]).double()}
        forward = partial(self._forward, method, model, inputs, *args)
        count: Any = options.get(_COUNT)
        # Unless its class says otherwise, a trainer that passes a count takes the loss for scaled.
        is_assumed = isinstance(count, Tensor) and getattr(self._trainer, "loss_is_scaled_for_ga", None) is None
        if is_assumed and self.uses_count is None:
            with Uses(count) as uses:
                self._loss = forward(**options)
            self.uses_count = uses.reach(self._loss)
        elif not is_assumed or self.uses_count:
            self._loss = forward(**options)
        if is_assumed and not self.uses_count:
            if self._loss is None or self._step.ranks > 1:  # given a count, Trainer multiplies by the number of ranks
                self._loss = forward(**options | {_COUNT: None})
            return self._loss.double() / self._trainer.current_gradient_accumulation_steps
        return self._loss

    def _forward(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """With any split, all micro-batches have one seed, so that they skip the same layers."""
        step, settings = self._step, self._trainer.args
        with (
            seeded(settings.device, settings.seed, step.number, None if step.any_split else self._number),
            without_draws("the model or its loss") if step.any_split else nullcontext(),
        ):
            return method(model, copy(inputs), *args, **options)

    def _backward(self, method: Callable[..., None], loss: Tensor, **options: Any) -> None:
        """A loss that has been divided since it was computed is taken for a micro-batch's mean."""
        step = self._step
        if step.any_split and loss is not self._loss:
            micro_batches = self._trainer.current_gradient_accumulation_steps * step.ranks
            self.losses.label_share = micro_batches / step.examples
        self._ran_backward = True
        method(loss.double() / step.ranks, **options)
