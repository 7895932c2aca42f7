"""What optimizers, gradients and `low_precision` all ask of a tensor."""

import torch
from torch import Tensor

from .._frameworks.torch.memory import is_dtensor

FLOAT_NAMES: dict[torch.dtype, str] = {
    getattr(torch, name): name for name in ("bfloat16", "float16", "float32", "float64")
}


def own_part(x: Tensor) -> Tensor:
    """`x` itself, or this rank's part of it."""
    return x.to_local() if is_dtensor(x) else x
