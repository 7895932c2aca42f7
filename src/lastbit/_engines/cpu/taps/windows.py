"""Sums over each channel's own windows, and their transpose.

Sliding gives a window the float32 nearest the sum of its values times their weights. Spreading gives a position the
float32 products of the windows that hold it, added in the kernel's order. Either then adds the bias.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...._arithmetic.ops import Word
from ...._arithmetic.products import plain_sum, window_sum
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F32, F64, U64, LlvmOps
from ..records import taking
from .boxes import Boxes, Unit, Verdict, careful_sum, divided, empty_ball, load_phase, load_record, multiply_add
from .tiles import DOUBLES, LANES, SINGLES, Batch, Box, Planes, Task, Tiles, launch
from .window_plans import RUNS, TOGETHER, Axis, Phase, Result, Schedule, Tap, window_plan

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
    """The results of one phase of one unit, given the address of its block's weights."""

    def __init__(self, ops: LlvmOps, phase: Phase, scratch: Value, source: Box, target: Box, block: Value) -> None:
        self._ops = ops
        self._phase = phase
        self._source = scratch + source.offset
        self._target = scratch + target.offset
        self._spare = target.spare()
        self._doubts = scratch + target.end(SINGLES)
        self._weights = block + _WEIGHTS
        self._bias = ops.load(block + _BIAS, F32, LANES)

    def _each_group(self, body: Callable[..., Sequence[Value] | None], *state: Value) -> list[Value]:
        """Do `state = body(results, starts, *state)`, with the address of each `Result` and that of its values."""
        ops = self._ops

        def one(first: Value, *state: Value) -> Sequence[Value] | None:
            results = [first + i * _PAIR for i in range(TOGETHER)]
            starts = [ops.opaque(self._source + load_record(ops, Result, result, 0).source) for result in results]
            return body(results, starts, *state)

        return ops.loop(*self._phase.results, TOGETHER * _PAIR, one, *state)

    def _keep(self, result: Value, total: Value) -> None:
        """The bias is never −0, so neither is this sum."""
        self._ops.store(self._target + load_record(self._ops, Result, result, 0).target, total + self._bias)

    def spread(self) -> None:
        ops = self._ops

        def one_group(results: list[Value], starts: list[Value]) -> None:
            def one_tap(address: Value, *totals: Value) -> list[Value]:
                tap = load_record(ops, Tap, address, 0)
                weight = ops.load(self._weights + tap.weight, F32, LANES)
                values = [ops.load(start + tap.source, F32, LANES) for start in starts]
                return [total + weight * value for value, total in zip(values, totals, strict=True)]

            totals = ops.loop(*self._phase.taps, _PAIR, one_tap, *[ops.constant(0, F32, LANES)] * TOGETHER)
            for result, total in zip(results, totals, strict=True):
                self._keep(result, total)

        self._each_group(one_group)

    def _add_run(self, length: int, starts: list[Value], address: Value, *before: Value) -> list[Value]:
        ops = self._ops
        tap = load_record(ops, Tap, address, 0)
        weights = [ops.load(self._weights + tap.weight + i * DOUBLES, F64, LANES) for i in range(length)]
        places = starts if length == 1 else [starts[0] + i * DOUBLES for i in range(TOGETHER + length - 1)]
        totals = list(before)
        for i, place in enumerate(places):
            value = ops.load(place + tap.source, F64, LANES)
            for result in range(max(i - length + 1, 0), min(i + 1, TOGETHER)):
                totals[result] = multiply_add(ops, weights[i - result], value, totals[result])
        return totals

    def slide(self, radius: Value, places: Value, verdict: Verdict) -> None:
        """The results in doubt are listed after the target's box, and then settled."""
        ops = self._ops
        inexact = ops.any(radius != 0)

        def one_group(results: list[Value], starts: list[Value], end: Value) -> list[Value]:
            totals = [ops.constant(0, F64, LANES)] * TOGETHER
            for length, runs in zip(RUNS, self._phase.runs, strict=True):
                totals = ops.loop(*runs, _PAIR, partial(self._add_run, length, starts), *totals)

            def certified() -> list[Value]:
                last = end
                for result, total in zip(results, totals, strict=True):
                    value, doubt = window_sum.round_within(ops, total, radius)
                    self._keep(result, value)
                    ops.store(last, result)
                    last = last + ops.resize(ops.any(doubt), 64) * 8
                return [last]

            def exact() -> list[Value]:
                for result, total in zip(results, totals, strict=True):
                    self._keep(result, ops.to_float32(total))
                return [end]

            return ops.branch(~inexact, exact, certified)

        def one_doubt(entry: Value) -> None:
            result = ops.load(entry, U64)
            unwanted = load_record(ops, Result, result, 0).target == self._spare
            ops.branch(unwanted, tuple, lambda: self._settle(result, places, verdict))

        [end] = self._each_group(one_group, self._doubts)
        ops.loop(self._doubts, end, 8, one_doubt)

    def _settle(self, result: Value, places: Value, verdict: Verdict) -> None:
        ops = self._ops
        start = self._source + load_record(ops, Result, result, 0).source

        def term(index: Value) -> Value:
            tap = load_record(ops, Tap, self._phase.taps.start, index)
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
        _shelve(ops, boxes, weights, task.scratch + shelf.offset, shelf, schedule.places, size)

        def one_unit(unit: Unit) -> None:
            block = task.scratch + shelf.offset + divided(unit.block, shelf.blocks)[1] * shelf.pitch
            factors = window_sum.Factors(ops.load(block + _TOTAL, F64, LANES), ops.load(block + _UNIT, F64, LANES))
            values = boxes.read(source, unit, unit.source, source_box, size)
            boxes.pad(unit.source, source_box, size)

            def sums(phase: Value | int) -> _Sums:
                return _Sums(ops, load_phase(ops, schedule, phase), task.scratch, source_box, target_box, block)

            if spreads:
                # The zeros around the source stand for no windows, and add nothing only if the weights are finite.
                verdict.note(~(factors.total < math.inf))
                boxes.divide(divisors, unit, unit.source, source_box)
                ops.count(0, schedule.length, lambda phase: sums(phase).spread())
            else:
                additions = ops.to_float(schedule.places, F64, signed=True)
                radius = window_sum.radius_of(ops, values, dtype, factors, additions)
                sums(0).slide(radius, schedule.places, verdict)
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
    if not plan.serves(shelved * pitch):
        return False
    arguments = (*batch, *source, *target, *divisors, *weights, *_Shelf(plan.end, shelved, pitch), *plan.words)
    units = batch.images * blocks * plan.tiles.length
    return launch(_window_sums(dtype, spreads), arguments, units, batch.images * batch.channels * plan.work)
