"""The kernel that multiplies packed lines: tiles of sums in registers, and then the results in doubt."""

from collections.abc import Callable, Sequence

from ....._arithmetic.products import short_chains
from ....._arithmetic.symbolic import Value
from ...compiler import kernel
from ...llvm_ops import F32, U32, U64, LlvmOps
from ...records import taking
from ..vectors import VECTOR, either, when
from ..workspace import MOST_DOUBTS
from .instructions import HEIGHT, WORDS, Instructions, float32_multiply_add, load_words
from .job import CODE, GROUP, STRIPS, TILE_SIZE, WIDTH, Group, Job, Progress
from .packing import BLOCK, CACHE_LINE, STEP, Packed, divided, whole
from .redo import DOUBT_SIZE, ROW_SHIFT, redo

# The most words that a tile takes at once, so that its columns stay in the second-level cache.
PIECE = 512
# Redoing one result in this many costs what the chains saved. One that is still in doubt costs as much as this many.
BREAK_EVEN = 5
_LEFT_OVER = 8
# So many doubts in one group show that the values cancel, or are out of float32's range.
_HOPELESS = GROUP * WIDTH * 3 // 4
_AHEAD = 2 * STEP
_USUAL_DOUBTS = 2  # in a row of a tile


class _Tile:
    """HEIGHT rows by up to STRIPS strips. Its sums, carries and sizes each have a plane of vectors at `state`."""

    def __init__(
        self, ops: LlvmOps, instructions: Instructions, x: Packed, y: Packed, x_line: Value, y_line: Value, state: Value
    ) -> None:
        self._ops, self._instructions = ops, instructions
        self._x, self._y = x, y
        self._x_line, self._y_line = x_line, y_line
        self._state = state

    def _places(self, plane: int, strips: int) -> list[Value]:
        start = self._state + plane * TILE_SIZE
        return [start + (row * STRIPS + strip) * VECTOR for row in range(HEIGHT) for strip in range(strips)]

    def add_chains(self, strips: int, start: Value, stop: Value) -> None:
        ops, instructions = self._ops, self._instructions
        columns = [self._y.strip(self._y_line + strip * WORDS) for strip in range(strips)]
        sums, carries = self._places(0, strips), self._places(1, strips)

        def one_chain(first: Value, *old: Value) -> list[Value]:
            rows = self._x.line(self._x_line, first & -STEP) + (first & STEP - 1) * 4
            self._fetch_rows(rows, first)
            chains = list(old)
            for step in range(instructions.chain):
                vectors = [load_words(ops, column + (first + step) * VECTOR) for column in columns]
                for row in range(HEIGHT):
                    own = range(row * strips, (row + 1) * strips)
                    for index in own if instructions.chain_step(row, step) == 0 else ():
                        total, chains[index] = short_chains.join(ops.load(sums[index], F32, WORDS), chains[index])
                        ops.store(sums[index], total)
                    word = ops.splat(ops.load(rows + (row * CACHE_LINE + step * 4), U32), WORDS)
                    for index, vector in zip(own, vectors, strict=True):
                        chains[index] = instructions.multiply_add(ops, word, vector, chains[index])
            return chains

        def fresh() -> list[Value]:
            zero = ops.constant(-0.0, F32, WORDS)
            for place in sums:
                ops.store(place, zero)
            return [zero] * len(sums)

        chains = ops.branch(start != 0, lambda: [ops.load(place, F32, WORDS) for place in carries], fresh)
        for place, chain in zip(carries, ops.loop(start, stop, instructions.chain, one_chain, *chains), strict=True):
            ops.store(place, chain)

    def _fetch_rows(self, rows: Value, word: Value) -> None:
        """Each chain asks for its share of a later step's rows, which may have to come from far."""
        share = HEIGHT * self._instructions.chain // STEP
        first = rows + (word & STEP - 1) * (HEIGHT * CACHE_LINE // STEP)
        for row in range(share):
            self._ops.prefetch(first + (_AHEAD * VECTOR + row * CACHE_LINE))

    def find_sizes(self, strips: int) -> None:
        ops = self._ops

        def one_block(word: Value, *old: Value) -> list[Value]:
            first = self._x.norm(self._x_line, word)
            rows = [ops.splat(ops.load(first + 4 * row, F32), WORDS) for row in range(HEIGHT)]
            columns = [ops.load(self._y.norm(self._y_line + i * WORDS, word), F32, WORDS) for i in range(strips)]
            pairs = [(row, column) for row in rows for column in columns]
            return [float32_multiply_add(ops, *pair, size) for pair, size in zip(pairs, old, strict=True)]

        zeros = [ops.constant(0, F32, WORDS)] * (HEIGHT * strips)
        for place, size in zip(
            self._places(2, strips), ops.loop(0, self._x.words, BLOCK, one_block, *zeros), strict=True
        ):
            ops.store(place, size)


def _write_row(ops: LlvmOps, job: Job, state: Value, out: Value, columns: Value, term: Value | None) -> Value:
    """Round and write one row of a tile. Returns a bit for each result in doubt."""
    flushed = ops.splat(short_chains.flushed(ops.to_float(job.length, F32, signed=True)), WORDS)
    doubts, rounded = ops.constant(0, U64), []
    for strip in range(STRIPS):
        total, chain, size = (ops.load(state + plane * TILE_SIZE + strip * VECTOR, F32, WORDS) for plane in range(3))
        ends: Sequence[Value] = short_chains.ends(ops, total + chain, size, flushed)
        if term is not None:
            ends = [end + term for end in ends]
        codes, certain = short_chains.round_ends(ops, *ends)
        rounded.append(ops.resize(codes, 16))
        doubts = doubts | ops.resize(ops.mask_bits(~certain), 64) << strip * WORDS

    def store_all() -> None:
        for strip, codes in enumerate(rounded):
            ops.store(out + strip * WORDS * CODE, codes)

    def store_some() -> None:
        for strip, codes in enumerate(rounded):
            ops.store_some(out + strip * WORDS * CODE, codes, columns - ops.minimum(columns, strip * WORDS))

    either(ops, columns == WIDTH, store_all, store_some)
    return doubts & (1 << columns) - 1


def _list_doubts(ops: LlvmOps, end: Value, row: Value, doubts: Value) -> Value:
    """Append the places of a row's doubts to a list, and return its new end. The first few are written whether they
    count or not, as a branch would be slower."""

    def append(index: Value | int, rest: Value) -> list[Value]:
        ops.store(end + index * DOUBT_SIZE, ops.resize(row << ROW_SHIFT | ops.trailing_zeros(rest), 16))
        return [rest & rest - 1]

    count = ops.count_ones(doubts)
    for index in range(_USUAL_DOUBTS):
        [doubts] = append(index, doubts)
    ops.count(_USUAL_DOUBTS, count, append, doubts)
    return end + count * DOUBT_SIZE


@kernel
def multiplier(instructions: Instructions, by_float32: bool) -> Callable[..., int]:
    """Write a job's results, and list the few that stay in doubt. Returns whether the credit lasted."""

    @taking(Job, Packed, Packed)
    def multiply(ops: LlvmOps, job: Job, x: Packed, y: Packed) -> Value:
        states = ops.scratch(GROUP // HEIGHT * 3 * TILE_SIZE)
        doubts = ops.scratch((GROUP * WIDTH + _USUAL_DOUBTS) * DOUBT_SIZE)

        def first_pass(group: Group) -> Value:
            """Returns the end of the list of doubts."""

            def one_piece(start: Value, end: Value) -> list[Value]:
                stop = ops.minimum(start + PIECE, x.words)
                last = stop == x.words

                def one_tile(top: Value, end: Value) -> list[Value]:
                    state = states + divided(top, HEIGHT) * (3 * TILE_SIZE)
                    height = ops.minimum(group.rows - top, HEIGHT)

                    def add(column: Value | int, strips: int) -> None:
                        place = state + column * (VECTOR // WORDS)
                        tile = _Tile(ops, instructions, x, y, group.x_line + top, group.y_line + column, place)
                        tile.add_chains(strips, start, stop)
                        when(ops, last, lambda: tile.find_sizes(strips))

                    def fetch_results(row: Value) -> None:
                        for offset in (0, WIDTH * CODE // 2, WIDTH * CODE - 1):
                            ops.prefetch(group.out + (top + row) * job.row_stride + offset)

                    def write(row: Value, end: Value) -> list[Value]:
                        out = group.out + (top + row) * job.row_stride
                        term = ops.load(group.terms + (top + row) * 4, F32) if by_float32 else None
                        mask = _write_row(ops, job, state + row * (STRIPS * VECTOR), out, group.columns, term)
                        return [_list_doubts(ops, end, top + row, mask)]

                    rows_to_write = ops.select(last, height, 0)
                    ops.count(0, rows_to_write, fetch_results)
                    either(
                        ops,
                        group.columns > WIDTH - WORDS,
                        lambda: add(0, STRIPS),
                        lambda: ops.loop(0, group.columns, WORDS, lambda column: add(column, 1)),
                    )
                    return ops.count(0, rows_to_write, write, end)

                return ops.loop(0, group.rows, HEIGHT, one_tile, end)

            return ops.loop(0, x.words, PIECE, one_piece, doubts)[0]

        def one_group(item: Value, column: Value, row: Value) -> Value:
            """Returns whether to go on."""
            group = Group(
                out=job.out + item * job.item_stride + row * job.row_stride + column * CODE,
                rows=ops.minimum(job.rows - row, GROUP),
                columns=ops.minimum(job.columns - column, WIDTH),
                x_line=item * whole(job.rows, WORDS) + row,
                y_line=item * whole(job.columns, WORDS) + column,
                terms=job.terms + (item * job.item_terms + row) * 4,
            )
            cost = divided(first_pass(group) - doubts, DOUBT_SIZE)
            credit = ops.load(job.progress, U64) + group.rows * group.columns
            has_room = ops.load(job.listed, U64) + cost <= MOST_DOUBTS
            affordable = (cost * BREAK_EVEN <= credit) & (cost <= _HOPELESS) & has_room

            def pay() -> None:
                left_over = redo(ops, instructions, by_float32, job, x, y, group, doubts, cost)
                ops.store(job.progress, credit - ops.minimum((cost + left_over * _LEFT_OVER) * BREAK_EVEN, credit))

            def give_up() -> None:
                for index, field in enumerate(Progress(credit, item, column, row)):
                    ops.store(job.progress + 8 * index, field)

            either(ops, affordable, pay, give_up)
            return affordable

        def one_item(item: Value) -> Value:
            def one_panel(column: Value) -> Value:
                return ops.all_of(job.rows, GROUP, lambda row: one_group(item, column, row))

            return ops.all_of(job.columns, WIDTH, one_panel)

        return ops.all_of(job.items, 1, one_item)

    return multiply
