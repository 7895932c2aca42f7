"""The kernels of the softmax family, which read a contiguous array of shape (outer, length, inner).

Along a row, `inner` is 1 and the lanes are adjacent elements of one row. Across rows, each lane is a row of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from ..._arithmetic.formats import FLOAT64, Format
from ..._arithmetic.functions import softmax
from ..._arithmetic.functions.multiword import Multiword, Number
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .doubts import list_doubts
from .elements import reals_of
from .llvm_ops import F64, LlvmOps, lanes_of, traced, word_type

LANES = 32
Layout = Literal["along", "across", "long"]
# The steps of a long row, whose pieces run side by side. Between them, the state holds the top, and then a total.
TOP, TOTAL, RESULTS = range(3)


class _Rows:
    """One row from element `start` to `stop`; or, given `inner`, `count` adjacent rows whose elements are that far
    apart. Positions count elements from the start of the array."""

    def __init__(
        self,
        ops: LlvmOps,
        format: Format,
        lanes: int,
        x: Value,
        start: Value,
        stop: Value,
        across: tuple[Value, Value] | None = None,
    ) -> None:
        self._ops, self._format, self._lanes, self._x = ops, format, lanes, x
        self._start, self._stop, self._across = start, stop, across

    def full(self, number: float) -> Value:
        return self._ops.constant(number, F64, self._lanes)

    def each_tile(self, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """Do `state = step(*state)` at each tile, with `position`, `count` and `slot` set. The slot is a tile's offset
        in a buffer of float64 tiles."""

        def body(position: Value, slot: Value, *carried: Value) -> list[Value]:
            self.position, self.slot = position, slot
            self.count = self._stop - position if self._across is None else self._across[1]
            return [slot + 8 * self._lanes, *step(*carried)]

        stride = self._lanes if self._across is None else self._across[0]
        return self._ops.loop(self._start, self._stop, stride, body, self._start & 0, *state)[1:]

    def read(self) -> Value:
        ops, format = self._ops, self._format
        at, padding = self._x + self.position * (format.bits // 8), (1 << (format.bits - 1)) | (format._max_code + 1)
        ops.prefetch(at + (2048 if self._across is None else 256))
        return reals_of(ops, format, ops.load_padded(at, word_type(format.bits), self._lanes, self.count, padding))

    def scan(self, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        return self.each_tile(lambda *carried: step(self.read(), *carried), *state)

    def fold(self, combine: Callable[[Number, Number], Number], state: Number) -> Number:
        if self._across is not None:
            return state
        while half := lanes_of(state[0]) // 2:
            state = combine(*(tuple(self._ops.shuffle(x, range(at, at + half)) for x in state) for at in (0, half)))
        return tuple(self._ops.lane(x, 0) for x in state)


@kernel
def fast(name: str, format: Format, layout: Layout) -> Callable[..., int]:
    """Rows from `first` to `last` of the outer axis, and from `start` to `stop` of the axis that the lanes run along.

    `scratch` has room for the terms of a group of rows, or is the state of a long one. Returns the count of doubts."""

    @traced
    def run(ops: LlvmOps, *arguments: Value) -> Value:
        x, out, length, inner, first, last, start, stop, scratch, stage, doubts = arguments

        def write(position: Value, count: Value, end: Value, code: Value, doubt: Value) -> list[Value]:
            code, doubt = ops.splat(code, LANES), ops.splat(doubt, LANES)
            ops.store_some(out + position * (format.bits // 8), code, count)
            return [list_doubts(ops, end, doubt, position, count)]

        def results(rows: _Rows, own: softmax.FastPass, total: Number, end: Value) -> list[Value]:
            element = own.softmax(total) if name == "softmax" else own.log_softmax(total)

            def argument() -> Value:
                if name != "softmax":
                    return rows.read()
                return own.term(rows.read()) if layout == "long" else ops.load(scratch + rows.slot, F64, LANES)

            return rows.each_tile(lambda end: write(rows.position, rows.count, end, *element(argument())), end)

        def whole(rows: _Rows, place: Value, count: Value, end: Value) -> list[Value]:
            own = softmax.FastPass(ops, format, softmax.largest(ops, rows))

            def kept_term(x: Value) -> Value:
                ops.store(scratch + rows.slot, term := own.term(x))
                return term

            total = own.total(rows, kept_term if name == "softmax" else own.term)
            return (
                write(place, count, end, *own.logsumexp(total))
                if name == "logsumexp"
                else results(rows, own, total, end)
            )

        def in_stages(rows: _Rows, place: Value, count: Value, end: Value) -> list[Value]:
            own = softmax.FastPass(ops, format, ops.load(scratch, F64))

            def keep(offset: int, *state: Value) -> None:
                for k, value in enumerate(state, offset):
                    ops.store(scratch + 8 * k, value)

            def finish() -> list[Value]:
                total = tuple(ops.load(scratch + 8 * k, F64) for k in (1, 2, 3))
                return (
                    write(place, count, end, *own.logsumexp(total))
                    if name == "logsumexp"
                    else results(rows, own, total, end)
                )

            ops.branch(stage == TOP, lambda: keep(0, softmax.largest(ops, rows)), tuple)
            ops.branch(stage == TOTAL, lambda: keep(1, *own.total(rows, own.term)), tuple)
            return ops.branch(stage != RESULTS, lambda: [end], finish)

        def slab(outer: Value, end: Value) -> list[Value]:
            base, rows = outer * length * inner, partial(_Rows, ops, format, LANES, x)

            def group(at: Value, end: Value) -> list[Value]:
                own = rows(base + at, base + length * inner, (inner, stop - at))
                return whole(own, outer * inner + at, stop - at, end)

            if layout == "across":
                return ops.loop(start, stop, LANES, group, end)
            return (in_stages if layout == "long" else whole)(
                rows(base + start, base + stop), outer, (end & 0) + 1, end
            )

        return (ops.count(first, last, slab, doubts)[0] - doubts) >> 3

    return lambda x, out, length, inner, first, last, start, stop, scratch, stage, doubts: run(
        x, out, length, inner, first, last, start, stop, scratch, stage, doubts
    )


@kernel
def totals(words: int) -> Callable[..., int]:
    """The total of each float64 row, given its top, as planes."""

    @traced
    def run(ops: LlvmOps, x: Value, count: Value, length: Value, tops: Value, out: Value) -> None:
        def step(row: Value) -> None:
            rows = _Rows(ops, FLOAT64, 8, x, row * length, (row + 1) * length)
            for k, word in enumerate(softmax.total(Multiword(ops, words), rows, ops.load(tops + row * 8, F64))):
                ops.store(out + (count * k + row) * 8, word)

        ops.count(0, count, step)

    return lambda x, count, length, tops, out: run(x, count, length, tops, out)
