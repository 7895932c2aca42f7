"""Complex arithmetic on two real parts, which may be any values that have Python's operators."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def scaled(self, factor: Any) -> "Complex":
        return Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def turned(self) -> "Complex":
        """Times −i."""
        return Complex(self.imag, -self.real)
