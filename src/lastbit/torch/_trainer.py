"""The optimizer that Hugging Face's `TrainingArguments` ask for."""

import copy
from typing import Any

import torch

from ._classes import SGD, Adagrad, AdamW, RMSprop
from ._low_precision import low_precision

_NAMESAKES: dict[type, type] = {getattr(torch.optim, kind.__name__): kind for kind in (AdamW, SGD, Adagrad, RMSprop)}
_EIGHT_BIT = "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"


def trainer_optimizer(model: torch.nn.Module, args: Any, **options: Any) -> torch.optim.Optimizer:
    """The optimizer that transformers' `Trainer` would make from `args`, in a form that trains in 16 bits.

    It has Trainer's own groups, rate, betas, epsilon and weight decay, and `args.seed` decides its noise. Pass it as
    `Trainer(model, args, optimizers=(optimizer, None))`.

    Args:
        model: The model that Trainer is given.
        args: A `TrainingArguments`. Its `optim` gives lastbit's `AdamW`, `SGD`, `Adagrad` or `RMSprop`, or any other
            optimizer inside `low_precision`. An 8-bit AdamW gives lastbit's, with `state_dtype="8bit"`.
        options: More arguments for lastbit's optimizer or for `low_precision`, such as `state_dtype`.

    The parameters that are spared weight decay are those that `Trainer` itself spares, and not those of a subclass.
    """
    from transformers import Trainer, TrainingArguments

    if not (isinstance(model, torch.nn.Module) and isinstance(args, TrainingArguments)):
        raise TypeError(
            f"trainer_optimizer takes a module and TrainingArguments, not a {type(model).__name__} and a "
            f"{type(args).__name__}"
        )
    options = {"seed": args.seed, **options}
    name = getattr(args.optim, "value", args.optim)
    if name in _EIGHT_BIT:  # so that the library which it names need not be installed
        args = copy.copy(args)
        options = {"state_dtype": "8bit", **options}
        args.optim = "adamw_torch"
    kind, settings = Trainer.get_optimizer_cls_and_kwargs(args, model)
    own = _NAMESAKES.get(kind)
    # Trainer's constructor would move the model, reseed torch and start its loggers. This method needs none of that.
    trainer = object.__new__(Trainer)
    trainer.model = model
    trainer.args = args
    trainer.optimizer = None
    trainer.optimizer_cls_and_kwargs = (own, settings | options) if own else (kind, settings)
    optimizer = trainer.create_optimizer()
    held = {id(x) for group in optimizer.param_groups for x in group["params"]}
    if any(x.requires_grad and id(x) not in held for x in model.parameters()):
        raise ValueError(f"optim={name!r} updates weights outside its step, which lastbit cannot see; choose another")
    return optimizer if own else low_precision(optimizer, **options)
