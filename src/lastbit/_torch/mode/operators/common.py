"""What the entries share: the dtypes in which formulas work, and calls to lastbit's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce, wraps
from typing import Any

import torch
from torch import Tensor

from ...._frameworks.torch.dispatch import run_in_layout
from ...._operations.base import Operation
from .. import compat
from ..arguments import is_inexact, map_tensors, tensors_in
from ..table import TABLE, formula

WIDE = torch.float32, torch.float64
promote_types = cache(torch.promote_types)  # which is an operator, and so is slow in the mode
Dims = int | list[int] | tuple[int, ...] | None


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kernel(operation: Operation, *tensors: Tensor) -> Tensor:
    """One of lastbit's operations. Only an entry that runs outside the mode may call it."""
    return run_in_layout(operation, tensors)


def positive_zeros(x: Tensor) -> Tensor:
    """Turn −0 into +0, in place. Which zero wins a tie varies, and so does the sign of a sum with zeros for padding."""
    return x.add_(0) if x.is_floating_point() else x


def as_real(x: Tensor) -> Tensor:
    """A complex tensor's parts, along a new last axis.

    Within an entry, most operators ignore the mark that `conj()` leaves on a view. This does not.
    """
    return torch.view_as_real(x.resolve_conj())


def widen(x: Tensor) -> Tensor:
    """float32 in place of a narrower float."""
    return x.float() if x.itemsize < 4 and x.is_floating_point() else x


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Outside the mode too, float64 reaches a float of under 32 bits by way of float32 (narrowing.py)."""
    if x.dtype is dtype:
        return x
    return (x.float() if x.dtype is torch.float64 and dtype.is_floating_point and dtype.itemsize < 4 else x).to(dtype)


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Widen each 16-bit argument, and round the first result to the dtype of the first float. Any other results are
    statistics for the backward pass, which stay wide, or gradients, which autograd rounds."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        dtype = next((x.dtype for x in tensors_in(args) if x.is_floating_point()), None)
        results = function(*map_tensors(widen, args), **kwargs)
        if dtype is None or dtype in WIDE or results is NotImplemented:
            return results
        if isinstance(results, Tensor):
            return results.to(dtype)
        return None if results[0] is None else results[0].to(dtype), *results[1:]

    return run


def like_first(result: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """A wide result, rounded as `in_float32` rounds it for these arguments."""
    dtype = next(x.dtype for x in tensors if x.is_floating_point())
    return result if dtype in WIDE else narrow(result, dtype)


def result_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """As torch promotes floats: a tensor with no dimensions counts only among its like."""
    floats = [x for x in tensors if is_inexact(x)]
    dtype = reduce(promote_types, [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats])
    return promote_types(dtype, torch.complex32) if any(map(Tensor.is_complex, floats)) else dtype


def promoted(function: Callable[..., Any], least: torch.dtype = torch.float32) -> Callable[..., Any]:
    """For an element-wise function: give all its tensors one wide dtype and one device, and round at the end."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [x for x in args if isinstance(x, Tensor)]
        dtype, device = tensors[0].dtype, tensors[0].device
        if tensors[1:]:
            dtype, device = result_dtype(tensors), next((x.device for x in tensors if not x.is_cpu), device)
        wide = promote_types(dtype, least) if dtype is torch.float64 or dtype.is_complex else least

        def convert(x: Tensor) -> Tensor:
            return x.to(device, wide) if x.device != device and not x.ndim else narrow(x, wide)

        return narrow(function(*map_tensors(convert, args), **kwargs), dtype)

    return run


def pointwise(names: str, least: torch.dtype = torch.float32, **options: Any) -> Callable[[Any], Any]:
    """Enter an element-wise formula. The function itself is returned, for other formulas to call."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        formula(names, **options)(promoted(function, least))
        return function

    return register


def composite(names: str) -> None:
    """Operators whose kernel in torch only calls other operators, whatever the device."""
    formula(names, takes_operator=True, integers=True, complex=True, as_the_caller=True)(compat.run_composite)


def is_complex(x: object) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def with_complex(name: str, run: Callable[..., Tensor]) -> None:
    """Give an entry a form for the calls that have a complex argument. It is in the mode if the entry is."""
    entry = TABLE[name]

    def either(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (run if any(map(is_complex, args)) else real)(*args, **kwargs)

    assert entry.run is not None
    in_place = entry.in_place and partial(either, entry.in_place)
    TABLE[name] = replace(entry, run=partial(either, entry.run), in_place=in_place, complex=True)


def axes_of(x: Tensor, dims: Dims) -> tuple[int, ...]:
    """Counted from the end, as lastbit's operations take them. None or an empty list means all."""
    return _axes(x.ndim, (dims,) if isinstance(dims, int) else tuple(dims or ()))


@cache
def _axes(rank: int, listed: tuple[int, ...]) -> tuple[int, ...]:
    if not listed:
        return tuple(range(-rank, 0))
    bound = max(rank, 1)
    axes = {dim % bound - bound for dim in listed if -bound <= dim < bound}
    if len(axes) < len(listed):
        raise IndexError(f"the dimensions {list(listed)} repeat, or are out of range for {rank}")
    return tuple(sorted(axes)) if rank else ()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as a tensor that broadcasts along one axis of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - axis - 1))


def memory_format(x: Tensor) -> torch.memory_format:
    """The layout that torch gives to the images that it computes from this one."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return last if last and not x.is_contiguous() and x.is_contiguous(memory_format=last) else torch.contiguous_format


def each_axis(values: Sequence[int], count: int) -> list[int]:
    """A setting for each spatial axis, where one may stand for all."""
    return list(values) * (count if len(values) == 1 else 1)
