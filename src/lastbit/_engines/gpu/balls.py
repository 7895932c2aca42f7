"""The fast way to sum a segment: in float64, with a bound on the error. Partial sums wait in memory to be merged."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._arithmetic.formats import FLOAT64
from ..._arithmetic.summation import compensated_sum
from ..._arithmetic.summation.compensated_sum import SUMS, Cascade, Term
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.symbolic import Value
from .reading import UNROLL, Elements, Segments
from .triton_ops import F64, U32, TritonOps


class Partial(NamedTuple):
    """What is known of some elements of each row. In memory it is floats, in shape (segments, rows, fields)."""

    sums: Sequence[Ball]
    witness: Value  # the sum, if that is an infinity or NaN; and else finite
    length: Value | None  # if there is a mask

    def store(self, ops: TritonOps, address: Value, place: Value, inside: Value) -> None:
        fields = [*(part for ball in self.sums for part in ball), self.witness, self.length]
        present = [field for field in fields if field is not None]
        for index, field in enumerate(present):
            ops.store(ops.array(address, F64), place * len(present) + index, field, inside)


def partial_fields(term: str, masked: bool) -> int:
    return 3 * SUMS[term] + 1 + masked


def upper_parts(ops: TritonOps, x: Value) -> Value:
    """The part of each element that adds exactly, in any order, with those of the rest of its row.

    It is split off at a power of two, over twice the row's magnitudes together (Rump, Ogita and Oishi, 2008).
    """
    splitter = ops.from_bits(ops.bits_of(ops.row_sums(ops.abs(x))) & (0x7FF << 52)) * 8
    return ops.select(x == 0, x, (splitter + x) - splitter)


def nothing(ops: TritonOps, shape: tuple[int, int]) -> Ball:
    return Ball(*(ops.constant(part, F64, shape) for part in (-0.0, 0, 0)))


def fold_lanes(ops: TritonOps, lanes: Cascade, steps: Value) -> Ball:
    """Add up the lanes of each row, after up to `steps` numbers have entered the last sum of each.

    The order of `row_sums` is unknown. So each sum but the last is first split, and its lower parts go down the
    cascade. In the last sum, a number passes through at most one addition for each lane.
    """
    totals = []
    for level, _ in enumerate(lanes.sums[:-1]):
        upper = upper_parts(ops, lanes.sums[level])
        totals.append(ops.row_sums(upper))
        lanes = lanes._enter(ops, lanes.sums[level] - upper, level + 1)
    row = Cascade((*totals, ops.row_sums(lanes.sums[-1])), ops.row_sums(lanes.magnitude))
    start = nothing(ops, row.magnitude.raw.shape)
    return row.add_to(ops, start, ops.to_float(steps + lanes.magnitude.raw.shape[1], F64), 1)


def _empty(ops: TritonOps, depth: int, shape: tuple[int, int]) -> list[Value]:
    """A cascade's sums and its magnitude."""
    return [ops.constant(-0.0, F64, shape)] * (depth + 1) + [ops.constant(0, F64, shape)]


def _cascades(fields: Sequence[Value], depth: int) -> list[Cascade]:
    starts = range(0, len(fields), depth + 2)
    return [Cascade(tuple(fields[start : start + depth + 1]), fields[start + depth + 1]) for start in starts]


def _add(ops: TritonOps, fields: Sequence[Value], depth: int, terms: Sequence[Term]) -> list[Value]:
    added = [cascade.add(ops, term) for cascade, term in zip(_cascades(fields, depth), terms, strict=True)]
    return [field for cascade in added for field in (*cascade.sums, cascade.magnitude)]


def _witness(ops: TritonOps, term: str, elements: Elements, witness: Value) -> Value:
    """For float64 elements, whose sums and products may overflow."""
    x, y = elements[:2]
    if y is not None:
        return witness + ops.select((ops.abs(x) < float("inf")) & (ops.abs(y) < float("inf")), 0, x * y)
    return ops.fma(ops.abs(x) if term == "square" else x, 2.0**-100, witness)


def add_up(segments: Segments, depth: int, centred: bool = True) -> Partial:
    """Moments are taken about each row's first element if `centred`, and else about zero."""
    ops, walk = segments.ops, segments.walk
    wide, moments, entries = walk.widest == FLOAT64, walk.term == "moments", [1]
    centre = segments.first_elements() if moments and centred else ops.constant(0, F64, walk.shape)

    def step(elements: Elements, witness: Value, count: Value, *fields: Value) -> list[Value]:
        x, y = (ops.select(elements.counted, elements.x, centre), centre) if moments else elements[:2]
        terms = compensated_sum.terms(ops, walk.term, x, y, depth, wide)
        entries.extend(term.entries for term in terms)
        witness = _witness(ops, walk.term, elements, witness) if wide else witness
        count = count + ops.resize(elements.counted, 32) if walk.masked else count
        return [witness, count, *_add(ops, fields, depth, terms)]

    zeros = [ops.constant(0, dtype, walk.shape) for dtype in (F64, U32)]
    empty = _empty(ops, depth, walk.shape) * SUMS[walk.term]
    witness, count, *fields = segments.scan(segments.turns, segments.inside, step, *zeros, *empty)
    # Narrower elements cannot overflow the first sum, which is then a witness as it is.
    witness = ops.row_sums(witness if wide else fields[0])
    sums = [fold_lanes(ops, lanes, segments.turns * (UNROLL * max(entries))) for lanes in _cascades(fields, depth)]
    return Partial(
        sums, witness * 0 if moments else witness, ops.to_float(ops.row_sums(count), F64) if walk.masked else None
    )


class Grid(NamedTuple):
    """Some rows of an array that has an entry for each segment of each of `all_rows` rows."""

    ops: TritonOps
    shape: tuple[int, int]
    rows: Value
    inside: Value
    all_rows: Value

    @classmethod
    def of(cls, segments: Segments, all_rows: Value) -> "Grid":
        return cls(segments.ops, segments.walk.shape, segments.rows, segments.inside, all_rows)

    def place(self, segment: Value) -> Value:
        return segment * self.all_rows + self.rows

    def turns(self, segments: Value) -> Value:
        return (segments + (self.shape[1] - 1)) / self.shape[1]

    def tile(self, turn: Value, first: Value | int, stop: Value) -> tuple[Value, Value]:
        """The places of some of the segments in a range, and which are real."""
        segment = first + turn * self.shape[1] + self.ops.iota(*self.shape)[1]
        return self.place(segment), self.inside & (segment < stop)

    def total(self, array: Value, first: Value | int, stop: Value, field: Value | int = 0, fields: int = 1) -> Value:
        """Each row's sum of one word, over a range of segments."""
        ops = self.ops

        def step(turn: Value, total: Value) -> list[Value]:
            place, real = self.tile(turn, first, stop)
            return [total + ops.resize(ops.load(array, place * fields + field, real), 64)]

        return ops.row_sums(ops.count(0, self.turns(stop - first), step, ops.constant(0, "uint64", self.shape))[0])

    def merge(self, partials: Value, segments: Value, term: str, masked: bool = False) -> Partial:
        """The partial sums of each row's first segments."""
        ops, array, size, count = self.ops, self.ops.array(partials, F64), partial_fields(term, masked), SUMS[term]
        plain = [*range(2, 3 * count, 3), *range(3 * count, size)]  # the radii, the witness and any count

        def step(turn: Value, *state: Value) -> list[Value]:
            place, real = self.tile(turn, 0, segments)
            part = [ops.load(array, place * size + index, real, -0.0) for index in range(size)]
            terms = [Term(part[3 * which], [part[3 * which + 1]]) for which in range(count)]
            return [
                *(old + part[i] for old, i in zip(state, plain, strict=False)),
                *_add(ops, state[len(plain) :], 2, terms),
            ]

        turns, zeros = self.turns(segments), [ops.constant(0, F64, self.shape)] * len(plain)
        state = ops.count(0, turns, step, *zeros, *_empty(ops, 2, self.shape) * count)
        totals = [ops.row_sums(field) for field in state[: len(plain)]]
        balls = [fold_lanes(ops, lanes, turns * 2) for lanes in _cascades(state[len(plain) :], 2)]
        sums = [ball._replace(radius=ball.radius + radius) for ball, radius in zip(balls, totals, strict=False)]
        return Partial(sums, totals[count], totals[-1] if masked else None)
