"""Clips a model of which only some parameters are sharded, as Trainer clips a whole one."""

import math

import torch
from torch import Tensor

from ..._frameworks.torch.memory import is_dtensor


def clip_mixed_gradients(model: torch.nn.Module, max_norm: float) -> Tensor:
    """Returns their norm. Trainer's own method rounds a norm for each device mesh on the way."""
    parameters = [x for x in model.parameters() if x.grad is not None]
    norms = [torch.linalg.vector_norm(x.grad) for x in parameters]
    total = torch.nn.utils.get_total_norm([norm.full_tensor() if is_dtensor(norm) else norm for norm in norms])
    if max_norm != math.inf:
        for parameter in parameters:
            torch.nn.utils.clip_grads_with_norm_(parameter, max_norm, total)
    return total
