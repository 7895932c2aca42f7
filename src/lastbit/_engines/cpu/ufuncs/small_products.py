"""The loop for products so small that a call into Python would take most of their time.

Each lane has one result, and adds up its terms in a cascade. The loop declines a call that is larger, or that has a
result which is in doubt or not finite.
"""

from collections.abc import Callable

from ...._arithmetic.formats import FLOAT64, Format
from ...._arithmetic.products.axes import Labels
from ...._arithmetic.summation.certificate import certify
from ...._arithmetic.summation.compensated_sum import Cascade, exact_depth, terms
from ...._arithmetic.summation.error_bounds import Ball
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..elements import reals_of
from ..llvm_ops import F64, U32, U64, word_type
from .entry import Entry, Outcome, linker
from .errors import Codes

_LANES = 8
_LONGEST_SUM = 256  # the cascade's bound holds for under 2**10 additions
_MOST_RESULTS = 512
_MOST_TERMS = 1 << 14
_BATCH, _SUMMED = "b", "k"


class _Product:
    """NumPy gives each distinct axis's length, and then each operand's steps: first along the batch, then its own."""

    def __init__(self, entry: Entry, labels: Labels, format: Format) -> None:
        self._entry = entry
        self._format = format
        self._kept = _BATCH + labels.out
        self._lengths = {label: entry.length(k) for k, label in enumerate(dict.fromkeys(_BATCH + labels.x + labels.y))}
        axes = [(k, _BATCH) for k in range(3)] + [(k, label) for k, own in enumerate(labels) for label in own]
        self._steps = {axis: entry.step(place) for place, axis in enumerate(axes)}
        # For each operand, the address at which each result's elements start.
        self._tables = [entry.ops.scratch(8 * _MOST_RESULTS) for _ in labels]

    def run(self) -> Outcome:
        ops, length = self._entry.ops, self._lengths[_SUMMED]
        results = ops.constant(1, U64)
        for label in self._kept:
            results = results * ops.minimum(self._lengths[label], _MOST_RESULTS + 1)
        small = (results <= _MOST_RESULTS) & (length <= _LONGEST_SUM) & (results * length <= _MOST_TERMS)

        def multiply() -> list[Value]:
            self._list_addresses(self._kept, [self._entry.pointer(k) for k in range(3)], ops.constant(0, U64))
            certain = ops.all_of(results, _LANES, lambda first: self._write(first, results - first))
            self._entry.take_errors()
            return [certain]

        return Outcome(ops.constant(0, U32), ~ops.branch(~small, lambda: [small], multiply)[0])

    def _list_addresses(self, labels: str, addresses: list[Value], listed: Value) -> list[Value]:
        ops = self._entry.ops
        if not labels:
            for table, address in zip(self._tables, addresses, strict=True):
                ops.store(table + 8 * listed, address)
            return [listed + 1]

        def along(index: Value, listed: Value) -> list[Value]:
            moved = [address + index * self._steps.get((k, labels[0]), 0) for k, address in enumerate(addresses)]
            return self._list_addresses(labels[1:], moved, listed)

        return ops.count(0, self._lengths[labels[0]], along, listed)

    def _write(self, first: Value, count: Value) -> Value:
        """One vector of results. Returns whether they are all certain."""
        ops, format = self._entry.ops, self._format
        x, y, out = (ops.load(table + 8 * first, U64, _LANES, count=count) for table in self._tables)
        wide = format == FLOAT64
        depth, zero = exact_depth(wide, "product"), ops.constant(0, F64, _LANES)

        def add(index: Value, *state: Value) -> list[Value]:
            left, right = (
                reals_of(ops, format, ops.gather(start + index * self._steps[k, _SUMMED], word_type(format.bits)))
                for k, start in enumerate((x, y))
            )
            total = Cascade(state[:-1], state[-1]).add(ops, *terms(ops, "product", left, right, depth, wide))
            return [*total.sums, total.magnitude]

        *sums, magnitude = ops.count(0, self._lengths[_SUMMED], add, *[zero] * (depth + 2))
        ball = Cascade(tuple(sums), magnitude).add_to(ops, Ball(zero, zero, zero), _LONGEST_SUM, 1 + wide)
        code, certain = certify(ops, ball, format)
        codes = Codes(ops, format)
        unsigned_zero = ops.select(codes.size(code) == 0, 0, code)  # NumPy's sums start at +0
        for lane in range(_LANES):
            ops.store(ops.lane(out, lane), ops.lane(unsigned_zero, lane))
        return ~ops.any(~(certain & codes.is_finite(code)))


@kernel
def link_product(labels: Labels, format: Format) -> Callable[[int], int]:
    """See `linker`."""
    return linker(lambda entry: _Product(entry, labels, format).run())
