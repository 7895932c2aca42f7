"""The one call for Hugging Face's `Trainer`."""

from functools import partial
from typing import Literal, TypeVar

import torch

from .._api.arguments import choice
from ._gradients import exact_gradients

T = TypeVar("T")

_MARK = "_lastbit_split"


def prepare_trainer(trainer: T, split: Literal["any", "fixed"] = "any") -> T:
    """Make transformers' `Trainer`, or one of TRL's, train to the same bits however its steps are split.

    Call it once, before `train()`, and train in the reproducible mode. It returns the same trainer.
    [Trainer](../trainer.md) says what it changes.

    Args:
        trainer: Its gradients become exact, and its loss gets the same scale on any number of ranks.
        split: With `"any"`, only the number of examples in a step matters, and what cannot work so is refused, such
            as dropout. With `"fixed"`, the size of a micro-batch matters too, and each has its own random numbers.
    """
    from transformers import Trainer

    from .._torch.trainer import refusals, steps

    choice("split", split, ("any", "fixed"))
    if not isinstance(trainer, Trainer):
        raise TypeError(f"prepare_trainer takes a Trainer of transformers or TRL, not a {type(trainer).__name__}")
    if (before := getattr(trainer, _MARK, None)) is None:
        refusals.check(trainer, split == "any")
        steps.Steps(trainer, split == "any", partial(_make_exact, split))
        setattr(trainer, _MARK, split)
    elif before != split:
        raise ValueError(f"this trainer was prepared with split={before!r}; make a new one for split={split!r}")
    return trainer


def _make_exact(split: Literal["any", "fixed"], model: torch.nn.Module) -> None:
    from torch.distributed.fsdp import FSDPModule

    gradients = exact_gradients(model.parameters(), split=split)
    if any(isinstance(each, torch.nn.parallel.DistributedDataParallel | FSDPModule) for each in model.modules()):
        gradients.attach(model, op="sum")
