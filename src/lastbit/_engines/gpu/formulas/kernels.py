"""The kernels of a formula. A program takes a tile of elements, or, if there are sums, a segment of a tile of rows.

Each pass that reduces has two stages: one adds up the terms, and the next adds them exactly if a sum is in doubt. A
last stage writes what remains. If a row is one segment, then one launch goes through all the stages. Otherwise each has
a launch of the same kernel, and leaves its parts or its limbs in scratch memory. From those, every later program works
out its rows' results anew, so the host never has to ask whether any is in doubt.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ...._arithmetic.formulas.graph import Graph, Pass
from ...._arithmetic.ops import Word
from ...._arithmetic.symbolic import Value
from ..compiler import kernel, with_words
from ..triton_ops import U64, TritonOps
from .places import Places, Room
from .reducers import LIMBS, PART_WORDS, RUN, Part, Reducer, Sum, Tile, reducer
from .values import Emitter, Values

ELEMENTS = 512  # in a tile, if there are no sums
# What does not fit goes to memory. That is mostly in the branches for doubts, which would otherwise take up to 255.
_MOST_REGISTERS = 96


class Stages(NamedTuple):
    """Those that a launch goes through, with both ends."""

    first: Word
    last: Word


class Cut(NamedTuple):
    """
    Attributes:
        length: Of a row.
        tiles: Of rows.
        turns: Of the loop, in a segment.
    """

    rows: Word
    length: Word
    tiles: Word
    segments: Word
    turns: Word

    @property
    def scratch_words(self) -> Word:
        """For each reduction: its limbs for each row, and then its part for each segment of each row."""
        return (self.segments * PART_WORDS + len(LIMBS)) * self.rows


def last_stage(graph: Graph) -> int:
    return 2 * sum(bool(each.reductions) for each in graph.passes())


def _own_words(graph: Graph) -> int:
    """How many an `Emitter` takes."""
    return len(graph.inputs) + len(graph.outputs) + graph.numbers


@kernel
def formula(graph: Graph, room: Room) -> Callable[..., None]:
    """For a graph with no sums. It takes the words of an `Emitter`, the count of elements, and the axes."""

    def body(ops: TritonOps, *given: Value) -> None:
        ops.most_registers = _MOST_REGISTERS
        words = iter(given)
        emitter = Emitter(ops, graph, words)
        number = ops.program() * ELEMENTS + ops.iota(1, ELEMENTS)[1]
        inside = number < next(words)
        slots = range(len(graph.outputs))
        offsets = Places(ops, room, words).offsets(number, emitter.arrays_for(graph.outputs, slots))
        emitter.write(slots, emitter.evaluate(graph.outputs, {}, offsets, inside), offsets, inside)

    return with_words(body, _own_words(graph) + 1 + room.words)


def _flatten(groups: Sequence[Sequence[Value]]) -> list[Value]:
    return [x for group in groups for x in group]


def _shaped_like(groups: Sequence[Sequence[Value]], flat: Sequence[Value]) -> list[list[Value]]:
    values = iter(flat)
    return [[next(values) for _ in group] for group in groups]


class _Program:
    """Takes the words of an `Emitter`, the scratch memory's address, `Stages`, a `Cut`, and the axes."""

    def __init__(self, ops: TritonOps, graph: Graph, tile: Tile, rooms: Sequence[Room], words: Iterator[Value]) -> None:
        self._ops = ops
        self._graph = graph
        self._tile = tile
        self._emitter = Emitter(ops, graph, words)
        self._scratch = next(words)
        self._stages = Stages._make(next(words) for _ in Stages._fields)
        self._cut = Cut._make(next(words) for _ in Cut._fields)
        kept, self._summed = (Places(ops, room, words) for room in rooms)

        self._segment = ops.program() / self._cut.tiles
        tile_number = ops.program() - self._segment * self._cut.tiles
        self._rows = tile_number * tile.rows + ops.iota(1, tile.rows)[1]
        self._inside = self._rows < self._cut.rows
        self._starts = kept.offsets(self._rows, range(rooms[0].arrays))
        first, second = ops.iota(*tile.shape)
        self._lanes = first * tile.shape[1] + second if tile.rows == 1 else first
        self._by_element = graph.by_element()
        self._known: Values = {}

    def run(self) -> None:
        graph = self._graph
        for turn, each in enumerate(graph.passes()):
            self._pass(each, 2 * turn)
        slots = [slot for slot, n in enumerate(graph.outputs) if not self._by_element[n]]
        self._find_for_rows([graph.outputs[slot] for slot in slots])
        writes = self._inside & self._is_at(last_stage(graph)) & (self._segment == 0)
        self._emitter.write(slots, self._known, self._starts, writes)

    def _is_at(self, stage: int) -> Value:
        return (self._stages.first <= stage) & (self._stages.last >= stage)

    def _shares_at(self, stage: int) -> Value:
        return self._is_at(stage) & (self._cut.segments > 1)

    def _find_for_rows(self, wanted: Sequence[int]) -> None:
        """The values that some nodes need, and that stay the same along a row."""
        needed = [n for n in self._graph.needed_by(wanted, through_reductions=False) if not self._by_element[n]]
        self._known = self._emitter.evaluate(needed, self._known, {}, self._inside)

    def _visit(self, turn: Value, rows: Value, terms: Sequence[int], slots: Sequence[int] = ()) -> tuple[Values, Value]:
        """At one turn of this segment, find some nodes and write some outputs. Also say which lanes have elements."""
        columns = (self._segment * self._cut.turns + turn) * self._tile.lanes + self._lanes
        inside = rows & (columns < self._cut.length)
        wanted = [*terms, *(self._graph.outputs[slot] for slot in slots)]
        within = self._summed.offsets(columns, self._emitter.arrays_for(wanted, slots))
        offsets = {array: self._starts[array] + offset for array, offset in within.items()}
        values = self._emitter.evaluate(wanted, self._known, offsets, inside)
        self._emitter.write(slots, values, offsets, inside)
        return values, inside

    def _pass(self, own: Pass, stage: int) -> None:
        ops = self._ops
        reducers = [reducer(ops, self._graph, number, self._tile) for number in own.reductions]
        terms = [each.operand for each in reducers]
        self._find_for_rows([*terms, *(self._graph.outputs[slot] for slot in own.outputs)])

        def add_terms(turn: Value, parts: Sequence[Part]) -> list[Part]:
            values, inside = self._visit(turn, self._inside, terms, own.outputs)
            return [each.add(part, values[each.operand], inside) for each, part in zip(reducers, parts, strict=True)]

        turns = ops.select(self._is_at(stage), self._cut.turns, 0)
        for each, part in zip(reducers, self._add_up(reducers, turns, add_terms), strict=True):
            ops.branch(self._shares_at(stage), partial(self._share, each, part))
            whole = ops.branch(self._stages.first > stage, partial(self._joined, each), partial(list, part))
            self._known[each.number] = self._result(each, whole, stage + 1)

    def _add_up(self, reducers: Sequence[Reducer], turns: Value, step: Callable[..., list[Part]]) -> list[Part]:
        """What each row comes to, after `parts = step(turn, parts)` at each turn."""
        ops = self._ops
        empty = [each.nothing(self._tile.shape) for each in reducers]
        starts = [each.start() for each in reducers]

        def one_turn(turn: Value, *flat: Value) -> list[Value]:
            return _flatten(step(turn, _shaped_like(empty, flat)))

        def one_run(run: Value, *flat: Value) -> list[Value]:
            ended = ops.count(run * RUN, ops.minimum(run * RUN + RUN, turns), one_turn, *_flatten(empty))
            triples = zip(reducers, _shaped_like(starts, flat), _shaped_like(empty, ended), strict=True)
            return _flatten([each.end_run(state, lanes) for each, state, lanes in triples])

        states = _shaped_like(starts, ops.count(0, (turns + (RUN - 1)) / RUN, one_run, *_flatten(starts)))
        return [each.whole(state) for each, state in zip(reducers, states, strict=True)]

    def _result(self, each: Reducer, whole: Part, exact_stage: int) -> Value:
        ops = self._ops
        likely, doubt = each.result(whole, self._cut.length)
        if not isinstance(each, Sum):
            return likely
        doubt = doubt & self._inside & (self._stages.last >= exact_stage)

        def exactly() -> list[Value]:
            found = each.exact_result(partial(self._limb, each, whole, doubt, exact_stage), self._cut.length)
            return [ops.select(doubt, found, likely)]

        return ops.branch(ops.any(doubt), exactly, lambda: [likely])[0]

    def _limb(self, each: Sum, whole: Part, doubt: Value, stage: int, limb: Value) -> Value:
        """One limb of the sum of each row in doubt. It reads the elements once more, if they may touch it."""
        ops = self._ops

        def add(turn: Value, total: Value) -> list[Value]:
            values, inside = self._visit(turn, doubt, [each.operand])
            return [total + each.share_of(ops.select(inside, values[each.operand], 0), limb)]

        reads = self._is_at(stage) & ops.any(doubt & each.may_touch(whole, limb))
        [lanes] = ops.count(0, ops.select(reads, self._cut.turns, 0), add, ops.constant(0, U64, self._tile.shape))
        total = self._tile.fold(ops.sums, lanes)
        cells = self._memory(each, limb - LIMBS.start, U64)
        ops.add_atomically(cells, self._rows, total, doubt & self._shares_at(stage))
        return total + ops.load(cells, self._rows, doubt & (self._stages.first > stage))

    # Between the launches, for rows of several segments

    def _memory(self, each: Reducer, line: Value | int, dtype: str) -> Value:
        """A reduction's scratch memory is lines of a word for each row. This is an array from the start of one."""
        order = [n for own in self._graph.passes() for n in own.reductions].index(each.number)
        first = self._cut.scratch_words * order + self._cut.rows * line
        return self._ops.array(self._scratch + first * 8, dtype)

    def _field(self, each: Reducer, field: int, like: Value) -> Value:
        """An array that holds one field of the part of each segment of each row."""
        return self._memory(each, self._cut.segments * field + len(LIMBS), like.raw.dtype)

    def _share(self, each: Reducer, part: Part) -> None:
        """Store this segment's part, and clear the limbs."""
        ops = self._ops
        for field, x in enumerate(part):
            ops.store(self._field(each, field, x), self._segment * self._cut.rows + self._rows, x, self._inside)

        def clear(line: Value) -> None:
            ops.store(self._memory(each, line, U64), self._rows, line & 0, self._inside & (self._segment == 0))

        ops.count(0, len(LIMBS), clear)

    def _joined(self, each: Reducer) -> Part:
        """The parts of all the segments. Every program joins them in the same order, and so has the same doubts."""
        ops = self._ops
        lanes = self._tile.lanes

        def join(turn: Value, parts: Sequence[Part]) -> list[Part]:
            segments = turn * lanes + self._lanes
            inside = self._inside & (segments < self._cut.segments)
            index = segments * self._cut.rows + self._rows
            stored = [
                ops.select(inside, ops.load(self._field(each, field, padding), index, inside), padding)
                for field, padding in enumerate(each.nothing(()))
            ]
            return [each.join(parts[0], stored)]

        return self._add_up([each], (self._cut.segments + (lanes - 1)) / lanes, join)[0]


@kernel
def formula_of_rows(graph: Graph, tile: Tile, kept: Room, summed: Room) -> Callable[..., None]:
    def body(ops: TritonOps, *words: Value) -> None:
        ops.warps = tile.warps
        ops.most_registers = _MOST_REGISTERS
        _Program(ops, graph, tile, (kept, summed), iter(words)).run()

    return with_words(body, _own_words(graph) + 1 + len(Stages._fields + Cut._fields) + kept.words + summed.words)
