"""The first pass for bfloat16: float32 sums of short chains of products, joined by Kahan's method.

A chain starts from the carry that the last one left, and adds a few products to it. `join` then moves it into the
sum, and leaves what did not fit as the next carry. So only the additions inside a chain lose much, and they are few.

What the processor must do. A product of two bfloat16 values has 16 bits, so float32 holds it, unless it is out of
range. Each addition rounds to nearest. Intel's manual says so of VDPBF16PS, which adds two products in turn; it also
says that this instruction takes subnormal inputs for zero and flushes subnormal results. An FMA does neither.

Proof of the bound. Write u = 2**-24, and P for the sum of the sizes of all the products.

1. An addition errs by at most u times the size of its result. So a chain errs by at most u times the sum of each
   product's size times the number of additions that it meets, and likewise for its carry.
2. In `join`, let t = s + c + e and d = t - s + f, where e and f are rounding errors. The carry c - d is -e - f, before
   its own rounding. So the sum and the carry together are off by |f| <= u|c + e| and that rounding. To first order,
   that is one more addition for each product of the chain. This makes a product's `weight`.
3. A carry is at most 2uP, and meets fewer than two additions for each product of its chain. All such terms of second
   order come to under 4nu * uP for n products, which is uP/32 at `MOST_PRODUCTS`. Every weight is at least 2.
4. Cut a row and a column into blocks. Multiply the row's elements by their weights. By Cauchy and Schwarz, a block's
   weighted sizes sum to at most the product of its two `block_norm`s. The `size` of a result is the float32 sum of
   those products. Its own roundings and those of the norms lose under 2**-11 of it. With step 3, the error is under
   u * size * `_SLACK`.
5. Underflow. A square that is flushed loses under 2**-126, so `_FLOOR` covers all those of a block, with their weights.
   A subnormal input that is dropped loses under 2**-126 times the other block's norm, which is nothing beside u times
   the floor's root. A flushed sum loses under 2**-126, at most twice for each product.
6. Overflow. An infinity or NaN stays in the sum, the carry or the size, and no such result is certain.

A sum that is cut into s segments, each rounded to float32 and then added, is off by at most s more roundings of each
product. With s added to the weights, the same ends hold for it.

A block of zeros has a norm of zero. If the size is zero, each product is a zero, and the sum is right with its sign:
a sum and a carry that start at −0 stay so just as long as every product is −0.
"""

from ..casts.sixteen_bits import round_float32
from ..ops import KernelOps, Mask, Real, Word

MOST_PRODUCTS = 1 << 17
MOST_SEGMENTS = 100
_U = 2.0**-24
_SLACK = 1 + 2.0**-5
_FLOOR = 2.0**-106  # for up to 64 squares, with weights under 2**7
_FLUSHED = 2.0**-124
NO_ELEMENTS = 0xFFFF
"""The `size_key` of zero."""


def weight(step: int, steps: int, products_per_step: int) -> int:
    """How many roundings a product can meet, if it enters a chain at this step."""
    return (steps - step) * products_per_step + 1


def join(total: Real, chain: Real) -> tuple[Real, Real]:
    """The new sum, and the carry."""
    new = total + chain
    return new, chain - (new - total)


def size_key(code: Word) -> Word:
    """A 16-bit word that is smaller the smaller a bfloat16 is, except that it is largest for zero."""
    return code + code - 1


def unit_of(ops: KernelOps, key: Word) -> Real:
    """A float64 power of two that divides each bfloat16 whose `size_key` is at least this 64-bit word."""
    exponent = key >> 8
    return ops.from_bits((exponent + (1023 - 127 - 7)) << 52)


def block_norm(ops: KernelOps, squares: Real, least_key: Word) -> Real:
    return ops.select(least_key == NO_ELEMENTS, 0, ops.sqrt(squares + _FLOOR))


def flushed(length: Real) -> Real:
    """The most that a sum of this many products can lose to underflow."""
    return length * _FLUSHED


def ends(ops: KernelOps, total: Real, size: Real, flushed: Real) -> tuple[Real, Real]:
    """Two float32s between which the exact sum lies. `total` is the sum plus the carry.

    Three units of its last place cover that addition's rounding, and each end's. A zero keeps its sign.
    """
    radius = size * (_U * _SLACK) + ops.abs(total) * (3 * _U) + ops.select(size > 0, flushed, 0)
    return total - radius, -(-total - radius)


def round_ends(ops: KernelOps, below: Real, above: Real) -> tuple[Word, Mask]:
    """The bfloat16 code of what lies between two float32s, as a 32-bit word, and whether it is certain."""
    code, _ = round_float32(ops, "bfloat16", below)
    other, _ = round_float32(ops, "bfloat16", above)
    return code, (code == other) & (below <= above)
