"""Writes results from inside a kernel. One that is in doubt gets a code of all ones, and its address goes on a list.

That code is a NaN that no rounding gives. In a format of 8 bits it can be a result too, which is then just found twice.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...._arithmetic.formats import Format, storage_bits
from ...._arithmetic.products import plain_sum
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F64, U64, LlvmOps, word_type
from .strips import KEY, NORM
from .vectors import LANES, either, first_lanes, load, load_words, multiply_add, store_words, when
from .workspace import DOUBTS, MOST_DOUBTS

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

        def append() -> None:
            bits, before = ops.resize(ops.mask_bits(doubtful), 64), ops.load(work + DOUBTS, U64)
            first = work + DOUBTS + 8 + ops.minimum(before & (VECTOR_IN_DOUBT - 1), MOST_DOUBTS) * 8

            def one(lane: Value, count: Value) -> list[Value]:
                """Each lane is written, and the next overwrites it unless it counts. A branch would be slower."""
                ops.store(first + count * 8, self.address + lane * (self.size if self.stride is None else self.stride))
                return [count + ((bits >> lane) & 1)]

            [count] = ops.loop(0, ops.constant(LANES, U64), 1, one, bits & 0)
            ops.store(work + DOUBTS, before + count + VECTOR_IN_DOUBT)

        when(ops, ops.any(doubtful), append)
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

        def unless_clear(codes: Value, clear: Value, rare: Callable[[], Value]) -> Value:
            return ops.branch(ops.any(~clear & first_lanes(ops, results.width)), lambda: [rare()], lambda: [codes])[0]

        def with_units() -> Value:
            keys = ops.load(row + KEY, U64), ops.load(columns + KEY, U64, LANES)
            exact = plain_sum.is_exact(norm * norms, plain_sum.unit_of(ops, keys[0]) * plain_sum.unit_of(ops, keys[1]))
            low, high = (ops.select(exact, total, end) for end in (below, above))

            def with_care() -> Value:
                codes, certain = plain_sum.round_with_care(ops, total, ops.select(exact, 0, norm * radii), target)
                return results.mark(work, ops.select(clear, quick, codes), certain | clear)

            return unless_clear(*plain_sum.round_quickly(ops, total, low, high, target), with_care)

        results.store(unless_clear(quick, clear, with_units))

    return write


def size_of(target: Format) -> int:
    return storage_bits(target) // 8
