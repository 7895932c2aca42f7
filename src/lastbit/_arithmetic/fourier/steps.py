"""The steps of a transform. Each reads one buffer of complex float64s, and writes another.

A buffer is a sequence of runs of equal length, and a step treats all the places within a run alike. So a rule names
only runs, and an engine may take the places, and many lines, side by side. A step's groups are independent too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..complex_numbers import Complex
from ..ops import KernelOps
from ..symbolic import Value
from .butterflies import RADICES, butterfly


class Step(NamedTuple):
    """Each field is an integer, which a kernel sees as a word.

    Attributes:
        rule: Its key in RULES.
        groups: How many times the rule is applied.
        run: The length of a run.
        count: How many runs there are to read.
        table: Where its factors start, among the plan's.
    """

    rule: Any
    groups: Any
    run: Any
    count: Any
    table: Any


class Buffers(Protocol):
    """What an engine gives a rule."""

    def read(self, run: Value) -> Complex: ...

    def write(self, run: Value, z: Complex) -> None: ...

    def factor(self, index: Value) -> Complex: ...

    def unless(self, condition: Value, kept: list[Complex], usual: Callable[[], list[Complex]]) -> list[Complex]:
        """`kept` where the condition holds, and else `usual()`."""


def _split(radix: int, ops: KernelOps, step: Step, group: Value, buffers: Buffers) -> None:
    """A pass of Stockham's algorithm, which leaves `radix` times as many transforms, each that much shorter."""
    first, *others = butterfly([buffers.read(group + step.groups * j) for j in range(radix)])

    def rotated() -> list[Complex]:
        return [z * buffers.factor(group * step.run * k) for k, z in enumerate(others, 1)]

    for k, z in enumerate([first, *buffers.unless(group == 0, others, rotated)]):
        buffers.write(group * radix + k, z)


def _padded(ops: KernelOps, step: Step, group: Value, z: Complex) -> Complex:
    inside = group < step.count
    return Complex(ops.select(inside, z.real, 0.0), ops.select(inside, z.imag, 0.0))


def _multiply(conjugates: bool, ops: KernelOps, step: Step, group: Value, buffers: Buffers) -> None:
    """Each element, or its conjugate, times its own factor. Zeros follow."""
    index = ops.minimum(group, step.count - 1)
    z = buffers.read(index)
    buffers.write(group, _padded(ops, step, group, (z.conjugate() if conjugates else z) * buffers.factor(index)))


def _real_if(ops: KernelOps, condition: Value, z: Complex) -> Complex:
    return Complex(z.real, ops.select(condition, 0.0, z.imag))


def _fold(inverse: bool, ops: KernelOps, step: Step, group: Value, buffers: Buffers) -> None:
    """Between the spectrum of 2m real numbers, and the transform of the same numbers in m pairs."""
    half = step.groups if inverse else step.count
    own, mirrored = (buffers.read(ops.select(k == step.count, 0, k)) for k in (group, half - group))
    if inverse:
        own, mirrored = (_real_if(ops, group == 0, z) for z in (own, mirrored))
    z = own + mirrored.conjugate() + (own - mirrored.conjugate()).turned() * buffers.factor(group)
    buffers.write(group, z if inverse else _real_if(ops, (group == 0) | (group == half), z))


def _one_side(inverse: bool, ops: KernelOps, step: Step, group: Value, buffers: Buffers) -> None:
    """The first half of the spectrum of an odd count of real numbers. On the way back, each element after the first
    stands for its mirror image too, and zeros follow."""
    z = _real_if(ops, group == 0, buffers.read(ops.minimum(group, step.count - 1)))
    if inverse:
        [z] = buffers.unless(group == 0, [z], lambda: [z + z])
    buffers.write(group, _padded(ops, step, group, z))


MULTIPLY, MULTIPLY_CONJUGATE, FOLD, UNFOLD, ONE_SIDE, BOTH_SIDES = range(max(RADICES) + 1, max(RADICES) + 7)
RULES: dict[int, Callable[[KernelOps, Step, Value, Buffers], None]] = {
    **{radix: partial(_split, radix) for radix in RADICES},
    MULTIPLY: partial(_multiply, False),
    MULTIPLY_CONJUGATE: partial(_multiply, True),
    FOLD: partial(_fold, False),
    UNFOLD: partial(_fold, True),
    ONE_SIDE: partial(_one_side, False),
    BOTH_SIDES: partial(_one_side, True),
}
