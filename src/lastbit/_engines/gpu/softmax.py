"""The softmax family. A program takes a tile of whole rows, and a later pass runs only if one is in doubt.

In 32 bits or fewer, softmax and log_softmax end with a pass in three words, and the host does not wait. No number of
words would settle every row, since each further element can be chosen to bring a result nearer a tie. But a result
lands within 2**-140 of one only by design, and then that pass stops the GPU rather than guess.
"""

import math
from collections.abc import Callable, Sequence
from math import inf

from ..._arithmetic.formats import FLOAT64, FLOATS, Format, storage_bits
from ..._arithmetic.functions import softmax
from ..._arithmetic.functions.estimates import FAST_FORMATS, Estimate, round_ball, to_ball
from ..._arithmetic.functions.multiword import Multiword, Number
from ..._arithmetic.symbolic import Value
from .compiler import Device, OnHost, Tensor, ceiling, kernel
from .functions import as_floats, load_reals
from .triton_ops import F64, U32, TritonOps

_TILE = 256
_WARP = 32
_UNDECIDED = (
    "lastbit: a result of softmax or log_softmax is too near a tie for the GPU to round it; "
    "call it on a CPU tensor, which can take as many digits as it needs"
)
Element = Callable[[Value], tuple[Value, Value]]


class _Rows:
    def __init__(self, ops: TritonOps, source: Format, lanes: int, x: Value, count: Value, length: Value) -> None:
        self._ops = ops
        self._source = source
        self._x = x
        self._length = length
        self._shape = _TILE // lanes, lanes
        rows, self._lanes = ops.iota(*self._shape)
        self.numbers = ops.program() * self._shape[0] + rows
        self.inside = self.numbers < count

    def full(self, number: float) -> Value:
        return self._ops.constant(number, F64, self._shape)

    def scan(self, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        ops = self._ops
        lanes = self._shape[1]

        def turn(number: Value, *carried: Value) -> Sequence[Value]:
            columns = number * lanes + self._lanes
            self._index = self.numbers * self._length + columns
            self._mask = self.inside & (columns < self._length)
            tile = load_reals(ops, self._source, self._x, self._index, self._mask)
            return step(ops.select(self._mask, tile, -inf), *carried)

        return ops.count(0, (self._length + (lanes - 1)) / lanes, turn, *state)

    def fold(self, combine: Callable[[Number, Number], Number], state: Number) -> Number:
        while state[0].raw.shape[1] > 1:
            state = combine(*zip(*map(self._ops.halves, state), strict=True))
        return state

    def write(self, out: Value, element: Element) -> Value:
        """Store each element's code, and return whether each row has one in doubt."""
        ops = self._ops

        def step(x: Value, doubts: Value) -> list[Value]:
            code, doubt = element(x)
            ops.store(out, self._index, code, self._mask)
            return [doubts | ops.resize(doubt & self._mask, 32)]

        return ops.row_sums(self.scan(step, ops.constant(0, U32, self._shape))[0]) != 0


def _in_one_word(ops: TritonOps, name: str, target: Format, rows: _Rows, top: Value) -> Element:
    own = softmax.FastPass(ops, target, top)
    total = own.total(rows, own.term)
    if name == "softmax":
        element = own.softmax(total)
        return lambda x: element(own.term(x))
    return own.log_softmax(total) if name == "log_softmax" else lambda _: own.logsumexp(total)


def _in_more_words(
    ops: TritonOps, name: str, target: Format, rows: _Rows, top: Value, length: Value, words: int
) -> Element:
    wide = Multiword(ops, 2)
    total = softmax.total(Multiword(ops, words), rows, top)

    def rounded(estimate: Estimate) -> tuple[Value, Value]:
        return round_ball(ops, target, *to_ball(ops, estimate))

    if name == "logsumexp":
        rule = softmax.logsumexp_row if words == 2 else softmax.logsumexp_near_zero
        return lambda _: rounded(rule(wide, top, length, *total))
    constants = softmax.RULES[f"{name}_row"](wide, top, *total)

    def element(x: Value) -> tuple[Value, Value]:
        estimate = softmax.RULES[f"{name}_element"](wide, x, top, length, *constants)
        likely, doubtful = rounded(estimate)
        if words == 2:
            return likely, doubtful
        code, doubt = rounded(softmax.AT_TIE[name](ops, estimate, x, top, length, *total))
        return ops.select(doubtful, code, likely), doubtful & doubt

    return element


@kernel
def _pass(name: str, source: Format, target: Format, lanes: int, words: int, first: bool) -> Callable[..., None]:
    def body(ops: TritonOps, x: Value, count: Value, length: Value, out: Value, doubts: Value) -> None:
        rows = _Rows(ops, source, lanes, x, count, length)
        codes = ops.array(out, f"uint{storage_bits(target)}")
        flags = ops.array(doubts, "uint8")

        def run() -> None:
            top = softmax.largest(ops, rows)
            if words == 1:
                element = _in_one_word(ops, name, target, rows, top)
            else:
                element = _in_more_words(ops, name, target, rows, top, ops.to_float(length, F64), words)
            if name == "logsumexp":
                code, doubt = element(top)
                ops.store(codes, rows.numbers, code, rows.inside)
            else:
                doubt = rows.write(codes, element)
                if words == 3:
                    ops.require(~ops.any(doubt), _UNDECIDED)
            ops.store(flags, rows.numbers, doubt, rows.inside)

        if first:
            run()
        else:
            rows.inside = ops.load(flags, rows.numbers, rows.inside) != 0
            ops.branch(ops.any(rows.inside), run)

    return body


def _lanes_for(length: int) -> int:
    return 4 if length <= 16 else _WARP if length <= 1024 else _TILE


def apply_softmax(device: Device, name: str, x: Tensor, axes: Sequence[int], dtype: str, on_host: OnHost) -> Tensor:
    """softmax, log_softmax or logsumexp over some axes, which the last drops; or None if there is no kernel for x."""
    kept = [axis for axis in range(-x.ndim, 0) if axis not in axes]
    if not (found := as_floats(device, x.permute([*kept, *axes]))):
        return None
    moved, source = found
    count, length = (math.prod(x.shape[axis] for axis in some) for some in (kept, axes))
    out = device.empty(moved.shape[: len(kept)] if name == "logsumexp" else moved.shape, dtype)
    if out.numel():
        target = FLOATS[dtype]
        fast = source == target and target in FAST_FORMATS and length <= softmax.LONGEST_FAST
        ends_on_device = name in softmax.AT_TIE and FLOAT64 not in (source, target)
        passes = [1, 2] if fast else [2]
        if ends_on_device or (name == "logsumexp" and target == FLOAT64):
            passes.append(3)
        doubts = device.empty((count,), "uint8")
        places = device.hold(moved), count, length, out.data_ptr(), doubts.data_ptr()
        for words in passes:
            # That pass is slow to compile and almost never has work, so one kernel serves all lengths.
            lanes = _WARP if ends_on_device and words == 3 else _lanes_for(length)
            run = _pass(name, source, target, lanes, words, words == passes[0])
            device.launch(run, ceiling(count * lanes, _TILE), *places)
        if not ends_on_device:
            device.settle_on_host(doubts, out, [moved.view(count, length)], on_host)
    if name == "logsumexp" or [*kept, *axes] == sorted([*kept, *axes]):
        return out
    return out.movedim(tuple(range(x.ndim)), (*kept, *axes)).contiguous().detach()
