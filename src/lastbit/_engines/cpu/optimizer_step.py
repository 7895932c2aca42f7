"""The loop around the fused optimizer step. One call walks a table of many tensors."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..._arithmetic.casts.random import Stream
from ..._arithmetic.formats import FORMATS
from ..._arithmetic.optimizers import optimizer_step
from ..._arithmetic.optimizers.optimizer_step import Plan, TensorUpdate
from ..._arithmetic.symbolic import Value
from . import noise as bulk
from .compiler import kernel
from .float_mode import ieee_mode
from .llvm_ops import F32, F64, U8, U16, U32, U64, LlvmOps, traced, word_type
from .memory import address
from .threads import split, thread_count

_BLOCK = 512
_LANES = 16
# How many elements ahead to prefetch.
_AHEAD = 512
# The most digits that are drawn at once for several runs, as for one filter of a channels-last convolution.
_WINDOW = 1 << 15

# An update's record: these fields, then its tensors' addresses, then its axes, innermost first, as lengths and strides.
_SIZE, _RANK, _BASE, _KEY0, _KEY1, _COEFFICIENTS, _TENSORS = range(7)


@traced
def _field(ops: LlvmOps, record: Value, index: Value) -> Value:
    return ops.load(record + index * 8, U64)


@traced
def _digit_buffers(ops: LlvmOps) -> Value:
    """Room for a block's digits, and after it, for a window's."""
    return ops.scratch(2 * (_BLOCK + _WINDOW) + bulk.SLACK)


def _key(ops: LlvmOps, record: Value) -> tuple[Value, Value]:
    return ops.load(record + 8 * _KEY0, U64), ops.load(record + 8 * _KEY1, U64)


def _stream(ops: LlvmOps, key: tuple[Value, Value], indices: Value) -> Stream:
    key0, key1, low, high = (ops.resize(x, 32) for x in (*key, indices, indices >> 32))
    return Stream("philox", (key0, key1), low, high)


@traced
def _draw(ops: LlvmOps, record: Value, index: Value, count: Value, buffer: Value) -> Value:
    return bulk.draw_digits(ops, "philox", _key(ops, record), index, count, buffer)


@traced
def _draw_strided(ops: LlvmOps, record: Value, index: Value, stride: Value, count: Value, buffer: Value) -> None:
    """The slow way, with a Philox block for each element."""

    def draw(i: Value) -> None:
        stream = _stream(ops, _key(ops, record), index + (i + ops.iota(U64, 4)) * stride)
        ops.store(buffer + i * 2, ops.resize(stream.digit(ops, ops.constant(0, U32, 4)), 16))

    ops.loop(0, count, 4, draw)


@traced
def _gather(ops: LlvmOps, digits: Value, stride: Value, count: Value, buffer: Value) -> None:
    ops.loop(0, count, 1, lambda i: ops.store(buffer + i * 2, ops.load(digits + i * stride * 2, U16)))


def _copy(ops: LlvmOps, target: Value, source: Value, size: Value) -> None:
    pointers = [ops.builder.inttoptr(x.raw, U8.as_pointer()) for x in (target, source)]
    ops.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size.raw, cgutils.false_bit)


class _Lanes:
    """Moves codes between memory and wide lanes.

    If all tensors have 16 bits, the even elements come first and then the odd ones, so no code changes lanes.
    """

    def __init__(self, sizes: Sequence[int], width: int) -> None:
        self.paired, self.width = set(sizes) == {2}, width
        self.order = [*range(0, _LANES, 2), *range(1, _LANES, 2)] if self.paired else list(range(_LANES))

    def load(self, ops: LlvmOps, place: Value, size: int) -> Value:
        if not self.paired:
            return ops.resize(ops.load(place, word_type(8 * size), _LANES), self.width)
        pairs = ops.load(place, U32, _LANES // 2)
        return ops.shuffle(pairs & 0xFFFF, range(_LANES), pairs >> 16)

    def store(self, ops: LlvmOps, place: Value, size: int, codes: Value) -> None:
        if not self.paired:
            return ops.store(place, ops.resize(codes, 8 * size))
        even, odd = ops.shuffle(codes, range(_LANES // 2)), ops.shuffle(codes, range(_LANES // 2, _LANES))
        return ops.store(place, (even & 0xFFFF) | (odd << 16))


@kernel
def _updater(plan: Plan) -> Callable[..., None]:
    sizes = [FORMATS[slot.dtype].bits // 8 for slot in plan.operands]
    width = FORMATS[plan.working].bits
    lanes, first_axis, draws = _Lanes(sizes, width), _TENSORS + len(sizes), plan.draws

    @traced
    def piece(
        ops: LlvmOps, record: Value, start: Value, count: Value, index: Value, stride: Value, digits: Value
    ) -> None:
        """Step `count` adjacent elements, whose indices are `stride` apart: whole vectors, or less than one."""
        numbers, *tensors = (ops.load(record + 8 * i, U64) for i in range(_COEFFICIENTS, first_axis))
        coefficients = [
            ops.splat(ops.load(numbers + i * width // 8, F64 if width == 64 else F32), _LANES)
            for i in range(len(plan.coefficients))
        ]
        addresses, key = [tensor + start * size for tensor, size in zip(tensors, sizes, strict=True)], _key(ops, record)

        def copy_in() -> list[Value]:
            buffers = [ops.scratch(_LANES * size) for size in sizes]
            for buffer, original, size in zip(buffers, addresses, sizes, strict=True):
                ops.store(buffer, ops.constant(0, U8, _LANES * size))
                _copy(ops, buffer, original, count * size)
            return buffers

        def copy_out() -> None:
            for buffer, original, size in list(zip(places, addresses, sizes, strict=True))[1:]:
                _copy(ops, original, buffer, count * size)

        def step(i: Value) -> None:
            here = [(place + i * size, size) for place, size in zip(places, sizes, strict=True)]
            for place, size in here:
                ops.prefetch(place + _AHEAD * size)
            codes, stream, noise = [lanes.load(ops, *each) for each in here], None, None
            if draws:
                stream = _stream(ops, key, index + (i + ops.constant(lanes.order, U64)) * stride)
                noise = lanes.load(ops, digits + i * 2, 2)
            for each, result in zip(
                here[1:], optimizer_step.step(ops, plan, codes, coefficients, stream, noise), strict=True
            ):
                lanes.store(ops, *each, result)

        places = ops.branch(count < _LANES, copy_in, lambda: addresses)
        ops.loop(0, count, _LANES, step)
        ops.branch(count < _LANES, copy_out, lambda: None)

    def run(record: int, start: int, stop: int) -> None:
        """Step a range of the elements of all the updates, laid end to end."""
        buffer = _digit_buffers()
        while stop > 0:
            size, rank = _field(record, _SIZE), _field(record, _RANK)
            length, stride = _field(record, first_axis), _field(record, first_axis + 1)
            interleaved = rank > 1 and _field(record, first_axis + 3) == 1 and length * stride <= _WINDOW
            window = low = high = 0  # `window` holds the digits of the indices from `low` up to `high`
            at, end = max(start, 0), min(stop, size)
            while at < end:
                index, rest = _field(record, _BASE), at
                for axis in range(first_axis, first_axis + 2 * rank, 2):
                    index += rest % _field(record, axis) * _field(record, axis + 1)
                    rest //= _field(record, axis)
                run_end = min(end, at + length - at % length)
                if draws and interleaved and not low <= index < high - (run_end - at - 1) * stride:
                    low, high = index, index + (run_end - at) * stride
                    window = _draw(record, low, high - low, buffer + 2 * _BLOCK)
                while at < run_end:
                    count, digits = min(run_end - at, _BLOCK), buffer
                    count -= count % _LANES if count > _LANES else 0
                    if draws and interleaved:
                        _gather(window + 2 * (index - low), stride, count, buffer)
                    elif draws and stride == 1:
                        digits = _draw(record, index, count, buffer)
                    elif draws:
                        _draw_strided(record, index, stride, count, buffer)
                    piece(record, at, count, index, stride, digits)
                    at, index = at + count, index + count * stride
            record, start, stop = record + 8 * (first_axis + 2 * rank), start - size, stop - size

    return run


def update(plan: Plan, updates: Sequence[TensorUpdate]) -> None:
    """Run the updates in place, in the host's memory."""
    run = _updater(plan)
    words: list[int] = []
    packed: dict[int, tuple[int, np.ndarray]] = {}
    total = 0
    with ieee_mode():
        for _, addresses, coefficients, key, (base, axes, size) in updates:
            if id(coefficients) not in packed:
                numbers = np.array(coefficients, plan.working)
                packed[id(coefficients)] = address(numbers), numbers
            words += size, len(axes), base, *key, packed[id(coefficients)][0], *addresses
            for axis in reversed(axes):
                words += axis
            total += size
        table = np.frombuffer(array("Q", words), np.uint64)  # quicker than np.array
        split(lambda start, stop: run(address(table), start, stop), total, thread_count(total))
