"""Chooses between int8 and float64, by timing both on the card, and checks there that they give the same bits.

That happens once for each GPU and each set of dtypes, and is the only time that the host waits for a product.
"""

import math
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ...._arithmetic.formats import BFLOAT16, Format, storage_bits
from ...._arithmetic.symbolic import Value
from ..compiler import Device, Tensor, ceiling, kernel
from ..triton_ops import F32, TritonOps
from .blocks import Block, Size
from .by_expansions import ExpansionRoute
from .by_float64 import Float64Route
from .by_residues import ResidueRoute
from .jobs import Job
from .route import Route

# A product takes int8 only if it is as large in every respect as one of these on which int8 was the quicker.
TIMED = [
    Size(items=1, rows=16, columns=2048, length=2048),
    Size(items=64, rows=256, columns=256, length=64),
    Size(items=64, rows=256, columns=64, length=256),
    Size(items=1, rows=128, columns=1024, length=512),
    Size(items=1, rows=128, columns=4096, length=2048),
    Size(items=1, rows=512, columns=8192, length=512),
    Size(items=1, rows=1024, columns=1024, length=1024),
    Size(items=1, rows=2048, columns=2048, length=2048),
]
# This one is only checked. Its lines are not aligned, and have zeros, outliers and infinities.
AWKWARD = Size(items=2, rows=131, columns=259, length=1101)
_FILLED = 1024
# Triton has no product of bytes for cards before the A100.
_FIRST_GENERATION = 8


class _Formats(NamedTuple):
    x: Format
    y: Format
    target: Format


# The sizes on which int8 was the quicker; or None if this GPU's products are not to be trusted.
_verdicts: dict[tuple[Hashable, _Formats], list[Size] | None] = {}


def quicker_route(device: Device, whole: Block) -> type[Route] | None:
    formats = _Formats(whole.x.format, whole.y.format, whole.target)
    key = device.device, formats
    if key not in _verdicts:
        if not any(_covers(whole.size, size) for size in TIMED) or device.capturing():
            return Float64Route
        _verdicts[key] = _hold_trial(device, formats)
    if (wins := _verdicts[key]) is None:
        return None
    return ResidueRoute if any(_covers(whole.size, size) for size in wins) else Float64Route


def _covers(size: Size, other: Size) -> bool:
    """Packing and rounding weigh less with more rows, columns and steps, and the launches with more products."""
    thick = min(size.rows, size.columns) >= min(other.rows, other.columns)
    return thick and size.length >= other.length and math.prod(size) >= math.prod(other)


def _hold_trial(device: Device, formats: _Formats) -> list[Size] | None:
    wins: list[Size] = []
    if device.generation() < _FIRST_GENERATION:
        return wins
    for number, size in enumerate([AWKWARD, *TIMED]):
        x = _operand(device, formats.x, (size.items, size.rows, size.length), number % 4 == 1, size is AWKWARD, 0)
        y = _operand(device, formats.y, (size.items, size.columns, size.length), number % 2 == 1, size is AWKWARD, 1)
        plain = _run(device, Float64Route, x, y, formats.target)
        residues = _run(device, ResidueRoute, x, y, formats.target)
        if math.inf in (plain.time, residues.time):
            return []
        if not plain.agrees_with(residues):
            # The third route uses no tensor cores, and rounds by other code.
            sound = plain.agrees_with(_run(device, ExpansionRoute, x, y, formats.target))
            _warn(device, "float64, which passed a second check" if sound else "the CPU, which is far slower")
            return [] if sound else None
        if size is not AWKWARD and residues.time < plain.time:
            wins.append(size)
    return wins


def _warn(device: Device, instead: str) -> None:
    warnings.warn(
        f"lastbit's int8 and float64 matrix products gave different bits in a trial on {device.device}, so products of "
        f"these dtypes will use {instead}; please report this, with the GPU's name and the version of Triton",
        stacklevel=2,
    )


class _Outcome(NamedTuple):
    time: float
    out: Tensor  # the codes

    def agrees_with(self, other: "_Outcome") -> bool:
        return bool(self.out.equal(other.out))


def _run(device: Device, route: type[Route], x: Tensor, y: Tensor, target: Format) -> _Outcome:
    out = device.empty((*x.shape[:2], y.shape[1]), f"int{storage_bits(target)}")
    time = device.time(lambda queue: Job(queue, x, y, target).run(queue, route, out))
    return _Outcome(time, out)


def _operand(
    device: Device, source: Format, shape: tuple[int, int, int], across: bool, awkward: bool, seed: int
) -> Tensor:
    """The user's values might be all zeros, which would show nothing, and their random numbers are not ours to draw."""
    items, lines, length = shape
    x = device.empty((items, length, lines) if across else shape, source.name)
    device.launch(trial_values(source), ceiling(x.numel(), _FILLED), x.data_ptr(), x.numel(), int(awkward), seed)
    return x.mT if across else x


@kernel
def trial_values(source: Format) -> Callable[..., None]:
    """Products of two uniform numbers, from a hash of each element's place."""

    def body(ops: TritonOps, out: Value, count: Value, awkward: Value, seed: Value) -> None:
        places = ops.program() * _FILLED + ops.iota(1, _FILLED)[1]
        word = places * 2 + seed + 1
        for _ in range(3):
            word = word * 0x9E3779B97F4A7C15
            word = word ^ (word >> 32)
        x = (ops.to_float(word >> 41, F32) * 2.0**-22 - 1) * (ops.to_float(word & 0xFFFFF, F32) * 2.0**-20)
        kind = ops.select(awkward != 0, (word >> 20) & 0xFFFF, 0xFFFF)
        x = ops.select(kind == 0, x * math.inf, ops.select(kind < 1 << 6, x * 2.0**7, ops.select(kind < 1 << 13, 0, x)))
        codes = ops.bits_of(x) >> 16 if source == BFLOAT16 else ops.bits_of(ops.to_float(x, source.name))
        ops.store(ops.array(out, f"uint{source.bits}"), places, codes, places < count)

    return body
