"""Exact sums of a row's segments, for kernels in which a segment that is in doubt needs those of the others."""

from collections.abc import Callable

from ..._arithmetic.symbolic import Value
from .balls import Grid
from .compiler import Device, kernel
from .limbs import Cells, Layout
from .passes import in_doubt
from .reading import Segments, Walk, each_program, reads_input
from .tiling import Part
from .triton_ops import U64, TritonOps


@kernel
def _segment_limbs(walk: Walk, for_later: bool) -> Callable[..., None]:
    def body(ops: TritonOps, totals: Value, doubts: Value, all_rows: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        grid, first = Grid.of(segments, all_rows), segments.number + 1 if for_later else 0
        wanted = grid.total(ops.array(doubts, "uint8"), first, segments.count) != 0

        def add() -> None:
            cells = Cells(ops, Layout.of_walk(walk), walk.shape, totals, grid.place(segments.number), wanted)
            cells.clear()
            ops.barrier()
            cells.add_segment(segments)

        ops.branch(ops.any(wanted), add)

    return reads_input(body)


def queue_totals(device: Device, part: Part, rows: int, doubts: int, for_later: bool) -> int:
    """The address of cells for each segment of each row, if there are several. They are filled if any segment of the
    row is in doubt, or any later one."""
    if part.segments == 1:
        return 0
    totals = device.scratch(8 * Layout.of_walk(part.walk).size * part.segments * rows)
    device.launch(_segment_limbs(part.walk, for_later), part.programs, totals, doubts, rows, *part.words)
    return totals


def gather_totals(cells: Cells, grid: Grid, walk: Walk, totals: Value, segments: Value) -> None:
    """Set a program's own cells to the sums of each row's first segments."""
    ops, [span] = grid.ops, Layout.of_walk(walk).spans

    def gather(number: Value) -> None:
        cells.set(number, grid.total(ops.array(totals, U64), 0, segments, number - span.start, len(span)))

    ops.count(span.start, span.stop, gather)
    ops.barrier()


def for_segments_in_doubt(walk: Walk, settle: Callable[..., None], own_words: int) -> Callable[..., None]:
    """A body that calls `settle(segments, grid, cells, *words)`, where the grid's rows are those in doubt.

    Its words are those, then `doubts` and `all_rows`, those of `Part.own_cells`, and those of the input.
    """

    def body(ops: TritonOps, *words: Value) -> None:
        doubts, all_rows, scratch, programs, launched = words[own_words : own_words + 5]

        def work(program: Value) -> None:
            segments = Segments(ops, walk, words[own_words + 5 :], program)
            grid = Grid.of(segments, all_rows)
            grid = grid._replace(inside=in_doubt(ops, doubts, grid.place(segments.number), grid.inside))
            ops.branch(
                ops.any(grid.inside),
                lambda: settle(segments, grid, Cells.own(segments, scratch, grid.inside), *words[:own_words]),
            )

        each_program(ops, programs, launched, work)

    return reads_input(body, own_words + 5)
