"""Runs a 16-bit torch model in float32, without changing it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._tree import map_leaves

_NARROW = (torch.bfloat16, torch.float16)


def _wide(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return torch.float32 if x in _NARROW else x
    return x.float() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.dtype in _NARROW else x


class Widening(TorchFunctionMode):
    """Gives each operation float32 in place of its 16-bit tensors and dtypes, but for a tensor that it writes to."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("bfloat16", "half"):
            return args[0].float()
        in_place = name in ("__setitem__", "__get__", "size", "dim") or (name.endswith("_") and not name.endswith("__"))
        rest, options = map_leaves(_wide, (args[in_place:], kwargs or {}))
        return func(*args[:in_place], *rest, **options)
