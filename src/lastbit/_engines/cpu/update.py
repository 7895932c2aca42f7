"""The loop around the fused optimizer step. One call walks a table of many tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..._arithmetic import fused
from ..._arithmetic.formats import FORMATS
from ..._arithmetic.fused import Job, Plan
from ..._arithmetic.random import Stream
from ..symbolic import Value
from . import noise as bulk
from .compiler import kernel
from .float_mode import ieee_mode
from .memory import address
from .threads import split, thread_count
from .vectors import F32, F64, U8, U16, U32, U64, Vectors, traced, word_type

_BLOCK = 512
_LANES = 16

# A job's row: these fields, then its tensors' addresses, then its axes, innermost first, as lengths and strides.
_SIZE, _RANK, _BASE, _KEY0, _KEY1, _COEFFICIENTS, _TENSORS = range(7)


@traced
def _field(ops: Vectors, row: Value, index: Value) -> Value:
    return ops.load(row + index * 8, U64)


def _copy(ops: Vectors, target: Value, source: Value, size: Value) -> None:
    pointers = [ops.builder.inttoptr(x.raw, U8.as_pointer()) for x in (target, source)]
    ops.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size.raw, cgutils.false_bit)


@kernel
def _updater(plan: Plan) -> Callable[..., None]:
    sizes = [FORMATS[slot.dtype].bits // 8 for slot in plan.operands]
    width = FORMATS[plan.working].bits
    first_axis = _TENSORS + len(sizes)

    @traced
    def piece(ops: Vectors, row: Value, start: Value, count: Value, index: Value, stride: Value) -> None:
        """Step `count` adjacent elements, whose indices are `stride` apart: whole vectors, or less than one."""
        fields = [ops.load(row + 8 * i, U64) for i in range(first_axis)]
        key = fields[_KEY0], fields[_KEY1]
        coefficients = [
            ops.splat(ops.load(fields[_COEFFICIENTS] + i * width // 8, F64 if width == 64 else F32), _LANES)
            for i in range(len(plan.coefficients))
        ]
        homes = [tensor + start * size for tensor, size in zip(fields[_TENSORS:], sizes, strict=True)]

        def copy_in() -> list[Value]:
            spares = [ops.scratch(_LANES * size) for size in sizes]
            for spare, home, size in zip(spares, homes, sizes, strict=True):
                ops.store(spare, ops.constant(0, U8, _LANES * size))
                _copy(ops, spare, home, count * size)
            return spares

        def copy_out() -> None:
            for spare, home, size in list(zip(places, homes, sizes, strict=True))[1:]:
                _copy(ops, home, spare, count * size)

        def stream(i: Value) -> Stream:
            indices = index + (i + ops.iota(U64, _LANES)) * stride
            words = [ops.resize(x, 32) for x in (*key, indices, indices >> 32)]
            return Stream("philox", (words[0], words[1]), words[2], words[3])

        def draw_apart() -> list[Value]:
            zero = ops.constant(0, U32, _LANES)
            ops.loop(0, count, _LANES, lambda i: ops.store(buffer + i * 2, ops.resize(stream(i).digit(ops, zero), 16)))
            return [buffer]

        def step(i: Value) -> None:
            here = [place + i * size for place, size in zip(places, sizes, strict=True)]
            codes = []
            for place, size in zip(here, sizes, strict=True):
                ops.prefetch(place + _BLOCK * size)
                codes.append(ops.resize(ops.load(place, word_type(8 * size), _LANES), width))
            noise = (stream(i), ops.resize(ops.load(digits + i * 2, U16, _LANES), 32)) if plan.draws else ()
            results = fused.step(ops, plan, codes, coefficients, *noise)
            for place, size, result in zip(here[1:], sizes[1:], results, strict=True):
                ops.store(place, ops.resize(result, 8 * size))

        if plan.draws:
            buffer = ops.scratch(2 * _BLOCK + bulk.SLACK)
            [digits] = ops.branch(
                stride != 1, draw_apart, lambda: [bulk.draw_digits(ops, "philox", key, index, count, buffer)]
            )
        places = ops.branch(count < _LANES, copy_in, lambda: homes)
        ops.loop(0, count, _LANES, step)
        ops.branch(count < _LANES, copy_out, lambda: None)

    def run(row: int, start: int, stop: int) -> None:
        """Step a range of the elements of all the jobs, laid end to end."""
        while stop > 0:
            size, rank = _field(row, _SIZE), _field(row, _RANK)
            length, stride = _field(row, first_axis), _field(row, first_axis + 1)
            at, end = max(start, 0), min(stop, size)
            while at < end:
                index, rest = _field(row, _BASE), at
                for axis in range(first_axis, first_axis + 2 * rank, 2):
                    index += rest % _field(row, axis) * _field(row, axis + 1)
                    rest //= _field(row, axis)
                run_end = min(end, at + length - at % length)
                while at < run_end:
                    count = min(run_end - at, _BLOCK)
                    count -= count % _LANES if count > _LANES else 0
                    piece(row, at, count, index, stride)
                    at, index = at + count, index + count * stride
            row, start, stop = row + 8 * (first_axis + 2 * rank), start - size, stop - size

    return run


def update(plan: Plan, jobs: Sequence[Job], address_of: Callable[[Any], int] = address) -> None:
    """Run the jobs in place. Their tensors are in the host's memory, at `address_of(tensor)`."""
    run = _updater(plan)
    words: list[int] = []
    packed: dict[int, tuple[int, np.ndarray]] = {}
    total = 0
    with ieee_mode():
        for tensors, coefficients, key, (base, axes, size) in jobs:
            if id(coefficients) not in packed:
                array = np.array(coefficients, plan.working)
                packed[id(coefficients)] = address(array), array
            words += size, len(axes), base, *key, packed[id(coefficients)][0], *map(address_of, tensors)
            for axis in reversed(axes):
                words += axis
            total += size
        table = np.array(words, np.uint64)
        split(lambda start, stop: run(address(table), start, stop), total, thread_count(total))
