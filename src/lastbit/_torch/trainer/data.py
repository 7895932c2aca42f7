"""Gives each step the same examples, on any number of ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, Sampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..._tree import leaves
from .seeds import seeded, without_draws

_CPU = torch.device("cpu")
_SAMPLED = 1024


@dataclass
class Epoch:
    """What the sampler and the collator share. A DataLoader's worker has a copy."""

    seed: int
    number: int = 0


class WholeSteps(Sampler[int]):
    """Fills an epoch's last step with its first examples, or drops that step.

    Trainer does so only for the last micro-batch of each rank, and so by an amount that depends on the split.
    """

    def __init__(self, sampler: Any, epoch: Epoch, step_size: int, drop_last: bool) -> None:
        self._sampler = sampler
        self._epoch = epoch
        steps, rest = divmod(len(sampler), step_size)
        self._length = step_size * (steps + bool(rest and not drop_last))
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size = step_size

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        self._epoch.number = epoch

    def __iter__(self) -> Iterator[int]:
        """In the order that Trainer would shuffle them."""
        self._sampler.generator = torch.Generator().manual_seed(self._epoch.seed + self._epoch.number)
        return islice(cycle(self._sampler), self._length)


def in_whole_steps(sampler: object, epoch: Epoch, step_size: int, drop_last: bool) -> object:
    """Any other sampler, such as GRPO's, makes its own steps."""
    if type(sampler) in (RandomSampler, SequentialSampler, LengthGroupedSampler):
        return WholeSteps(sampler, epoch, step_size, drop_last)
    return sampler


@dataclass
class Collator:
    """Ties a collator's random numbers to the micro-batch's examples, as it cannot know that micro-batch's place."""

    collate: Callable[[Sequence[Any]], Any]
    epoch: Epoch
    may_draw: bool

    def __call__(self, examples: Sequence[Any]) -> Any:
        if self.may_draw:
            with seeded(_CPU, self.epoch, [_sample_of(leaf) for _, leaf in leaves(examples)]):
                return self.collate(examples)
        with without_draws("the data collator"):
            return self.collate(examples)


def _sample_of(x: object) -> object:
    """Some of its values. Other objects are left out, as their text may hold an address."""
    if isinstance(x, torch.Tensor | np.ndarray):
        return x.reshape(-1)[:_SAMPLED].tolist()
    return x if isinstance(x, str | int | float) else None
