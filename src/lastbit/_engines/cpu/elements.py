"""Reads elements of any dtype as float64, and writes certified results in any float format."""

from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic import balls, rounding
from ..._arithmetic.balls import Ball
from ..._arithmetic.formats import BFLOAT16, FLOAT32, FLOAT64, FORMATS, Format, Integer, storage_bits
from ..symbolic import Value
from .vectors import F32, F64, Vectors, word_type

NAN = float("nan")


class Source(NamedTuple):
    """How an array stores its elements."""

    format: Format | Integer
    swapped: bool = False

    @classmethod
    def of(cls, dtype: np.dtype) -> "Source":
        return cls(FORMATS[dtype.name], not dtype.isnative)

    @property
    def size(self) -> int:
        return storage_bits(self.format) // 8

    @property
    def wide(self) -> bool:
        """Whether the product of two elements can be inexact in float64."""
        return self.format == FLOAT64 or (isinstance(self.format, Integer) and self.format.bits > 16)


def load_codes(ops: Vectors, source: Source, address: Value, lanes: int = 0, **where: Any) -> Value:
    codes = ops.load(address, word_type(8 * source.size), lanes, **where)
    return ops.swap_bytes(codes) if source.swapped else codes


def load_reals(ops: Vectors, source: Source, address: Value, lanes: int = 0, **where: Any) -> Value:
    return reals_of(ops, source.format, load_codes(ops, source, address, lanes, **where))


def reals_of(ops: Vectors, format: Format | Integer, codes: Value) -> Value:
    """Exact values. One that is not finite, or that float64 cannot hold, may come as NaN, which certifies nothing."""
    if format == FLOAT64:
        return ops.from_bits(codes)
    if isinstance(format, Integer):
        if format.bits >= 32:
            value = ops.to_float(codes, F64, format.signed)
            return ops.select(ops.abs(value) < 2.0**53, value, NAN)
        top = format.signed << (format.bits - 1)
        return ops.to_float(((ops.resize(codes, 32) & ((1 << format.bits) - 1)) ^ top) - top, F64, signed=True)
    codes = ops.resize(codes, 32)
    if format in (FLOAT32, BFLOAT16):
        return ops.to_float(ops.from_bits(codes << (32 - format.bits)), F64)
    # Read the fields as float32's, then mend the bias.
    parts = rounding.decode(ops, codes, format, 32, normalize=False)
    fields = (codes & ((1 << (format.bits - format.signed)) - 1)) << (23 - format.mantissa_bits)
    if not format.zero:
        fields = ops.maximum(fields, 1 << 22)
    fields = ops.select(parts.nan | parts.infinite, 0x7FC00000, fields | (ops.resize(parts.negative, 32) << 31))
    return ops.to_float(ops.from_bits(fields), F64) * 2.0 ** (127 - format.bias)


def certify(ops: Vectors, ball: Ball, target: Format) -> tuple[Value, Value]:
    """The code nearest the ball's number, and whether it is certain: both ends of the ball round to it."""
    high, below, above, finite = balls.ends(ops, ball)
    code = nearest_code(ops, high, below, target)
    return code, ops.branch(
        ops.any(ball.radius != 0), lambda: [finite & (code == nearest_code(ops, high, above, target))], lambda: [finite]
    )[0]


def nearest_code(ops: Vectors, high: Value, low: Value, target: Format) -> Value:
    total, error = balls.two_sum(high, low)
    bits = ops.bits_of(ops.select(low == 0, high, total))
    if target == FLOAT64:
        return bits
    # Round to odd, after which a second rounding to a narrower format is harmless.
    inward = (bits ^ ops.bits_of(error)) >> 63
    bits = ops.select(error != 0, (bits - inward) | 1, bits)
    if target == FLOAT32:
        return ops.bits_of(ops.to_float(ops.from_bits(bits), F32))
    parts = rounding.decode(ops, bits, FLOAT64, 64, normalize=False)
    code = rounding.round_parts(ops, parts, rounding.target_row(target, "nearest_even", False, 64))
    return ops.resize(code, storage_bits(target))
