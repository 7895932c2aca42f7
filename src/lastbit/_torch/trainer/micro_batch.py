"""One call of `training_step`. Its loss becomes its share of the whole step's, so that the ranks' gradients add."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from .count import COUNT, CountUse
from .losses import Losses
from .seeds import Generators, refusal_of_draws, without_draws
from .split import Split
from .trl_compat import plain_output_layer


class MicroBatch:
    """It is given how many micro-batches this rank has had in the step so far.

    Attributes:
        losses: Has the sums in its loss.
    """

    def __init__(self, trainer: Any, split: Split, earlier: int, count_use: CountUse) -> None:
        self.losses = Losses()
        self._trainer = trainer
        self._split = split
        self._number = earlier * split.ranks + split.rank
        self._count_use = count_use
        self._loss: Any = None
        self._ran_backward = False

    def run(self, training_step: Callable[[], Tensor]) -> Tensor:
        """Returns the loss for the logs."""
        trainer = self._trainer
        accelerator = trainer.accelerator
        with (
            self._generators(self._number, "outside the loss") as generators,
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
        if self._split.is_any and generators.have_drawn:
            raise refusal_of_draws("training_step")
        return loss.float()

    def _generators(self, *place: object) -> Generators:
        settings = self._trainer.args
        return Generators(settings.device, settings.seed, self._trainer.state.global_step, *place)

    def _compute_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        forward = partial(self._forward, method, model, _with_wide_count(inputs), *args, **options)
        count = options.get(COUNT)
        # Unless its class says otherwise, a trainer that passes a count takes the loss for scaled.
        if not isinstance(count, Tensor) or getattr(self._trainer, "loss_is_scaled_for_ga", None) is not None:
            self._loss = forward()
            return self._loss
        self._loss = self._count_use.loss(forward, count)
        if self._count_use.is_ignored:
            return self._loss.double() / self._trainer.current_gradient_accumulation_steps
        return self._loss

    def _forward(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """With any split, all micro-batches have one seed, so that they skip the same layers."""
        is_any = self._split.is_any
        with (
            self._generators(None if is_any else self._number),
            without_draws("the model or its loss") if is_any else nullcontext(),
        ):
            return method(model, copy(inputs), *args, **options)

    def _backward(self, method: Callable[..., None], loss: Tensor, **options: Any) -> None:
        """A loss that has been divided since it was computed is taken for a micro-batch's mean."""
        split = self._split
        if split.is_any and loss is not self._loss:
            micro_batches = self._trainer.current_gradient_accumulation_steps * split.ranks
            self.losses.label_share = micro_batches / split.examples
        self._ran_backward = True
        method(loss.double() / split.ranks, **options)


def _with_wide_count(inputs: Any) -> Any:
    """GRPO brings its own count, and divides it by the number of ranks."""
    return {**inputs, COUNT: torch.as_tensor(inputs[COUNT]).double()} if COUNT in inputs else inputs
