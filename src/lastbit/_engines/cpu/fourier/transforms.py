"""Runs a batch of transforms, and keeps their plans."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...._arithmetic.complex_numbers import Complex
from ...._arithmetic.fourier.plans import Job, Lines, Plan, complex_plan, real_plan
from ...._arithmetic.fourier.steps import RULES, Step
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F32, F64, U64, LlvmOps
from ..memory import address, new_array
from ..products.vectors import LANES, VECTOR, either, when
from ..records import taking
from ..threads import split, thread_count
from .tiles import Copier, Tile

# A longer line has a tile to itself, which then fits the cache better. No result depends on it.
_LONGEST_SIDE_BY_SIDE = 1 << 15
# The factors of a longer line take so much memory that few plans are kept.
_LONG = 1 << 14
_PAGE = 4096
# Planes start at different places in a page, so that they do not compete for the same sets of the cache.
_STAGGER = 17 * 64
_WORK = 4  # a transform takes about as long for each element as this many simple steps


class _Task(NamedTuple):
    """One thread's share. Each field is an integer, which the kernel sees as a word.

    Attributes:
        start, stop: Its lines, numbered through the batch.
        memory: Room for four planes, each of `plane` bytes.
        width: The most lines in a tile.
        inner: The length of the batch's inner axis.
        steps, steps_end, factors: The addresses of the plan's tables.
        sign, real_scale, imag_scale: The job's `factor_bits`.
    """

    start: Any
    stop: Any
    memory: Any
    plane: Any
    width: Any
    inner: Any
    is_float32: Any
    steps: Any
    steps_end: Any
    factors: Any
    sign: Any
    real_scale: Any
    imag_scale: Any


class _Buffers:
    """For the vector that starts `offset` bytes into each run."""

    def __init__(self, ops: LlvmOps, source: Tile, target: Tile, step: Step, factors: Value, offset: Value) -> None:
        self._ops = ops
        self._source = source
        self._target = target
        self._step = step
        self._factors = factors
        self._offset = offset

    def _places(self, tile: Tile, run: Value) -> list[Value]:
        place = self._ops.opaque(tile.place(run * self._step.run, 0) + self._offset)
        return [place, place + tile.plane]

    def read(self, run: Value) -> Complex:
        return Complex(*(self._ops.load(place, F64, LANES) for place in self._places(self._source, run)))

    def write(self, run: Value, z: Complex) -> None:
        for place, part in zip(self._places(self._target, run), (z.real, z.imag), strict=True):
            self._ops.store(place, part)

    def factor(self, index: Value) -> Complex:
        place = self._factors + (self._step.table + index) * 16
        return Complex(self._ops.load(place, F64), self._ops.load(place + 8, F64))

    def unless(self, condition: Value, kept: list[Complex], usual: Callable[[], list[Complex]]) -> list[Complex]:
        def parts(numbers: list[Complex]) -> list[Value]:
            return [part for z in numbers for part in (z.real, z.imag)]

        merged = self._ops.branch(condition, lambda: parts(kept), lambda: parts(usual()))
        return list(map(Complex, merged[::2], merged[1::2]))


def _take_step(ops: LlvmOps, step: Step, factors: Value, source: Tile, target: Tile) -> None:
    """Only whole vectors are written, so a run's last one may spill into the runs that follow. They are then written
    properly, since the groups go upward and the vectors of a run go downward."""
    vectors = (step.run * source.lines + (LANES - 1)) / LANES
    last = (vectors - 1) * VECTOR

    # In nested loops, LLVM would keep a counter for each address, and most of those on the stack.
    def apply(rule: Callable[..., None], _: Value, group: Value, offset: Value) -> list[Value]:
        rule(ops, step, group, _Buffers(ops, source, target, step, factors, offset))
        return [ops.select(offset == 0, group + 1, group), ops.select(offset == 0, last, offset - VECTOR)]

    for key, rule in RULES.items():
        each = partial(ops.count, 0, step.groups * vectors, partial(apply, rule), ops.constant(0, U64), last)
        when(ops, step.rule == key, each)


@kernel
def _transformer() -> Callable[..., int]:
    @taking(_Task, Lines, Lines)
    def run(ops: LlvmOps, task: _Task, source: Lines, target: Lines) -> None:
        starts = ops.scratch(VECTOR)

        def copy(first: Value, tile: Tile, lines: Lines, action: Callable[[Copier], None]) -> None:
            def locate(lane: Value, outer: Value, inner: Value) -> list[Value]:
                ops.store(starts + lane * 8, lines.address + outer * lines.outer + inner * lines.inner)
                wraps = inner + 1 == task.inner
                return [ops.select(wraps, outer + 1, outer), ops.select(wraps, 0, inner + 1)]

            outer = first / task.inner
            ops.count(0, ops.constant(LANES, U64), locate, outer, first - outer * task.inner)
            narrow, wide = (Copier(ops, tile, lines, starts, element) for element in (F32, F64))
            either(ops, task.is_float32 != 0, partial(action, narrow), partial(action, wide))

        def transform_tile(first: Value) -> None:
            tile = Tile(task.memory, task.plane, ops.minimum(task.stop - first, task.width))

            def take(record: Value, current: Value, spare: Value) -> list[Value]:
                step = Step._make(ops.load(record + 8 * field, U64) for field in range(len(Step._fields)))
                _take_step(ops, step, task.factors, tile._replace(address=current), tile._replace(address=spare))
                return [spare, current]

            copy(first, tile, source, partial(Copier.read, sign=ops.from_bits(task.sign)))
            buffers = task.memory, task.memory + task.plane * 2
            result, _ = ops.loop(task.steps, task.steps_end, 8 * len(Step._fields), take, *buffers)
            scales = ops.from_bits(task.real_scale), ops.from_bits(task.imag_scale)
            copy(first, tile._replace(address=result), target, partial(Copier.write, scales=scales))

        ops.loop(task.start, task.stop, task.width, transform_tile)

    return run


def transform(job: Job) -> None:
    """The caller keeps the lines' memory alive, and has the processor in IEEE mode."""
    run = _transformer()
    count = job.batch[0] * job.batch[1]
    width = min(count, LANES) if job.plan.size <= _LONGEST_SIDE_BY_SIDE else 1
    plane = -(-job.plan.size * width * 8 // _PAGE) * _PAGE + _STAGGER
    steps = np.fromiter(chain.from_iterable(job.steps), np.int64)
    shared = plane, width, job.batch[1], int(job.dtype == "float32")
    tables = address(steps), address(steps) + steps.nbytes, address(job.plan.factors)

    def some_tiles(start: int, stop: int) -> None:
        memory = new_array((4 * plane,), np.dtype(np.uint8))
        task = _Task(start * width, min(stop * width, count), address(memory), *shared, *tables, *job.factor_bits)
        run(task + job.source + job.target)

    split(some_tiles, -(-count // width), thread_count(count * job.plan.size * _WORK))


def _of_vector(x: np.ndarray) -> np.ndarray:
    out = x.copy()
    lines = Lines(address(out), 0, 0, len(out), step=16, parts=2, gap=8)
    transform(Job(plan_for(len(out), False), False, "float64", (1, 1), lines, lines, 1.0))
    return out


def _new_plan(length: int, real: bool) -> Plan:
    return (real_plan if real else complex_plan)(length, _of_vector)


_short_plan = lru_cache(256)(_new_plan)
_long_plan = lru_cache(8)(_new_plan)


def plan_for(length: int, real: bool) -> Plan:
    """For any engine."""
    return (_long_plan if length > _LONG else _short_plan)(length, real)
