"""Each element divided by the exact sum of its row, and rounded so that the row sums to 1.

One kernel finds the nearest floats, and on which side of each its true quotient lies. The next settles, in integers,
any that it left uncertain. The last takes the rows that miss 1, and moves the largest of those that erred the same way.
"""

from collections.abc import Callable, Sequence

from ..._arithmetic.formats import FLOAT64, FLOATS, Format
from ..._arithmetic.summation import error_bounds
from ..._arithmetic.summation.addends import Addend
from ..._arithmetic.summation.compensated_sum import exact_depth
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.exact_ratios import Scaled, share
from ..._arithmetic.summation.shares import ABOVE, BELOW, UNCERTAIN, UNDEFINED, Divisor, Units, code_and_side
from ..._arithmetic.symbolic import Value
from .balls import Grid, add_up
from .compiler import Device, Tensor, ceiling, kernel
from .limbs import Cells, touched, widen
from .reading import Elements, Segments, Step, Walk, reads_input
from .reduce import queue_partial_sums
from .segment_limbs import for_segments_in_doubt, gather_totals, queue_totals
from .tiling import Part, map_rows
from .triton_ops import U32, U64, TritonOps

# A segment's tally is its shares' sum in `Units`, and how many of them have bits under a unit, and have no result.
_TALLY = 3
# The limbs of a longer row's shares could overflow.
_LONGEST = 1 << 31
_INFINITY = 0x7FF << 52


class _Shares:
    """The codes and sides of a program's elements."""

    def __init__(self, segments: Segments, target: Format, out: Value, sides: Value) -> None:
        self.segments, self.ops, self.units = segments, segments.ops, Units(target)
        self.codes, self.sides = segments.array(out, target.bits), segments.array(sides, 8)

    def zeros(self, count: int, dtype: str = U64) -> list[Value]:
        return [self.ops.constant(0, dtype, self.segments.walk.shape)] * count

    def load(self, elements: Elements) -> list[Value]:
        ops = self.ops
        return [ops.resize(ops.load(array, elements.place, elements.counted), 64) for array in (self.codes, self.sides)]

    def write(self, grid: Grid, tallies: Value, find: Callable[[Elements], Sequence[Value]]) -> Value:
        """Store the code and side that `find` gives each element, and the tally. Count those that are uncertain."""
        ops = self.ops

        def step(elements: Elements, *counts: Value) -> list[Value]:
            code, side = find(elements)
            for array, x in ((self.codes, code), (self.sides, side)):
                ops.store(array, elements.place, x, elements.counted)
            own = *self.units.of_share(ops, code), side == UNDEFINED, side == UNCERTAIN
            return [
                old + ops.select(elements.counted, ops.resize(x, 64), 0) for old, x in zip(counts, own, strict=True)
            ]

        *tally, uncertain = map(ops.row_sums, self.segments.each_tile(grid.inside, step, *self.zeros(_TALLY + 1)))
        for index, x in enumerate(tally):
            ops.store(ops.array(tallies, U64), grid.place(self.segments.number) * _TALLY + index, x, grid.inside)
        return uncertain

    def sweep(self, wanted: Value, step: Step, *state: Value) -> list[Value]:
        """Do `state = step(elements, codes, sides, *state)` over the whole of the wanted rows."""

        def loaded(elements: Elements, *carried: Value) -> Sequence[Value] | None:
            return step(elements, *self.load(elements), *carried)

        return self.segments.each_tile(wanted, loaded, *state, whole_rows=True)


def _divisor(ops: TritonOps, total: Ball, witness: Value, target: Format) -> Divisor:
    """A sum that is too large or too small for a ball becomes one that leaves every share uncertain."""
    total = error_bounds.tidy(ops, total)
    in_range = (ops.abs(total.high) + total.radius < 2.0**1000) & ((total.high > 2.0**-900) | (total.high <= 0))
    high, low, radius = (ops.select(in_range, part, other) for part, other in zip(total, (1, 0, 1), strict=True))
    return Divisor(ops, Ball(ops.select(ops.abs(witness) < float("inf"), high, 0), low, radius), 0, target)


@kernel
def _divide(walk: Walk, target: Format, several: bool) -> Callable[..., None]:
    wide = walk.source == FLOAT64

    def body(
        ops: TritonOps,
        out: Value,
        sides: Value,
        tallies: Value,
        partials: Value,
        doubts: Value,
        all_rows: Value,
        *words: Value,
    ) -> None:
        segments = Segments(ops, walk, words)
        grid, shares = Grid.of(segments, all_rows), _Shares(segments, target, out, sides)
        sums = grid.merge(partials, segments.count, "sum") if several else add_up(segments, exact_depth(wide))
        divisor = _divisor(ops, sums.sums[0], sums.witness, target)
        uncertain = shares.write(grid, tallies, lambda some: divisor.divide(ops.select(some.counted, some.x, 0), wide))
        ops.store(ops.array(doubts, "uint8"), grid.place(segments.number), uncertain != 0, segments.inside)

    return reads_input(body)


@kernel
def _divide_exactly(walk: Walk, target: Format, several: bool) -> Callable[..., None]:
    def settle(
        segments: Segments, grid: Grid, cells: Cells, out: Value, sides: Value, tallies: Value, totals: Value
    ) -> None:
        ops, shares = segments.ops, _Shares(segments, target, out, sides)
        if several:
            gather_totals(cells, grid, walk, totals, segments.count)
        else:
            cells.add_segment(segments)
            ops.barrier()
        total = cells.read()
        size = Scaled.of_sum(ops, segments.rows & 0, (total.first, total.stop + 2), total.at)

        def find(elements: Elements) -> list[Value]:
            known = shares.load(elements)
            uncertain = known[1] == UNCERTAIN

            def exactly() -> list[Value]:
                found = code_and_side(ops, share(ops, elements.x, total, size), target)
                return [ops.select(uncertain, *pair) for pair in zip(found, known, strict=True)]

            settled = ops.branch(ops.any(uncertain), exactly, lambda: known)
            ops.barrier()
            return settled

        shares.write(grid, tallies, find)

    return for_segments_in_doubt(walk, settle, 4)


def _is_positive(word: Value) -> Value:
    return word - 1 < (1 << 63) - 1


def _under_a_unit(shares: _Shares, wanted: Value) -> list[Value]:
    """The whole units in the sum of the bits that `Units.of_share` leaves out.

    The fraction that is left could matter only to a sum that is too large. Rounding errs by so much only among
    float16's subnormals, and no float16 has bits under a unit.
    """
    ops, units = shares.ops, shares.units
    limbs = ceiling(-units.lift, 32)

    def addend(code: Value) -> Addend:
        significand, field = units.take_apart(ops, code)
        position = ops.resize(field + (32 * limbs + units.lift), 32)
        return Addend(code != code, [(significand, position)], position, 0)

    def measure(_: Elements, code: Value, side: Value, *ends: Value) -> list[Value]:
        return widen(ops, addend(code), units.of_share(ops, code)[1], *ends)

    def limb(number: Value, carry: Value) -> list[Value]:
        [lanes] = shares.sweep(
            wanted, lambda _, code, side, old: [old + addend(code).limb(ops, number)], *shares.zeros(1)
        )
        return [(ops.row_sums(lanes) + carry) >> 32]

    first = touched(ops, *shares.sweep(wanted, measure, *shares.zeros(2, U32)))[0]
    return ops.count(first, limbs, limb, shares.segments.rows & 0)


def _move_largest(shares: _Shares, wanted: Value, side: Value, needed: Value) -> None:
    """Move the shares that have this side, the largest first, until their moves add up to the units needed."""
    ops, zero = shares.ops, needed & 0

    def keys_and_moves(elements: Elements, code: Value, own: Value) -> list[Value]:
        """Both are zero for a share that may not move."""
        return [ops.select(own == side, x, 0) for x in (ops.bits_of(elements.x), shares.units.move(ops, code, side))]

    def narrow(turn: Value, going: Value, low: Value, high: Value, larger: Value) -> tuple[Value, ...]:
        """The last key to move is from `low` to `high`, and the keys over that give `larger` units. The largest few are
        usually enough, so try those before halving."""
        pivot = ops.select(turn < 3, high, high - ((high - low) >> 1))

        def weigh(elements: Elements, code: Value, own: Value, weight: Value, under: Value, over: Value) -> list[Value]:
            key, move = keys_and_moves(elements, code, own)
            reaches = key >= pivot
            nearest = ops.maximum(under, ops.select(reaches, 0, key)), ops.maximum(over, ops.select(reaches, ~key, 0))
            return [weight + ops.select(reaches, move, 0), *nearest]

        weight, under, over = shares.sweep(going, weigh, *shares.zeros(3))
        weight = ops.row_sums(weight)
        enough, short = going & (weight >= needed), going & (weight < needed)
        low, high = ops.select(enough, ~ops.row_maxima(over), low), ops.select(short, ops.row_maxima(under), high)
        return going & (low < high), low, high, ops.select(short, weight, larger)

    _, last, _, larger = ops.repeat(narrow, 0, wanted, zero, zero + _INFINITY, zero)

    def move(elements: Elements, code: Value, own: Value, before: Value) -> list[Value]:
        key, size = keys_and_moves(elements, code, own)
        equal = ops.select(key == last, size, 0)
        moves = (key > last) | ((equal != 0) & (before + ops.running_sums(equal) - equal < needed))
        ops.barrier()
        ops.store(shares.codes, elements.place, code + 3 - side * 2, elements.counted & moves)
        return [before + ops.row_sums(equal)]

    shares.sweep(wanted, move, larger)


@kernel
def _adjust(walk: Walk, target: Format) -> Callable[..., None]:
    """The program of a row's first segment adjusts all of it."""
    units = Units(target)

    def body(ops: TritonOps, out: Value, sides: Value, tallies: Value, all_rows: Value, *words: Value) -> None:
        segments = Segments(ops, walk, words)
        grid, shares, array = (
            Grid.of(segments, all_rows),
            _Shares(segments, target, out, sides),
            ops.array(tallies, U64),
        )
        total, lost, undefined = (grid.total(array, 0, segments.count, field, _TALLY) for field in range(_TALLY))

        def fill(elements: Elements) -> None:
            ops.store(shares.codes, elements.place, ops.constant(target._nan_code, U64), elements.counted)

        def gaps(total: Value) -> tuple[Value, Value, Value]:
            """The units by which a sum is too small, and too large; and whether it is either."""
            under, over = (units.one - units.half_step // 2) - total, total - (units.one + units.half_step)
            return under, over, _is_positive(under) | _is_positive(over)

        def adjust() -> None:
            rough = suspect & (lost != 0)
            [whole] = ops.branch(ops.any(rough), lambda: _under_a_unit(shares, rough), lambda: [lost & 0])
            under, over, misses = gaps(total + whole)
            side = ops.select(_is_positive(under), ABOVE, (lost & 0) + BELOW)
            _move_largest(shares, suspect & misses, side, ops.select(side == ABOVE, under, over))

        ops.branch(ops.any(undefined != 0), lambda: segments.each_tile(undefined != 0, fill))
        suspect = segments.inside & (undefined | segments.number == 0) & gaps(total)[2]
        ops.branch(ops.any(suspect), adjust)

    return reads_input(body)


def normalize(device: Device, x: Tensor, axis: int, dtype: str) -> Tensor | None:
    """Along an axis that counts from the end; or None if there is no kernel for it."""

    def fill(part: Part, rows: int, out: int) -> None:
        (walk, programs, segments, words), target = part, FLOATS[dtype]
        partials = queue_partial_sums(device, part, rows, exact_depth(walk.source == FLOAT64))
        places = out, device.scratch(x.numel()), device.scratch(8 * _TALLY * segments * rows)
        doubts = device.scratch(segments * rows)
        device.launch(_divide(walk, target, segments > 1), programs, *places, partials, doubts, rows, *words)
        totals, cells = queue_totals(device, part, rows, doubts, False), part.own_cells(device)
        exactly = _divide_exactly(walk, target, segments > 1)
        device.launch(exactly, cells[2], *places, totals, doubts, rows, *cells, *words)
        device.launch(_adjust(walk, target), programs, *places, rows, *words)

    return map_rows(device, x, axis, dtype, fill) if x.shape[axis] < _LONGEST else None
