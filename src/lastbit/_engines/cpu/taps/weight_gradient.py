"""The gradient of a depthwise convolution's weight: for each channel and place in the kernel, one long exact sum.

A tile's products are summed in plain float64, by rows, and the tiles' sums go into a ball for each place. The places
that this leaves in doubt are summed once more, with each product going into the ball itself.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...._arithmetic.ops import Word
from ...._arithmetic.products import window_sum
from ...._arithmetic.summation import error_bounds
from ...._arithmetic.summation.error_bounds import Ball
from ...._arithmetic.symbolic import Value
from ..compiler import has_feature, kernel
from ..llvm_ops import F64, U64, LlvmOps
from ..records import taking
from .boxes import (
    Boxes,
    Unit,
    Verdict,
    careful_sum,
    divided,
    empty_ball,
    load_phase,
    load_record,
    multiply_add,
    narrowed,
)
from .tiles import DOUBLES, LANES, Batch, Box, Planes, Task, Tiles, launch, with_rank
from .window_plans import Axis, Schedule, Tap, window_plan

# How many places are summed at once. Five wastes little on kernels of 4, 9, 25 and 49.
_TOGETHER = 5 if has_feature("avx512f") else 2
# Each place has a ball, the sum of the tile so far, and a word that says whether it is in doubt.
_PARTIAL = 3 * DOUBLES
_IN_DOUBT = 4 * DOUBLES
_PITCH = 5 * DOUBLES


class _Job(NamedTuple):
    """The address of the contiguous result; the offset of the places' sums; and the windows' strides."""

    out: Word
    sums: Word
    depth: Word
    height: Word
    width: Word


class _Places:
    """The sums of one block of channels. The source's box holds the input, and the target's the result's gradient."""

    def __init__(
        self, ops: LlvmOps, boxes: Boxes, task: Task, job: _Job, source: Box, target: Box, schedule: Schedule
    ) -> None:
        self._ops = ops
        self._boxes = boxes
        self._job = job
        self._source = source
        self._target = target
        self._scratch = task.scratch
        self._count = schedule.places
        self._taps = load_phase(ops, schedule, 0).taps.start

    def _own(self, place: Value) -> Value:
        return self._scratch + self._job.sums + place * _PITCH

    def _ball(self, place: Value) -> Ball:
        return Ball(*(self._ops.load(self._own(place) + i * DOUBLES, F64, LANES) for i in range(len(Ball._fields))))

    def _keep(self, place: Value, ball: Ball) -> None:
        for i, part in enumerate(ball):
            self._ops.store(self._own(place) + i * DOUBLES, part)

    def _each_in_doubt(self, body: Callable[[Value], None]) -> None:
        ops = self._ops

        def one(place: Value) -> None:
            ops.branch(ops.load(self._own(place) + _IN_DOUBT, U64) == 0, tuple, lambda: body(place))

        ops.count(0, self._count, one)

    def _values(self, place: Value, z: Value, y: Value) -> Value:
        """The address of the input at a place of a row's first window."""
        slab, row, _ = self._source.steps(DOUBLES)
        window = self._scratch + self._source.offset + z * self._job.depth * slab + y * self._job.height * row
        return window + load_record(self._ops, Tap, self._taps, place).source

    def start(self) -> None:
        def one(place: Value) -> None:
            self._keep(place, empty_ball(self._ops))
            self._ops.store(self._own(place) + _PARTIAL, self._ops.constant(0, F64, LANES))
            self._ops.store(self._own(place) + _IN_DOUBT, self._ops.constant(1, U64))

        self._ops.count(0, self._count + _TOGETHER, one)

    def add_quickly(self, unit: Unit, radius: Value) -> None:
        ops = self._ops
        zero = ops.constant(0, F64, LANES)

        def one_row(z: Value, y: Value) -> None:
            gradients = self._boxes.in_box(self._target, DOUBLES, unit.target, z, y)

            def some_places(first: Value) -> None:
                places = (ops.minimum(first + i, self._count - 1) for i in range(_TOGETHER))
                starts = [ops.opaque(self._values(place, z, y)) for place in places]

                def one_window(x: Value, *totals: Value) -> list[Value]:
                    gradient = ops.load(gradients + x * DOUBLES, F64, LANES)
                    values = (ops.load(start + x * self._job.width * DOUBLES, F64, LANES) for start in starts)
                    return [multiply_add(ops, gradient, *pair) for pair in zip(values, totals, strict=True)]

                for i, total in enumerate(ops.count(0, unit.target[-1].length, one_window, *[zero] * _TOGETHER)):
                    partial = self._own(first + i) + _PARTIAL
                    ops.store(partial, ops.load(partial, F64, LANES) + total)

            ops.loop(0, self._count, _TOGETHER, some_places)

        def into_ball(place: Value) -> None:
            partial = self._own(place) + _PARTIAL
            ball = error_bounds.add_roughly(ops, self._ball(place), ops.load(partial, F64, LANES))
            self._keep(place, ball._replace(radius=ball.radius + radius))
            ops.store(partial, zero)

        self._boxes.each_row(unit.target, one_row)
        ops.count(0, self._count, into_ball)

    def add_with_care(self, unit: Unit) -> None:
        ops = self._ops

        def one_place(place: Value) -> None:
            def one_row(z: Value, y: Value, *ball: Value) -> Ball:
                gradients = self._boxes.in_box(self._target, DOUBLES, unit.target, z, y)
                values = self._values(place, z, y)

                def term(x: Value) -> Value:
                    value = ops.load(values + x * self._job.width * DOUBLES, F64, LANES)
                    return value * ops.load(gradients + x * DOUBLES, F64, LANES)

                return careful_sum(ops, 0, unit.target[-1].length, term, Ball(*ball))

            self._keep(place, Ball(*self._boxes.each_row(unit.target, one_row, *self._ball(place))))

        self._each_in_doubt(one_place)

    def write(self, dtype: str, block: Value, lanes: Value) -> Value:
        """Round the sums that were in doubt, and empty their balls. Returns whether any still is."""
        ops = self._ops
        verdict = Verdict(ops)
        stride = self._count * self._boxes.itemsize

        def one(place: Value) -> None:
            value, doubt = window_sum.round_ball(ops, self._ball(place))
            address = self._job.out + block * LANES * stride + place * self._boxes.itemsize
            ops.store(address, narrowed(ops, dtype, value + 0), stride, lanes)
            ops.store(self._own(place) + _IN_DOUBT, ops.resize(ops.any(doubt), 64))
            self._keep(place, empty_ball(ops))
            verdict.note(doubt)

        self._each_in_doubt(one)
        return verdict.word() != 0


@kernel
def _weight_gradient(dtype: str) -> Callable[..., int]:
    @taking(Task, Batch, Planes, Planes, _Job, Tiles, Box, Box, Schedule)
    def run(
        ops: LlvmOps,
        task: Task,
        batch: Batch,
        x: Planes,
        gradient: Planes,
        job: _Job,
        tiles: Tiles,
        source: Box,
        target: Box,
        schedule: Schedule,
    ) -> Value:
        boxes = Boxes(ops, dtype, task)
        verdict = Verdict(ops)
        places = _Places(ops, boxes, task, job, source, target, schedule)
        additions = ops.to_float(target.width + target.depth * target.height, F64, signed=True)

        def one_block(block: Value) -> None:
            def in_doubt_after(attempt: Value) -> Value:
                def one_tile(index: Value) -> None:
                    image, tile = divided(index, tiles.length)
                    unit = Unit.at(ops, batch, tiles, image, block, tile)
                    values = boxes.read(x, unit, unit.source, source, DOUBLES)
                    boxes.pad(unit.source, source, DOUBLES)
                    extent = boxes.read(gradient, unit, unit.target, target, DOUBLES)
                    factors = window_sum.Factors(extent.total, extent.unit(ops, dtype))
                    radius = window_sum.radius_of(ops, values, dtype, factors, additions)
                    ops.branch(
                        attempt != 0, lambda: places.add_with_care(unit), lambda: places.add_quickly(unit, radius)
                    )

                ops.count(0, batch.images * tiles.length, one_tile)
                return places.write(dtype, block, ops.minimum(batch.channels - block * LANES, LANES))

            places.start()
            verdict.note(ops.all_of(ops.constant(2, U64), 1, in_doubt_after))

        ops.count(task.start, task.stop, one_block)
        return verdict.word()

    return run


def weight_gradient(dtype: str, axes: tuple[Axis, ...], batch: Batch, x: Planes, gradient: Planes, out: int) -> bool:
    """Returns whether it has written the right results, each rounded to float32 and then to the dtype."""
    plan = window_plan(axes, False)
    if not plan.serves((plan.places + _TOGETHER) * _PITCH):
        return False
    strides = with_rank([axis.stride for axis in axes], 1)
    arguments = (*batch, *x, *gradient, *_Job(out, plan.end, *strides), *plan.words)
    return launch(_weight_gradient(dtype), arguments, batch.blocks(), batch.images * batch.channels * plan.work)
