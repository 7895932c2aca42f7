"""The loop around the fused optimizer step. One call walks a table of many tensors."""

from array import array
from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from ..._arithmetic.casts.random import Stream
from ..._arithmetic.casts.sixteen_bits import widen_code
from ..._arithmetic.formats import FORMATS
from ..._arithmetic.optimizers import block_state, optimizer_step
from ..._arithmetic.optimizers.optimizer_step import Plan, Updates
from ..._arithmetic.symbolic import Value
from . import noise as bulk
from .compiler import has_feature, kernel
from .float_mode import ieee_mode
from .llvm_ops import F32, F64, U8, U16, U32, U64, LlvmOps, lanes_of, traced, word_type
from .memory import address
from .numba_compat import cgutils
from .threads import split, thread_count

_PIECE = 512
# How many elements ahead to prefetch.
_AHEAD = 512
# The most digits that are drawn at once for several runs, as for one filter of a channels-last convolution.
_WINDOW = 1 << 15

# An update's record: these fields, and then its axes, innermost first, as lengths and strides.
_SIZE, _RANK, _BASE, _AXES = range(4)


@traced
def _field(ops: LlvmOps, record: Value, index: Value) -> Value:
    return ops.load(record + index * 8, U64)


@traced
def _digit_buffers(ops: LlvmOps) -> Value:
    """Room for a piece's digits, and after it, for a window's."""
    return ops.scratch(2 * (_PIECE + _WINDOW) + bulk.SLACK)


def _key(ops: LlvmOps, scalars: Value) -> tuple[Value, Value]:
    return ops.load(scalars, U64), ops.load(scalars + 8, U64)


def stream_at(ops: LlvmOps, key: tuple[Value, Value], indices: Value) -> Stream:
    key0, key1, low, high = (ops.resize(x, 32) for x in (*key, indices, indices >> 32))
    return Stream("philox", (key0, key1), low, high)


@traced
def _draw(ops: LlvmOps, scalars: Value, index: Value, count: Value, buffer: Value) -> Value:
    return bulk.draw_digits(ops, "philox", _key(ops, scalars), index, count, buffer)


@traced
def _draw_strided(ops: LlvmOps, scalars: Value, index: Value, stride: Value, count: Value, buffer: Value) -> None:
    """The slow way, with a Philox block for each element."""

    def draw(i: Value) -> None:
        stream = stream_at(ops, _key(ops, scalars), index + (i + ops.iota(U64, 4)) * stride)
        ops.store(buffer + i * 2, ops.resize(stream.digit(ops, ops.constant(0, U32, 4)), 16))

    ops.loop(0, count, 4, draw)


@traced
def _gather(ops: LlvmOps, digits: Value, stride: Value, count: Value, buffer: Value) -> None:
    ops.loop(0, count, 1, lambda i: ops.store(buffer + i * 2, ops.load(digits + i * stride * 2, U16)))


def _copy(ops: LlvmOps, target: Value, source: Value, size: Value) -> None:
    pointers = [ops.builder.inttoptr(x.raw, U8.as_pointer()) for x in (target, source)]
    ops.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size.raw, cgutils.false_bit)


def widen_lanes(ops: LlvmOps, dtype: str, code: Value) -> Value:
    """`widen_code`, by one instruction where the CPU has it."""
    if dtype != "float16" or not has_feature("f16c"):
        return widen_code(ops, dtype, code)
    halves = ops.builder.bitcast(ops.resize(code, 16).raw, ir.VectorType(ir.HalfType(), code.raw.type.count))
    return ops.bits_of(Value(ops, ops.builder.fpext(halves, ir.VectorType(F32, halves.type.count))))


def _largest(ops: LlvmOps, x: Value) -> Value:
    """The largest lane, in every lane. A scalar would take longer to come back."""
    half = lanes_of(x) // 2
    x = ops.maximum(ops.shuffle(x, range(half)), ops.shuffle(x, range(half, 2 * half)))
    for bit in range(half.bit_length() - 1):
        x = ops.maximum(x, ops.shuffle(x, [lane ^ 1 << bit for lane in range(half)]))
    return ops.shuffle(x, [*range(half)] * 2)


class _Lanes:
    """Moves codes between memory and wide lanes.

    If all tensors are bfloat16 or narrower, the even elements come first and then the odd ones, so no code changes
    lanes.
    """

    def __init__(self, plan: Plan) -> None:
        self.paired = all(slot.dtype in ("bfloat16", "int16", "uint8") for slot in plan.operands)
        self.width = FORMATS[plan.working].bits
        # float16's rounding is a long chain, and AVX-512 has the registers to run two at once.
        doubled = plan.draws and plan.stored[0].dtype == "float16" and has_feature("avx512f")
        self.count = block_state.BLOCK if plan.scaled or doubled else 16
        self.order = [*range(0, self.count, 2), *range(1, self.count, 2)] if self.paired else list(range(self.count))

    def load(self, ops: LlvmOps, place: Value, size: int) -> Value:
        if not self.paired:
            return ops.resize(ops.load(place, word_type(8 * size), self.count), self.width)
        pairs = ops.resize(ops.load(place, word_type(16 * size), self.count // 2), 32)
        return ops.shuffle(pairs & (256**size - 1), range(self.count), pairs >> 8 * size)

    def store(self, ops: LlvmOps, place: Value, size: int, codes: Value) -> None:
        if not self.paired:
            return ops.store(place, ops.resize(codes, 8 * size))
        half = self.count // 2
        even, odd = ops.shuffle(codes, range(half)), ops.shuffle(codes, range(half, self.count))
        return ops.store(place, ops.resize((even & (256**size - 1)) | (odd << 8 * size), 16 * size))


@kernel
def _updater(plan: Plan) -> Callable[..., None]:
    operands, scaled, draws, lanes = len(plan.operands), plan.scaled, plan.draws, _Lanes(plan)
    sizes = [FORMATS[slot.dtype].bits // 8 for slot in plan.operands[: operands - scaled]]
    vector, scalars_size = lanes.count, 8 * (2 + len(plan.coefficients))

    @traced
    def piece(ops: LlvmOps, *words: Value) -> None:
        """Step `count` adjacent elements, whose indices are `stride` apart: whole vectors, or less than one."""
        column, columns, scalars, start, count, index, stride, digits, block = words
        tensors = [ops.load(column + columns * (8 * i), U64) for i in range(operands)]
        coefficients = [
            ops.splat(ops.from_bits(ops.resize(ops.load(scalars + offset, U64), lanes.width)), vector)
            for offset in range(16, scalars_size, 8)
        ]
        addresses = [tensor + start * size for tensor, size in zip(tensors, sizes, strict=False)]

        def copy_in() -> list[Value]:
            buffers = [ops.scratch(vector * size) for size in sizes]
            for buffer, original, size in zip(buffers, addresses, sizes, strict=True):
                ops.store(buffer, ops.constant(0, U8, vector * size))
                _copy(ops, buffer, original, count * size)
            return buffers

        def copy_out() -> None:
            for buffer, original, size in list(zip(places, addresses, sizes, strict=True))[1:]:
                _copy(ops, original, buffer, count * size)

        def step(i: Value) -> None:
            here = [(place + i * size, size) for place, size in zip(places, sizes, strict=True)]
            scales = [tensor + block + (i >> (vector.bit_length() - 1)) for tensor in tensors[len(sizes) :]]
            for place, size in here:
                ops.prefetch(place + _AHEAD * size)
            codes = [lanes.load(ops, *each) for each in here]
            codes += [ops.resize(ops.load(place, U8), 32) for place in scales]
            first = lanes.load(ops, digits + i * 2, 2) if draws else None

            def later(k: Value) -> Value:
                indices = index + (i + ops.constant(lanes.order, U64)) * stride
                return stream_at(ops, _key(ops, scalars), indices).digit(ops, k)

            results = optimizer_step.step(
                ops, plan, codes, coefficients, first, later, partial(_largest, ops), widen_lanes
            )
            for each, result in zip(here[1:], results, strict=False):
                lanes.store(ops, *each, result)
            for place, result in zip(scales, results[len(sizes) - 1 :], strict=True):
                ops.store(place, ops.resize(ops.lane(result, 0), 8))

        places = ops.branch(count < vector, copy_in, lambda: addresses)
        ops.loop(0, count, vector, step)
        ops.branch(count < vector, copy_out, lambda: None)

    def run(record: int, column: int, columns: int, scalars: int, start: int, stop: int) -> None:
        """Step a range of the elements of all the updates, laid end to end."""
        buffer = _digit_buffers()
        while stop > 0:
            size, rank = _field(record, _SIZE), _field(record, _RANK)
            length, stride = _field(record, _AXES), _field(record, _AXES + 1)
            interleaved = rank > 1 and _field(record, _AXES + 3) == 1 and length * stride <= _WINDOW
            window = low = high = 0  # `window` holds the digits of the indices from `low` up to `high`
            at, end = max(start, 0), min(stop, size)
            if scaled:  # a block goes to the thread that has its last element
                at, end = at - at % length % vector, end - end % length % vector
            while at < end:
                index, rest = _field(record, _BASE), at
                for axis in range(_AXES, _AXES + 2 * rank, 2):
                    index += rest % _field(record, axis) * _field(record, axis + 1)
                    rest //= _field(record, axis)
                run_end = min(end, at + length - at % length)
                block = at // length * ((length + vector - 1) // vector) + at % length // vector if scaled else 0
                if draws and interleaved and not low <= index < high - (run_end - at - 1) * stride:
                    low, high = index, index + (run_end - at) * stride
                    window = _draw(scalars, low, high - low, buffer + 2 * _PIECE)
                while at < run_end:
                    count, digits = min(run_end - at, _PIECE), buffer
                    count -= count % vector if count > vector else 0
                    if draws and interleaved:
                        _gather(window + 2 * (index - low), stride, count, buffer)
                    elif draws and stride == 1:
                        digits = _draw(scalars, index, count, buffer)
                    elif draws:
                        _draw_strided(scalars, index, stride, count, buffer)
                    piece(column, columns, scalars, at, count, index, stride, digits, block)
                    at, index, block = at + count, index + count * stride, block + count // vector
            record, column, scalars = record + 8 * (_AXES + 2 * rank), column + 8, scalars + scalars_size
            start, stop = start - size, stop - size

    return run


def update(plan: Plan, updates: Updates, scalars: np.ndarray) -> None:
    """Run the updates in place, in the host's memory. `scalars` has a row of `pack_scalars` for each."""
    if "cpu" not in updates.tables:
        words: list[int] = []
        for base, axes, size in updates.placements:
            words += size, len(axes), base
            for axis in reversed(axes):
                words += axis
        updates.tables["cpu"] = _updater(plan), array("Q", words), sum(size for *_, size in updates.placements)
    run, records, total = updates.tables["cpu"]
    tables = records.buffer_info()[0], address(updates.addresses), len(updates.placements), address(scalars)
    with ieee_mode():
        split(lambda start, stop: run(*tables, start, stop), total, thread_count(total))


@kernel
def _adder() -> Callable[..., None]:
    @traced
    def add(ops: LlvmOps, place: Value, out: Value, amount: Value) -> None:
        count = ops.load(place, U64)
        ops.store(out, total := ops.load(count, F64) + ops.to_float64(amount))
        ops.branch(amount == 0, lambda: None, lambda: ops.store(count, total))

    def run(places: int, out: int, size: int, amount: int) -> None:
        for offset in range(0, 8 * size, 8):
            add(places + offset, out + offset, amount)

    return run


def add_to_counts(addresses: np.ndarray, amount: int) -> np.ndarray:
    """Add to the float64 at each address, and return the sums. Adding 0 only reads them."""
    sums = np.empty(len(addresses))
    _adder()(address(addresses), address(sums), len(sums), amount)
    return sums
