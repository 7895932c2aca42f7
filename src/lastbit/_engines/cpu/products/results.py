"""Writes results from inside a kernel. One that is in doubt gets a code of all ones, and its address goes on a list.

That code is a NaN that no rounding gives. In a format of 8 bits it can be a result too, which is then just found twice.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...._arithmetic.formats import Format, storage_bits
from ...._arithmetic.products import plain_sum
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F64, U64, LlvmOps, word_type
from .vectors import LANES, each_lane, either, first_lanes, load, load_words, multiply_add, store_words, when
from .workspace import DOUBTS, KEY, MOST_DOUBTS, NORM

# Each doubt adds one to the count, and each vector with any adds this, which tells how closely they lie together.
VECTOR_IN_DOUBT = 1 << 32


class Results(NamedTuple):
    """Up to LANES results in a row, of `size` bytes each. With no `stride`, they are adjacent."""

    ops: LlvmOps
    address: Value
    width: Value
    size: int
    stride: Value | None = None

    def load(self) -> Value:
        """Lanes past the width are zero."""
        ops, mask = self.ops, first_lanes(self.ops, self.width)

        def gather() -> list[Value]:
            codes = ops.load(self.address, word_type(8 * self.size), LANES, self.stride, self.width)
            return [ops.select(mask, codes, 0)]

        return ops.branch(
            ops.binary("!=", self.stride, self.size), gather, lambda: [load_words(ops, self.address, self.size, mask)]
        )[0]

    def store(self, codes: Value) -> None:
        ops = self.ops

        def adjacent() -> None:
            either(
                ops,
                self.width < LANES,
                lambda: store_words(ops, self.address, codes, first_lanes(ops, self.width)),
                lambda: ops.store(self.address, codes),
            )

        if self.stride is None:
            adjacent()
        else:
            either(
                ops, self.stride == self.size, adjacent, lambda: ops.store(self.address, codes, self.stride, self.width)
            )

    def mark(self, work: Value, codes: Value, certain: Value) -> Value:
        """The codes to store, after listing those that are in doubt."""
        ops = self.ops
        doubtful = ~certain & first_lanes(ops, self.width)

        def append(lane: Value) -> None:
            count = ops.load(work + DOUBTS, U64) + 1
            place = work + DOUBTS + ops.minimum(count & (VECTOR_IN_DOUBT - 1), MOST_DOUBTS) * 8
            ops.store(place, self.address + lane * (self.size if self.stride is None else self.stride))
            ops.store(work + DOUBTS, count)

        def append_all() -> None:
            ops.store(work + DOUBTS, ops.load(work + DOUBTS, U64) + VECTOR_IN_DOUBT)
            each_lane(ops, doubtful, append)

        when(ops, ops.any(doubtful), append_all)
        return ops.select(doubtful, -1, codes)


def plain_writer(
    ops: LlvmOps, target: Format, work: Value, columns: Value, additions: Value
) -> Callable[[Value, Value, Results], None]:
    """A function that rounds and writes a vector of plain sums, given the address of their row's measures.
    `columns` is the address of their columns' measures."""
    norms = load(ops, columns + NORM)
    radii = norms * plain_sum.relative_bound(ops.to_float(additions, F64, signed=True))

    def write(total: Value, row: Value, results: Results) -> None:
        norm = ops.load(row + NORM, F64)
        below, above = (multiply_add(ops, norm, side, total) for side in (-radii, radii))
        quick, clear = plain_sum.round_quickly(ops, total, below, above, target)

        def with_care() -> list[Value]:
            keys = ops.load(row + KEY, U64), ops.load(columns + KEY, U64, LANES)
            exact = plain_sum.is_exact(norm * norms, plain_sum.unit_of(ops, keys[0]) * plain_sum.unit_of(ops, keys[1]))
            codes, certain = plain_sum.round_with_care(ops, total, ops.select(exact, 0, norm * radii), target)
            return [results.mark(work, ops.select(clear, quick, codes), certain | clear)]

        results.store(ops.branch(ops.any(~clear & first_lanes(ops, results.width)), with_care, lambda: [quick])[0])

    return write


def size_of(target: Format) -> int:
    return storage_bits(target) // 8
