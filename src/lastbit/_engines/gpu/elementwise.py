"""The loops around the conversion rule and the fused optimizer step.

Each has two kernels. In the grouped one a thread takes eight adjacent elements, with wide loads and one block of the
generator. The other takes any elements at all: the last few of an array, and arrays whose groups are out of line.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arithmetic import fused
from ..._arithmetic.conversion import Conversion, convert, prepare
from ..._arithmetic.formats import FORMATS, storage_bits
from ..._arithmetic.random import Stream
from ..symbolic import Value
from .compiler import Device, ceiling, kernel
from .tables import Table, look_up
from .tiles import ALIGNMENT, U64, Tiles

_GROUP = 8
_ROWS = 128
_UPDATE_STEPS = 4


def _tile_size(grouped: bool) -> int:
    return _ROWS * _GROUP if grouped else _ROWS


class _Tile:
    """Some adjacent elements, as rows of one group or of one element."""

    def __init__(self, ops: Tiles, grouped: bool, number: Value, size: Value) -> None:
        columns = _GROUP if grouped else 1
        rows, self._column = ops.iota(_ROWS, columns)
        self._ops, self._grouped = ops, grouped
        self.starts = (number * _ROWS + rows) * columns
        self._positions, self._inside = self.starts + self._column, self.starts < size

    def _array(self, address: Value, bits: int) -> Value:
        return self._ops.array(address, f"uint{bits}", self._grouped)

    def load(self, address: Value, bits: int, width: int) -> Value:
        return self._ops.resize(self._ops.load(self._array(address, bits), self._positions, self._inside), width)

    def store(self, address: Value, bits: int, codes: Value) -> None:
        self._ops.store(self._array(address, bits), self._positions, codes, self._inside)

    def stream(self, alg: str, key: Sequence[Value], indices: Value) -> Stream:
        """From the index of each row's first element. Written so, the compiler sees that a group shares a block."""
        key0, key1, low, high = (self._ops.resize(x, 32) for x in (*key, indices, indices >> 32))
        if self._grouped:
            low = (low & -_GROUP) | self._ops.resize(self._column, 32)
        return Stream(alg, (key0, key1), low, high)


def _grouped_part(size: int, addresses: Sequence[int], in_line: bool) -> int:
    """How many elements, from the first on, can go in groups."""
    return size - size % _GROUP if in_line and math.gcd(*addresses) % ALIGNMENT == 0 else 0


@kernel
def _convert(job: Conversion, grouped: bool, stored_keys: bool) -> Callable[..., None]:
    recipe, target = prepare(job)

    def body(ops: Tiles, x: Value, out: Value, size: Value, key0: Value, key1: Value, offset: Value) -> None:
        tile, stream = _Tile(ops, grouped, ops.program(), size), None
        if stored_keys:
            keys, length = ops.array(key0, U64), key1
            run = tile.starts / length
            key0, key1, low, high = (ops.load(keys, run * 4 + index, tile.starts < size) for index in range(4))
            offset = low + (high << 32) - run * length
        if job.alg:
            stream = tile.stream(job.alg, (key0, key1), offset + tile.starts)
        codes = tile.load(x, storage_bits(job.source), recipe.width)
        tile.store(out, recipe.stored_bits, convert(ops, recipe, target, codes, stream))

    return body


def convert_array(
    device: Device, job: Conversion, x: int, out: int, size: int, key: Sequence[int] = (0, 0), offset: int = 0
) -> None:
    """Convert the contiguous elements at one address into those at another."""
    part = _grouped_part(size, (x, out), offset % _GROUP == 0)
    for grouped, start, count in ((True, 0, part), (False, part, size - part)):
        if count:
            places = x + start * storage_bits(job.source) // 8, out + start * prepare(job)[0].stored_bits // 8
            programs = ceiling(count, _tile_size(grouped))
            device.launch(_convert(job, grouped, False), programs, *places, count, *key, offset + start)


def convert_runs(device: Device, job: Conversion, x: int, out: int, size: int, keys: int, length: int) -> None:
    """Each run of `length` elements has four 64-bit words at `keys`: its key's two halves, and then its offset's."""
    device.launch(_convert(job, False, True), ceiling(size, _tile_size(False)), x, out, size, keys, length, 0)


@kernel
def _update(plan: fused.Plan, grouped: bool, rank: int) -> Callable[..., None]:
    bits = [FORMATS[slot.dtype].bits for slot in plan.operands]
    width = FORMATS[plan.working].bits
    length = 5 + len(bits) + len(plan.coefficients) + 2 * rank

    def body(ops: Tiles, table: Value, count: Value) -> None:
        number, field = look_up(ops, table, count, length)
        fields = map(field, range(length))
        skipped, size, base, *key = (next(fields) for _ in range(5))
        addresses = [next(fields) for _ in bits]
        coefficients = [ops.from_bits(ops.resize(next(fields), width)) for _ in plan.coefficients]
        axes = [(next(fields), next(fields)) for _ in range(rank)]

        def indices(positions: Value) -> Value:
            total = base
            for axis_length, stride in reversed(axes[1:]):
                outer = positions / axis_length
                total, positions = total + (positions - outer * axis_length) * stride, outer
            return total + positions * axes[0][1]

        def step(tile_number: Value) -> None:
            tile = _Tile(ops, grouped, tile_number, size)
            stream = tile.stream("philox", key, indices(tile.starts + skipped)) if plan.draws else None
            codes = [tile.load(address, n, width) for address, n in zip(addresses, bits, strict=True)]
            results = fused.step(ops, plan, codes, coefficients, stream)
            for address, n, result in zip(addresses[1:], bits[1:], results, strict=True):
                tile.store(address, n, result)

        tiles = (size + (_tile_size(grouped) - 1)) / _tile_size(grouped)
        ops.loop(number * _UPDATE_STEPS, ops.minimum((number + 1) * _UPDATE_STEPS, tiles), step)

    return body


def _in_line(base: int, axes: Sequence[tuple[int, int]]) -> bool:
    """Whether each group in memory has the indices of one block of the generator."""
    *outer, (length, stride) = axes
    if stride != 1 or base % _GROUP:
        return False
    return not outer or not (length % _GROUP or any(step % _GROUP for _, step in outer))


def update(device: Device, plan: fused.Plan, jobs: Sequence[fused.Job], address_of: Callable[[Any], int]) -> None:
    """Run the jobs in place. The number of launches depends on the kinds of layout, and not on the number of jobs."""
    tables: dict[tuple[bool, int], Table] = defaultdict(Table)
    codes: dict[int, list[int]] = {}
    sizes, draws = [FORMATS[slot.dtype].bits // 8 for slot in plan.operands], plan.draws
    for tensors, coefficients, key, (base, axes, size) in jobs:
        if id(coefficients) not in codes:
            array = np.array(coefficients, plan.working)
            codes[id(coefficients)] = array.view(f"u{array.itemsize}").tolist()
        addresses = list(map(address_of, tensors))
        layout = [word for axis in axes for word in axis] if draws else []
        part = _grouped_part(size, addresses, not draws or _in_line(base, axes))
        for grouped, start, count in ((True, 0, part), (False, part, size - part)):
            if count:
                places = [a + start * n for a, n in zip(addresses, sizes, strict=True)] if start else addresses
                record = start, count, base, *key, *places, *codes[id(coefficients)], *layout
                tables[grouped, len(layout) // 2].add(ceiling(count, _tile_size(grouped) * _UPDATE_STEPS), record)
    for kind, table in tables.items():
        device.launch(_update(plan, *kind), table.programs, *table.upload(device))
