"""Along each axis in turn, a result is the float32 nearest the sum of some float32 products of inputs and weights."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...._arithmetic.ops import Word
from ...._arithmetic.products import window_sum
from ...._arithmetic.products.window_sum import Extent
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F32, F64, U64, LlvmOps
from ..memory import address
from ..records import taking
from .boxes import Boxes, Unit, Verdict, careful_sum, empty_ball, empty_extent, load_record
from .tiles import (
    LANES,
    RANK,
    SCRATCH_SIZE,
    SINGLES,
    Batch,
    Box,
    Planes,
    Span,
    Task,
    Tiles,
    launch,
    spans,
    tile_shape,
    tile_table,
)


class Terms(NamedTuple):
    """Those of one axis, each with its result, its input and its weight. A result may have none.

    Attributes:
        axis: Counted from the end.
        copies: Whether each result is just one input, and so keeps a −0. Any other zero is +0.
    """

    axis: int
    old_length: int
    new_length: int
    results: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray
    copies: bool = False


class _Stage(NamedTuple):
    """One axis's tables.

    Attributes:
        starts: For each result and one more, the number of its first term.
        offsets: For each term, its input's place along the axis, times `step`.
        step: The axis's stride in the boxes.
        zero: The code of the float32 that is added to each result.
    """

    axis: Word
    starts: Word
    offsets: Word
    weights: Word
    step: Word
    zero: Word


class _Stages(NamedTuple):
    """Their table and number, and the offset of the second box. They go to and fro between the two."""

    address: Word
    length: Word
    other: Word


class _Line(NamedTuple):
    """Along one of the axes that a stage leaves alone."""

    length: Value
    step: Value


def _chosen(ops: LlvmOps, axis: Value, values: Sequence[Value]) -> Value:
    depth, height, width = values
    return ops.select(axis == 0, depth, ops.select(axis == 1, height, width))


class _Pass:
    """One stage of one unit, from one box to the other."""

    def __init__(
        self, ops: LlvmOps, verdict: Verdict, stage: _Stage, unit: Unit, box: Box, lengths: Sequence[Value]
    ) -> None:
        self._ops = ops
        self._verdict = verdict
        self._stage = stage
        self._source = Span(*(_chosen(ops, stage.axis, field) for field in zip(*unit.source, strict=True)))
        self._target = Span(*(_chosen(ops, stage.axis, field) for field in zip(*unit.target, strict=True)))
        steps = [ops.constant(0, U64) + step for step in box.steps(SINGLES)]
        outer = ops.resize(stage.axis == 0, 64)
        inner = 2 - ops.resize(stage.axis == 2, 64)
        self._outer = _Line(_chosen(ops, outer, lengths), _chosen(ops, outer, steps))
        self._inner = _Line(_chosen(ops, inner, lengths), _chosen(ops, inner, steps))
        self.lengths = [ops.select(stage.axis == axis, self._target.length, old) for axis, old in enumerate(lengths)]

    def run(self, source: Value, target: Value) -> None:
        origin = source - self._source.first * self._stage.step

        def one(index: Value) -> None:
            self._result(self._target.first + index, origin, target + index * self._stage.step)

        self._ops.count(0, self._target.length, one)

    def _result(self, index: Value, origin: Value, target: Value) -> None:
        """At one place along the axis, and every place along the others."""
        ops, stage = self._ops, self._stage
        first = ops.load(stage.starts + index * 8, U64)
        stop = ops.load(stage.starts + index * 8 + 8, U64)
        zero = ops.from_bits(ops.resize(stage.zero, 32))

        def term(number: Value) -> Callable[[Value], Value]:
            inputs = origin + ops.load(stage.offsets + number * 8, U64)
            weight = ops.load(stage.weights + number * 4, F32)
            return lambda offset: ops.load(inputs + offset, F32, LANES) * weight

        def everywhere(total: Callable[[Value], Value]) -> None:
            def line(number: Value) -> None:
                def one(place: Value) -> None:
                    offset = number * self._outer.step + place * self._inner.step
                    ops.store(target + offset, total(offset) + zero)

                ops.count(0, self._inner.length, one)

            ops.count(0, self._outer.length, line)

        def two() -> None:
            """A float32 addition is a rounded sum."""
            a, b = term(first), term(first + 1)
            everywhere(lambda offset: a(offset) + b(offset))

        def any_number() -> None:
            everywhere(lambda offset: self._sum(first, stop, lambda number: term(number)(offset)))

        count = stop - first
        ops.branch(count == 1, lambda: everywhere(term(first)), lambda: ops.branch(count == 2, two, any_number))

    def _sum(self, first: Value, stop: Value, term: Callable[[Value], Value]) -> Value:
        ops = self._ops

        def with_care() -> list[Value]:
            ball = careful_sum(ops, first, stop, lambda number: ops.to_float64(term(number)), empty_ball(ops))
            value, doubt = window_sum.round_ball(ops, ball)
            self._verdict.note(doubt)
            return [value]

        def add(number: Value, total: Value, *extent: Value) -> list[Value]:
            value = term(number)
            return [total + ops.to_float64(value), *Extent(*extent).add(ops, value)]

        total, *extent = ops.count(first, stop, add, ops.constant(0, F64, LANES), *empty_extent(ops))
        inexact = window_sum.may_be_inexact(ops, Extent(*extent), ops.resize(stop - first, 32))
        return ops.branch(ops.any(inexact), with_care, lambda: [ops.to_float32(total)])[0]


@kernel
def _resampling(dtype: str) -> Callable[..., int]:
    @taking(Task, Batch, Planes, Planes, Tiles, Box, _Stages)
    def run(
        ops: LlvmOps, task: Task, batch: Batch, source: Planes, target: Planes, tiles: Tiles, box: Box, stages: _Stages
    ) -> Value:
        boxes = Boxes(ops, dtype, task)
        verdict = Verdict(ops)

        def one_unit(unit: Unit) -> None:
            def one_stage(index: Value, offset: Value, *lengths: Value) -> list[Value]:
                other = box.offset + stages.other - offset
                step = _Pass(ops, verdict, load_record(ops, _Stage, stages.address, index), unit, box, lengths)
                step.run(task.scratch + offset, task.scratch + other)
                return [other, *step.lengths]

            boxes.read(source, unit, unit.source, box, SINGLES)
            offset, *_ = ops.count(0, stages.length, one_stage, box.offset, *(span.length for span in unit.source))
            boxes.write(target, unit, box._replace(offset=offset))

        boxes.each_unit(batch, tiles, source, one_unit)
        return verdict.word()

    return run


class _Needs:
    """Which inputs the results along one axis take."""

    def __init__(self, terms: Terms) -> None:
        if len(terms.inputs) and not 0 <= terms.inputs.min() <= terms.inputs.max() < terms.old_length:
            raise IndexError(f"a term's input is not among the {terms.old_length} of its axis")
        if len(terms.results) and terms.results.min() < 0:
            raise IndexError("a term's result is before the first")
        self.terms = terms
        self._lowest = np.full(terms.new_length, terms.old_length)
        self._highest = np.full(terms.new_length, -1)
        np.minimum.at(self._lowest, terms.results, terms.inputs)
        np.maximum.at(self._highest, terms.results, terms.inputs)

    def sources(self, tile: int) -> np.ndarray:
        firsts = np.arange(0, self.terms.new_length, tile)
        origins = np.minimum.reduceat(self._lowest, firsts)
        extents = np.maximum(np.maximum.reduceat(self._highest, firsts) + 1 - origins, 0)
        return spans(origins, extents, self.terms.old_length)

    def targets(self, tile: int) -> np.ndarray:
        return spans(np.arange(0, self.terms.new_length, tile), tile, self.terms.new_length)

    def extent(self, tile: int) -> int:
        return int(self.sources(tile)[:, 1].max())

    def least(self) -> int:
        """The shortest tile that does not spend most of its time on inputs that it shares with its neighbours."""
        spacing = self.terms.old_length / self.terms.new_length
        return max(int(2 * (self.extent(1) - spacing) / spacing), 1)


class Resampling:
    """A plan for the last few axes, none of which is empty. They are taken in the order given."""

    def __init__(self, stages: Sequence[Terms]) -> None:
        only = np.zeros(1, np.int64)
        by_axis = {terms.axis: terms for terms in stages}
        needs = [_Needs(by_axis.get(axis) or Terms(axis, 1, 1, only, only, only)) for axis in range(-RANK, 0)]

        def extents(shape: list[int]) -> list[int]:
            return [axis.extent(tile) for axis, tile in zip(needs, shape, strict=True)]

        def size_of(shape: list[int]) -> int:
            return (math.prod(extents(shape)) + math.prod(shape)) * SINGLES

        lengths = [axis.terms.new_length for axis in needs]
        shape = tile_shape(lengths, [axis.least() for axis in needs], size_of)
        self._box = Box.holding(list(map(max, shape, extents(shape))))
        self._tiles = tile_table(
            [axis.sources(tile) for axis, tile in zip(needs, shape, strict=True)],
            [axis.targets(tile) for axis, tile in zip(needs, shape, strict=True)],
        )
        self._tables: list[np.ndarray] = []
        self._stages = np.array([self._stage(terms) for terms in stages], np.int64)
        self._work = math.prod(lengths) + math.prod(terms.old_length for terms in stages)
        self._end = self._box.end(SINGLES)
        tiles = Tiles(address(self._tiles), len(self._tiles))
        self._words = (*tiles, *self._box, *_Stages(address(self._stages), len(stages), self._end))

    def _stage(self, terms: Terms) -> _Stage:
        axis = terms.axis + RANK
        step = self._box.steps(SINGLES)[axis]
        order = np.argsort(terms.results, kind="stable")
        starts = np.searchsorted(terms.results[order], np.arange(terms.new_length + 1)).astype(np.int64)
        tables = [starts, terms.inputs[order].astype(np.int64) * step, terms.weights[order].astype(np.float32)]
        self._tables += tables
        return _Stage(axis, address(tables[0]), address(tables[1]), address(tables[2]), step, terms.copies << 31)

    def __call__(self, dtype: str, batch: Batch, source: Planes, target: Planes) -> bool:
        """Returns whether it has written the right results."""
        if 2 * self._end > SCRATCH_SIZE:
            return False
        units = batch.images * batch.blocks() * len(self._tiles)
        work = batch.images * batch.channels * self._work
        return launch(_resampling(dtype), (*batch, *source, *target, *self._words), units, work)
