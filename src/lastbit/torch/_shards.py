"""Which elements of a tensor this process holds."""

from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def locate(x: Any, like: Any) -> tuple[Any, int, tuple[int, ...] | None]:
    """The local part of `x`, which is the parameter `like` or has its shape, and where that part lies in the whole.

    Returns:
        A plain tensor that shares the part's memory; the index of its first element, in the C order of the whole; and
        how far the index moves along each of its dimensions, or None if the part is the whole.
    """
    if type(x) in _PLAIN or type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return x, 0, None
    raise TypeError(f"a {type(x).__name__} does not expose its memory; use plain tensors, or torch's own optimizer")
