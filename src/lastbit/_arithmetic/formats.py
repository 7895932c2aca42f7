"""Number formats as rows of data."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (registers its dtypes' names with NumPy)
import numpy as np

Specials = Literal["ieee", "fn", "fnuz", "none"]


@dataclass(frozen=True, init=False)
class Format:
    """A binary floating-point format, for use with `quantize`.

    Args:
        exponent_bits: Width of the exponent field, 1 to 11.
        mantissa_bits: Width of the stored fraction, 0 to 52.
        bias: Exponent bias. The default is `2**(exponent_bits - 1) - 1`, plus one for "fnuz".
        subnormals: If false, the grid has nothing between zero and the smallest normal value.
        specials: "ieee" keeps the top exponent for infinities and NaN. "fn" has no infinity, and only the all-ones
            code is NaN. "fnuz" has no infinity, and NaN takes the place of −0. "none" has neither infinity nor NaN.
        signed: If false there is no sign bit, and negative values become NaN (zero if the format has no NaN).
        zero: If false, the lowest exponent is an ordinary binade, as in e8m0, and smaller values round up into it.
        name: Used in messages only.

    >>> Format(4, 3, specials="fn").max
    448.0
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    subnormals: bool
    specials: Specials
    signed: bool
    zero: bool
    name: str = field(compare=False)

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        subnormals: bool = True,
        specials: Specials = "ieee",
        signed: bool = True,
        zero: bool = True,
        name: str = "",
    ) -> None:
        _check_range("exponent_bits", exponent_bits, 1, 11)
        _check_range("mantissa_bits", mantissa_bits, 0, 52)
        if specials not in ("ieee", "fn", "fnuz", "none"):
            raise ValueError(f"specials must be 'ieee', 'fn', 'fnuz' or 'none', not {specials!r}")
        if specials == "ieee" and mantissa_bits == 0:
            raise ValueError("specials='ieee' needs a mantissa bit to tell NaN from infinity; use 'fn' or 'none'")
        if specials == "fnuz" and not (signed and zero):
            raise ValueError("specials='fnuz' puts NaN in the place of −0, so it needs a sign and a zero; use 'fn'")
        if bias is None:
            bias = 2 ** (exponent_bits - 1) - (specials != "fnuz")
        _check_range("bias", bias, -2048, 2048)
        self.__dict__.update(
            exponent_bits=int(exponent_bits),
            mantissa_bits=int(mantissa_bits),
            bias=int(bias),
            subnormals=bool(subnormals and zero),
            specials=specials,
            signed=bool(signed),
            zero=bool(zero),
            name=name or f"e{exponent_bits}m{mantissa_bits}",
        )
        if self._max_code < (1 if self.subnormals else self.zero << self.mantissa_bits):
            raise ValueError(f"{self.name} has no positive finite value; give it more bits or specials='none'")
        if self._max_exponent > 1023 or self._min_exponent - self.mantissa_bits < -1074:
            raise ValueError(f"{self.name} with bias {bias} reaches past float64's range; change the bias or widths")

    @property
    def bits(self) -> int:
        """Total width."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def max(self) -> float:
        """The largest finite value."""
        return float(self._value(self._max_code))

    @property
    def _min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return self.zero - self.bias

    @property
    def _max_exponent(self) -> int:
        return (self._max_code >> self.mantissa_bits) - self.bias

    @property
    def _max_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1 - reserved

    @property
    def _nan_code(self) -> int:
        """The code that NaN is stored as; zero's if the format has no NaN."""
        if self.specials == "ieee":
            return self._max_code + 1 + (1 << (self.mantissa_bits - 1))
        return 0 if self.specials == "none" else self._max_code + 1

    def _value(self, code: int) -> Fraction:
        """The value of a code without its sign."""
        exponent, fraction = divmod(code, 1 << self.mantissa_bits)
        if exponent or not self.zero:
            fraction += 1 << self.mantissa_bits
        return fraction * Fraction(2) ** (max(exponent - self.bias, self._min_exponent) - self.mantissa_bits)


def _check_range(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")


# Pickles name the public path, so that they outlive any move of this module.
Format.__module__ = "lastbit"


@dataclass(frozen=True)
class Integer:
    """A two's-complement or unsigned integer format."""

    bits: int
    signed: bool

    @property
    def max(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def min(self) -> int:
        return -self.max - 1 if self.signed else 0


FLOATS = {
    row.name: row
    for row in (
        Format(11, 52, name="float64"),
        Format(8, 23, name="float32"),
        Format(5, 10, name="float16"),
        Format(8, 7, name="bfloat16"),
        Format(3, 4, name="float8_e3m4"),
        Format(4, 3, name="float8_e4m3"),
        Format(4, 3, specials="fn", name="float8_e4m3fn"),
        Format(4, 3, specials="fnuz", name="float8_e4m3fnuz"),
        Format(4, 3, specials="fnuz", bias=11, name="float8_e4m3b11fnuz"),
        Format(5, 2, name="float8_e5m2"),
        Format(5, 2, specials="fnuz", name="float8_e5m2fnuz"),
        Format(5, 3, specials="fn", signed=False, name="float8_e5m3fnu"),
        Format(8, 0, specials="fn", signed=False, zero=False, name="float8_e8m0fnu"),
        Format(2, 3, specials="none", name="float6_e2m3fn"),
        Format(3, 2, specials="none", name="float6_e3m2fn"),
        Format(2, 1, specials="none", name="float4_e2m1fn"),
    )
}
INTEGERS = {
    f"{'int' if signed else 'uint'}{bits}": Integer(bits, signed)
    for bits in (2, 4, 8, 16, 32, 64)
    for signed in (True, False)
}
FORMATS: dict[str, Format | Integer] = {**FLOATS, **INTEGERS, "bool": Integer(1, False)}
"""The format of each real dtype, by the dtype's name."""

FLOAT64, FLOAT32, BFLOAT16 = FLOATS["float64"], FLOATS["float32"], FLOATS["bfloat16"]


def storage_bits(format: Format | Integer) -> int:
    """The width of the unsigned integer that holds one element."""
    return max(8, 1 << (format.bits - 1).bit_length())


@dataclass(frozen=True)
class Block:
    """A format in which each run of `size` elements shares a scale."""

    element: str
    size: int = 32
    scale: str = "float8_e8m0fnu"
    element_shift: int = 0  # an element stands for its value times 2**element_shift

    @property
    def two_levels(self) -> bool:
        """Whether the scales are floats, which one scale for the whole tensor multiplies, or just powers of two."""
        return FLOATS[self.scale].mantissa_bits > 0


BLOCKS = {
    "mxfp8_e4m3": Block("float8_e4m3fn"),
    "mxfp8_e5m2": Block("float8_e5m2"),
    "mxfp6_e2m3": Block("float6_e2m3fn"),
    "mxfp6_e3m2": Block("float6_e3m2fn"),
    "mxfp4_e2m1": Block("float4_e2m1fn"),
    "mxint8": Block("int8", element_shift=-6),
    "nvfp4": Block("float4_e2m1fn", size=16, scale="float8_e4m3fn"),
}
GRIDS: dict[str, Format | Integer] = {**FLOATS, **INTEGERS, "tf32": Format(8, 10, name="tf32")}
"""The element-wise formats that `quantize` knows by name."""

ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "mxfp8": "mxfp8_e4m3",
    "mxfp6": "mxfp6_e2m3",
    "mxfp4": "mxfp4_e2m1",
    "e8m0": "float8_e8m0fnu",
}
