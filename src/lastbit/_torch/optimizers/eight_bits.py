"""The tensors of 8-bit state: making them, and converting them to and from floats."""

import torch
from torch import Tensor

from ..._arithmetic.optimizers.block_state import SWAP, block_axis, format_for, scales_shape
from ..._arithmetic.optimizers.optimizer_step import Plan, Slot
from ..._arithmetic.optimizers.rule import Options
from ..._frameworks.torch import access
from ..._frameworks.torch.memory import is_dtensor
from .batch import Batch
from .local_parts import zero_scales


def zeros_like(
    parameter: Tensor, dtype: torch.dtype, memory_format: torch.memory_format = torch.preserve_format
) -> Tensor:
    """Sharded as the parameter is, but of no other subclass."""
    if parameter.layout != torch.strided or parameter.is_nested:
        access.check_storage(parameter, "a parameter")
    if access.is_wrapper(parameter) and not is_dtensor(parameter):
        return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    return torch.zeros_like(parameter, dtype=dtype, memory_format=memory_format)


def zero_blocks(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales that stand for zeros."""
    codes = zeros_like(parameter, torch.uint8, torch.contiguous_format)
    axis = block_axis(parameter.shape)
    shape = scales_shape(parameter.shape, axis)
    if not is_dtensor(parameter):
        return codes, torch.zeros(shape, dtype=torch.uint8, device=parameter.device)
    return codes, zero_scales(parameter, shape)


def _swap(name: str, values: Tensor, codes: Tensor, scales: Tensor, key: tuple[int, int]) -> None:
    stored = Slot("parameter", "float32"), Slot("state", format_for(name))
    plan = Plan(SWAP, Options(), (), "float32", stored, False)
    batch = Batch()
    batch.add(plan, [values, values, codes, scales], (), key, name)
    batch.run()


def pack(name: str, values: Tensor, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The codes and scales of float32 values, which are overwritten."""
    codes, scales = zero_blocks(values)
    _swap(name, values, codes, scales, key)
    return codes, scales


def unpack(name: str, parameter: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 values. The codes and scales are overwritten."""
    values = zeros_like(parameter, torch.float32, torch.contiguous_format)
    _swap(name, values, codes, scales, (0, 0))
    return values
