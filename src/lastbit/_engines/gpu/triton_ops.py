"""Runs rules on tiles of a GPU, by tracing them into the source of a Triton function.

Each operation becomes one assignment, with exactly the type that the rule wrote. A value is a scalar or a
two-dimensional tile, and they broadcast as in NumPy. Words are unsigned, and addresses are 64-bit words.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.symbolic import Value

Shape = tuple[int, ...]
U32, U64, F32, F64, MASK = "uint32", "uint64", "float32", "float64", "int1"
# Loads and stores move up to this many bytes for each thread, if they know that an address is a multiple of it.
ALIGNMENT = 16

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Variable(NamedTuple):
    name: str
    dtype: str
    shape: Shape


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("uintfloa"))


class TritonOps:
    """The rules' operations, plus memory access and control flow."""

    def __init__(self) -> None:
        self.warps = 4  # a kernel whose tiles need more registers may raise it
        self.most_registers: int | None = (
            None  # for a thread, where a rare branch would take so many that few could run
        )
        self.asserts = False
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._names = (f"v{number}" for number in count())

    def source(self, name: str, parameters: Sequence[str]) -> str:
        constants = [f"    {variable} = {text}" for text, variable in self._constants.items()]
        return "\n".join([f"def {name}({', '.join(parameters)}):", *constants, *self._lines, ""])

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def assign(self, text: str, dtype: str, *shapes: Shape) -> Value:
        name = next(self._names)
        self._write(f"{name} = {text}")
        return Value(self, Variable(name, dtype, np.broadcast_shapes(*shapes)))

    def _apply(self, template: str, *operands: Any, dtype: str | None = None, mask: Value | None = None) -> Value:
        """Fill in a template with operands of one type, which any constants among them take."""
        common = next(x.raw.dtype for x in operands if isinstance(x, Value))
        raws = [(x if isinstance(x, Value) else self.constant(x, common)).raw for x in operands]
        if any(raw.dtype != common for raw in raws):
            raise TypeError(f"{template} mixes {[raw.dtype for raw in raws]}; convert the operands to one type")
        raws += [] if mask is None else [mask.raw]
        return self.assign(template.format(*(raw.name for raw in raws)), dtype or common, *(raw.shape for raw in raws))

    # Arithmetic

    def constant(self, number: Any, dtype: str, shape: Shape = ()) -> Value:
        bits = _bits(dtype)
        if dtype.startswith("float"):  # as a code, because Triton reads -0.0 as 0.0
            code = np.array(number, dtype).view(f"uint{bits}")
            text = f"tl.full({list(shape)}, {code}, tl.uint{bits}).to(tl.{dtype}, bitcast=True)"
        else:
            text = f"tl.full({list(shape)}, {int(number) % (1 << bits)}, tl.{dtype})"
        if text not in self._constants:
            self._constants[text] = next(self._names)
        return Value(self, Variable(self._constants[text], dtype, shape))

    def binary(self, symbol: str, a: Any, b: Any) -> Value:
        dtype = (a if isinstance(a, Value) else b).raw.dtype
        if symbol == "/" and dtype != F64:  # words divide downward
            return self._apply("tl.div_rn({}, {})" if dtype == F32 else "{} // {}", a, b)
        if dtype == MASK and isinstance(a, Value) and isinstance(b, Value) and bool(a.raw.shape) != bool(b.raw.shape):
            # Triton's interpreter would spread a comparison of scalars in the type of those scalars.
            a, b = (x if x.raw.shape else self.spread(self.resize(x, 32), (1, 1)) != 0 for x in (a, b))
        return self._apply(f"{{}} {symbol} {{}}", a, b, dtype=MASK if symbol in _COMPARISONS else None)

    def unary(self, symbol: str, x: Value) -> Value:
        # Triton negates by subtracting from zero, which loses a zero's sign.
        return x ^ -1 if symbol == "~" else x * -1

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        return self._apply("tl.where({2}, {0}, {1})", if_true, if_false, mask=condition)

    def maximum(self, a: Any, b: Any) -> Value:
        return self._apply("tl.maximum({}, {})", a, b)

    def minimum(self, a: Any, b: Any) -> Value:
        return self._apply("tl.minimum({}, {})", a, b)

    def abs(self, x: Value) -> Value:
        return self._apply("tl.abs({})", x)

    def sqrt(self, x: Value) -> Value:
        return self._apply("tl.sqrt_rn({})" if x.raw.dtype == F32 else "tl.sqrt({})", x)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        shape = np.broadcast_shapes(*(x.raw.shape for x in (a, b, c) if isinstance(x, Value)))
        dtype = next(x.raw.dtype for x in (a, b, c) if isinstance(x, Value))
        operands = (
            self.spread(x, shape) if isinstance(x, Value) else self.constant(x, dtype, shape) for x in (a, b, c)
        )
        return self._apply("tl.fma({}, {}, {})", *operands)

    def leading_zeros(self, x: Value) -> Value:
        """From a float's exponent. With the bit under the leading one cleared, rounding cannot change that."""
        bits = _bits(x.raw.dtype)
        exponent = self.bits_of(self.to_float(x & ~(x >> 1), F32)) >> 23
        return self.resize((bits + 126) - exponent, bits)

    def multiply_wide(self, x: Value, constant: int) -> tuple[Value, Value]:
        return self._apply("tl.umulhi({}, {})", x, self.constant(constant, U32, x.raw.shape)), x * constant

    def multiply_high(self, a: Value, b: Value) -> Value:
        """The upper half of the product of some words and a scalar."""
        return self._apply("tl.umulhi({}, {})", a, self.spread(b, a.raw.shape))

    # Conversions

    def _convert(self, x: Value, dtype: str, bitcast: bool = False) -> Value:
        return x if x.raw.dtype == dtype else self._apply(f"{{}}.to(tl.{dtype}, bitcast={bitcast})", x, dtype=dtype)

    def resize(self, x: Value, bits: int) -> Value:
        return self._convert(x, f"uint{bits}")

    def to_float(self, x: Value, dtype: str) -> Value:
        """The nearest float to a word or to another float."""
        return self._convert(x, dtype)

    def to_float32(self, x: Value) -> Value:
        return self.to_float(x, F32)

    def to_float64(self, x: Value) -> Value:
        return self.to_float(x, F64)

    def bits_of(self, x: Value) -> Value:
        return self._convert(x, f"uint{_bits(x.raw.dtype)}", True)

    def from_bits(self, x: Value) -> Value:
        return self._convert(x, f"float{_bits(x.raw.dtype)}", True)

    # Across a tile

    def program(self) -> Value:
        """The number of this instance of the kernel."""
        return self.assign("tl.program_id(0).to(tl.uint64)", U64)

    def iota(self, rows: int, columns: int) -> tuple[Value, Value]:
        """The numbers of a tile's rows, and of its columns."""
        return (
            self.assign(f"tl.arange(0, {rows}).to(tl.uint64)[:, None]", U64, (rows, 1)),
            self.assign(f"tl.arange(0, {columns}).to(tl.uint64)[None, :]", U64, (1, columns)),
        )

    def spread(self, x: Value, shape: Shape) -> Value:
        if x.raw.shape == shape:
            return x
        return self.assign(f"tl.broadcast_to({x.raw.name}, {list(shape)})", x.raw.dtype, shape)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return (
            x if x.raw.shape == shape else self.assign(f"tl.reshape({x.raw.name}, {list(shape)})", x.raw.dtype, shape)
        )

    def _reduce(self, function: str, x: Value, axis: int) -> Value:
        """The axis is kept, at length 1."""
        rows, columns = x.raw.shape
        index, shape = (":, None", (rows, 1)) if axis else ("None, :", (1, columns))
        return self.assign(f"tl.{function}({x.raw.name}, {axis})[{index}]", x.raw.dtype, shape)

    def sums(self, x: Value, axis: int) -> Value:
        """Added in an unspecified order."""
        return self._reduce("sum", x, axis)

    def maxima(self, x: Value, axis: int) -> Value:
        """Of words."""
        return self._reduce("max", x, axis)

    def row_sums(self, x: Value) -> Value:
        return self.sums(x, 1)

    def running_sums(self, x: Value) -> Value:
        """Each element with those to its left, added in an unspecified order."""
        return self._apply("tl.cumsum({}, 1)", x)

    def row_maxima(self, x: Value) -> Value:
        return self.maxima(x, 1)

    def dot(self, a: Value, b: Value, sums: Value) -> Value:
        """`sums + a @ b` in the type of the sums, by additions in an unspecified order."""
        operands = ", ".join(x.raw.name for x in (a, b, sums))
        dtype = sums.raw.dtype
        return self.assign(f"tl.dot({operands}, input_precision='ieee', out_dtype=tl.{dtype})", dtype, sums.raw.shape)

    def halves(self, x: Value) -> tuple[Value, Value]:
        """A tile's even columns, and its odd ones."""
        shape = x.raw.shape[0], x.raw.shape[1] // 2
        even, odd = (Value(self, Variable(next(self._names), x.raw.dtype, shape)) for _ in range(2))
        self._write(f"{even.raw.name}, {odd.raw.name} = tl.split(tl.reshape({x.raw.name}, {[*shape, 2]}))")
        return even, odd

    def largest(self, x: Value) -> Value:
        """The largest 32-bit word of a tile."""
        return self.assign(f"tl.max(tl.max({x.raw.name}, 1), 0)", x.raw.dtype) if x.raw.shape else x

    def any(self, mask: Value) -> Value:
        return self.largest(self.resize(mask, 32)) != 0

    # Memory

    def array(self, address: Value, dtype: str, aligned: bool = False) -> Value:
        """The elements at an address, to be indexed by `load` and `store`."""
        text = f"{address.raw.name}.to(tl.pointer_type(tl.{dtype}))"
        return self.assign(f"tl.multiple_of({text}, {ALIGNMENT})" if aligned else text, dtype)

    def _access(self, array: Value, index: Any, mask: Value | None, *data: Value) -> tuple[str, Shape]:
        index = index if isinstance(index, Value) else self.constant(index, U64)
        values = [index, *data] + ([] if mask is None else [mask])
        shape = np.broadcast_shapes(*(x.raw.shape for x in values))
        return f"{array.raw.name} + {', '.join(self.spread(x, shape).raw.name for x in values)}", shape

    def load(self, array: Value, index: Any, mask: Value | None = None, other: Any = 0) -> Value:
        text, shape = self._access(array, index, mask)
        padding = "" if mask is None else f", {self.constant(other, array.raw.dtype, shape).raw.name}"
        return self.assign(f"tl.load({text}{padding})", array.raw.dtype, shape)

    def store(self, array: Value, index: Value, x: Value, mask: Value) -> None:
        """Words are truncated to the array's width."""
        self._write(f"tl.store({self._access(array, index, mask, self._convert(x, array.raw.dtype))[0]})")

    def barrier(self) -> None:
        """Wait for all of this program's threads."""
        self._write("tl.debug_barrier()")

    def add_atomically(self, array: Value, index: Value, x: Value, mask: Value) -> None:
        self._write(f"tl.atomic_add({self._access(array, index, mask, x)[0]}, sem='relaxed')")

    def require(self, condition: Value, message: str) -> None:
        """Unless a scalar condition holds, print the message and stop the GPU. Later calls to it then fail."""
        self.asserts = True
        self._write(f"tl.device_assert({condition.raw.name}, {message!r})")

    # Control flow. A body takes and returns the values that it carries, or returns None.

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._write(header)
        self._depth += 1
        yield
        self._depth -= 1

    def _copies(self, values: Sequence[Value]) -> list[Value]:
        return [self.assign(x.raw.name, x.raw.dtype, x.raw.shape) for x in values]

    def _overwrite(self, variables: Sequence[Value], values: Sequence[Value]) -> None:
        pairs = list(zip(variables, self._copies(values), strict=True))
        for variable, x in pairs:
            self._write(f"{variable.raw.name} = {self.spread(x, variable.raw.shape).raw.name}")

    def branch(self, condition: Value, rare: Callable[[], Any], usual: Callable[[], Any] = tuple) -> list[Value]:
        """The results of `rare()` if a scalar condition holds, else those of `usual()`, which always runs."""
        results = self._copies(usual())
        with self._block(f"if {condition.raw.name}:"):
            self._overwrite(results, rare() or ())
        return results

    def _while(self, test: Callable[..., Value], body: Callable[..., Any], *state: Value) -> list[Value]:
        carried = self._copies(state)
        going = self._copies([test(*carried)])
        with self._block(f"while {going[0].raw.name}:"):
            self._overwrite(carried, body(*carried))
            self._overwrite(going, [test(*carried)])
        return carried

    def count(self, start: Any, stop: Any, body: Callable[..., Any], *state: Value) -> list[Value]:
        """Do `state = body(i, *state)` for each `i` in `range(start, stop)`. The state keeps its shapes."""
        first = start if isinstance(start, Value) else self.constant(start, U64)
        return self._while(lambda i, *_: i < stop, lambda i, *rest: [i + 1, *(body(i, *rest) or ())], first, *state)[1:]

    def pipeline(self, stop: Value, body: Callable[..., Any], *state: Value) -> list[Value]:
        """As `count` from zero to under 2**31, in the kind of loop whose loads Triton issues some turns early."""
        carried, index, zero = self._copies(state), next(self._names), self.constant(0, U64)
        with self._block(f"for {index} in range({stop.raw.name}.to(tl.int32)):"):
            self._overwrite(carried, body(self.assign(f"{zero.raw.name} + {index}", U64), *carried))
        return carried

    def repeat(self, step: Callable[..., tuple[Any, ...]], first: int, *state: Value) -> tuple[Any, ...]:
        def advance(k: Value, *carried: Value) -> list[Value]:
            return [k + 1, *step(k, *carried)]

        return tuple(self._while(lambda _, mask, *rest: self.any(mask), advance, self.constant(first, U32), *state)[1:])
