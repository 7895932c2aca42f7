"""float64 values and Python numbers go into a float of under 32 bits by way of float32.

torch itself does so on x86 up to version 2.13. On ARM, and in later versions, it rounds only once, which gives the
other neighbour when the float32 lies halfway between two. So no kernel of torch's is left to make that conversion.
"""

from collections.abc import Callable, Sequence
from ctypes import c_float
from typing import Any

import torch
from torch import Tensor

from ..arguments import tensors_in
from ..compat import Operator
from ..table import enter
from .common import result_dtype

NARROW = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    and ((dtype.is_floating_point and dtype.itemsize < 4) or (dtype.is_complex and dtype.itemsize < 8))
)
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_LARGEST = torch.finfo(torch.float32).max

Target = Callable[[Sequence[Any], dict[str, Any]], torch.dtype | None]
"""From an operator's arguments, the dtype to which it converts them."""


def to_float32(value: Any) -> Any:
    """Any other kind of argument stays as it is. So does a number that is too large, which is torch's to refuse."""
    if isinstance(value, Tensor):
        return value.to(_SINGLE[value.dtype]) if value.dtype in _SINGLE else value
    if isinstance(value, float):
        return c_float(value).value if abs(value) <= _LARGEST else value
    if isinstance(value, complex):
        return complex(to_float32(value.real), to_float32(value.imag))
    return [to_float32(x) for x in value] if isinstance(value, list) else value


def exceed_float32(values: Sequence[Any]) -> bool:
    """Whether `to_float32` would change any."""
    for value in values:
        kind = type(value)
        if kind is float:
            found = abs(value) <= _LARGEST and c_float(value).value != value
        elif kind is list:
            found = exceed_float32(value)
        elif kind is complex:
            found = exceed_float32([value.real, value.imag])
        else:
            found = kind is not int and getattr(value, "dtype", None) in _SINGLE
        if found:
            return True
    return False


def written(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    """For an operator that makes a tensor, or puts values into its first one."""
    like = kwargs.get("out", args[0])
    return kwargs.get("dtype") or (like.dtype if isinstance(like, Tensor) else torch.get_default_dtype())


def common(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """For an operator that promotes its operands to one dtype."""
    floats = [x for x in tensors_in(args) if x.is_floating_point()]
    return result_dtype(floats) if floats else torch.get_default_dtype()


def of_out(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """For an operator that converts nothing but its result, and that only for an `out=`."""
    return getattr(kwargs.get("out"), "dtype", None)


def _after_float32(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    return operator(*map(to_float32, args), **kwargs)


def converting(names: str, target: Target) -> None:
    """Operators that are exact but for their conversions."""

    def is_exact(*args: Any, **kwargs: Any) -> bool:
        return not exceed_float32(args) or target(args, kwargs) not in NARROW

    options = dict.fromkeys(("in_mode", "takes_operator", "every_form", "integers", "complex"), True)
    enter(names, "exact", exact_if=is_exact, **options)(_after_float32)


def _converts_alike(x: Tensor | float, dtype: torch.dtype | None = None, **_: Any) -> bool:
    return dtype not in NARROW or not exceed_float32([x])


def _copies_alike(target: Tensor, x: Tensor | float, *_: Any, **__: Any) -> bool:
    return _converts_alike(x, target.dtype)


@enter("_to_copy", "exact", exact_if=_converts_alike, in_mode=True, complex=True, integers=True)
def _convert(x: Tensor, **options: Any) -> Tensor:
    return torch.ops.aten._to_copy(to_float32(x), **options)


@enter("copy_", "exact", exact_if=_copies_alike, in_mode=True, complex=True)
def _copy(target: Tensor, x: Tensor, non_blocking: bool = False) -> Tensor:
    return target.copy_(to_float32(x), non_blocking)
