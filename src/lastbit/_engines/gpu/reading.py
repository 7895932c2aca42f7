"""How the kernels of reductions and scans read their elements. A program takes one segment of each row of a tile."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._arithmetic.formats import BFLOAT16, FLOAT32, FLOAT64, Format
from ..._arithmetic.symbolic import Value
from .compiler import with_words
from .tables import look_up
from .triton_ops import F64, U64, TritonOps

# With aligned rows, a thread loads this many adjacent elements at once.
GROUP = 8
UNROLL = 2
# A kernel's last words are those that `Segments` takes.
_INPUT_WORDS = 6

Step = Callable[..., Sequence[Value] | None]


def holding_both(first: Format, second: Format | None) -> Format:
    if second is None or second == first:
        return first
    return FLOAT64 if FLOAT64 in (first, second) else FLOAT32


class Walk(NamedTuple):
    """How programs read their elements."""

    source: Format
    term: str  # as in a `Statistic`
    # A row's elements are adjacent ("along"), or rows are ("across"), or arrays in a "table" make one row, or a row is
    # one column of some "listed" lines of a matrix.
    layout: str
    aligned: bool
    rows: int  # of a tile
    lanes: int
    factor: Format | None = None  # that of the second input, for products
    masked: bool = False  # the second input is bytes, which say what elements count

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.lanes

    @property
    def stride(self) -> int:
        """How many elements of each row one turn of the loop reads."""
        return self.lanes * UNROLL

    @property
    def widest(self) -> Format:
        """A format that holds every element of the inputs."""
        return holding_both(self.source, self.factor)


class Elements(NamedTuple):
    """A tile in float64. Where no element counts, `x` and its product with `y` are −0."""

    x: Value
    y: Value | None
    counted: Value
    place: Value  # the index of each in the input


def reads_input(body: Callable[..., None], others: int = 0) -> Callable[..., None]:
    """Mark a kernel's body whose `*words` are some others, and then those for `Segments`."""
    return with_words(body, body.__code__.co_argcount - 1 + others + _INPUT_WORDS)


class Segments:
    """The elements of one program, from the words `x, height, length, turns, y, y_moves`.

    The input at `x` has shape (outer, height, length), or (outer, length, height) if read across, and a segment is
    `turns` turns of the loop. A second input at `y` has the same shape, or is one row for all if `y_moves` is 0.

    With a table, `x` and `height` are its address and length. If listed, `length` is the longest row's, and `x` is the
    address of four words: the addresses of a matrix, of a list of its lines, and of where each group starts in that
    list; and the number of its columns.
    """

    def __init__(self, ops: TritonOps, walk: Walk, words: Sequence[Value], program: Value | None = None) -> None:
        self.ops, self.walk = ops, walk
        x, height, length, turns, y, y_moves = words
        rows, self._lanes = ops.iota(*walk.shape)
        outer, self.number = ops.constant(0, U64), ops.program() if program is None else program
        if walk.layout == "table":
            segment, field = look_up(ops, x, height, 2)
            x, length, height = field(0), field(1), outer + 1
        else:
            tiles = (height + (walk.rows - 1)) / walk.rows
            self.count = (length + turns * walk.stride - 1) / (turns * walk.stride)  # of segments in a row
            rest = self.number / tiles
            rows, outer = (self.number - rest * tiles) * walk.rows + rows, rest / self.count
            segment = self.number = rest - outer * self.count
        across = walk.layout == "across"
        if walk.aligned:  # tell the compiler what the host knows
            height, length = (height / GROUP * GROUP, length) if across else (height, length / GROUP * GROUP)
        self.rows, self.inside = outer * height + rows, rows < height
        self._first = segment * turns
        self._index: Callable[[Value, Value], Value]
        if walk.layout == "listed":
            x, length, all_turns = self._follow_list(ops.array(x, U64), rows)
        else:
            self._starts = starts = outer * height * length + rows if across else rows * length
            self._index = lambda columns, mask: starts + columns * (height if across else 1)
            all_turns = (length + (walk.stride - 1)) / walk.stride
        self._x, self.length = self.array(x, walk.source.bits), length
        if walk.factor or walk.masked:
            self._y = self.array(y, walk.factor.bits if walk.factor else 8)
            self._y_starts = self._starts if across else rows * y_moves * length
        self.turns = ops.minimum(turns, all_turns - self._first)

    def _follow_list(self, words: Value, rows: Value) -> tuple[Value, Value, Value]:
        """The matrix's address, the length of each row, and the turn at which this tile can stop."""
        ops, stride = self.ops, self.walk.stride
        matrix, lines, starts, width = (ops.load(words, field) for field in range(4))
        group, listed = rows / width, ops.array(lines, U64)
        start, stop = (ops.load(ops.array(starts, U64), group + end, self.inside) for end in (0, 1))
        self._index = lambda columns, mask: ops.load(listed, start + columns, mask) * width + (rows - group * width)
        longest = ops.resize(ops.largest(ops.resize((stop - start + (stride - 1)) / stride, 32)), 64)
        return matrix, stop - start, ops.maximum(longest, self._first)

    def array(self, address: Value, bits: int) -> Value:
        """Words that are laid out, and aligned, as the input is."""
        return self.ops.array(address, f"uint{bits}", self.walk.aligned)

    def _reals(self, source: Format, codes: Value) -> Value:
        ops = self.ops
        return ops.to_float(ops.from_bits(ops.resize(codes, 32) << 16 if source == BFLOAT16 else codes), F64)

    def _place(self, columns: Value, wanted: Value) -> tuple[Value, Value]:
        mask = wanted & (columns < self.length)
        return self._index(columns, mask), mask

    def _read(self, columns: Value, wanted: Value, codes: Value | None = None) -> Elements:
        """The codes may have been loaded already."""
        ops, walk, negative_zero = self.ops, self.walk, 1 << (self.walk.source.bits - 1)
        index, mask = self._place(columns, wanted)
        counted, y = mask, None
        if walk.factor or walk.masked:
            y = ops.load(self._y, index if walk.layout == "across" else self._y_starts + columns, mask)
            counted, y = (mask, self._reals(walk.factor, y)) if walk.factor else (y != 0, None)
        if codes is None and walk.source.bits > 16 and not walk.masked:
            codes = ops.load(self._x, index, mask, negative_zero)
        else:  # Triton 3.6 turns every other copy of that padding into a NaN when it packs 16-bit words.
            codes = ops.load(self._x, index, mask) if codes is None else codes
            codes = codes if walk.term == "square" and not walk.masked else ops.select(counted, codes, negative_zero)
        return Elements(self._reals(walk.source, codes), y, counted, index)

    def first_elements(self) -> Value:
        """That of each row, or a zero if it does not count."""
        return self._read(self.rows & 0, self.inside).x

    def scan(self, turns: Value, wanted: Value, step: Step, *state: Value) -> list[Value]:
        """Do `state = step(elements, *state)` for each tile of some turns. Only the wanted rows have elements."""

        def turn(number: Value, *carried: Value) -> Sequence[Value]:
            tiles = [(self._first + number) * UNROLL + part for part in range(UNROLL)]
            for elements in [self._read(tile * self.walk.lanes + self._lanes, wanted) for tile in tiles]:
                carried = tuple(step(elements, *carried) or ())
            return carried

        return self.ops.count(0, turns, turn, *state)

    def each_tile(self, wanted: Value, step: Step, *state: Value, whole_rows: bool = False) -> list[Value]:
        """As `scan` of all the turns, for a step too long to repeat. The next tile is loaded while it works."""
        ops, lanes = self.ops, self.walk.lanes
        first, stop = ops.constant(0, U64) if whole_rows else self._first * UNROLL, (self.length + (lanes - 1)) / lanes
        stop = stop if whole_rows else ops.minimum(first + self.turns * UNROLL, stop)

        def load(tile: Value) -> Value:
            return ops.load(self._x, *self._place(tile * lanes + self._lanes, wanted))

        def one(tile: Value, codes: Value, *carried: Value) -> list[Value]:
            return [load(tile + 1), *(step(self._read(tile * lanes + self._lanes, wanted, codes), *carried) or ())]

        return ops.count(first, stop, one, load(first), *state)[1:]


def each_program(ops: TritonOps, programs: Value, launched: Value, work: Callable[[Value], None]) -> None:
    """Deal the work of some programs among the fewer that were launched, each of which has scratch memory."""
    own = ops.program()
    ops.count(0, (programs - own + launched - 1) / launched, lambda turn: work(turn * launched + own))
