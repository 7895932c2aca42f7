"""One element's whole optimizer step: load its codes, run a dialect's rule, and round the results back into codes.

An engine runs a `Plan` on a batch of `TensorUpdate`s, by tracing `step` inside its own loop.

The noise is that of `stochastic_cast`, with the key from `noise_key`, at the element's position in C order in the
whole parameter. A weight and its state share one uniform number. Each is still rounded without bias, and no result of
a step depends on another's rounding, so sharing changes only the covariance of their errors.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from ..casts import random
from ..casts.conversion import CastSpec, convert, prepare
from ..casts.random import Stream
from ..casts.sixteen_bits import widen_code
from ..formats import FLOATS
from ..ops import Real, Word, WordOps
from ..symbolic import Value
from .float_arithmetic import FloatArithmetic, FloatOps
from .rule import Options, Rule

NARROW = ("bfloat16", "float16")
# What a weight's rounding left over is kept exactly: for bfloat16, as a distance between float32 codes.
_COMPENSATIONS = {"bfloat16": "int16", "float16": "float32"}
# A plan that has a coefficient of this name divides the gradient by it first.
LOSS_SCALE = "loss_scale"


class StepOps(WordOps, FloatOps, Protocol):
    """What `step` needs of an engine."""


class Slot(NamedTuple):
    """A tensor, by its name in the optimizer's state and its dtype."""

    name: str
    dtype: str

    @property
    def compensation(self) -> "Slot":
        prefix = "" if self.name == "parameter" else f"{self.name}_"
        return Slot(f"{prefix}compensation", _COMPENSATIONS[self.dtype])


class Plan(NamedTuple):
    """All that shapes a kernel's code."""

    rule: Rule
    options: Options
    coefficients: tuple[str, ...]  # their names
    gradient: str  # its dtype
    stored: tuple[Slot, ...]  # the parameter, then the rule's state
    kahan: bool

    @property
    def operands(self) -> tuple[Slot, ...]:
        """The gradient, which is only read, and then the tensors that are read and written."""
        compensations = [slot.compensation for slot in self.stored if self.kahan and slot.dtype in NARROW]
        return Slot("gradient", self.gradient), *self.stored, *compensations

    @property
    def working(self) -> str:
        """The dtype of the arithmetic and of the coefficients."""
        return "float64" if self.stored[0].dtype == "float64" else "float32"

    @property
    def draws(self) -> bool:
        """Whether the step needs noise."""
        return not self.kahan and any(slot.dtype in NARROW for slot in self.stored)


class Placement(NamedTuple):
    """The index, in the whole parameter, of each element in a piece of memory.

    Write an element's position in memory as digits, with the axes' lengths as radices, outermost first. Its index is
    `base` plus each digit times that axis's stride. A contiguous tensor has one axis with stride 1, and a shard of it
    has an axis more for each inner dimension that is cut. In channels-last order the last stride is not 1.
    """

    base: int
    axes: tuple[tuple[int, int], ...]  # (length, stride); never empty
    size: int


class TensorUpdate(NamedTuple):
    """One parameter's step. The tensors are dense, not empty, and laid out alike, in the order of `Plan.operands`."""

    tensors: Sequence[Any]
    addresses: Sequence[int]
    coefficients: tuple[float, ...]
    key: tuple[int, int]
    placement: Placement


@lru_cache(maxsize=4096)
def placement(
    shape: tuple[int, ...], memory_strides: tuple[int, ...], base: int, index_strides: tuple[int, ...] | None
) -> Placement | None:
    """The placement of a tensor, or None if its memory has gaps or overlaps. Indices are in C order by default."""
    if index_strides is None:
        index_strides = (1,) * len(shape)
        for axis in reversed(range(1, len(shape))):
            index_strides = (index_strides[axis] * shape[axis],) * axis + index_strides[axis:]
    axes: list[tuple[int, int]] = []
    size = 1
    for memory_stride, length, stride in sorted(zip(memory_strides, shape, index_strides, strict=True)):
        if length == 1:
            continue
        if memory_stride != size:
            return None
        size *= length
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * length, axes[-1][1]
        else:
            axes.append((length, stride))
    return Placement(base, tuple(reversed(axes)) or ((1, 1),), size)


class _Integers:
    """Philox's one operation on Python integers, whose bits above the 32nd it ignores."""

    @staticmethod
    def multiply_wide(x: int, constant: int) -> tuple[int, int]:
        return divmod((x & 0xFFFFFFFF) * constant, 1 << 32)


def first_key(ops: Any, seed: random.Key, zero: Word) -> random.Key:
    """The key of parameter 0 at step 0. No stream of `stochastic_cast` has this counter."""
    first, second, *_ = random.philox(ops, (zero, zero, zero, zero + 1), seed)
    return first, second


@lru_cache(maxsize=256)
def _host_first_key(seed: tuple[int, ...]) -> random.Key:
    return first_key(_Integers, (seed[0], seed[1]), 0)


def noise_key(seed: tuple[int, ...], step: int, parameter: int) -> tuple[int, int]:
    """The key of a parameter, counted from 0, at its step, counted from 1. Each is added to one word of the key."""
    first, second = _host_first_key(seed)
    return (first + parameter) & 0xFFFFFFFF, (second + step) & 0xFFFFFFFF


def step(
    ops: StepOps,
    plan: Plan,
    codes: Sequence[Word],
    coefficients: Sequence[Real],
    stream: Stream | None = None,
    noise: Word = None,
) -> list[Word]:
    """The new codes of `plan.operands[1:]`, from the codes of `plan.operands`.

    Codes are zero-extended to the working width, and bits above a result's own width are unspecified. `stream` is
    needed if the plan draws, with `noise`, its first digits, which an engine draws in bulk.
    """
    codes_of = dict(zip(plan.operands, codes, strict=True))
    arithmetic = FloatArithmetic(ops, FLOATS[plan.working], plan.rule.flushes)

    def load(slot: Slot, compensated: bool) -> Value:
        if compensated and slot.dtype in NARROW:
            x = _add_compensation(ops, slot.dtype, codes_of[slot], codes_of[slot.compensation])
        else:
            x = ops.from_bits(widen_code(ops, slot.dtype, codes_of[slot]))
        return Value(arithmetic, arithmetic.flush(x))

    state = {slot.name: load(slot, plan.kahan) for slot in plan.stored}
    named = {name: Value(arithmetic, x) for name, x in zip(plan.coefficients, coefficients, strict=True)}
    parameter, gradient = state.pop("parameter"), load(plan.operands[0], False)
    if LOSS_SCALE in named:
        gradient = gradient / named[LOSS_SCALE]
    parameter, state = plan.rule.update(arithmetic, plan.options, parameter, gradient, state, named)
    state["parameter"] = parameter

    results = {}
    for slot in plan.stored:
        x = state[slot.name].raw
        if slot.dtype not in NARROW:
            results[slot] = ops.bits_of(x)
        elif plan.kahan:
            results[slot], results[slot.compensation] = _split_compensation(ops, slot.dtype, x)
        else:
            cast = CastSpec(FLOATS["float32"], FLOATS[slot.dtype], "stochastic", alg="philox")
            results[slot] = convert(ops, *prepare(cast), ops.bits_of(x), stream, noise)
    return [results[slot] for slot in plan.operands[1:]]


def _split_compensation(ops: StepOps, dtype: str, x: Real) -> tuple[Word, Word]:
    """The code of the nearest value, and a compensation from which `_add_compensation` recovers `x`."""
    code = ops.bits_of(x)
    if dtype == "bfloat16":
        code = ops.select(x != x, 0x7FC00000, code)
        return (code + 0x8000) >> 16, code
    nearest = convert(ops, *prepare(CastSpec(FLOATS["float32"], FLOATS[dtype])), code)
    rest = x - ops.from_bits(widen_code(ops, dtype, nearest))
    return nearest, ops.select((nearest & 0x7FFF) < 0x7C00, ops.bits_of(rest), 0)


def _add_compensation(ops: StepOps, dtype: str, code: Word, compensation: Word) -> Real:
    wide = widen_code(ops, dtype, code)
    if dtype == "float16":
        x = ops.from_bits(wide)
        return ops.select(compensation == 0, x, x + ops.from_bits(compensation))
    moved = wide + ((compensation ^ 0x8000) - 0x8000)
    # A weight that was set to zero since the last step must not borrow from its sign.
    return ops.from_bits(ops.select((moved ^ wide) >> 31 == 0, moved, wide))
