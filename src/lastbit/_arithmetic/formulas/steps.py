"""Each element-wise step of a graph, in the operations that the compiled engines supply."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from ..casts.sixteen_bits import round_float32, widen_code
from ..formats import FLOATS
from ..functions.estimates import round_fast
from ..functions.multiword import Multiword
from ..functions.rules import RULES
from ..ops import KernelOps, Mask, Real, Word
from .graph import ARITHMETIC, BOOL, COMPARISONS, FLOAT32, FLOAT64, LOGIC, NARROW, Node, working

_NAN = float("nan")
_HALF_NAN = 0x7E00


class Result(NamedTuple):
    """A value, and where it is in doubt, if it can be."""

    value: Real
    doubt: Mask = None


def from_code(ops: KernelOps, dtype: str, code: Word) -> Real:
    """The value of a stored element. A mask takes a byte."""
    if dtype == BOOL:
        return code != 0
    return ops.from_bits(widen_code(ops, dtype, ops.resize(code, 32)) if dtype in NARROW else code)


def to_code(ops: KernelOps, dtype: str, x: Real) -> Word:
    """The reverse of `from_code`."""
    if dtype == BOOL:
        return ops.resize(x, 8)
    if dtype == "bfloat16":
        return ops.resize(ops.bits_of(x) >> 16, 16)
    if dtype == "float16":
        return ops.resize(ops.select(x != x, _HALF_NAN, round_float32(ops, dtype, x)[0]), 16)
    return ops.bits_of(x)


def _convert(ops: KernelOps, source: str, target: str, x: Real) -> Real:
    if source == BOOL:
        one = ops.from_bits(ops.resize(x, 32) * 0x3F800000)
        return ops.to_float64(one) if target == FLOAT64 else one
    if target in NARROW:
        return ops.select(x != x, _NAN, round_float32(ops, target, x)[1])
    if working(source) == target:
        return x
    return ops.to_float32(x) if target == FLOAT32 else ops.to_float64(x)


def _function(ops: KernelOps, name: str, x: Real) -> Result:
    """Of a float32, by the pass in one word."""
    if name == "sqrt":
        return Result(ops.sqrt(x))
    code, doubt = round_fast(ops, FLOATS[FLOAT32], RULES[name](Multiword(ops, 1), ops.to_float64(x)))
    return Result(ops.from_bits(code), doubt)


def apply(ops: KernelOps, node: Node, operands: Sequence[Real], first_dtype: str) -> Result:
    """Any step that has operands, but for the reductions."""
    if node.step in ARITHMETIC | COMPARISONS | LOGIC or node.step == "neg":
        return Result(getattr(operator, node.step)(*operands))
    if node.step == "function":
        return _function(ops, str(node.detail), *operands)
    if node.step == "unless":
        return Result(value=operands[1], doubt=operands[0])
    if node.step == "convert":
        return Result(_convert(ops, first_dtype, node.dtype, *operands))
    return Result(ops.select(*operands) if node.step == "where" else ops.abs(*operands))
