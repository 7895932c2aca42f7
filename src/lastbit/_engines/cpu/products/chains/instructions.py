"""The two ways in which a processor can add products of bfloat16 values to a float32.

Both take their operands in 32-bit words. A word holds a pair of bfloat16s, or one as a float32.
"""

from typing import NamedTuple

from llvmlite import ir

from ....._arithmetic.symbolic import Value
from ...compiler import has_feature
from ...llvm_ops import U32, LlvmOps
from ..vectors import LANES

WORDS = 2 * LANES  # in a vector
HEIGHT = LANES  # the rows of a tile


class Instructions(NamedTuple):
    """
    Attributes:
        per_word: How many elements a word holds.
        chain: How many words a chain takes, up to 16. Longer ones need fewer joins, and leave more results in doubt.
    """

    per_word: int
    chain: int

    def chain_step(self, row: int, word: int) -> int:
        """Where a word comes in its chain. A tile's rows start theirs at different words, since joins that come a few
        at a time cost almost nothing."""
        return (word - row % HEIGHT * self.chain // HEIGHT) % self.chain

    def multiply_add(self, ops: LlvmOps, x: Value, y: Value, total: Value) -> Value:
        """Add the products of the elements in two vectors of words."""
        if self.per_word == 1:
            return float32_multiply_add(ops, ops.from_bits(x), ops.from_bits(y), total)
        # LLVM's intrinsic for it takes other types in each release, and one of them has no name in llvmlite.
        raws = [total.raw, x.raw, y.raw]
        signature = ir.FunctionType(total.raw.type, [raw.type for raw in raws])
        return Value(ops, ops.builder.asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", raws, side_effect=False))

    def elements(self, ops: LlvmOps, words: Value) -> list[Value]:
        """A vector of float32s for each place in a word."""
        if self.per_word == 1:
            return [ops.from_bits(words)]
        return [ops.from_bits(words << 16), ops.from_bits(words & 0xFFFF0000)]

    def words_of(self, ops: LlvmOps, codes: list[Value]) -> Value:
        """The reverse of `elements`, from 16-bit codes."""
        high = ops.resize(codes[-1], 32) << 16
        return high if self.per_word == 1 else high | ops.resize(codes[0], 32)


def float32_multiply_add(ops: LlvmOps, a: Value, b: Value, c: Value) -> Value:
    """Fused only if the CPU can."""
    return Value(ops, ops.call(f"llvm.fmuladd.v{WORDS}f32", c.raw.type, a.raw, b.raw, c.raw))


def load_words(ops: LlvmOps, address: Value) -> Value:
    return ops.load(address, U32, WORDS)


# AMD's adders work beside its multipliers, so joins cost little there. And its dot instruction does twice the work of
# an FMA, where Intel's does half (cpufp's published results, for Zen 4 and Sapphire Rapids).
_AMD = has_feature("sse4a")
DOT = Instructions(per_word=2, chain=4)
FMA = Instructions(per_word=1, chain=8 if _AMD else 16)
FASTEST = DOT if _AMD and has_feature("avx512bf16") else FMA
