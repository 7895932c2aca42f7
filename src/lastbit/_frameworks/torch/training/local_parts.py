"""Which elements of a tensor this process holds."""

import math
from typing import Any

from ..memory import is_dtensor


def locate(x: Any, like: Any) -> tuple[Any, int, tuple[int, ...] | None]:
    """The local part of `x`, which is the parameter `like` or has its shape, and where that part lies in the whole.

    Returns:
        A tensor that shares the part's memory; the index of its first element, in the C order of the whole; and
        how far the index moves along each of its dimensions, or None if the part is the whole.
    """
    if not (is_dtensor(x) or is_dtensor(like)):
        return x, 0, None
    from ..dtensor_layout import local_part, spans_of

    if not (is_dtensor(x) and is_dtensor(like)):
        raise TypeError("got both a DTensor and a plain tensor; shard the model before creating its optimizer")
    if (x.device_mesh, x.placements, x.shape) != (like.device_mesh, like.placements, like.shape):
        raise ValueError(
            f"a parameter of shape {tuple(like.shape)} is placed as {like.placements}, but its gradient or state has "
            f"shape {tuple(x.shape)} and {x.placements}; redistribute that to the parameter's mesh and placements"
        )
    spans = spans_of(x)
    if not all(isinstance(span, range) for span in spans):
        raise ValueError(f"{x.placements} leaves gaps within a shard; redistribute the parameter to Shard placements")
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    return local_part(x), sum(span[0] * stride for span, stride in zip(spans, strides, strict=True) if span), strides


def own_part(x: Any) -> Any:
    """`x` itself, or this rank's part of it."""
    return x.to_local() if is_dtensor(x) else x
