"""Short cuts to and from bfloat16 and float16. With float operations, they are several times as fast as `convert`."""

from ..ops import CodeOps, KernelOps, Real, Word


def widen_code(ops: CodeOps, dtype: str, code: Word) -> Word:
    """The float32 code of a 16-bit code, which is zero-extended. Other dtypes' codes stay as they are."""
    if dtype != "float16":
        return code << 16 if dtype == "bfloat16" else code
    magnitude, smallest_normal = (code & 0x7FFF) << 13, (code & 0) + (113 << 23)
    subnormal = ops.bits_of(ops.from_bits(magnitude + smallest_normal) - ops.from_bits(smallest_normal))
    normal = ops.select(magnitude < 31 << 23, magnitude + (112 << 23), magnitude + (224 << 23))
    return ops.select(magnitude < 1 << 23, subnormal, normal) | (code >> 15 << 31)


def round_float32(ops: KernelOps, dtype: str, x: Real) -> tuple[Word, Real]:
    """The code nearest a float32 that is not NaN, and its value."""
    bits = ops.bits_of(x)
    if dtype == "bfloat16":
        raised = bits + 0x7FFF + ((bits >> 16) & 1)
        return raised >> 16, ops.from_bits(raised & 0xFFFF0000)
    # Adding 2**13 times the leading bit leaves 11 bits, whose count of steps is the code's significand.
    size, sign = ops.abs(x), bits & (1 << 31)
    exponent = ops.maximum(bits & 0x7F800000, 113 << 23)
    offset = exponent + (13 << 23)
    moved, finite = size + ops.from_bits(offset), size < 65520
    code = ops.select(finite, ops.bits_of(moved) - offset + ((exponent - (113 << 23)) >> 13), 0x7C00)
    value = ops.select(finite, ops.bits_of(moved - ops.from_bits(offset)), 0x7F800000)
    return code | (sign >> 16), ops.from_bits(value | sign)


def round_float64(ops: KernelOps, dtype: str, x: Real) -> Word:
    """The code nearest a float64 that is not NaN. Rounded to odd at 13 bits, it goes through float32 unharmed."""
    bits, dropped = ops.bits_of(x), (1 << 40) - 1
    odd = (bits | ((bits & dropped) + dropped)) & ~dropped
    return round_float32(ops, dtype, ops.to_float32(ops.from_bits(odd)))[0]
