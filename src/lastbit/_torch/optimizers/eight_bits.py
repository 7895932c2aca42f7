"""The tensors of 8-bit state: making them, and converting them to and from floats."""

from typing import Any

import torch

from ..._arithmetic.optimizers.block_state import SWAP, block_axis, format_for, scales_shape
from ..._arithmetic.optimizers.optimizer_step import Plan, Slot
from ..._arithmetic.optimizers.rule import Options
from ..._frameworks.torch import access
from ..._frameworks.torch.memory import is_dtensor
from .batch import Batch
from .local_parts import scales_placements


def zeros_like(parameter: Any, dtype: torch.dtype, memory_format: Any = torch.preserve_format) -> Any:
    """Sharded as the parameter is, but of no other subclass."""
    if parameter.layout != torch.strided or parameter.is_nested:
        access.check_storage(parameter, "a parameter")
    if access.is_wrapper(parameter) and not is_dtensor(parameter):
        return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    return torch.zeros_like(parameter, dtype=dtype, memory_format=memory_format)


def zero_blocks(parameter: Any) -> tuple[Any, Any]:
    """Codes and scales that stand for zeros."""
    codes, axis = zeros_like(parameter, torch.uint8, torch.contiguous_format), block_axis(parameter.shape)
    shape = scales_shape(parameter.shape, axis)
    if not is_dtensor(parameter):
        return codes, torch.zeros(shape, dtype=torch.uint8, device=parameter.device)
    from torch.distributed.tensor import zeros

    placements = scales_placements(parameter)
    scales = zeros(shape, dtype=torch.uint8, device_mesh=parameter.device_mesh, placements=placements)
    return codes, scales.to(parameter.device)  # an offloaded parameter is not on its mesh's device


def _swap(name: str, values: Any, codes: Any, scales: Any, key: tuple[int, int]) -> None:
    stored = Slot("parameter", "float32"), Slot("state", format_for(name))
    plan, batch = Plan(SWAP, Options(), (), "float32", stored, False), Batch()
    batch.add(plan, [values, values, codes, scales], (), key, name)
    batch.run()


def pack(name: str, values: Any, key: tuple[int, int]) -> tuple[Any, Any]:
    """The codes and scales of float32 values, which are overwritten."""
    codes, scales = zero_blocks(values)
    _swap(name, values, codes, scales, key)
    return codes, scales


def unpack(name: str, parameter: Any, codes: Any, scales: Any) -> Any:
    """The float32 values. The codes and scales are overwritten."""
    values = zeros_like(parameter, torch.float32, torch.contiguous_format)
    _swap(name, values, codes, scales, (0, 0))
    return values
