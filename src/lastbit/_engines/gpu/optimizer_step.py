"""The loop around the fused optimizer step, in the tiles of `elementwise`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ..._arithmetic.casts.random import Stream
from ..._arithmetic.formats import FORMATS
from ..._arithmetic.optimizers import optimizer_step
from ..._arithmetic.optimizers.block_state import BLOCK
from ..._arithmetic.optimizers.optimizer_step import Placement, Plan, Updates
from ..._arithmetic.symbolic import Value
from .compiler import Device, ceiling, kernel
from .elementwise import GROUP, Tile, tile_size
from .tables import Table, look_up
from .triton_ops import ALIGNMENT, U64, TritonOps

_UPDATE_STEPS = 4
_TILE_BLOCKS = 32


class _BlockTile(Tile):
    """Some adjacent blocks of 8-bit state, as rows. Unless grouped, each `length` elements end in a short block."""

    def __init__(self, ops: TritonOps, grouped: bool, number: Value, blocks: Value, length: Value) -> None:
        rows, self._column = ops.iota(_TILE_BLOCKS, BLOCK)
        self._ops, self._grouped, self.shape = ops, grouped, (_TILE_BLOCKS, BLOCK)
        self._blocks = number * _TILE_BLOCKS + rows
        self._inside = self._present = self._blocks < blocks
        self.starts = self._blocks * BLOCK
        if not grouped:
            each = (length + (BLOCK - 1)) / BLOCK
            run = self._blocks / each
            offset = (self._blocks - run * each) * BLOCK
            self.starts, self._inside = run * length + offset, self._present & (offset + self._column < length)
        self._positions = self.starts + self._column

    def load_scales(self, address: Value) -> Value:
        return self._ops.resize(self._ops.load(self._ops.array(address, "uint8"), self._blocks, self._present), 32)

    def store_scales(self, address: Value, scales: Value) -> None:
        self._ops.store(self._ops.array(address, "uint8"), self._blocks, scales, self._present)

    def stream(self, alg: str, key: Sequence[Value], indices: Value) -> Stream:
        indices = (indices & -BLOCK) | self._column if self._grouped else indices + self._column
        key0, key1, low, high = (self._ops.resize(x, 32) for x in (*key, indices, indices >> 32))
        return Stream(alg, (key0, key1), low, high)


def _tile_size(plan: Plan, grouped: bool) -> int:
    """In what a record counts: blocks if there is 8-bit state, and else elements."""
    return _TILE_BLOCKS if plan.scaled else tile_size(grouped)


@kernel
def _update(plan: Plan, grouped: bool, rank: int) -> Callable[..., None]:
    bits = [FORMATS[slot.dtype].bits for slot in plan.operands[: len(plan.operands) - plan.scaled]]
    width, length, scalar_count = FORMATS[plan.working].bits, 4 + 2 * rank, 2 + len(plan.coefficients)

    def body(ops: TritonOps, table: Value, count: Value, tensors: Value, columns: Value, scalars: Value) -> None:
        number, field = look_up(ops, table, count, length)
        column, skipped, size, base, *layout = map(field, range(length))
        axes = list(zip(layout[::2], layout[1::2], strict=True))
        starts = [ops.load(ops.array(tensors, U64), columns * i + column) for i in range(len(plan.operands))]
        addresses = [start + skipped * (n // 8) for start, n in zip(starts, bits, strict=False)]
        scales = starts[len(bits) :]
        words = [ops.load(ops.array(scalars, U64), column * scalar_count + i) for i in range(scalar_count)]
        key, coefficients = words[:2], [ops.from_bits(ops.resize(word, width)) for word in words[2:]]

        def indices(positions: Value) -> Value:
            total = base
            for axis_length, stride in reversed(axes[1:]):
                outer = positions / axis_length
                total, positions = total + (positions - outer * axis_length) * stride, outer
            return total + positions * axes[0][1]

        def step(tile_number: Value) -> None:
            blocks = _BlockTile(ops, grouped, tile_number, size, axes[-1][0]) if scales else None
            tile = blocks or Tile(ops, grouped, tile_number, size)
            stream = tile.stream("philox", key, indices(tile.starts + skipped)) if plan.draws else None

            def digit(k: Value | int) -> Value | None:
                return stream and stream.digit(ops, k)

            codes = [tile.load(address, n, width) for address, n in zip(addresses, bits, strict=True)]
            codes += [blocks.load_scales(address) for address in scales] if blocks else []
            results = optimizer_step.step(ops, plan, codes, coefficients, digit(0), digit, ops.row_maxima)
            for address, n, result in zip(addresses[1:], bits[1:], results, strict=False):
                tile.store(address, n, result)
            if blocks:
                for address, result in zip(scales, results[len(bits) - 1 :], strict=True):
                    blocks.store_scales(address, result)

        tiles = (size + (_tile_size(plan, grouped) - 1)) / _tile_size(plan, grouped)
        ops.count(number * _UPDATE_STEPS, ops.minimum((number + 1) * _UPDATE_STEPS, tiles), step)

    return body


def _matches_generator_blocks(base: int, axes: Sequence[tuple[int, int]]) -> bool:
    """Whether each group in memory has the indices of one block of the generator."""
    *outer, (length, stride) = axes
    if stride != 1 or base % GROUP:
        return False
    return not outer or not (length % GROUP or any(step % GROUP for _, step in outer))


def _tables(plan: Plan, placements: Sequence[Placement], aligned: Sequence[bool]) -> dict[tuple[bool, int], Table]:
    """The records for each kernel, by whether it is the grouped one, and by its rank."""
    tables: dict[tuple[bool, int], Table] = defaultdict(Table)
    draws, scaled = plan.draws, plan.scaled
    for column, ((base, axes, size), in_line) in enumerate(zip(placements, aligned, strict=True)):
        layout, length = [word for axis in axes for word in axis] if draws else [], axes[-1][0]
        if scaled:
            size = size // length * ceiling(length, BLOCK)
            part = size if in_line and length % BLOCK == 0 else 0
        else:
            part = size - size % GROUP if in_line and (not draws or _matches_generator_blocks(base, axes)) else 0
        for grouped, start, count in ((True, 0, part), (False, part, size - part)):
            if count:
                programs = ceiling(count, _tile_size(plan, grouped) * _UPDATE_STEPS)
                tables[grouped, len(layout) // 2].add(programs, (column, start, count, base, *layout))
    return tables


def update(device: Device, plan: Plan, updates: Updates, scalars: np.ndarray | int) -> None:
    """Run the updates in place. The number of launches depends on the kinds of layout, not on how many there are.

    `scalars` has a row of `pack_scalars` for each update, or is the address of such rows on the device.
    """
    addresses = updates.addresses
    aligned = np.bitwise_or.reduce(addresses[: len(addresses) - plan.scaled]) % ALIGNMENT == 0
    if updates.tables.get("aligned") != aligned.tobytes():
        tables = _tables(plan, updates.placements, aligned.tolist())
        launches = [(_update(plan, *kind), table, np.array(table.words, np.uint64)) for kind, table in tables.items()]
        updates.tables.update(aligned=aligned.tobytes(), gpu=launches)
    launches = updates.tables["gpu"]
    parts = [addresses, *(words for *_, words in launches), *([] if isinstance(scalars, int) else [scalars])]
    first = device.upload(np.concatenate(parts, axis=None))
    places = list(accumulate((part.nbytes for part in parts), initial=first))
    rows = scalars if isinstance(scalars, int) else places[-2]
    for (function, table, _), place in zip(launches, places[1:], strict=False):
        device.launch(function, table.programs, place, table.count, first, len(updates.placements), rows)
