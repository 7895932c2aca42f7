"""The element-wise product of two complex tensors: (ac − bd) + (ad + bc)i, with each step rounded."""

import operator
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import FLOAT64
from ...._arithmetic.formulas.terms import Tracer
from ...._arithmetic.formulas.walks import Layout, walk
from ...._frameworks.torch import access, gpu_queue
from .. import compat
from .plane import in_own_dtype

_by_parts = in_own_dtype(operator.mul)


@lru_cache(256)
def _plan(size: int, *layouts: Layout) -> tuple[Layout, Callable[[int, int, int], None]]:
    from ...._engines.cpu.complex_products import multiplier

    tracer = Tracer()
    found = walk(tracer.graph([tracer.input(FLOAT64) * tracer.input(FLOAT64)]), layouts, ())
    return found.outputs[0], multiplier(size, found.axes)


def _where_they_lie(x: Tensor, y: Tensor) -> Tensor:
    x, y = access.readable(x), access.readable(y)
    layout, multiply = _plan(x.itemsize, Layout(x.shape, x.stride()), Layout(y.shape, y.stride()))
    out = torch.empty_strided(*layout, dtype=x.dtype, device=x.device)
    multiply(x.data_ptr(), y.data_ptr(), out.data_ptr())
    return out


def complex_product(x: Tensor, y: Tensor) -> Tensor:
    """They have one dtype and one device. The CPU has a kernel of its own, for speed."""
    if x.is_cpu and x.dtype is not torch.complex32 and x.numel() and y.numel() and not gpu_queue.available("cpu"):
        return compat.outside_modes(_where_they_lie, x, y)
    return _by_parts(x, y)
