"""The loop around the fused optimizer step, in the tiles of `elementwise`."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ..._arithmetic.formats import FORMATS
from ..._arithmetic.optimizers import optimizer_step
from ..._arithmetic.symbolic import Value
from .compiler import Device, ceiling, kernel
from .elementwise import GROUP, Tile, grouped_part, tile_size
from .tables import Table, look_up
from .triton_ops import TritonOps

_UPDATE_STEPS = 4


@kernel
def _update(plan: optimizer_step.Plan, grouped: bool, rank: int) -> Callable[..., None]:
    bits = [FORMATS[slot.dtype].bits for slot in plan.operands]
    width = FORMATS[plan.working].bits
    length = 5 + len(bits) + len(plan.coefficients) + 2 * rank

    def body(ops: TritonOps, table: Value, count: Value) -> None:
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
            tile = Tile(ops, grouped, tile_number, size)
            stream = tile.stream("philox", key, indices(tile.starts + skipped)) if plan.draws else None
            codes = [tile.load(address, n, width) for address, n in zip(addresses, bits, strict=True)]
            results = optimizer_step.step(ops, plan, codes, coefficients, stream)
            for address, n, result in zip(addresses[1:], bits[1:], results, strict=True):
                tile.store(address, n, result)

        tiles = (size + (tile_size(grouped) - 1)) / tile_size(grouped)
        ops.count(number * _UPDATE_STEPS, ops.minimum((number + 1) * _UPDATE_STEPS, tiles), step)

    return body


def _matches_generator_blocks(base: int, axes: Sequence[tuple[int, int]]) -> bool:
    """Whether each group in memory has the indices of one block of the generator."""
    *outer, (length, stride) = axes
    if stride != 1 or base % GROUP:
        return False
    return not outer or not (length % GROUP or any(step % GROUP for _, step in outer))


def update(device: Device, plan: optimizer_step.Plan, updates: Sequence[optimizer_step.TensorUpdate]) -> None:
    """Run the updates in place. The number of launches depends on the kinds of layout, not on how many there are."""
    tables: dict[tuple[bool, int], Table] = defaultdict(Table)
    codes: dict[int, list[int]] = {}
    sizes, draws = [FORMATS[slot.dtype].bits // 8 for slot in plan.operands], plan.draws
    for _, addresses, coefficients, key, (base, axes, size) in updates:
        if id(coefficients) not in codes:
            array = np.array(coefficients, plan.working)
            codes[id(coefficients)] = array.view(f"u{array.itemsize}").tolist()
        layout = [word for axis in axes for word in axis] if draws else []
        part = grouped_part(size, addresses, not draws or _matches_generator_blocks(base, axes))
        for grouped, start, count in ((True, 0, part), (False, part, size - part)):
            if count:
                places = [a + start * n for a, n in zip(addresses, sizes, strict=True)] if start else addresses
                record = start, count, base, *key, *places, *codes[id(coefficients)], *layout
                tables[grouped, len(layout) // 2].add(ceiling(count, tile_size(grouped) * _UPDATE_STEPS), record)
    for kind, table in tables.items():
        device.launch(_update(plan, *kind), table.programs, *table.upload(device))
