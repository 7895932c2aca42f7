"""One element's whole optimizer step: load its codes, run a dialect's rule, and round the results back into codes.

An engine runs a `Plan` on a batch of `Updates`, by tracing `step` inside its own loop.

The noise is that of `stochastic_cast`, with the key from `noise_key`, at the element's position in C order in the
whole parameter. A weight and its state share one uniform number. Each is still rounded without bias, and no result of
a step depends on another's rounding, so sharing changes only the covariance of their errors.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..casts import random
from ..casts.conversion import CastSpec, convert, prepare
from ..casts.from_float32 import Digits, Noise, stochastic_float16, with_noise
from ..casts.rounding import stochastic_bfloat16
from ..casts.sixteen_bits import widen_code
from ..formats import FLOATS
from ..ops import KernelOps, Real, Word
from ..symbolic import Value
from .block_state import BLOCK, ELEMENTS, decode, encode, to_store
from .float_arithmetic import FloatArithmetic
from .rule import Options, Rule

NARROW = ("bfloat16", "float16")
# What a weight's rounding left over is kept exactly: for bfloat16, as a distance between float32 codes.
_COMPENSATIONS = {"bfloat16": "int16", "float16": "float32"}
# A plan that has a coefficient of this name divides the gradient by it first.
LOSS_SCALE = "loss_scale"


class Slot(NamedTuple):
    """A tensor, by its name in the optimizer's state and its dtype. 8-bit state has one of `ELEMENTS` for a dtype,
    and is held in two tensors."""

    name: str
    dtype: str

    @property
    def compensation(self) -> "Slot":
        prefix = "" if self.name == "parameter" else f"{self.name}_"
        return Slot(f"{prefix}compensation", _COMPENSATIONS[self.dtype])

    @property
    def codes(self) -> "Slot":
        return Slot(f"{self.name}_codes", "uint8")

    @property
    def scales(self) -> "Slot":
        return Slot(f"{self.name}_scales", "uint8")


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
        """The gradient, which is only read, and then the tensors that are read and written, with any scales last."""
        return _operands(self.gradient, self.stored, self.kahan)

    @property
    def scaled(self) -> int:
        """How many of the operands are scales."""
        return sum(slot.dtype in ELEMENTS for slot in self.stored)

    @property
    def working(self) -> str:
        """The dtype of the arithmetic and of the coefficients."""
        return "float64" if self.stored[0].dtype == "float64" else "float32"

    @property
    def draws(self) -> bool:
        """Whether the step needs noise."""
        return any(slot.dtype in ELEMENTS or (slot.dtype in NARROW and not self.kahan) for slot in self.stored)


@lru_cache(maxsize=256)
def _operands(gradient: str, stored: tuple[Slot, ...], kahan: bool) -> tuple[Slot, ...]:
    return (
        Slot("gradient", gradient),
        *(slot.codes if slot.dtype in ELEMENTS else slot for slot in stored),
        *(slot.compensation for slot in stored if kahan and slot.dtype in NARROW),
        *(slot.scales for slot in stored if slot.dtype in ELEMENTS),
    )


class Placement(NamedTuple):
    """The index, in the whole parameter, of each element in a piece of memory.

    Write an element's position in memory as digits, with the axes' lengths as radices, outermost first. Its index is
    `base` plus each digit times that axis's stride. A contiguous tensor has one axis with stride 1, and a shard of it
    has an axis more for each inner dimension that is cut. In channels-last order the last stride is not 1.

    With 8-bit state the last stride is 1, and a block begins wherever the last axis does.
    """

    base: int
    axes: tuple[tuple[int, int], ...]  # (length, stride); never empty
    size: int


class Updates(NamedTuple):
    """Some parameters' tensors. Those of each are dense, not empty, and laid out alike. Scales are contiguous.

    Attributes:
        placements: One for each parameter.
        addresses: 64-bit words, in a row for each of `Plan.operands` and a column for each parameter.
        tables: Where an engine may keep what it derives from the plan and the placements, for a later step.
    """

    placements: Sequence[Placement]
    addresses: np.ndarray
    tables: dict[object, Any]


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


def in_rows(where: Placement, row: int) -> Placement:
    """The placement for 8-bit state of whole, adjacent rows of this length, or of parts that cut no block."""
    return where if row % BLOCK == 0 else where._replace(axes=((where.size // row, row), (row, 1)))


def pack_scalars(plan: Plan, rows: Sequence[tuple[tuple[int, int], Sequence[float]]]) -> np.ndarray:
    """For each key and its coefficients, a row of 64-bit words: the key's two, and then the coefficients' codes."""
    keys, coefficients = zip(*rows, strict=True)
    packed, numbers = np.empty((len(rows), 2 + len(plan.coefficients)), np.uint64), np.array(coefficients, plan.working)
    packed[:, :2], packed[:, 2:] = keys, numbers.view(f"u{numbers.itemsize}")
    return packed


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
    ops: KernelOps,
    plan: Plan,
    codes: Sequence[Word],
    coefficients: Sequence[Real],
    first: Word,
    later: Digits,
    largest: Callable[[Word], Word],
    widen: Callable[[Any, str, Word], Word] = widen_code,
) -> list[Word]:
    """The new codes of `plan.operands[1:]`, from the codes of `plan.operands`.

    Codes are zero-extended to the working width, and bits above a result's own width are unspecified. If the plan
    draws, the noise is in `first`, its first digits, and `later`. `largest` gives the largest word of each block of
    8-bit state, and the codes that fill out a short block are zero.
    """
    codes_of = dict(zip(plan.operands, codes, strict=True))
    arithmetic = FloatArithmetic(ops, FLOATS[plan.working], plan.rule.flushes)

    def load(slot: Slot, compensated: bool) -> Value:
        if slot.dtype in ELEMENTS:
            x = decode(ops, ELEMENTS[slot.dtype], codes_of[slot.codes], codes_of[slot.scales])
        elif compensated and slot.dtype in NARROW:
            x = _add_compensation(ops, slot.dtype, codes_of[slot], codes_of[slot.compensation])
        else:
            x = ops.from_bits(widen(ops, slot.dtype, codes_of[slot]))
        return Value(arithmetic, arithmetic.flush(x))

    state = {slot.name: load(slot, plan.kahan) for slot in plan.stored}
    named = {name: Value(arithmetic, x) for name, x in zip(plan.coefficients, coefficients, strict=True)}
    parameter, gradient = state.pop("parameter"), load(plan.operands[0], False)
    if LOSS_SCALE in named:
        gradient = gradient / named[LOSS_SCALE]
    parameter, state = plan.rule.update(arithmetic, plan.options, parameter, gradient, state, named)
    computed = {name: x.raw for name, x in {**state, "parameter": parameter}.items()}

    def rounded(noise: Noise) -> list[Word]:
        results = {}
        for slot in plan.stored:
            x = computed[slot.name]
            if slot.dtype in ELEMENTS:
                x = to_store(ops, slot.name, computed) if noise.later else x  # an infinity is a doubt
                results[slot.codes], results[slot.scales] = encode(ops, ELEMENTS[slot.dtype], x, largest, noise)
            elif slot.dtype not in NARROW:
                results[slot] = ops.bits_of(x)
            elif plan.kahan:
                results[slot], results[slot.compensation] = _split_compensation(ops, slot.dtype, x)
            elif slot.dtype == "bfloat16":
                results[slot] = stochastic_bfloat16(ops, ops.bits_of(x), noise.first)
            else:
                results[slot] = stochastic_float16(ops, ops.bits_of(x), noise)
        return [results[slot] for slot in plan.operands[1:]]

    return with_noise(ops, first, later, rounded)


def _split_compensation(ops: KernelOps, dtype: str, x: Real) -> tuple[Word, Word]:
    """The code of the nearest value, and a compensation from which `_add_compensation` recovers `x`."""
    code = ops.bits_of(x)
    if dtype == "bfloat16":
        code = ops.select(x != x, 0x7FC00000, code)
        return (code + 0x8000) >> 16, code
    nearest = convert(ops, *prepare(CastSpec(FLOATS["float32"], FLOATS[dtype])), code)
    rest = x - ops.from_bits(widen_code(ops, dtype, nearest))
    return nearest, ops.select((nearest & 0x7FFF) < 0x7C00, ops.bits_of(rest), 0)


def _add_compensation(ops: KernelOps, dtype: str, code: Word, compensation: Word) -> Real:
    wide = widen_code(ops, dtype, code)
    if dtype == "float16":
        x = ops.from_bits(wide)
        return ops.select(compensation == 0, x, x + ops.from_bits(compensation))
    moved = wide + ((compensation ^ 0x8000) - 0x8000)
    # A weight that was set to zero since the last step must not borrow from its sign.
    return ops.from_bits(ops.select((moved ^ wide) >> 31 == 0, moved, wide))
