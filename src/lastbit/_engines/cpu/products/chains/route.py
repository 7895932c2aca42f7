"""Packs a block's rows once, and its columns a cache-sized panel at a time, for the kernel that multiplies them."""

from collections.abc import Sequence

from ....._arithmetic.formats import BFLOAT16
from ....._arithmetic.products.short_chains import MOST_PRODUCTS
from ...elements import Source
from ..panels import Panels, Room, new_room
from ..plan import Block, Plan, Size, even_part
from ..route import Route
from ..workspace import ARENA, ARENA_SIZE, DOUBTS, Workspace
from . import instructions, tiles
from .instructions import WORDS
from .job import WIDTH, Job, Progress
from .packing import BLOCK, STEP, Packed, Packing, Piece, packer, whole

_MOST_ROWS, _MOST_COLUMNS = 1024, 1 << 16
_PANEL_SIZE = 400_000  # bytes of packed columns that stay in the second-level cache
_ACROSS = 192  # columns to pack at once, if adjacent elements lie across them; fewer would waste each fetch
_MOST_PADDED = 2  # times the summed axis's length; more padding would cost what the chains save
_FEWEST_COLUMNS = 8
# In many short sums, rounding takes most of the time, and the chains round faster. Still shorter ones are often ties.
_SHORT, _SHORTEST, _MANY_RESULTS = 16, 4, 1 << 14
# The credit at the start, as a share of the results. It lets a few lines be all in doubt, and bounds the time lost.
_ADVANCE = 1 / 32

# The arena holds a `Progress`, the packed rows, and then the packed columns.
_PACKED = ARENA + 64
_ROOM = ARENA + ARENA_SIZE - _PACKED - 64


def _words_of(plan: Plan) -> tuple[int, int]:
    """How many words a line has for each run along the summed axis, and in all."""
    runs = plan.length // plan.summed.size
    run = whole(-(-plan.summed.size // instructions.FASTEST.per_word), STEP if runs == 1 else BLOCK)
    return run, run * runs


def _strip_size(words: int, columns: bool) -> int:
    """The bytes that WORDS packed lines take."""
    return Packed.at(0, words, WORDS, columns).keys + 4 * WORDS


class ChainRoute(Route):
    """For bfloat16. It gives up where so many results are in doubt that float64 would be quicker.

    With `by_float32`, each run along the summed axis is a segment, and `run` takes the address of the rows' terms.
    """

    @staticmethod
    def suits(plan: Plan) -> bool:
        if (*plan.sources, plan.target) != (Source(BFLOAT16), Source(BFLOAT16), BFLOAT16):
            return False
        if plan.streams or "strided" in plan.layouts or plan.columns.size < _FEWEST_COLUMNS:
            return False
        _, words = _words_of(plan)
        padded = words * instructions.FASTEST.per_word
        short = _SHORT if plan.length >= _SHORTEST and plan.rows.size * plan.columns.size >= _MANY_RESULTS else 0
        fits = _strip_size(words, True) * (WIDTH // WORDS) + _strip_size(words, False) <= _ROOM
        return fits and padded <= min(_MOST_PADDED * max(plan.length, short), MOST_PRODUCTS)

    def __init__(self, plan: Plan, by_float32: bool = False) -> None:
        super().__init__(plan)
        chosen = instructions.FASTEST
        self._run_words, self._words = _words_of(plan)
        self._runs = list(plan.pieces(plan.summed.size))
        self._extra_weight = len(self._runs) if by_float32 and len(self._runs) > 1 else 0
        self._pack_rows = packer(Packing(chosen, plan.layouts[0] == "along", columns=False))
        self._pack_columns = packer(Packing(chosen, plan.layouts[1] == "along", columns=True))
        self._x_stride = plan.rows.x if plan.layouts[0] == "along" else plan.summed.x
        self._y_stride = plan.columns.y if plan.layouts[1] == "along" else plan.summed.y
        self._multiply = tiles.multiplier(chosen, by_float32)

        row_size = _strip_size(self._words, False) // WORDS
        column_size = _strip_size(self._words, True) // WORDS
        fewest = WIDTH if plan.layouts[1] == "along" else min(_ACROSS, _ROOM // 4 // column_size)
        self._panel = max(_PANEL_SIZE // column_size, fewest, WIDTH) // WIDTH * WIDTH
        most_rows = (_ROOM - self._panel * column_size) // row_size // WORDS * WORDS
        rows = even_part(plan.rows.size, min(most_rows, _MOST_ROWS), WORDS)
        columns = even_part(plan.columns.size, _MOST_COLUMNS // WIDTH * WIDTH, WIDTH)
        item_size = whole(rows, WORDS) * row_size + whole(columns, WORDS) * column_size
        items = _PANEL_SIZE // item_size if columns <= self._panel else 1
        self.largest = Size(max(1, min(items, plan.items.size)), rows, columns)

    def run_with(self, panels: Panels, work: Workspace, block: Block) -> Sequence[Block]:
        """A room has each panel in turn."""
        room = panels.find(block) or new_room(-(-block.columns // self._panel) * self._panel_size(block))
        if not (given_up := self.run(work, block, room=room)):
            panels.keep(block, room)
        return given_up

    def _panel_lines(self, block: Block) -> int:
        return block.items * whole(min(block.columns, self._panel), WORDS)

    def _panel_size(self, block: Block) -> int:
        lines = self._panel_lines(block)
        return Packed.at(0, self._words, lines, with_strips=True).keys + whole(4 * lines, 64)

    def run(self, work: Workspace, block: Block, terms: int = 0, room: Room | None = None) -> Sequence[Block]:
        plan, start = self.plan, work.address
        lines = block.items * whole(block.rows, WORDS)
        x = Packed.at(start + _PACKED, self._words, lines, with_strips=False)
        panel_lines = self._panel_lines(block)
        y = Packed.at(room.address if room else x.keys + whole(4 * lines, 64), self._words, panel_lines, True)
        progress = work.words(ARENA, len(Progress._fields))
        progress[0] = int(_ADVANCE * block.items * block.rows * block.columns)

        for number, run in enumerate(self._runs):
            piece = self._piece(block.x + run.x, block.items, block.rows, plan.items.x, self._x_stride, number)
            self._pack_rows(piece + x)
        for first in range(0, block.columns, self._panel):
            count = min(self._panel, block.columns - first)
            if room and first:
                y = Packed.at(y.keys + whole(4 * panel_lines, 64), self._words, panel_lines, True)
            for number, run in enumerate(() if room and room.is_packed else self._runs):
                address = block.y + first * plan.columns.y + run.y
                self._pack_columns(self._piece(address, block.items, count, plan.items.y, self._y_stride, number) + y)
            job = Job(
                out=block.out + first * plan.columns.out,
                items=block.items,
                rows=block.rows,
                columns=count,
                item_stride=plan.items.out,
                row_stride=plan.rows.out,
                length=plan.length,
                listed=start + DOUBTS,
                progress=start + ARENA,
                terms=terms,
                item_terms=plan.rows.size,
                segment=self._run_words,
            )
            if not self._multiply(job + x + y):
                reached = Progress(*progress.tolist())
                return self._rest(block, reached.item, reached.row, first + reached.column)
        return ()

    def _piece(self, address: int, items: int, lines: int, item_stride: int, stride: int, number: int) -> Piece:
        return Piece(
            address=address,
            items=items,
            lines=lines,
            length=self.plan.summed.size,
            item_stride=item_stride,
            stride=stride,
            first=number * self._run_words,
            words=self._run_words,
            extra_weight=self._extra_weight,
        )

    def _rest(self, block: Block, item: int, row: int, column: int) -> list[Block]:
        """The kernel takes items in turn, in each WIDTH columns at a time, and in those the rows from the top."""
        plan, one_item = self.plan, Size(1, block.rows, block.columns)
        parts = [plan.part(block, item + 1, 0, 0, block.size)]
        if row:
            parts.append(plan.part(block, item, row, column, one_item._replace(columns=WIDTH)))
            column += WIDTH
        parts.append(plan.part(block, item, 0, column, one_item))
        return [part for part in parts if min(part.size) > 0]
