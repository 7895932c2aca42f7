"""The loop around the rules for element-wise sums, and the checksum of some memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ..._arithmetic.ops import Real, Word
from ..._arithmetic.summation.elementwise_sums import CHECKSUM_STEP, Float16, Job, checksum_term
from ..._arithmetic.symbolic import Value
from .compiler import has_feature, kernel
from .float_mode import ieee_mode
from .llvm_ops import F32, U8, U16, U64, LlvmOps, lanes_of, traced, word_type
from .memory import address
from .threads import split, thread_count

# Elements that one call takes. It bounds the list of those that are reported.
_STRETCH = 1 << 20
# Threads take whole groups of this many elements, which fill whole vectors of the checksum.
_GROUP = 64
# How many bytes ahead to prefetch.
_AHEAD = 2048


class _Float16:
    """x86's conversions. Without them LLVM would call a library that Numba does not load."""

    @staticmethod
    def widen(ops: Any, code: Word) -> Real:
        halves = ops.builder.bitcast(ops.resize(code, 16).raw, ir.VectorType(ir.HalfType(), lanes_of(code)))
        return Value(ops, ops.builder.fpext(halves, ir.VectorType(F32, lanes_of(code))))

    @staticmethod
    def nearest(ops: Any, x: Real) -> Word:
        halves = ops.builder.fptrunc(x.raw, ir.VectorType(ir.HalfType(), lanes_of(x)))
        return ops.resize(Value(ops, ops.builder.bitcast(halves, ir.VectorType(U16, lanes_of(x)))), 32)


class _Elements:
    """One vector of each operand. With a `count`, only that many of its lanes exist."""

    def __init__(self, ops: LlvmOps, lanes: int, words: Sequence[Value], index: Value, count: Value | None) -> None:
        self.float16: Float16 | None = _Float16 if has_feature("f16c") else None
        self._ops, self._lanes, self._index, self._count = ops, lanes, index, count
        self._size, self.divisor, self._list, self._zeros, self._sink, *self._operands = words

    def _place(self, operand: int, bits: int, row: Value | None, absent: Value) -> Value:
        start, index = self._operands[operand], self._index if row is None else row * self._size + self._index
        return self._ops.select(start == 0, absent, start + index * (bits // 8))

    def load(self, operand: int, bits: int, row: Value | None = None) -> Value:
        place = self._place(operand, bits, row, self._zeros)
        if self._count is not None:
            return self._ops.load_padded(place, word_type(bits), self._lanes, self._count)
        for line in range(0, self._lanes * bits // 8, 64):
            self._ops.prefetch(place + (_AHEAD + line))
        return self._ops.load(place, word_type(bits), self._lanes)

    def store(self, operand: int, bits: int, codes: Value, row: Value | None = None) -> None:
        place, codes = self._place(operand, bits, row, self._sink), self._ops.resize(codes, bits)
        if self._count is None:
            self._ops.store(place, codes)
        else:
            self._ops.store_some(place, codes, self._count)

    def report(self, mask: Value) -> None:
        """The list starts with its length, and then a word for the checksum."""
        ops, first = self._ops, self._index
        bits = ops.resize(ops.mask_bits(mask), 64)

        def append(lane: Value, length: Value) -> list[Value]:
            ops.store(self._list + 16 + length * 8, first + lane)
            return [length + ((bits >> lane) & 1)]

        stop = ops.select(bits == 0, bits, self._lanes)
        ops.store(self._list, ops.count(0, stop, append, ops.load(self._list, U64))[0])


def _keys(ops: LlvmOps, lanes: int, offset: Value) -> Value:
    """Those of the checksum's words from some byte on."""
    return (ops.iota(U64, lanes) + (offset >> 3) + 1) * CHECKSUM_STEP


@kernel
def _looper(job: Job) -> Callable[..., int]:
    lanes, width = 8 if job.rule == "settle" else 16, job.format.bits // 8
    span = lanes * width // 8

    @traced
    def loop(ops: LlvmOps, start: Value, stop: Value, size: Value, divisor: Value, found: Value, *rest: Value) -> Value:
        zeros, sink = ops.scratch(8 * lanes), ops.scratch(8 * lanes)
        ops.store(zeros, ops.constant(0, U64, lanes))
        ops.store(found, start & 0)
        words = size, divisor, found, zeros, sink, *rest
        whole = start if job.rule == "settle" else stop - ((stop - start) & (_GROUP - 1))

        def step(i: Value, total: Value, key: Value) -> list[Value]:
            job.run(ops, _Elements(ops, lanes, words, i, None))
            return [total + checksum_term(ops.load(rest[0] + i * width, U64, span), key), key + span * CHECKSUM_STEP]

        if job.rule != "settle":  # which is too long to compile twice, and too rare to gain by it
            first = _keys(ops, span, start * width)
            ops.store(found + 8, ops.fold(ops.loop(start, whole, lanes, step, first & 0, first)[0], lambda a, b: a + b))
        ops.loop(whole, stop, lanes, lambda i: job.run(ops, _Elements(ops, lanes, words, i, stop - i)))
        return ops.load(found, U64)

    return lambda start, stop, size, divisor, found, a, b, c, d, e, f: loop(
        start, stop, size, divisor, found, a, b, c, d, e, f
    )


def run(job: Job, size: int, addresses: Sequence[int], divisor: int) -> tuple[np.ndarray | None, int | None]:
    """Run a job in place. An absent operand has the address 0.

    Returns the positions that it reports, in order. After `add`, also the first operand's checksum, which is taken
    while that is in the cache.
    """
    loop, width, sums = _looper(job), job.format.bits // 8, []

    def piece(start: int, stop: int) -> list[np.ndarray]:
        start, stop = start * _GROUP, min(stop * _GROUP, size)
        found, lists = np.empty(min(stop - start, _STRETCH) + 3, np.int64), []
        for at in range(start, stop, _STRETCH):
            if count := loop(at, min(at + _STRETCH, stop), size, divisor, address(found), *addresses):
                lists.append(found[2 : count + 2].copy())
            sums.append(found.item(1))
        return lists

    with ieee_mode():
        lists = [found for each in split(piece, -(-size // _GROUP), thread_count(size)) for found in each]
    if job.rule == "add" and size % _GROUP:
        sums.append(_checksummer()(addresses[0], (size - size % _GROUP) * width, size * width))
    return np.concatenate(lists) if lists else None, sum(sums) % (1 << 64) if job.rule == "add" else None


@kernel
def _checksummer() -> Callable[..., int]:
    lanes = 16

    @traced
    def add(ops: LlvmOps, x: Value, start: Value, stop: Value) -> Value:
        def step(i: Value, total: Value, key: Value) -> list[Value]:
            def last() -> list[Value]:
                ops.store(padded, ops.constant(0, U64, lanes))
                ops.count(i, stop, lambda j: ops.store(padded + (j - i), ops.load(x + j, U8)))
                return [padded]

            place = ops.branch(stop - i < 8 * lanes, last, lambda: [x + i])[0]
            for line in (0, 64):
                ops.prefetch(place + (_AHEAD + line))
            return [total + checksum_term(ops.load(place, U64, lanes), key), key + lanes * CHECKSUM_STEP]

        padded, first = ops.scratch(8 * lanes), _keys(ops, lanes, start)
        return ops.fold(ops.loop(start, stop, 8 * lanes, step, first & 0, first)[0], lambda a, b: a + b)

    return lambda x, start, stop: add(x, start, stop)


def checksum(start: int, size: int) -> int:
    """Of `size` bytes, whatever the number of threads."""
    add, threads = _checksummer(), thread_count(size // 8)
    if threads == 1:
        return add(start, 0, size) % (1 << 64)
    return sum(split(lambda a, b: add(start, 128 * a, min(128 * b, size)), -(-size // 128), threads)) % (1 << 64)
