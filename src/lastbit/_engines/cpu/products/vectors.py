"""The vector width of the CPU that Numba compiles for, and the instructions that only products need."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ...._arithmetic.symbolic import Value
from ..compiler import has_feature
from ..elements import Source
from ..llvm_ops import F64, U32, LlvmOps, lanes_of, word_type

# Four lanes are one register of AVX2's sixteen, or two of NEON's thirty-two.
LANES = 8 if has_feature("avx512f") else 4
VECTOR = 8 * LANES  # in bytes


def whole_vectors(count: Any) -> Any:
    """A number or a word, rounded up to a multiple of LANES."""
    return (count + (LANES - 1)) & -LANES


def load(ops: LlvmOps, address: Value) -> Value:
    return ops.load(address, F64, LANES)


def filled(ops: LlvmOps, number: float) -> Value:
    return ops.constant(number, F64, LANES)


def multiply_add(ops: LlvmOps, a: Value, b: Value, c: Value) -> Value:
    """Fused only if the CPU can, so it is for products that are exact, or whose rounding is allowed for."""
    raws = [ops.splat(x, LANES).raw for x in (a, b, c)]
    return Value(ops, ops.call(f"llvm.fmuladd.v{LANES}f64", c.raw.type, *raws))


def first_lanes(ops: LlvmOps, count: Value) -> Value:
    """A mask of the first `count` lanes."""
    return ops.iota(U32, LANES) < ops.resize(ops.minimum(count, LANES), 32)


def load_words(ops: LlvmOps, address: Value, size: int, mask: Value) -> Value:
    """Adjacent words of `size` bytes. Lanes outside the mask are zero, and their memory is not touched."""
    zeros = ops.constant(0, word_type(8 * size), LANES).raw
    pointer = ops.builder.inttoptr(address.raw, zeros.type.as_pointer())
    return Value(
        ops, ops.call(f"llvm.masked.load.v{LANES}i{8 * size}.p0", zeros.type, pointer, U32(1), mask.raw, zeros)
    )


def gather(ops: LlvmOps, source: Source, addresses: Value) -> Value:
    """The code at each lane's address."""
    codes = ops.gather(addresses, word_type(8 * source.size))
    return ops.swap_bytes(codes) if source.swapped else codes


def store_words(ops: LlvmOps, address: Value, words: Value, mask: Value) -> None:
    pointer = ops.builder.inttoptr(address.raw, words.raw.type.as_pointer())
    name = f"llvm.masked.store.v{LANES}i{words.raw.type.element.width}.p0"
    ops.call(name, ir.VoidType(), words.raw, pointer, U32(1), mask.raw)


def prefetch_far(ops: LlvmOps, address: Value) -> None:
    """Hint that memory will be needed, but not soon enough to hold it in the nearest cache."""
    pointer = ops.builder.inttoptr(address.raw, word_type(8).as_pointer())
    ops.call("llvm.prefetch.p0", ir.VoidType(), pointer, U32(0), U32(2), U32(1))


def when(ops: LlvmOps, condition: Value, body: Callable[[], object]) -> None:
    with ops.builder.if_then(condition.raw):
        body()


def either(ops: LlvmOps, condition: Value, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
    """A branch that carries no values, and of which neither side is rare."""
    with ops.builder.if_else(condition.raw) as arms:
        for arm, body in zip(arms, (if_true, if_false), strict=True):
            with arm:
                body()


def fold_each(ops: LlvmOps, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A vector with a lane for each of these, whose lanes are combined. Their number is a power of two."""
    count = len(vectors)
    while len(vectors) > 1 or lanes_of(vectors[0]) > count:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        width = lanes_of(vectors[0]) * min(len(vectors), 2)
        vectors = [combine(*(ops.shuffle(a, range(odd, width, 2), b) for odd in (0, 1))) for a, b in pairs]
    return vectors[0]
