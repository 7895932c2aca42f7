"""Which elements of a tensor this process holds."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._arithmetic.optimizers.block_state import BLOCK, block_axis
from ..._frameworks.torch.memory import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def locate(x: Tensor, like: Tensor) -> tuple[Tensor, int, tuple[int, ...] | None]:
    """The local part of `x`, which is the parameter `like` or has its shape, and where that part lies in the whole.

    Returns:
        A tensor that shares the part's memory; the index of its first element, in the C order of the whole; and
        how far the index moves along each of its dimensions, or None if the part is the whole.
    """
    if not (is_dtensor(x) or is_dtensor(like)):
        return x, 0, None
    from ..._frameworks.torch.dtensor_layout import local_part, spans_of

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


def scales_placements(parameter: "DTensor") -> tuple["Placement", ...]:
    """How the scales of a DTensor's 8-bit state are placed. Every rank refuses if any shard would cut a block."""
    from torch.distributed.tensor import Replicate

    from ..._frameworks.torch.dtensor_layout import split_axes

    shape = parameter.shape
    blocks = block_axis(parameter.shape)
    axes = [-1 if axis is None else axis + len(shape) for axis in split_axes(parameter)]
    for axis in range(blocks, len(shape)):
        shards = math.prod(size for size, split in zip(parameter.device_mesh.shape, axes, strict=True) if split == axis)
        if shards > 1 and (axis > blocks or shape[axis] % shards or math.prod(shape[axis:]) // shards % BLOCK):
            raise ValueError(
                f"{shards} shards along axis {axis} of a parameter of shape {tuple(shape)} would cut the blocks of "
                f"{BLOCK} in its 8-bit state; shard it along axis 0, or give its group state_dtype=torch.bfloat16"
            )
    return tuple(Replicate() if axis > blocks else each for each, axis in zip(parameter.placements, axes, strict=True))


def zero_scales(parameter: "DTensor", shape: tuple[int, ...]) -> Tensor:
    """The first scales of a DTensor's 8-bit state."""
    from torch.distributed.tensor import zeros

    placements = scales_placements(parameter)
    scales = zeros(shape, dtype=torch.uint8, device_mesh=parameter.device_mesh, placements=placements)
    return scales.to(parameter.device)  # an offloaded parameter is not on its mesh's device


def locate_scales(scales: Tensor, parameter: Tensor) -> Tensor:
    """The local part of the scales of a parameter's 8-bit state."""
    if not (is_dtensor(scales) and is_dtensor(parameter)):
        return locate(scales, parameter)[0]
    from ..._frameworks.torch.dtensor_layout import local_part

    if (scales.device_mesh, scales.placements) != (parameter.device_mesh, wanted := scales_placements(parameter)):
        raise ValueError(
            f"the scales of a parameter's state are placed as {scales.placements}; "
            f"redistribute them to the parameter's mesh, as {wanted}"
        )
    return local_part(scales)
