"""Which steps a transform takes, and their factors. They depend on its length, and on whether one side is real."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .butterflies import RADICES
from .roots import roots_of_unity
from .steps import BOTH_SIDES, FOLD, MULTIPLY, MULTIPLY_CONJUGATE, ONE_SIDE, UNFOLD, Step

Transform = Callable[[np.ndarray], np.ndarray]
"""Gives the forward transform of a complex128 vector whose length needs no chirp."""


class Plan(NamedTuple):
    """An inverse transform conjugates its input and its result, so both directions turn by the same roots.

    Attributes:
        forward, inverse: The steps. They differ only if the signal is real.
        factors: The steps' tables, joined.
        size: The most elements that a buffer holds for one line.
        gain: The forward steps give the transform times this.
    """

    forward: list[Step]
    inverse: list[Step]
    factors: np.ndarray
    size: int
    gain: int = 1


class Lines(NamedTuple):
    """Where the lines to be read or written lie. A kernel sees each field as a word, and distances are in bytes.

    Attributes:
        outer, inner: The strides of the batch's two axes.
        count: The elements in a line. One is a complex number, two real ones in turn, or a real one alone.
        step: From one element to the next.
        parts: 2, or 1 for a real number alone.
        gap: From an element's first part to its second.
    """

    address: Any
    outer: Any
    inner: Any
    count: Any
    step: Any
    parts: Any
    gap: Any


class Job(NamedTuple):
    """A batch of transforms. The source and the target have one dtype, and may be the same lines.

    Attributes:
        dtype: Of a part: "float32" or "float64".
        batch: The lengths of its outer and inner axes.
        scale: The results' factor.
    """

    plan: Plan
    inverse: bool
    dtype: str
    batch: tuple[int, int]
    source: Lines
    target: Lines
    scale: float

    @property
    def steps(self) -> list[Step]:
        return self.plan.inverse if self.inverse else self.plan.forward

    @property
    def factor_bits(self) -> list[int]:
        """The bits of the factors of the source's imaginary parts, and of the target's real and imaginary ones."""
        sign = -1.0 if self.inverse else 1.0
        scale = self.scale if self.inverse else self.scale / self.plan.gain
        return np.array([sign, scale, sign * scale]).view(np.int64).tolist()


def _passes(length: int) -> list[Step] | None:
    """None if the length has a prime factor with no butterfly."""
    steps = []
    rest = length
    for radix in RADICES:
        while rest % radix == 0:
            steps.append(Step(radix, rest // radix, length // rest, rest, 0))
            rest //= radix
    return steps if rest == 1 else None


def _padded_length(least: int) -> int:
    """The first from `least` on that is 1, 3 or 5 times a power of two."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5))


def _by_chirp(length: int, transform: Transform) -> Plan:
    """Bluestein's algorithm: times a chirp, convolved with its conjugate, and times the chirp again."""
    size = _padded_length(2 * length - 2)
    passes = _passes(size)
    assert passes is not None
    chirp = roots_of_unity(np.arange(length, dtype=np.int64) ** 2, 2 * length)
    response = np.zeros(size, np.complex128)
    response[:length] = chirp.conj()
    response[-1:-length:-1] = response[1:length]
    spectrum = (transform(response).conj().view(np.float64) / size).view(np.complex128)
    steps = [
        Step(MULTIPLY, size, 1, length, 2 * size),
        *passes,
        Step(MULTIPLY_CONJUGATE, size, 1, size, size),
        *passes,
        Step(MULTIPLY_CONJUGATE, length, 1, length, 2 * size),
    ]
    return Plan(steps, steps, np.concatenate([roots_of_unity(np.arange(size), size), spectrum, chirp]), size)


def complex_plan(length: int, transform: Transform) -> Plan:
    if (passes := _passes(length)) is None:
        return _by_chirp(length, transform)
    return Plan(passes, passes, roots_of_unity(np.arange(length), length), length)


def real_plan(length: int, transform: Transform) -> Plan:
    """Between a real signal and the first `length // 2 + 1` elements of its spectrum."""
    half = length // 2
    if length % 2:
        whole = complex_plan(length, transform)
        forward = [*whole.forward, Step(ONE_SIDE, half + 1, 1, length, 0)]
        return whole._replace(forward=forward, inverse=[Step(BOTH_SIDES, length, 1, half + 1, 0), *whole.inverse])
    pairs = complex_plan(half, transform)
    table = len(pairs.factors)
    return Plan(
        forward=[*pairs.forward, Step(FOLD, half + 1, 1, half, table)],
        inverse=[Step(UNFOLD, half, 1, half + 1, table), *pairs.inverse],
        factors=np.concatenate([pairs.factors, roots_of_unity(np.arange(half + 1), length)]),
        size=max(pairs.size, half + 1),
        gain=2,
    )
