"""The same bits from any PyTorch model, and drop-in optimizers that train in bfloat16 with float32's results."""

from .._frameworks.torch import operations as _operations  # noqa: F401  (defines the op that exported graphs hold)
from ._average import ExponentialAverage
from ._classes import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RMSprop
from ._distributed import all_reduce, all_reduce_hook
from ._functions import clip_grad_norm_, stochastic_add_, stochastic_copy_
from ._gradients import ExactGradients, exact_gradients
from ._logs import log_operators
from ._low_precision import LowPrecision, low_precision
from ._prepare_trainer import prepare_trainer
from ._reproducible import disable, enable, reproducible
from ._trainer import trainer_optimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ExactGradients",
    "ExponentialAverage",
    "LowPrecision",
    "NAdam",
    "RMSprop",
    "all_reduce",
    "all_reduce_hook",
    "clip_grad_norm_",
    "disable",
    "enable",
    "exact_gradients",
    "log_operators",
    "low_precision",
    "prepare_trainer",
    "reproducible",
    "stochastic_add_",
    "stochastic_copy_",
    "trainer_optimizer",
]

for _class in (ExactGradients, ExponentialAverage, LowPrecision, log_operators, reproducible):
    _class.__module__ = __name__
