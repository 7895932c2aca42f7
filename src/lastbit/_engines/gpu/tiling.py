"""Arranges tensors as rows, and cuts those into tiles and segments."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._arithmetic.casts.conversion import CastSpec
from ..._arithmetic.formats import BFLOAT16, FLOATS, Format
from .compiler import Device, Tensor, ceiling
from .elementwise import convert_tensor
from .limbs import Layout
from .reading import GROUP, UNROLL, Walk
from .tables import Table
from .triton_ops import ALIGNMENT

# Reading across rows pays once a slice holds this many elements; smaller ones are transposed first.
SLICE = 512
TILE = 512
# About this many programs keep a large GPU busy to the end.
PROGRAMS = 4096
# Rows are cut only into segments of at least the first number of turns. The second keeps limbs from overflowing.
FEWEST_TURNS, _MOST_TURNS = 16, 1 << 12
# The most scratch memory, in bytes, for programs that have cells of their own.
_OWN_CELLS = 1 << 25


class Part(NamedTuple):
    """One launch of each kernel that reads the input."""

    walk: Walk
    programs: int
    segments: int
    words: tuple[int, ...]  # as `Segments` takes them

    def own_cells(self, device: Device) -> tuple[int, int, int]:
        """The address of cells for each program of a launch, the programs that those stand for, and their number."""
        size = 8 * self.walk.rows * Layout.of_walk(self.walk).size
        launched = min(self.programs, _OWN_CELLS // size)
        return device.scratch(launched * size), self.programs, launched


def _power(limit: int, choices: Sequence[int]) -> int:
    """The smallest choice that reaches the limit, or else the largest. Each choice costs a compilation."""
    return next((choice for choice in choices if choice >= limit), choices[-1])


def _turns(total: int, pieces: int) -> int:
    return min(max(ceiling(total, pieces), FEWEST_TURNS), _MOST_TURNS)


@lru_cache(maxsize=1024)
def _cut(
    term: str, dtypes: tuple[str, ...], aligned: bool, shape: tuple[int, int, int], shortest: int
) -> tuple[Walk, int, int, tuple[int, int, int]]:
    (outer, length, inner), source = shape, FLOATS[dtypes[0]]
    second = FLOATS.get(dtypes[-1]) if term == "product" else None, dtypes[-1] == "bool"
    if inner > 1:
        rows = _power(inner, (4, 16, 64))
        walk = Walk(source, term, "across", aligned and inner % GROUP == 0, rows, TILE // rows, *second)
        tiles = outer * ceiling(inner, rows)
    else:
        # Adding up lanes is slow, so use few, as long as there are rows enough to fill the GPU.
        lanes = _power(max(min(length // 2, 16), length // (16 if outer >= PROGRAMS else 2)), (2, 4, 16, 128, TILE))
        walk = Walk(source, term, "along", aligned and length % GROUP == 0, TILE // lanes, lanes, *second)
        tiles = ceiling(outer, walk.rows)
    turns = _turns(ceiling(length, walk.stride), PROGRAMS // tiles if tiles < PROGRAMS // 4 else 1)
    turns = max(turns, ceiling(shortest, walk.stride))
    segments = ceiling(length, turns * walk.stride)
    return walk, tiles * segments, segments, (inner if inner > 1 else outer, length, turns)


def summable(device: Device, x: Tensor) -> tuple[Tensor, Format]:
    """bfloat16 holds every value of every 8-bit float, and booleans."""
    if device.dtype(x) == "bool":
        return device.empty(x.shape, "bfloat16").copy_(x), BFLOAT16
    source = FLOATS[str(device.dtype(x))]
    return (
        (x, source) if x.itemsize > 1 else (convert_tensor(device, CastSpec(source, BFLOAT16), x, "bfloat16"), BFLOAT16)
    )


def readable_dtypes(device: Device, term: str, tensors: Sequence[Tensor]) -> tuple[str, ...] | None:
    """The dtypes in which kernels read an input, and its second factor or its mask; or None if they cannot."""
    names = []
    for index, x in enumerate(tensors):
        name, is_mask = str(device.dtype(x)), index and term != "product"
        if name != "bool" and (is_mask or name not in FLOATS):
            return None
        names.append(name if is_mask or x.itemsize > 1 else "bfloat16")
    return tuple(names)


def _is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    size = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != size:
            return False
        size *= shape[axis]
    return True


@lru_cache(maxsize=1024)
def _arrange(
    shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...]
) -> tuple[tuple[int, ...] | None, tuple[int, int, int]]:
    """An order of the axes, if any must move, and the shape in it. Those reduced become the middle one of three.

    Kept axes stay in order, and the others may take any order and any place among them.
    """
    every = tuple(range(-len(shape), 0))
    kept, reduced = [axis for axis in every if axis not in axes], sorted(axes, key=lambda axis: -strides[axis])
    length = math.prod(shape[axis] for axis in axes)
    for cut in reversed(range(len(kept) + 1)):
        order, inner = (*kept[:cut], *reduced, *kept[cut:]), math.prod(shape[axis] for axis in kept[cut:])
        if _is_dense(shape, strides, order) and (inner == 1 or inner * length >= SLICE):
            break
    else:
        order, inner = (*kept, *reduced), 1
    return None if order == every else order, (math.prod(shape) // (length * inner), length, inner)


def _is_one_row(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether all rows are the same, as after broadcasting."""
    return all(axis in axes or x.shape[axis] == 1 or not x.stride(axis) for axis in range(-x.ndim, 0))


def rows_of(
    device: Device,
    term: str,
    tensors: Sequence[Tensor],
    dtypes: tuple[str, ...],
    axes: tuple[int, ...],
    shortest: int = 0,
) -> Part:
    """The rows along some axes of one or two tensors, which have one shape, not empty, and these `readable_dtypes`."""
    if term == "product" and _is_one_row(tensors[0], axes) and not _is_one_row(tensors[1], axes):
        tensors, dtypes = tensors[::-1], dtypes[::-1]
    order, shape = _arrange(tensors[0].shape, tensors[0].stride(), axes)
    moves = len(tensors) == 1 or shape[2] > 1 or not _is_one_row(tensors[1], axes)
    addresses = [0, 0]
    for index, x in enumerate(tensors):
        if index and not moves:
            x = x[tuple(slice(None if axis in axes else 1) for axis in range(-x.ndim, 0))]
        x = x if order is None else x.permute(order)
        addresses[index] = device.hold(x if x.itemsize > 1 or dtypes[index] == "bool" else summable(device, x)[0])
    x, y = addresses
    walk, programs, segments, sizes = _cut(term, dtypes, (x | y) % ALIGNMENT == 0, shape, shortest)
    return Part(walk, programs, segments, (x, *sizes, y, int(moves)))


def map_rows(device: Device, x: Tensor, axis: int, dtype: str, fill: Callable[[Part, int, int], None]) -> Tensor | None:
    """A contiguous result in the shape of `x`, from `fill(part, rows, out)`, which lays it out as the part's input is;
    or None unless both are floats."""
    if (dtypes := readable_dtypes(device, "sum", [x])) is None or dtype not in FLOATS:
        return None
    out, length = device.empty(x.shape, dtype), x.shape[axis]
    if not x.numel():
        return out
    order = _arrange(x.shape, x.stride(), (axis,))[0]
    view = out if order is None else out.permute(order)
    dense = view if view.is_contiguous() else device.empty(view.shape, dtype)
    # Each segment merges the sums of the others, so they must be few beside its elements.
    fill(rows_of(device, "sum", [x], dtypes, (axis,), 2 * math.isqrt(length)), x.numel() // length, dense.data_ptr())
    if dense is not view:
        view.copy_(dense)
    return out


def _dense_address(device: Device, x: Tensor) -> int:
    """The address of the same elements, contiguous, in any order."""
    return device.hold(x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)))


def one_row_of_squares(device: Device, tensors: Sequence[Tensor]) -> tuple[list[Part], list[Format], int] | None:
    """All the tensors as one row, the formats in which they are read, and the row's length; or None unless all are
    floats on this device."""
    groups = device.by_dtype(tensors)
    if any(name not in FLOATS for name in groups):
        return None
    arrays: dict[Format, list[tuple[int, int]]] = defaultdict(list)
    for name, group in groups.items():
        source = FLOATS[str(name)]
        if source.bits <= 8:
            group, source = [summable(device, x)[0] for x in group], BFLOAT16
        arrays[source] += [
            (x.data_ptr() if x.is_contiguous() else _dense_address(device, x), size)
            for x in group
            if (size := x.numel())
        ]
        device.keep(group)
    count, stride = sum(size for group in arrays.values() for _, size in group), TILE * UNROLL
    turns, parts = _turns(ceiling(count, stride), PROGRAMS), []
    for source, found in arrays.items():
        starts, sizes = np.array(found, np.int64).reshape(-1, 2).T
        whole = np.where(starts % ALIGNMENT, 0, sizes - sizes % GROUP)
        for aligned, start, length in (
            (True, starts, whole),
            (False, starts + whole * source.bits // 8, sizes - whole),
        ):
            if (some := length > 0).any():
                table = Table.of(-(-length[some] // (turns * stride)), start[some], length[some])
                words = *table.upload(device), 0, turns, 0, 0
                parts.append(
                    Part(Walk(source, "square", "table", aligned, 1, TILE), table.programs, table.programs, words)
                )
    return parts, list(arrays), count
