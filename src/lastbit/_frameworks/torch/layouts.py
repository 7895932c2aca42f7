"""A cast keeps the strides of a dense tensor whose axes are permuted, such as one in channels-last order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._operations.base import Operation
from ..._operations.rounding import Cast
from . import access


def is_cast(operation: Operation) -> bool:
    return isinstance(operation, Cast) and getattr(operation, "part", None) != "scales"


def is_permuted(x: Any) -> bool:
    """Whether `x` fills its memory without gaps, but not in C order."""
    axes = [axis for axis, length in enumerate(x.shape) if not _holds(length == 1)]
    size, permuted = 1, False
    while axes:
        axis = next((axis for axis in reversed(axes) if _holds(x.stride(axis) == size)), None)
        if axis is None or _holds(x.shape[axis] == 0):
            return False
        size, permuted = size * x.shape[axis], permuted or axis != axes[-1]
        axes.remove(axis)
    return permuted


def _holds(condition: bool | torch.SymBool) -> bool:
    """False, too, if it depends on a size that the compiler cannot know."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def run_in_layout(run: Callable[[Operation, Sequence[Any]], Any], operation: Operation, tensors: Sequence[Any]) -> Any:
    """As `run`, whose results are contiguous, but in the first tensor's layout if the operation keeps it."""
    x = tensors[0]
    if x.is_contiguous() or not (is_cast(operation) and is_permuted(x)):
        return run(operation, tensors)
    if type(operation) is Cast and len(tensors) == 1:  # no element's result depends on its position
        access.check_storage(x, "a tensor")
        result = run(operation, [x.detach().permute(sorted(range(x.ndim), key=x.stride, reverse=True))])
        return result.as_strided(x.shape, x.stride()).detach()  # autograd must not take it for a view
    return access.plain_copy(run(operation, tensors), x.stride())
