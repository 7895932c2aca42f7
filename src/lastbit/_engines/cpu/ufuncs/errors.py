"""NumPy's floating-point errors, and which of them a function's result deserves."""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import TYPE_CHECKING

from ...._arithmetic.ops import KernelOps, Mask, Word

if TYPE_CHECKING:
    from ...._arithmetic.formats import Format

DIVIDE, OVERFLOW, UNDERFLOW, INVALID = 1, 2, 4, 8

_WITH_POLES = "log", "log2", "log10", "log1p", "atanh"
_NEVER_UNDERFLOW = "log", "log2", "log10", "acos", "acosh", "logaddexp", "logaddexp2"  # their zeros are exact


class Codes:
    """What the codes of an IEEE format say."""

    def __init__(self, ops: KernelOps, format: "Format") -> None:
        self._ops = ops
        self._sign = 1 << (format.bits - 1)
        self._least_normal = 1 << format.mantissa_bits
        self._infinity = self._sign - self._least_normal

    def size(self, code: Word) -> Word:
        return code & (self._sign - 1)

    def is_normal(self, code: Word) -> Mask:
        """And is not the least normal number, to which some that are not may round."""
        return self.size(code) - (self._least_normal + 1) < self._infinity - (self._least_normal + 1)

    def is_finite(self, code: Word) -> Mask:
        return self.size(code) < self._infinity

    def with_one_nan(self, code: Word) -> Word:
        """Processors differ in the sign that they give a NaN."""
        return self._ops.select(self.size(code) > self._infinity, self._infinity + self._least_normal // 2, code)

    def errors(self, rule: str, arguments: Sequence[Word], result: Word) -> Word:
        """Those of all the elements together."""
        ops, size, sizes = self._ops, self.size(result), [self.size(x) for x in arguments]
        finite = reduce(and_, map(self.is_finite, arguments))
        infinite = finite & (size == self._infinity)
        pole = infinite & (sizes[0] == 0 if rule == "pow" else rule in _WITH_POLES)
        tiny = finite & (size < self._least_normal) & (rule not in _NEVER_UNDERFLOW)
        masks = {
            INVALID: reduce(and_, (x <= self._infinity for x in sizes), size > self._infinity),
            DIVIDE: pole,
            OVERFLOW: infinite & ~pole,
            UNDERFLOW: reduce(and_, (x != 0 for x in sizes), tiny),
        }
        return reduce(or_, (ops.resize(ops.any(mask), 32) * error for error, mask in masks.items()))
