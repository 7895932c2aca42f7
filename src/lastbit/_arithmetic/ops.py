"""The operations that an engine supplies to the rules.

A rule is straight-line code over values that stand for many elements at once. Values take Python's operators, with
Python numbers as constants. Integer values are unsigned words that wrap. A shift by the word's width or more gives
an unspecified value, which a rule may compute but must not select.
"""

from collections.abc import Callable
from typing import Any, Protocol

Word = Any
Mask = Any
Real = Any


class WordOps(Protocol):
    """Integer operations. They never round, so no compiler flag or flush-to-zero mode changes their results."""

    def select(self, condition: Mask, if_true: Any, if_false: Any) -> Any:
        """Choose for each element. At least one choice is a value rather than a constant."""

    def maximum(self, a: Word, b: Word) -> Word:
        """The larger of two unsigned words. Rules choose between floats with `select`, and so say what NaN does."""

    def resize(self, x: Word | Mask, bits: int) -> Word:
        """Truncate or zero-extend; a mask gives 0 or 1."""

    def leading_zeros(self, x: Word) -> Word:
        """The count of zeros above the highest set bit; unspecified for 0."""

    def multiply_wide(self, x: Word, constant: int) -> tuple[Word, Word]:
        """The high and low halves of the product of two 32-bit numbers."""

    def repeat(self, step: Callable[..., tuple[Any, ...]], first: int, *state: Mask) -> tuple[Any, ...]:
        """Do `state = step(k, *state)` for k = first, first + 1, ... while `state[0]` holds for any element."""


class RealOps(Protocol):
    """IEEE operations that round to nearest, keep subnormals, and are never fused or reordered."""

    def select(self, condition: Mask, if_true: Any, if_false: Any) -> Any: ...

    def abs(self, x: Real) -> Real: ...

    def sqrt(self, x: Real) -> Real: ...

    def fma(self, a: Real, b: Real, c: Real) -> Real: ...


class CodeOps(Protocol):
    """Floats as their codes, which are words of the same width."""

    def select(self, condition: Mask, if_true: Any, if_false: Any) -> Any: ...

    def bits_of(self, x: Real) -> Word: ...

    def from_bits(self, x: Word) -> Real: ...


class KernelOps(WordOps, RealOps, CodeOps, Protocol):
    """All that the compiled engines supply. A body takes and returns the values that it carries."""

    def minimum(self, a: Word, b: Word) -> Word:
        """The smaller of two unsigned words."""

    def to_float32(self, x: Real) -> Real:
        """The nearest float32."""

    def to_float64(self, x: Real | Word) -> Real:
        """The nearest float64 to a float32 or a word."""

    def any(self, mask: Mask) -> Mask:
        """Whether it holds for any of the elements that run together."""

    def branch(self, condition: Mask, rare: Callable[[], Any], usual: Callable[[], Any]) -> list[Any]:
        """The results of `rare()` if a result of `any` holds, else those of `usual()`."""

    def count(self, start: Word, stop: Word, body: Callable[..., Any], *state: Any) -> list[Any]:
        """Do `state = body(i, *state)` for each `i` in `range(start, stop)`."""
