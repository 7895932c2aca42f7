"""Sorts calls into kinds, so that torch is asked about each kind once (rehearsal.py).

Two calls are of one kind if their dtypes and options are equal, and their sizes, strides and numbers compare alike. So
a sequence that grows makes no new kind at each length, nor does a schedule at each learning rate.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# Up to here, a whole number may be an axis or an option, so its very value counts.
_SMALL = 8
# The sizes of a number at which torch's checks change their answer.
_LIMITS: list[float] = [0, 1, 2]
_LIMITS += [torch.iinfo(dtype).max for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)]
_LIMITS += [torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
_SIGNED = {sign * float(limit) for limit in _LIMITS for sign in (1, -1)}
# Each limit is a band of its own, and so is each gap between two.
_EDGES = sorted(_SIGNED | {math.nextafter(limit, math.inf) for limit in _SIGNED})


def _band(number: float) -> float:
    """A float that equals no whole number."""
    return bisect_right(_EDGES, number) + 0.5 if number == number else math.inf


def describe(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Arguments with equal descriptions are of one kind. This is quick, but tells all sizes apart."""
    found: list[Hashable] = []
    for x in values:
        if isinstance(x, Tensor):
            found += x.dtype, x.is_cpu or x.device, x.layout, x.shape, x.stride()
        else:
            found.append(_DESCRIBE.get(type(x), type)(x))
    return tuple(found)


_DESCRIBE: dict[type, Callable[[Any], Hashable]] = {
    int: int,
    float: _band,
    list: describe,
    tuple: describe,
    **dict.fromkeys([bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format], str),
}


def axes_in_memory(x: Tensor) -> tuple[int, ...]:
    """From the innermost to the outermost."""
    return tuple(sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis] > 1, -axis)))


def _layout(x: Tensor) -> Hashable:
    """The order of its axes, and whether each repeats, adjoins or leaves a gap after those inside it."""
    steps, extent = [], 1
    for axis in axes_in_memory(x):
        stride = x.stride(axis)
        steps.append((axis, stride == 0, stride < extent, stride > extent))
        extent = stride * x.shape[axis]
    return tuple(steps)


def _whole_numbers(values: Iterable[Any]) -> Iterator[int]:
    for x in values:
        if isinstance(x, Tensor):
            yield from x.shape
        elif isinstance(x, list | tuple):
            yield from _whole_numbers(x)
        elif type(x) is int:
            yield x


def kind_of(values: Sequence[Any]) -> Hashable:
    large = sorted({number for number in _whole_numbers(values) if abs(number) > _SMALL})
    places = {number: _SMALL + 1 + place for place, number in enumerate(large)}

    def kind(x: Any) -> Hashable:
        if isinstance(x, Tensor):
            return x.dtype, x.is_cpu, tuple(places.get(length, length) for length in x.shape), _layout(x)
        if isinstance(x, list | tuple):
            return tuple(map(kind, x))
        return (places.get(x, x), _band(x)) if type(x) is int else describe([x])

    return kind(values)
