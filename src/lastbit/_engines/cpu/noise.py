"""Draws the first digits of many consecutive elements at once, into a buffer that stays in the cache."""

from ..._arithmetic.casts import random
from ..._arithmetic.symbolic import Value
from .compiler import has_feature
from .llvm_ops import U32, U64, LlvmOps

# Philox's rounds wait on each other, and AVX-512 has the registers to run two vectors at once.
_LANES = 16 if has_feature("avx512f") else 8
# Bytes that a buffer needs beyond two for each element: blocks are drawn whole, a vector of them at a time.
SLACK = 16 * (_LANES + 1) + 64


def draw_digits(ops: LlvmOps, alg: str, key: tuple[Value, Value], index: Value, count: Value, buffer: Value) -> Value:
    """Write the first digits of `count` elements from `index` on, and return the address of the first of them."""
    shift = random.BLOCK_SHIFT[alg]
    first, skipped = index >> shift, index & ((1 << shift) - 1)
    # Philox multiplies, which is fastest in 64-bit lanes; Threefry rotates, which needs lanes of its own width.
    bits = 64 if alg == "philox" else 32
    key = ops.resize(key[0], bits), ops.resize(key[1], bits)
    zero = ops.constant(0, U64 if bits == 64 else U32, _LANES)

    def draw(done: Value) -> None:
        number = first + (done >> shift) + ops.iota(U64, _LANES)
        words = random.block(ops, alg, key, ops.resize(number, bits), ops.resize(number >> 32, bits), zero)
        if bits == 64:
            words = tuple((words[i] & 0xFFFFFFFF) | (words[i + 1] << 32) for i in (0, 2))
        interleaved = [lane + half for lane in range(_LANES) for half in (0, _LANES)]
        ops.store(buffer + done * 2, ops.shuffle(words[0], interleaved, words[1]))

    ops.loop(0, skipped + count, _LANES << shift, draw)
    return buffer + skipped * 2
