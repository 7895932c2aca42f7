"""Chooses the number of moduli for a block, on the GPU. No result depends on the choice.

Each modulus costs one more product of bytes, and leaves about a sixteenth as many results in doubt. How many that is
depends on how far the sums cancel, which the operands' norms do not show. So a few results are found first, in
float64, each with the radius that it would have at every width.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...._arithmetic.formats import Format
from ...._arithmetic.ops import Word
from ...._arithmetic.products import residues
from ...._arithmetic.products.residues import MODULI, WIDTHS, Line
from ...._arithmetic.symbolic import Value
from ..compiler import ceiling, kernel, with_records
from ..triton_ops import F64, U64, TritonOps
from .blocks import Access, Block, Lines, Segments
from .schedule import Schedule
from .tiles import Reader, multiple, turns

SAMPLES = 256
# A block has at least this many results for each sample.
RESULTS_EACH = 256
# What it costs to redo a result alone, over its share of one product of bytes. These are counts of operations and of
# bytes read, and are not timed. A line whose elements are not adjacent takes a sector of memory for each.
REDO_COSTS = {True: 2_000, False: 10_000}
# The most programs that share a sample's segments.
_SHARES = 16
_LANES = 256
# The samples are spread by multiples of these fractions of 2**32, which come from the plastic number.
ROW_SPREAD, COLUMN_SPREAD = 0xC13FA9A9, 0x91E10DA5
_COUNT, _LIMIT, _STEP, _WEIGHTS = range(4)


class Width:
    """A kernel's view of the choice, which is a table of words."""

    def __init__(self, ops: TritonOps, address: Value) -> None:
        self._ops = ops
        self._words = ops.array(address, U64)

    def count(self) -> Value:
        return self._ops.load(self._words, _COUNT)

    def limit(self) -> Value:
        return self._ops.from_bits(self._ops.load(self._words, _LIMIT))

    def step(self) -> Value:
        return self._ops.from_bits(self._ops.load(self._words, _STEP))

    def weight(self, index: int) -> Value:
        return self._ops.load(self._words, index + _WEIGHTS)


def _code(number: float) -> int:
    return int(np.float64(number).view(np.uint64))


def table_of(width: int) -> list[int]:
    unused = [0] * (len(MODULI) - width)
    return [width, _code(residues.limit(width)), _code(residues.step(width)), *residues.weights(width), *unused]


def pick(ops: TritonOps, index: Value, words: Sequence[int]) -> Value:
    """`words[index]`."""
    chosen = ops.constant(words[0], U64)
    for place, word in enumerate(words[1:], 1):
        chosen = ops.select(index == place, word, chosen)
    return chosen


class _Samples(NamedTuple):
    """Totals and radii, each of shape (shares, widths, SAMPLES)."""

    totals: Word
    radii: Word
    number: Word
    shares: Word


class Sampler:
    """`width` is the address of the latest choice."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._arrays = [schedule.scratch(8 * _SHARES * len(WIDTHS) * SAMPLES) for _ in range(2)]
        self.width = schedule.scratch(8 * (_WEIGHTS + len(MODULI)))

    def choose_width(self, block: Block, span: int) -> None:
        x, y, size = block.x, block.y, block.size
        segments = Segments(ceiling(size.length, span), span, size.length)
        number = min(SAMPLES, ceiling(size.results, RESULTS_EACH))
        samples = _Samples(self._arrays[0], self._arrays[1], number, min(segments.number, _SHARES))
        words = *x.lines, *y.lines, *segments, *samples, size.items
        self._schedule.launch(sample_results(x.format, y.format), samples.number * samples.shares, *words)
        self._schedule.launch(choose_width(block.target), 1, *samples, REDO_COSTS[x.along and y.along], self.width)


@kernel
def sample_results(x_format: Format, y_format: Format) -> Callable[..., None]:
    """A tile has a row for each width."""

    @with_records
    def body(ops: TritonOps, x: Lines, y: Lines, segments: Segments, samples: _Samples, items: Value) -> None:
        share = ops.program() / samples.number
        sample = ops.program() - share * samples.number
        item = sample * items / samples.number
        row = ((sample * ROW_SPREAD) & 0xFFFFFFFF) * x.number >> 32
        column = ((sample * COLUMN_SPREAD) & 0xFFFFFFFF) * y.number >> 32
        readers = Reader(ops, Access(x_format), x, item, 0), Reader(ops, Access(y_format), y, item, 0)
        widths, lanes = ops.iota(len(WIDTHS), _LANES)
        limits = ops.from_bits(pick(ops, widths, [_code(residues.limit(width)) for width in WIDTHS]))

        def add_segment(turn: Value, total: Value, radius: Value) -> list[Value]:
            start = (turn * samples.shares + share) * segments.span
            stop = ops.minimum(start + segments.span, segments.length)

            def sums(terms: Callable[[Value, Value], list[tuple[Value, Value]]], *zeros: Value) -> list[Value]:
                """The sums of the products of some pairs, which `terms` makes from the row's and column's elements."""

                def add(turn: Value, *totals: Value) -> list[Value]:
                    steps = start + turn * _LANES + lanes
                    pairs = terms(readers[0].read(row, steps, stop), readers[1].read(column, steps, stop))
                    return [ops.fma(a, b, total) for (a, b), total in zip(pairs, totals, strict=True)]

                return [*map(ops.row_sums, ops.count(0, turns(stop - start, _LANES), add, *zeros))]

            own, *squares = sums(lambda a, b: [(a, b), (a, a), (b, b)], *[ops.constant(0, F64, (1, _LANES))] * 3)
            norms = [*map(ops.sqrt, squares)]
            scales = [residues.scale_for(ops, norm, limits) for norm in norms]

            def rests(*elements: Value) -> list[tuple[Value, Value]]:
                found = [residues.cut(ops, z, scale)[1] for z, scale in zip(elements, scales, strict=True)]
                return [(rest, rest) for rest in found]

            left_over = sums(rests, *[ops.constant(0, F64, (len(WIDTHS), _LANES))] * 2)
            a, b = (Line.of(ops, norms[side], None, scales[side], left_over[side]) for side in range(2))
            return [total + own, radius + residues.radius_of(a, b)]

        rounds = (segments.number - share + samples.shares - 1) / samples.shares
        found = ops.count(0, rounds, add_segment, *[ops.constant(0, F64, (len(WIDTHS), 1))] * 2)
        places = (share * len(WIDTHS) + widths) * SAMPLES + sample
        for address, values in zip((samples.totals, samples.radii), found, strict=True):
            ops.store(ops.array(address, F64), places, values, widths == widths)

    return body


@kernel
def choose_width(target: Format) -> Callable[..., None]:
    """Write the table of the width that would cost least."""

    @with_records
    def body(ops: TritonOps, samples: _Samples, redo_cost: Value, table: Value) -> None:
        shape = len(WIDTHS), SAMPLES
        widths, numbers = ops.iota(*shape)

        def add(share: Value, total: Value, radius: Value) -> list[Value]:
            places = (share * len(WIDTHS) + widths) * SAMPLES + numbers
            own = [ops.load(ops.array(at, F64), places, numbers < samples.number) for at in samples[:2]]
            return [total + own[0], radius + own[1]]

        total, radius = ops.count(0, samples.shares, add, *[ops.constant(0, F64, shape)] * 2)
        in_doubt = ops.row_sums(residues.chance_of_doubt(ops, total, radius, target)) / ops.to_float64(samples.number)
        costs = ops.to_float64(widths + 1) + in_doubt * ops.to_float64(redo_cost)
        # Positive floats are in the order of their codes, whose last bits make way for the width's number.
        keys = multiple(ops.bits_of(costs), len(WIDTHS)) + widths
        best = ~keys == ops.maxima(~keys, 0)
        for place, words in enumerate(zip(*map(table_of, WIDTHS), strict=True)):
            ops.store(ops.array(table, U64), ops.constant(place, U64), pick(ops, widths, words), best)

    return body
