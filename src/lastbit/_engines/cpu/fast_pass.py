"""Kernels that sum a tile of rows into balls, and certify the results.

A tile's balls lie in a workspace, as planes of TILE floats: high, low and radius for each sum, then a flag a row.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.formats import Format, storage_bits
from ..._arithmetic.summation import compensated_sum, error_bounds, scaling
from ..._arithmetic.summation.certificate import certify, with_special_values
from ..._arithmetic.summation.compensated_sum import Cascade
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.statistics import Statistic, enclose
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .elements import Source, load_reals
from .geometry import locate
from .llvm_ops import F64, U8, U64, LlvmOps, lanes_of, traced
from .memory import address
from .pool import Pooled

TILE = 8192
PLANE = TILE + 24  # the padding keeps planes in different cache sets, and lets whole vectors run past the last row
FLAGS = 6 * 8 * PLANE
# A cascade takes this many steps before it is added to its ball.
_STEPS_ALONG = 64
_STEPS_ACROSS = 12
_AHEAD = 256  # bytes to prefetch


class Workspace(Pooled):
    """Room for one tile."""

    def __init__(self) -> None:
        self.planes = np.zeros((7, PLANE))
        self.uncertain = self.planes[6].view(np.bool_)
        self.address = address(self.planes)


def load_ball(ops: LlvmOps, work: Value, row: Value, lanes: int, which: int = 0) -> Ball:
    return Ball(*(ops.load(work + (row + (3 * which + part) * PLANE) * 8, F64, lanes) for part in range(3)))


def store_ball(ops: LlvmOps, work: Value, row: Value, ball: Ball, which: int = 0, count: Value | None = None) -> None:
    for part, x in enumerate(ball):
        ops.store(work + (row + (3 * which + part) * PLANE) * 8, x, count=count)


def clear_balls(ops: LlvmOps, work: Value, rows: Value, sums: int) -> None:
    empty = Ball(*(ops.constant(part, F64, 4) for part in (-0.0, 0, 0)))
    for which in range(sums):
        ops.loop(0, rows, 4, lambda row, which=which: store_ball(ops, work, row, empty, which))


class Pass(NamedTuple):
    """What shapes a summing kernel."""

    term: str  # a key of compensated_sum.SUMS, or "extremes" for the largest and smallest sizes in each row
    sources: tuple[Source, ...]
    depth: int
    along: bool  # whether a vector's lanes lie along one row, or across several
    adjacent: bool  # whether they are next to each other in memory
    scaled: bool = False  # whether each row's elements are multiplied by a power of two, from planes of shifts

    @property
    def lanes(self) -> int:
        """As many as keep the sums in sixteen 256-bit registers."""
        if self.term == "extremes":
            return 8
        return {2: 16, 3: 8, 4: 8}.get((self.depth + 2) * compensated_sum.SUMS[self.term], 4)


class _Block:
    """The cascades of one block, as the flat list of values that a loop carries."""

    def __init__(self, ops: LlvmOps, spec: Pass) -> None:
        self.ops = ops
        self.spec = spec
        self.entries = 1
        one = [ops.constant(-0.0, F64, spec.lanes)] * (spec.depth + 1) + [ops.constant(0, F64, spec.lanes)]
        self.empty = one * compensated_sum.SUMS[spec.term]

    def clear(self, work: Value, rows: Value) -> None:
        clear_balls(self.ops, work, rows, compensated_sum.SUMS[self.spec.term])

    def cascades(self, state: Sequence[Value]) -> list[Cascade]:
        size = self.spec.depth + 2
        return [Cascade(tuple(state[i : i + size - 1]), state[i + size - 1]) for i in range(0, len(state), size)]

    def add(self, state: Sequence[Value], x: Value, y: Value | None) -> list[Value]:
        ops = self.ops
        spec = self.spec
        terms = compensated_sum.terms(
            ops, spec.term, x, y, spec.depth, any(source.wide for source in spec.sources), spec.scaled
        )
        self.entries = max(term.entries for term in terms)
        added = [sums.add(ops, term) for sums, term in zip(self.cascades(state), terms, strict=True)]
        return [value for sums in added for value in (*sums.sums, sums.magnitude)]

    def fold(self, state: Sequence[Value]) -> list[Value]:
        """Merge all lanes into one."""
        ops = self.ops
        while (half := lanes_of(state[0]) // 2) > 0:
            left, right = ([ops.shuffle(x, range(start, start + half)) for x in state] for start in (0, half))
            pairs = zip(self.cascades(left), self.cascades(right), strict=True)
            state = [value for sums in (a.merge(ops, b) for a, b in pairs) for value in (*sums.sums, sums.magnitude)]
        return [ops.lane(x, 0) for x in state]

    def flush(self, state: Sequence[Value], work: Value, row: Value, steps: int, count: Value | None = None) -> None:
        for which, sums in enumerate(self.cascades(state)):
            ball = load_ball(self.ops, work, row, lanes_of(state[0]), which)
            store_ball(self.ops, work, row, sums.add_to(self.ops, ball, steps, self.entries), which, count)


class _Extremes:
    """As `_Block`, for each source's largest finite size and its smallest that is not zero, in a plane each."""

    def __init__(self, ops: LlvmOps, spec: Pass) -> None:
        self.ops = ops
        self.empty = [ops.constant(size, F64, spec.lanes) for size in (0, float("inf"))] * len(spec.sources)

    def clear(self, work: Value, rows: Value) -> None:
        self.ops.loop(0, rows, lanes_of(self.empty[0]), lambda row: self._store(self.empty, work, row))

    def _store(self, state: Sequence[Value], work: Value, row: Value, count: Value | None = None) -> None:
        for plane, x in enumerate(state):
            self.ops.store(work + (row + plane * PLANE) * 8, x, count=count)

    def _outer(self, plane: int, a: Value, b: Value) -> Value:
        return self.ops.select(b < a if plane % 2 else b > a, b, a)

    def add(self, state: Sequence[Value], x: Value, y: Value | None) -> list[Value]:
        ops = self.ops
        inf = float("inf")
        sizes = [ops.abs(value) for value in (x, y) if value is not None]
        new = [end for a in sizes for end in (ops.select(a < inf, a, 0), ops.select(a == 0, inf, a))]
        return [self._outer(plane, *pair) for plane, pair in enumerate(zip(state, new, strict=True))]

    def fold(self, state: Sequence[Value]) -> list[Value]:
        return [self.ops.fold(x, partial(self._outer, plane)) for plane, x in enumerate(state)]

    def flush(self, state: Sequence[Value], work: Value, row: Value, steps: int, count: Value | None = None) -> None:
        old = (self.ops.load(work + (row + plane * PLANE) * 8, F64, lanes_of(x)) for plane, x in enumerate(state))
        self._store([self._outer(i, *pair) for i, pair in enumerate(zip(state, old, strict=True))], work, row, count)


def _block(ops: LlvmOps, spec: Pass) -> _Block | _Extremes:
    return _Extremes(ops, spec) if spec.term == "extremes" else _Block(ops, spec)


def _scaler(ops: LlvmOps, spec: Pass, shifts: Value, row: Value, lanes: int) -> Callable[[int, Value], Value]:
    """A function that scales one source's elements, for one row or for the rows of some lanes."""
    if not spec.scaled:
        return lambda which, x: x
    loaded = [ops.load(shifts + (row + which * PLANE) * 8, U64, lanes) for which in range(len(spec.sources))]
    return lambda which, x: scaling.scale(ops, x, loaded[which], scaling.window(spec.term).floor)


def _along(ops: LlvmOps, spec: Pass, arguments: Sequence[Value]) -> None:
    x, y, firsts, work, shifts, rows, x_row, y_row, length, x_step, y_step = arguments
    block = _block(ops, spec)
    lanes = spec.lanes
    steps = [source.size for source in spec.sources] if spec.adjacent else [x_step, y_step]

    def one_row(row: Value) -> None:
        starts = x + row * x_row, y + row * y_row
        scale = _scaler(ops, spec, shifts, row, 0)
        first = scale(0, load_reals(ops, spec.sources[0], firsts + row * x_row)) if spec.term == "moments" else None

        def read(i: Value, count: Value | None = None) -> list[Any]:
            values = []
            for which, (source, start, step) in enumerate(zip(spec.sources, starts, steps, strict=False)):
                ops.prefetch(start + (i + 512) * step)
                stride = None if spec.adjacent else step
                values.append(
                    scale(which, load_reals(ops, source, start + i * step, lanes, stride=stride, count=count))
                )
            return [*values, first][:2]

        def one_block(start: Value) -> None:
            size = ops.minimum(length - start, _STEPS_ALONG * lanes)
            left = size & (lanes - 1)
            end = start + size - left
            state = ops.loop(start, end, lanes, lambda i, *state: block.add(state, *read(i)), *block.empty)

            def tail() -> list[Value]:
                a, b = read(end, left)
                used = ops.iota(U8, lanes) < ops.resize(left, 8)
                if spec.term == "product":
                    b = ops.select(used, b, 0.0)
                return block.add(state, ops.select(used, a, -0.0 if first is None else first), b)

            block.flush(block.fold(ops.branch(left != 0, tail, lambda: state)), work, row, _STEPS_ALONG)

        ops.loop(0, length, _STEPS_ALONG * lanes, one_block)

    ops.loop(0, rows, 1, one_row)


def _across(ops: LlvmOps, spec: Pass, arguments: Sequence[Value]) -> None:
    x, y, firsts, work, shifts, rows, x_row, y_row, length, x_step, y_step = arguments
    block = _block(ops, spec)
    lanes = spec.lanes

    def one_block(start: Value) -> None:
        def some_rows(row: Value) -> None:
            count = rows - row
            scale = _scaler(ops, spec, shifts, row, lanes)

            def read(which: int, base: Value) -> Value:
                source = spec.sources[which]
                stride = (x_row, y_row)[which]
                here = base + row * stride
                if spec.adjacent:
                    ops.prefetch(here + _AHEAD)
                step = None if spec.adjacent else stride
                return scale(which, load_reals(ops, source, here, lanes, stride=step, count=count))

            first = read(0, firsts) if spec.term == "moments" else None

            def step(i: Value, *state: Value) -> list[Value]:
                other = read(1, y + i * y_step) if len(spec.sources) == 2 else first
                return block.add(state, read(0, x + i * x_step), other)

            state = ops.loop(start, ops.minimum(length, start + _STEPS_ACROSS), 1, step, *block.empty)
            block.flush(state, work, row, _STEPS_ACROSS, count)

        ops.loop(0, rows, lanes, some_rows)

    ops.loop(0, length, _STEPS_ACROSS, one_block)


@kernel
def summer(spec: Pass) -> Callable[..., None]:
    """Sum the elements `start` to `stop` of a tile of rows."""
    add = traced(lambda ops, *arguments: (_along if spec.along else _across)(ops, spec, arguments))
    clear = traced(lambda ops, work, rows: _block(ops, spec).clear(work, rows))
    # Rows that interleave in memory are taken a cache-sized stretch at a time.
    stretch = 4096 if spec.along and not spec.adjacent else 1 << 62

    def run(
        x: int, y: int, table: int, work: int, shifts: int, first_row: int, rows: int, start: int, stop: int
    ) -> None:
        clear(work, rows)
        done = 0
        while done < rows:
            x_at, y_at, count, x_row, y_row = locate(table, False, first_row + done)
            count = min(count, rows - done)
            i = start
            while i < stop:
                x_in, y_in, length, x_step, y_step = locate(table, True, i)
                length = min(length, stop - i, stretch)
                firsts = x + x_at
                here = work + 8 * done
                own = shifts + 8 * done
                add(firsts + x_in, y + y_at + y_in, firsts, here, own, count, x_row, y_row, length, x_step, y_step)
                i += length
            done += count

    return run


@kernel
def merger(sums: int) -> Callable[..., int]:
    """Add one workspace's balls to another's."""

    @traced
    def add(ops: LlvmOps, work: Value, other: Value, rows: Value) -> None:
        def step(row: Value) -> None:
            for which in range(sums):
                pair = (load_ball(ops, side, row, 4, which) for side in (work, other))
                store_ball(ops, work, row, error_bounds.merge(ops, *pair), which)

        ops.loop(0, rows, 4, step)

    return lambda work, other, rows: add(work, other, rows)


@kernel
def certifier(statistic: Statistic, target: Format, scaled: bool, ragged: bool) -> Callable[..., int]:
    """Write a tile's results, flag the uncertain ones, and say whether there are any.

    The kernel's arguments, after the workspace, the number of rows and the address of the results:
        count, freedom: The bits of two floats; if the rows are `ragged`, the addresses of one of each for each row.
        exponents: If the rows are `scaled`, the address of the power of two by which to multiply each result.
        reliable: Whether only an element that is not finite can have made a sum so.
    """
    lanes = 4

    @traced
    def write(ops: LlvmOps, work: Value, rows: Value, out: Value, *arguments: Value) -> Value:
        *sizes, exponents, reliable = arguments
        zero = ops.constant(0, F64)

        def step(row: Value, doubt: Value) -> list[Value]:
            sums = [load_ball(ops, work, row, lanes, which) for which in range(compensated_sum.SUMS[statistic.term])]
            count, freedom = (ops.load(x + row * 8, F64, lanes) if ragged else ops.from_bits(x) for x in sizes)
            result = enclose(ops, statistic, sums, Ball(count, zero, zero), freedom)
            code, certain = certify(ops, result, target, ops.load(exponents + row * 8, U64, lanes) if scaled else None)

            def settle() -> list[Value]:
                # A ball's `high` is the plain floating-point sum, which follows IEEE 754's rules for special values.
                witness = sums[0].high * (0.0 if statistic.term == "moments" else 1.0)
                settled, special = with_special_values(ops, code, witness, target)
                return [settled, certain | (special & (reliable != 0))]

            code, certain = ops.branch(ops.any(~certain), settle, lambda: [code, certain])
            ops.store(out + row * (storage_bits(target) // 8), code, count=rows - row)
            uncertain = ~certain & (ops.to_float(ops.iota(U8, lanes), F64) < ops.to_float(rows - row, F64, True))
            ops.store(work + FLAGS + row, ops.resize(uncertain, 8))
            return [doubt | ops.any(uncertain)]

        return ops.loop(0, rows, lanes, step, rows != rows)[0]

    def run(work: int, rows: int, out: int, count: int, freedom: int, exponents: int, reliable: int) -> int:
        return write(work, rows, out, count, freedom, exponents, reliable)

    return run
