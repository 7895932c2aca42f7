"""Complex products and quotients as fixed formulas: NumPy's, with each operation rounded and none fused.

Each takes the real and the imaginary part of each argument. No step computes what it then discards, so the processor's
exception flags are true.
"""

from collections.abc import Callable

from ..ops import KernelOps, Mask, Real

Parts = tuple[Real, Real]


def multiply(ops: KernelOps, a: Real, b: Real, c: Real, d: Real) -> Parts:
    return a * c - b * d, a * d + b * c


def square(ops: KernelOps, a: Real, b: Real) -> Parts:
    return multiply(ops, a, b, a, b)


def _flatter(ops: KernelOps, c: Real, d: Real) -> tuple[Mask, Real, Real]:
    """Whether the real part is the longer, and then the longer and the shorter. NaN counts as longest."""
    flat = ops.bits_of(ops.abs(c)) >= ops.bits_of(ops.abs(d))
    return flat, ops.select(flat, c, d), ops.select(flat, d, c)


def divide(ops: KernelOps, a: Real, b: Real, c: Real, d: Real) -> Parts:
    """Smith's method, which squares nothing. A division by zero divides each part by +0."""
    flat, long, short = _flatter(ops, c, d)
    zero = long == 0
    long = ops.select(zero, 1.0, long)
    ratio = short / long
    factor = 1 / (long + short * ratio)
    along, across = ops.select(flat, a, b), ops.select(flat, b, a)
    tilted_along, tilted_across = (ops.select(zero, 0.0, part) * ratio for part in (along, across))
    real = (along + tilted_across) * factor
    imaginary = (ops.select(flat, across, tilted_along) - ops.select(flat, tilted_along, across)) * factor

    def with_poles() -> list[Real]:
        divisor = ops.select(zero, ops.abs(c), 1.0)
        return [ops.select(zero, a, real) / divisor, ops.select(zero, b, imaginary) / divisor]

    found = ops.branch(ops.any(zero), with_poles, lambda: [real, imaginary])
    return found[0], found[1]


def reciprocal(ops: KernelOps, c: Real, d: Real) -> Parts:
    flat, long, short = _flatter(ops, c, d)
    ratio = short / long
    divisor = long + short * ratio
    return ops.select(flat, 1.0, ratio) / divisor, -ops.select(flat, ratio, 1.0) / divisor


FORMULAS: dict[str, Callable[..., Parts]] = {
    "multiply": multiply,
    "square": square,
    "divide": divide,
    "reciprocal": reciprocal,
}
