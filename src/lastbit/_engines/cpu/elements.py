"""Reads elements of any dtype as float64."""

from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.casts import rounding
from ..._arithmetic.formats import BFLOAT16, FLOAT32, FLOAT64, FORMATS, Format, Integer, storage_bits
from ..._arithmetic.symbolic import Value
from .llvm_ops import F64, LlvmOps, word_type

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


def load_codes(ops: LlvmOps, source: Source, address: Value, lanes: int = 0, **where: Any) -> Value:
    codes = ops.load(address, word_type(8 * source.size), lanes, **where)
    return ops.swap_bytes(codes) if source.swapped else codes


def load_reals(ops: LlvmOps, source: Source, address: Value, lanes: int = 0, **where: Any) -> Value:
    return reals_of(ops, source.format, load_codes(ops, source, address, lanes, **where))


def reals_of(ops: LlvmOps, format: Format | Integer, codes: Value) -> Value:
    """Exact values. An integer that float64 may not hold comes as NaN, which certifies nothing."""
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
    if format.specials == "ieee":
        fields = ops.select(parts.nan | parts.infinite, fields | 0x7F800000, fields)
    else:
        fields = ops.select(parts.nan, 0x7FC00000, fields)
    fields = fields | (ops.resize(parts.negative, 32) << 31)
    return ops.to_float(ops.from_bits(fields), F64) * 2.0 ** (127 - format.bias)
