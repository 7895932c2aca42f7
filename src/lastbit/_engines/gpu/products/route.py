"""What every way of multiplying has in common: cutting a product into blocks whose workspace is bounded."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import product

from ..compiler import ceiling
from .blocks import PADDING, Block, Carry, Segments, Size
from .schedule import Schedule

# A block has at most SIDE² results, and packs at most so many elements of each operand at once.
SIDE = 4096
# About this many programs fill a large GPU. With fewer tiles, a sum is shared out, in segments of at least SHORTEST.
PROGRAMS = 256
SHORTEST = 512


class Route(ABC):
    """One way to find a product's results. It owns its packing, and a workspace that serves each block in turn.

    Attributes:
        padding: What it rounds a segment's length up to.
        passes: The fewest programs that it runs for each tile and segment.
        longest: The longest segment that it takes.
        largest: The size of the largest block, with the most steps that it takes in one round.
    """

    padding = PADDING
    passes = 1
    longest = 1 << 28

    def __init__(self, schedule: Schedule, whole: Block) -> None:
        self.schedule = schedule
        self.whole = whole
        self.largest = self.largest_block(whole.size)

    @abstractmethod
    def tile(self) -> tuple[int, int]:
        """The shape of the results that one program multiplies."""

    @abstractmethod
    def estimate(self, block: Block, segments: Segments, carry: Carry) -> None:
        """Queue one round of a block's sums. The last writes every result, and marks those that are not certain."""

    @abstractmethod
    def settle(self, block: Block) -> None:
        """Queue the passes that redo the marked results."""

    def prepare(self, block: Block) -> None:  # noqa: B027
        """Queue whatever must see all of a block's sum before its first round."""

    def plan(self) -> None:
        """Put all of the product's launches in the schedule."""
        size, largest = self.whole.size, self.largest
        whole = self.whole._replace(out=self.whole.out._replace(marks=self.schedule.scratch(largest.results)))
        carried = self.schedule.scratch(16 * largest.results) if largest.length < size.length else 0
        starts = [range(0, length, step) for length, step in zip(size[:3], largest[:3], strict=True)]
        for item, row, column in product(*starts):
            block = whole.part(item, row, column, largest)
            self.prepare(block)
            for first in range(0, size.length, largest.length):
                part = block.steps(first, largest.length)
                carry = Carry(carried, int(first > 0), int(first + largest.length < size.length))
                self.estimate(part, self.segments_of(part.size.length), carry)
            self.settle(block)

    def largest_block(self, size: Size) -> Size:
        """Blocks are as square as they can be, since each packs its own lines."""
        room = SIDE * SIDE
        steps = min(round_up(size.length, self.padding), SIDE)
        lines = room // steps
        columns = evenly(size.columns, min(lines, max(SIDE, room // size.rows)))
        rows = evenly(size.rows, min(lines, room // columns))
        items = evenly(size.items, room // max(rows * columns, rows * steps, columns * steps))
        return Size(items, rows, columns, evenly(size.length, room // (items * max(rows, columns))))

    @cached_property
    def most_segments(self) -> Segments:
        """Those of the longest round."""
        largest = self.largest
        wanted = min(PROGRAMS // (count_tiles(largest, self.tile()) * self.passes), largest.length // SHORTEST)
        needed = ceiling(largest.length, self.longest)
        span = round_up(ceiling(largest.length, max(wanted, needed)), self.padding)
        return Segments(ceiling(largest.length, span), span, largest.length)

    def segments_of(self, length: int) -> Segments:
        span = self.most_segments.span
        return Segments(ceiling(length, span), span, length)


def count_tiles(size: Size, shape: tuple[int, int]) -> int:
    return size.items * ceiling(size.rows, shape[0]) * ceiling(size.columns, shape[1])


def round_up(number: int, factor: int) -> int:
    return ceiling(number, factor) * factor


def evenly(number: int, most: int) -> int:
    """The size of the fewest parts, of at most about `most` each. Parts start at aligned places, if they are large."""
    if number <= most:
        return number
    size = ceiling(number, ceiling(number, max(most, 1)))
    return min(round_up(size, PADDING), most) if size >= PADDING else size


def fullest_tile(size: Size, shapes: list[tuple[int, int]]) -> tuple[int, int]:
    """The first shape that is mostly full, and with which there are enough programs; or else the last."""
    for shape in shapes:
        programs = count_tiles(size, shape) * max(size.length // SHORTEST, 1)
        if 2 * size.rows > shape[0] and 2 * size.columns > shape[1] and 2 * programs >= PROGRAMS:
            return shape
    return shapes[-1]
