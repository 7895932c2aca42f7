"""Steps on whole lines. Traced code sees a complex line as twice as many floats."""

from collections.abc import Callable
from typing import Any

from ...._arithmetic.symbolic import Value
from ..llvm_ops import F64, LlvmOps, traced
from ..numba_compat import intrinsic, types
from .routines import Number, Pointer, for_complex, place, step
from .scalars import bits_of

LANES = 8
SIGN = 1 << 63
Read = Callable[[Value], Value]
Write = Callable[[Value, Value], None]


@intrinsic
def as_floats(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], F64.as_pointer())

    return types.CPointer(types.float64)(pointer), generate


def along(ops: LlvmOps, count: Value, body: Callable[..., Any], *state: Value) -> list[Value]:
    """Do `state = body(read, write, *state)` for each vector of some lines of floats. `read` and `write` take a line's
    address. Past its end, one reads zeros and writes nothing."""
    whole = count & -LANES
    rest = count - whole

    def full(index: Value, *carried: Value) -> Any:
        return body(
            lambda at: ops.load(at + index * 8, F64, LANES), lambda at, x: ops.store(at + index * 8, x), *carried
        )

    def short(*carried: Value) -> Any:
        return body(
            lambda at: ops.load_padded(at + whole * 8, F64, LANES, rest),
            lambda at, x: ops.store_some(at + whole * 8, x, rest),
            *carried,
        )

    ended = ops.loop(0, whole, LANES, full, *state)
    return ops.branch(rest == 0, lambda: ended, lambda: short(*ended))


def crossed(ops: LlvmOps, x: Value) -> Value:
    return ops.shuffle(x, [lane ^ 1 for lane in range(LANES)])


@traced
def _subtract_real(ops: LlvmOps, factor: Value, x: Value, y: Value, count: Value) -> None:
    along(ops, count, lambda read, write: write(y, ops.fma(-ops.from_bits(factor), read(x), read(y))))


@traced
def _subtract_complex(ops: LlvmOps, real: Value, imaginary: Value, x: Value, y: Value, count: Value) -> None:
    signed = ops.from_bits(imaginary) * ops.constant([-1, 1] * (LANES // 2), F64)

    def body(read: Read, write: Write) -> None:
        values = read(x)
        write(y, read(y) - (values * ops.from_bits(real) + crossed(ops, values) * signed))

    along(ops, count, body)


def _subtract_complex_multiple(factor: complex, x: Pointer, y: Pointer, count: int) -> None:
    _subtract_complex(bits_of(factor.real), bits_of(factor.imag), place(x), place(y), 2 * count)


@for_complex(_subtract_complex_multiple)
def subtract_multiple(factor: Number, x: Pointer, y: Pointer, count: int) -> None:
    """y ← y − factor·x. That is one fused operation for real numbers, and a product and a difference for others."""
    _subtract_real(bits_of(factor), place(x), place(y), count)


@traced
def _rotate(ops: LlvmOps, cosine: Value, sine: Value, x: Value, y: Value, count: Value) -> None:
    c, s = ops.from_bits(cosine), ops.from_bits(sine)

    def body(read: Read, write: Write) -> None:
        first, second = read(x), read(y)
        write(x, ops.fma(c, first, s * second))
        write(y, ops.fma(c, second, -(s * first)))

    along(ops, count, body)


@step
def rotate(cosine: float, sine: float, x: Pointer, y: Pointer, count: int) -> None:
    """x, y ← fma(c, x, s·y), fma(c, y, −s·x), for lines of floats."""
    _rotate(bits_of(cosine), bits_of(sine), place(x), place(y), count)


@step
def exchange(x: Pointer, y: Pointer, count: int) -> None:
    for index in range(count):
        x[index], y[index] = y[index], x[index]
