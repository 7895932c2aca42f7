"""Sums over each channel's own windows, and their transpose.

Sliding gives a window the float32 nearest the sum of its values times their weights. Spreading gives a position the
float32 products of the windows that hold it, added in the kernel's order. Either then adds the bias.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._arithmetic.ops import Word
from ...._arithmetic.products import plain_sum, window_sum
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F32, F64, U64, LlvmOps
from ..records import taking
from .boxes import Boxes, Unit, Verdict, careful_sum, divided, empty_ball, load_record, multiply_add
from .tiles import DOUBLES, LANES, SCRATCH_SIZE, SINGLES, Batch, Box, Planes, Task, Tiles, launch
from .window_plans import TOGETHER, Axis, Phase, Result, Schedule, Tap, window_plan

_PAIR = 16  # the bytes of a Result or a Tap
# A block's weights follow its bias and their `Factors`.
_BIAS = 0
_TOTAL = SINGLES
_UNIT = _TOTAL + DOUBLES
_WEIGHTS = _UNIT + DOUBLES


class Weights(NamedTuple):
    """The addresses of contiguous weights and biases, which repeat after some channels. An address of zero stands for
    weights of 1, or no bias."""

    address: Word
    bias: Word
    channels: Word


ONES = Weights(0, 0, 1)


class _Shelf(NamedTuple):
    """Where the weights lie in the scratch memory, how many blocks it takes them to repeat, and a block's bytes."""

    offset: Word
    blocks: Word
    pitch: Word


def _shelve(
    ops: LlvmOps, boxes: Boxes, weights: Weights, start: Value, shelf: _Shelf, places: Value, size: int
) -> None:
    """Copy the weights, with a lane for each channel."""

    def value_or(default: float, table: Value, index: Value) -> Value:
        address = table + index * boxes.itemsize
        return ops.branch(table == 0, lambda: [ops.constant(default, F32)], lambda: [boxes.value_at(address)])[0]

    def one_block(block: Value) -> None:
        own = start + block * shelf.pitch

        def one_lane(lane: Value) -> None:
            _, channel = divided(block * LANES + lane, weights.channels)
            ops.store(own + _BIAS + lane * 4, value_or(0, weights.bias, channel) + 0)

            def one_weight(place: Value) -> None:
                ops.store(
                    own + _WEIGHTS + place * size + lane * 4, value_or(1, weights.address, channel * places + place)
                )

            ops.count(0, places, one_weight)

        def one_place(place: Value, total: Value, key: Value) -> list[Value]:
            address = own + _WEIGHTS + place * size
            values = ops.to_float64(ops.load(address, F32, LANES))
            if size == DOUBLES:
                ops.store(address, values)
            return [total + ops.abs(values), ops.maximum(key, plain_sum.unit_key(ops, values))]

        ops.count(0, ops.constant(LANES, U64), one_lane)
        total, key = ops.count(0, places, one_place, ops.constant(0, F64, LANES), ops.constant(0, U64, LANES))
        ops.store(own + _TOTAL, total)
        ops.store(own + _UNIT, plain_sum.unit_of(ops, key))

    ops.count(0, shelf.blocks, one_block)


class _Sums:
    """The results of one phase of one unit, from the addresses of its two boxes and of its block's weights."""

    def __init__(self, ops: LlvmOps, phase: Phase, source: Value, target: Value, block: Value) -> None:
        self._ops = ops
        self._phase = phase
        self._source = source
        self._target = target
        self._weights = block + _WEIGHTS
        self._bias = ops.load(block + _BIAS, F32, LANES)

    def _together(self, first: Value, element: object, add: Callable[[Value, Value, Value], Value]) -> list[Value]:
        """The sums of TOGETHER results, each by `add(weight, value, total)`."""
        ops = self._ops
        starts = [ops.opaque(self._source + load_record(ops, Result, first, i).source) for i in range(TOGETHER)]

        def one_tap(address: Value, *totals: Value) -> list[Value]:
            tap = load_record(ops, Tap, address, 0)
            weight = ops.load(self._weights + tap.weight, element, LANES)
            values = (ops.load(start + tap.source, element, LANES) for start in starts)
            return [add(weight, value, total) for value, total in zip(values, totals, strict=True)]

        zeros = [ops.constant(0, element, LANES)] * TOGETHER
        return ops.loop(self._phase.taps, self._phase.taps_end, _PAIR, one_tap, *zeros)

    def _each_group(self, body: Callable[..., Sequence[Value] | None], *state: Value) -> list[Value]:
        return self._ops.loop(self._phase.results, self._phase.results_end, TOGETHER * _PAIR, body, *state)

    def _keep(self, result: Value, total: Value) -> None:
        """The bias is never −0, so neither is this sum."""
        self._ops.store(self._target + load_record(self._ops, Result, result, 0).target, total + self._bias)

    def spread(self) -> None:
        def one_group(first: Value) -> None:
            for i, total in enumerate(self._together(first, F32, lambda weight, value, total: total + weight * value)):
                self._keep(first + i * _PAIR, total)

        self._each_group(one_group)

    def slide(self, radius: Value, places: Value, doubts: Value, verdict: Verdict) -> None:
        """`doubts` is room for a list of the results' addresses."""
        ops = self._ops

        def one_group(first: Value, end: Value) -> list[Value]:
            for i, total in enumerate(self._together(first, F64, lambda *terms: multiply_add(ops, *terms))):
                value, doubt = window_sum.round_within(ops, total, radius)
                self._keep(first + i * _PAIR, value)
                ops.store(end, first + i * _PAIR)
                end = end + ops.resize(ops.any(doubt), 64) * 8
            return [end]

        [end] = self._each_group(one_group, doubts)
        ops.loop(doubts, end, 8, lambda entry: self._settle(ops.load(entry, U64), places, verdict))

    def _settle(self, result: Value, places: Value, verdict: Verdict) -> None:
        ops = self._ops
        start = self._source + load_record(ops, Result, result, 0).source

        def term(index: Value) -> Value:
            tap = load_record(ops, Tap, self._phase.taps, index)
            return ops.load(self._weights + tap.weight, F64, LANES) * ops.load(start + tap.source, F64, LANES)

        def with_size(index: Value, total: Value, size: Value) -> list[Value]:
            product = term(index)
            return [total + product, size + ops.abs(product)]

        def with_care() -> list[Value]:
            value, doubt = window_sum.round_ball(ops, careful_sum(ops, 0, places, term, empty_ball(ops)))
            verdict.note(doubt)
            return [value]

        zero = ops.constant(0, F64, LANES)
        total, size = ops.count(0, places, with_size, zero, zero)
        value, doubt = window_sum.round_by_own_size(ops, total, size, ops.to_float(places, F64, signed=True))
        self._keep(result, ops.branch(ops.any(doubt), with_care, lambda: [value])[0])


@kernel
def _window_sums(dtype: str, spreads: bool) -> Callable[..., int]:
    size = SINGLES if spreads else DOUBLES

    @taking(Task, Batch, Planes, Planes, Planes, Weights, _Shelf, Tiles, Box, Box, Schedule)
    def run(
        ops: LlvmOps,
        task: Task,
        batch: Batch,
        source: Planes,
        target: Planes,
        divisors: Planes,
        weights: Weights,
        shelf: _Shelf,
        tiles: Tiles,
        source_box: Box,
        target_box: Box,
        schedule: Schedule,
    ) -> Value:
        boxes = Boxes(ops, dtype, task)
        verdict = Verdict(ops)
        starts = task.scratch + source_box.offset, task.scratch + target_box.offset
        _shelve(ops, boxes, weights, task.scratch + shelf.offset, shelf, schedule.places, size)

        def one_unit(unit: Unit) -> None:
            block = task.scratch + shelf.offset + divided(unit.block, shelf.blocks)[1] * shelf.pitch
            factors = window_sum.Factors(ops.load(block + _TOTAL, F64, LANES), ops.load(block + _UNIT, F64, LANES))
            values = boxes.read(source, unit, unit.source, source_box, size)
            boxes.pad(unit.source, source_box, size)

            def sums(phase: Value | int) -> _Sums:
                return _Sums(ops, load_record(ops, Phase, schedule.phases, phase), *starts, block)

            if spreads:
                # The zeros around the source stand for no windows, and add nothing only if the weights are finite.
                verdict.note(~(factors.total < math.inf))
                boxes.divide(divisors, unit, unit.source, source_box)
                ops.count(0, schedule.length, lambda phase: sums(phase).spread())
            else:
                additions = ops.to_float(schedule.places, F64, signed=True)
                radius = window_sum.radius_of(ops, values, dtype, factors, additions)
                sums(0).slide(radius, schedule.places, task.scratch + target_box.end(SINGLES), verdict)
                boxes.divide(divisors, unit, unit.target, target_box)
            boxes.write(target, unit, target_box)

        boxes.each_unit(batch, tiles, source, one_unit)
        return verdict.word()

    return run


def sum_windows(
    dtype: str,
    axes: tuple[Axis, ...],
    spreads: bool,
    batch: Batch,
    source: Planes,
    target: Planes,
    weights: Weights,
    divisors: Planes,
) -> bool:
    """Returns whether it has written the right results. If there are `divisors`, a float32 for each window, they
    divide the sums of sliding, or the values that are spread."""
    plan = window_plan(axes, spreads)
    blocks = batch.blocks()
    shelved = min(blocks, math.lcm(weights.channels, LANES) // LANES)
    pitch = _WEIGHTS + plan.places * (SINGLES if spreads else DOUBLES)
    if plan.end + shelved * pitch > SCRATCH_SIZE:
        return False
    arguments = (*batch, *source, *target, *divisors, *weights, *_Shelf(plan.end, shelved, pitch), *plan.words)
    units = batch.images * blocks * plan.tiles.length
    return launch(_window_sums(dtype, spreads), arguments, units, batch.images * batch.channels * plan.work)
