"""The kernel of a formula. Its lanes lie along a row, or across the rows. With no sums, each element is a row.

It reads its axes from a table, so no shape or broadcast needs another kernel. The table has a `Header`, and then each
axis's size and strides: the lanes' axis, the one that is summed beside it, the other summed ones, and the rest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...._arithmetic.formulas.graph import Graph, Pass
from ...._arithmetic.formulas.tally import LONGEST_RUN
from ...._arithmetic.ops import Word
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F32, U32, U64, LlvmOps, lanes_of
from ..records import taking_words
from .reducers import Reducer, State, flatten, reducer, shaped_like
from .values import Emitter, Values, Vector

MOST_DOUBTS = 1 << 12
CHUNK = 1024  # the lanes in a unit of work, if they lie across the rows
_NEAR, _FARTHEST = 1024, 4096  # bytes ahead
_RUN_ACROSS = 16  # so few that the lines that it reads stay in the cache for the next vector


class Header(NamedTuple):
    """
    Attributes:
        length: Of a row.
        stretches: How many places there are on the other summed axes.
        summed_rank, kept_rank: How many other summed axes there are, and how many others.
        team: How many neighbouring lanes make one row, if the lanes lie across the rows. Each gets the row's results.
    """

    length: Word
    stretches: Word
    summed_rank: Word
    kept_rank: Word
    team: Word


class Task(NamedTuple):
    """The units from `start` to `stop`. `doubts` is the address of a count, and then of room for MOST_DOUBTS rows."""

    table: Word
    start: Word
    stop: Word
    doubts: Word


class _Axis(NamedTuple):
    size: Value
    strides: list[Value]


def _moved(places: Sequence[Value], axis: _Axis, count: Value) -> list[Value]:
    return [place + stride * count for place, stride in zip(places, axis.strides, strict=True)]


class _Loops:
    """What the two directions share."""

    def __init__(self, emitter: Emitter, task: Task, starts: Sequence[Value]) -> None:
        self._emitter, self._task = emitter, task
        self._ops, self._graph, self._lanes = emitter.ops, emitter.graph, emitter.lanes
        self._starts = [*starts, self._ops.constant(0, U64)]
        self._header = Header(*(self._ops.load(task.table + 8 * i, U64) for i in range(len(Header._fields))))
        self._lane_axis, self._term_axis = self._axis(0), self._axis(1)
        self._by_element = self._graph.by_element()

    def _axis(self, number: Value | int) -> _Axis:
        width = 1 + len(self._starts)
        row = self._task.table + (number * width + len(Header._fields)) * 8
        size, *strides = (self._ops.load(row + 8 * i, U64) for i in range(width))
        return _Axis(size, strides)

    def _locate(self, places: Sequence[Value], index: Value, first: Value | int, rank: Value) -> list[Value]:
        """Move along some axes, of which the first is the innermost."""

        def along_one(number: Value, rest: Value, *places: Value) -> list[Value]:
            axis = self._axis(number)
            [quotient] = self._ops.branch(rest >= axis.size, lambda: [rest / axis.size], lambda: [rest & 0])
            return [quotient, *_moved(places, axis, rest - quotient * axis.size)]

        return self._ops.count(first, rank + first, along_one, index, *places)[1:]

    def _row(self, index: Value) -> list[Value]:
        return self._locate(self._starts, index, self._header.summed_rank + 2, self._header.kept_rank)

    def _stretch(self, row: Sequence[Value], index: Value) -> list[Value]:
        return self._locate(row, index, 2, self._header.summed_rank)

    def _vector(self, places: Sequence[Value], lane: Value, stop: Value) -> Vector:
        return Vector(_moved(places, self._lane_axis, lane), self._lane_axis.strides, stop - lane)

    def _inside(self, count: Value) -> Value:
        return self._ops.iota(U32, self._lanes) < self._ops.resize(self._ops.minimum(count, self._lanes), 32)

    def _list(self, doubt: Value | None, vector: Vector) -> None:
        """Note the rows of the lanes in doubt. The count goes on when the list is full."""
        ops, listed = self._ops, self._task.doubts
        if doubt is None:
            return

        def append() -> None:
            flags = ops.resize(ops.mask_bits(ops.splat(doubt, self._lanes)), 64)

            def one(lane: Value, count: Value) -> list[Value]:
                ops.store(listed + ops.minimum(count, MOST_DOUBTS) * 8 + 8, vector.places[-1] + lane * vector.steps[-1])
                return [count + (flags >> lane & 1)]

            ops.store(listed, ops.count(0, ops.minimum(vector.width, self._lanes), one, ops.load(listed, U64))[0])

        ops.branch(ops.any(doubt), append, tuple)

    def _reducers(self, turn: Pass) -> list[Reducer]:
        return [reducer(self._ops, self._graph, number, self._lanes) for number in turn.reductions]

    def _targets(self, turn: Pass) -> list[int]:
        nodes, outputs = self._graph.nodes, self._graph.outputs
        return [*(nodes[n].operands[0] for n in turn.reductions), *(outputs[slot] for slot in turn.outputs)]

    def _row_values(self, turn: Pass, known: dict[int, Value]) -> Values:
        """Those that a pass needs, and that stay the same along a row."""
        needed = self._graph.needed_by(self._targets(turn), through_reductions=False)
        return self._emitter.evaluate([n for n in needed if not self._by_element[n]], known, None)

    def _visit(self, turn: Pass, known: dict[int, Value], vector: Vector) -> dict[int, Value]:
        """Find a pass's values for one vector, and write its outputs."""
        values = self._emitter.evaluate(self._targets(turn), known, vector)
        for slot in turn.outputs:
            self._emitter.write(slot, values, vector.places[len(self._graph.inputs) + slot], vector.width)
        self._list(values.doubt, vector)
        return values.of

    def _write_rows(self, known: dict[int, Value], vector: Vector) -> None:
        slots = [slot for slot, n in enumerate(self._graph.outputs) if not self._by_element[n]]
        values = self._emitter.evaluate([self._graph.outputs[slot] for slot in slots], known, None)
        for slot in slots:
            self._emitter.write(slot, values, vector.places[len(self._graph.inputs) + slot], vector.width)
        self._list(values.doubt, vector)


class _Along(_Loops):
    """A unit is a row, and its reductions stay in registers. A line is its part on the lanes' axis, and short lines
    share a run."""

    def __init__(self, emitter: Emitter, task: Task, starts: Sequence[Value]) -> None:
        super().__init__(emitter, task, starts)
        vectors = (self._lane_axis.size + (self._lanes - 1)) / self._lanes
        self._lines_in_run = self._ops.maximum(self._ops.constant(LONGEST_RUN, U64) / vectors, 1)

    def unit(self, index: Value) -> None:
        row = self._row(index)
        first = Vector(row, self._lane_axis.strides, self._ops.constant(1, U64))
        known: dict[int, Value] = {}
        for turn in self._graph.passes():
            known, doubt = self._row_values(turn, known)
            self._list(doubt, first)
            reducers = self._reducers(turn)
            for each, state in zip(reducers, self._pass(turn, reducers, known, row), strict=True):
                known[each.number], doubt = each.result(state, self._header.length, along=True)
                self._list(doubt, first)
        self._write_rows(known, first)

    def _pass(self, turn: Pass, reducers: list[Reducer], known: dict[int, Value], row: list[Value]) -> list[State]:
        ops, size = self._ops, self._lane_axis.size
        empty = [each.start() for each in reducers]
        # A later pass finds a short row in the cache, and so has time to ask for the next.
        ahead = ops.minimum(size * 4, _FARTHEST) if known else _NEAR

        def add_vector(runs: list[State], vector: Vector) -> list[Value]:
            values = self._visit(turn, known, vector._replace(ahead=ahead))
            terms = [ops.splat(values[each.operand], self._lanes) for each in reducers]

            def padded() -> list[Value]:
                inside = self._inside(vector.width)
                return [ops.select(inside, x, each.padding) for x, each in zip(terms, reducers, strict=True)]

            whole = ops.branch(vector.width < self._lanes, padded, lambda: terms)
            return flatten([each.add(run, term) for each, run, term in zip(reducers, runs, whole, strict=True)])

        def one_run(places: list[Value], first: Value, start: Value, *flat: Value) -> list[Value]:
            """From element `start` of some lines, of which `first` is the first."""
            states = shaped_like(empty, flat)
            runs = [each.start_run(state) for each, state in zip(reducers, states, strict=True)]
            stop = ops.minimum(start + LONGEST_RUN * self._lanes, size)

            def one_line(line: Value, *flat: Value) -> list[Value]:
                own = _moved(places, self._term_axis, line)

                def one_vector(lane: Value, *flat: Value) -> list[Value]:
                    return add_vector(shaped_like(runs, flat), self._vector(own, lane, size))

                return ops.loop(start, stop, self._lanes, one_vector, *flat)

            last = ops.minimum(first + self._lines_in_run, self._term_axis.size)
            ended = shaped_like(runs, ops.count(first, last, one_line, *flatten(runs)))
            return flatten([each.end_run(*own) for each, *own in zip(reducers, states, ended, strict=True)])

        def one_stretch(index: Value, *flat: Value) -> list[Value]:
            places = self._stretch(row, index)

            def some_lines(first: Value, *flat: Value) -> list[Value]:
                return ops.loop(0, size, LONGEST_RUN * self._lanes, partial(one_run, places, first), *flat)

            return ops.loop(0, self._term_axis.size, self._lines_in_run, some_lines, *flat)

        return shaped_like(empty, ops.count(0, self._header.stretches, one_stretch, *flatten(empty)))


class _Kept:
    """Some vectors for each CHUNK's lanes, on the stack."""

    _WIDEST = 8  # bytes a lane

    def __init__(self, ops: LlvmOps, like: Sequence[Value]) -> None:
        self._ops, self._like = ops, like
        self._address = ops.scratch(CHUNK * self._WIDEST * len(like))

    def _places(self, lane: Value) -> list[Value]:
        first = self._address + (lane & CHUNK - 1) * (self._WIDEST * len(self._like))
        return [first + i * self._WIDEST * lanes_of(x) for i, x in enumerate(self._like)]

    def load(self, lane: Value) -> list[Value]:
        pairs = zip(self._places(lane), self._like, strict=True)
        return [self._ops.load(place, x.raw.type.element, lanes_of(x)) for place, x in pairs]

    def store(self, lane: Value, values: Sequence[Value]) -> None:
        for place, x in zip(self._places(lane), values, strict=True):
            self._ops.store(place, x)

    def _places_of_one(self, lane: Value) -> list[Value]:
        within = lane & lanes_of(self._like[0]) - 1
        pairs = zip(self._places(lane - within), self._like, strict=True)
        return [place + within * (4 if x.raw.type.element in (F32, U32) else 8) for place, x in pairs]

    def load_one(self, lane: Value) -> list[Value]:
        pairs = zip(self._places_of_one(lane), self._like, strict=True)
        return [self._ops.load(place, x.raw.type.element) for place, x in pairs]

    def store_one(self, lane: Value, values: Sequence[Value]) -> None:
        for place, x in zip(self._places_of_one(lane), values, strict=True):
            self._ops.store(place, x)


class _Across(_Loops):
    """A unit is a CHUNK of neighbouring rows, which it reads in the order of their memory."""

    def unit(self, index: Value) -> None:
        ops, size = self._ops, self._lane_axis.size
        chunks = (size + (CHUNK - 1)) / CHUNK
        row = self._row(index / chunks)
        self._start = (index - index / chunks * chunks) * CHUNK
        self._stop = ops.minimum(self._start + CHUNK, size)
        self._results: dict[int, _Kept] = {}
        if not self._graph.reduces:
            for turn in self._graph.passes():
                known, _ = self._row_values(turn, {})
                self._each_vector(row, lambda _, vector, turn=turn, known=known: self._visit(turn, known, vector))
            return
        for turn in self._graph.passes():
            self._pass(turn, row)
        self._each_vector(row, lambda lane, vector: self._write_rows(self._known(lane), vector))

    def _each_vector(self, places: Sequence[Value], body: Callable[..., object]) -> None:
        def one(lane: Value) -> None:
            body(lane, self._vector(places, lane, self._stop))

        self._ops.loop(self._start, self._stop, self._lanes, one)

    def _known(self, lane: Value) -> dict[int, Value]:
        return {number: kept.load(lane)[0] for number, kept in self._results.items()}

    def _pass(self, turn: Pass, row: list[Value]) -> None:
        ops, reducers = self._ops, self._reducers(turn)
        empty = [each.start() for each in reducers]
        kept = _Kept(ops, flatten(empty))

        def one_run(first: Value, lane: Value, vector: Vector) -> None:
            known, doubt = self._row_values(turn, self._known(lane))
            self._list(doubt, vector)
            states = shaped_like(empty, kept.load(lane))
            runs = [each.start_run(state) for each, state in zip(reducers, states, strict=True)]

            def one_term(term: Value, *flat: Value) -> list[Value]:
                values = self._visit(turn, known, vector._replace(places=_moved(vector.places, self._term_axis, term)))
                parts = zip(reducers, shaped_like(runs, flat), strict=True)
                return flatten([each.add(run, ops.splat(values[each.operand], self._lanes)) for each, run in parts])

            stop = ops.minimum(first + _RUN_ACROSS, self._term_axis.size)
            ended = shaped_like(runs, ops.count(first, stop, one_term, *flatten(runs)))
            kept.store(lane, flatten([each.end_run(*own) for each, *own in zip(reducers, states, ended, strict=True)]))

        def one_stretch(index: Value) -> None:
            places = self._stretch(row, index)

            def some_terms(first: Value) -> None:
                self._each_vector(places, lambda lane, vector: one_run(first, lane, vector))

            ops.loop(0, self._term_axis.size, _RUN_ACROSS, some_terms)

        def conclude(lane: Value, vector: Vector) -> None:
            for each, state in zip(reducers, shaped_like(empty, kept.load(lane)), strict=True):
                value, doubt = each.result(state, self._header.length, along=False)
                self._results[each.number].store(lane, [value])
                self._list(doubt, vector)

        self._each_vector(row, lambda lane, _: kept.store(lane, flatten(empty)))
        ops.count(0, self._header.stretches, one_stretch)
        if reducers:
            ops.branch(self._header.team > 1, lambda: self._join_teams(reducers, empty, kept), tuple)
        self._results |= {each.number: _Kept(ops, [ops.constant(0, F32, self._lanes)]) for each in reducers}
        self._each_vector(row, conclude)

    def _join_teams(self, reducers: list[Reducer], empty: list[State], kept: _Kept) -> None:
        ops, team = self._ops, self._header.team

        def join(lane: Value, *flat: Value) -> list[Value]:
            parts = zip(reducers, shaped_like(empty, flat), shaped_like(empty, kept.load_one(lane)), strict=True)
            return flatten([each.join(state, other) for each, state, other in parts])

        def one_team(first: Value) -> None:
            joined = ops.count(first + 1, first + team, join, *kept.load_one(first))
            ops.count(first, first + team, lambda lane: kept.store_one(lane, joined))

        ops.loop(self._start, self._stop, team, one_team)


def _lanes_for(graph: Graph, along: bool) -> int:
    """Several of the CPU's vectors share the loop's branches, and one's polynomial runs while another's waits.
    Across rows, their sums would not fit in the registers."""
    return 16 if graph.reduces and not along else 32


@kernel
def formula(graph: Graph, along: bool) -> Callable[..., int]:
    """It takes a `Task`, the address of each input, output and table, and the bits of each number, in one tuple."""
    arrays = len(graph.inputs) + len(graph.outputs)
    tables = sum(node.step == "lookup" for node in graph.nodes)

    @taking_words(len(Task._fields) + arrays + tables + graph.numbers)
    def run(ops: LlvmOps, *words: Value) -> Value:
        rest = iter(words)
        task = Task._make(next(rest) for _ in Task._fields)
        starts, table_starts = ([next(rest) for _ in range(count)] for count in (arrays, tables))
        emitter = Emitter(ops, graph, _lanes_for(graph, along), list(rest), table_starts)
        ops.store(task.doubts, ops.constant(0, U64))
        ops.count(task.start, task.stop, (_Along if along else _Across)(emitter, task, starts).unit)
        return ops.load(task.doubts, U64)

    return run
