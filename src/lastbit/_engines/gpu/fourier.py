"""Fourier transforms, with a launch for each step. Between them the lines are complex float64s, one after another."""

from collections.abc import Callable

import numpy as np

from ..._arithmetic.complex_numbers import Complex
from ..._arithmetic.fourier.plans import Job, Lines
from ..._arithmetic.fourier.steps import RULES, Step
from ..._arithmetic.symbolic import Value
from .compiler import Device, ceiling, kernel, with_words
from .triton_ops import F64, TritonOps

_TILE = 128
# About the most elements that a buffer holds. No result depends on it.
_AT_ONCE = 1 << 23


def _divided(index: Value, length: Value) -> tuple[Value, Value]:
    quotient = index / length
    return quotient, index - quotient * length


def _threads(ops: TritonOps, total: Value) -> tuple[Value, Value]:
    """Each one's number, and whether it has work. One that has none repeats the last, and writes nothing."""
    index = ops.program() * _TILE + ops.iota(_TILE, 1)[0]
    return ops.minimum(index, total - 1), index < total


def _load(ops: TritonOps, address: Value, index: Value) -> Complex:
    parts = ops.array(address, F64)
    return Complex(ops.load(parts, index * 2), ops.load(parts, index * 2 + 1))


def _store(ops: TritonOps, address: Value, index: Value, z: Complex, mask: Value) -> None:
    parts = ops.array(address, F64)
    ops.store(parts, index * 2, z.real, mask)
    ops.store(parts, index * 2 + 1, z.imag, mask)


@kernel
def _stepper(rule: int) -> Callable[..., None]:
    def body(
        ops: TritonOps, source: Value, target: Value, factors: Value, size: Value, total: Value, *fields: Value
    ) -> None:
        step = Step(*fields)
        index, inside = _threads(ops, total)
        rest, place = _divided(index, step.run)
        line, group = _divided(rest, step.groups)
        start = line * size + place

        class Buffers:
            def read(self, run: Value) -> Complex:
                return _load(ops, source, start + run * step.run)

            def write(self, run: Value, z: Complex) -> None:
                _store(ops, target, start + run * step.run, z, inside)

            def factor(self, index: Value) -> Complex:
                return _load(ops, factors, step.table + index)

            def unless(
                self, condition: Value, kept: list[Complex], usual: Callable[[], list[Complex]]
            ) -> list[Complex]:
                return [
                    Complex(ops.select(condition, own.real, other.real), ops.select(condition, own.imag, other.imag))
                    for own, other in zip(kept, usual(), strict=True)
                ]

        RULES[rule](ops, step, group, Buffers())

    return with_words(body, 5 + len(Step._fields))


@kernel
def _copier(dtype: str, reads: bool) -> Callable[..., None]:
    """Between the job's lines, from `first` on, and a buffer. Each part is multiplied by its factor."""
    itemsize = np.dtype(dtype).itemsize

    def body(
        ops: TritonOps, buffer: Value, size: Value, first: Value, inner: Value, total: Value, *words: Value
    ) -> None:
        real_factor, imag_factor = map(ops.from_bits, words[:2])
        lines = Lines(*words[2:])
        index, inside = _threads(ops, total)
        line, element = _divided(index, lines.count)
        row, column = _divided(first + line, inner)
        parts = ops.array(lines.address, dtype)
        real_at = (row * lines.outer + column * lines.inner + element * lines.step) / itemsize
        imag_at = real_at + lines.gap / itemsize
        paired = inside & (lines.parts == 2)
        if reads:
            real = ops.to_float64(ops.load(parts, real_at))
            imag = ops.to_float64(ops.load(parts, imag_at, paired))
            _store(ops, buffer, line * size + element, Complex(real, imag * imag_factor), inside)
        else:
            z = _load(ops, buffer, line * size + element)
            ops.store(parts, real_at, z.real * real_factor + 0.0, inside)
            ops.store(parts, imag_at, z.imag * imag_factor + 0.0, paired)

    return with_words(body, 7 + len(Lines._fields))


def transform(device: Device, job: Job) -> None:
    """The lines are written last, so a kernel that fails to compile leaves them as they were."""
    size = job.plan.size
    count = job.batch[0] * job.batch[1]
    most = min(count, ceiling(_AT_ONCE, size))
    current, spare = (device.scratch(16 * most * size) for _ in range(2))
    factors = device.upload(job.plan.factors.view(np.uint64))
    sign, *scales = (bits % (1 << 64) for bits in job.factor_bits)

    def copy(reads: bool, buffer: int, first: int, some: int) -> None:
        lines = job.source if reads else job.target
        total = some * lines.count
        words = buffer, size, first, job.batch[1], total, *((0, sign) if reads else scales), *lines
        device.launch(_copier(job.dtype, reads), ceiling(total, _TILE), *words)

    for first in range(0, count, most):
        some = min(most, count - first)
        copy(True, current, first, some)
        for step in job.steps:
            total = some * step.groups * step.run
            device.launch(_stepper(step.rule), ceiling(total, _TILE), current, spare, factors, size, total, *step)
            current, spare = spare, current
        copy(False, current, first, some)
