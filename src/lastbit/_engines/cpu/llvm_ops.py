"""Runs rules on explicit vectors, by tracing them into LLVM instructions inside a Numba kernel.

Tracing gives each operation exactly the type that the rule wrote, with no promotion, fusion or reordering, and
vector code that does not depend on an auto-vectorizer. LLVM splits the vectors to suit whatever CPU it finds.
A value is a vector or a scalar; a scalar that meets a vector is repeated. Addresses are 64-bit words.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ..._arithmetic.symbolic import Value
from .numba_compat import binding, cgutils, intrinsic, types

binding.initialize_native_asmparser()

F32, F64 = ir.FloatType(), ir.DoubleType()
U8, U16, U32, U64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

_INTEGER = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "udiv",
    "&": "and_",
    "|": "or_",
    "^": "xor",
    "<<": "shl",
    ">>": "lshr",
}
_FLOAT = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}


def traced(body: Callable[..., Any]) -> Any:
    """Make `body(ops, *words)` callable from a Numba kernel with integer arguments. It returns a word or None."""

    @intrinsic
    def call(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            ops = LlvmOps(builder)
            result = body(ops, *(Value(ops, raw) for raw in cgutils.unpack_tuple(builder, packed[0])))
            return U64(0) if result is None else ops.resize(result, 64).raw

        return types.int64(types.StarArgTuple.from_types([types.int64] * len(arguments))), generate

    return call


def word_type(bits: int) -> Any:
    return ir.IntType(bits)


def lanes_of(x: Value) -> int:
    """The length of a vector, or 0 for a scalar."""
    return getattr(x.raw.type, "count", 0)


def _element(x: Value) -> Any:
    return getattr(x.raw.type, "element", x.raw.type)


def _vector_type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _width(element: Any) -> int:
    return 32 if element == F32 else 64 if element == F64 else element.width


def _suffix(type_: Any) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_suffix(type_.element)}"
    return f"{'i' if isinstance(type_, ir.IntType) else 'f'}{_width(type_)}"


class LlvmOps:
    """The rules' operations, plus memory access and control flow."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    # Arithmetic

    def constant(self, number: Any, element: Any, lanes: int = 0) -> Value:
        """A number, or a list with a number for each lane."""
        if isinstance(number, list):
            return Value(self, _vector_type(element, len(number))([self.constant(n, element).raw for n in number]))
        if lanes:
            return self.constant([number] * lanes, element)
        return Value(self, element(int(number) % (1 << element.width) if hasattr(element, "width") else float(number)))

    def splat(self, x: Value, lanes: int) -> Value:
        if lanes_of(x) == lanes:
            return x
        single = self.builder.insert_element(_vector_type(x.raw.type, 1)(ir.Undefined), x.raw, U32(0))
        return self.shuffle(Value(self, single), [0] * lanes)

    def _raw_operands(self, *operands: Any, lanes: int = 0) -> list[Any]:
        values = [x for x in operands if isinstance(x, Value)]
        lanes = max(lanes, *map(lanes_of, values))
        element = _element(values[0])
        return [
            (self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, element, lanes)).raw for x in operands
        ]

    def _call(self, name: str, *operands: Any, flags: Sequence[Any] = ()) -> Value:
        raws = [*self._raw_operands(*operands), *flags]
        return Value(self, self.call(f"llvm.{name}.{_suffix(raws[0].type)}", raws[0].type, *raws))

    def call(self, name: str, result: Any, *raws: Any) -> Any:
        """Call an LLVM intrinsic on raw values."""
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), raws)

    def opaque(self, word: Value) -> Value:
        """The same 64-bit word, but hidden from LLVM's optimizer."""
        return Value(self, self.builder.asm(ir.FunctionType(U64, [U64]), "", "=r,0", [word.raw], side_effect=False))

    @staticmethod
    def _is_float(*operands: Any) -> bool:
        return any(isinstance(x, Value) and _element(x) in (F32, F64) for x in operands)

    def binary(self, symbol: str, a: Any, b: Any) -> Value:
        builder, raws = self.builder, self._raw_operands(a, b)
        if not self._is_float(a, b):
            if symbol in _INTEGER:
                return Value(self, getattr(builder, _INTEGER[symbol])(*raws))
            return Value(self, builder.icmp_unsigned(symbol, *raws))
        if symbol in _FLOAT:
            return Value(self, getattr(builder, _FLOAT[symbol])(*raws))
        return Value(self, (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, *raws))

    def unary(self, symbol: str, x: Value) -> Value:
        if symbol == "~":
            return x ^ -1
        return Value(self, self.builder.fneg(x.raw)) if self._is_float(x) else 0 - x

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        choices = self._raw_operands(if_true, if_false, lanes=lanes_of(condition))
        return Value(self, self.builder.select(condition.raw, *choices))

    def maximum(self, a: Any, b: Any) -> Value:
        return self._call("umax", a, b)

    def minimum(self, a: Any, b: Any) -> Value:
        return self._call("umin", a, b)

    def abs(self, x: Value) -> Value:
        return self._call("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self._call("sqrt", x)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        return self._call("fma", a, b, c)

    def leading_zeros(self, x: Value) -> Value:
        return self._call("ctlz", x, flags=[cgutils.false_bit])

    def trailing_zeros(self, x: Value) -> Value:
        return self._call("cttz", x, flags=[cgutils.false_bit])

    def count_ones(self, x: Value) -> Value:
        return self._call("ctpop", x)

    def multiply_wide(self, x: Value, constant: int) -> tuple[Value, Value]:
        """Also takes 32-bit numbers in 64-bit lanes, whose upper halves hold anything; that saves all repacking."""
        product = (self.resize(x, 64) & 0xFFFFFFFF) * constant
        bits = _element(x).width
        return self.resize(product >> 32, bits), self.resize(product, bits)

    # Conversions

    def _convert(self, instruction: str, x: Value, element: Any) -> Value:
        return Value(self, getattr(self.builder, instruction)(x.raw, _vector_type(element, lanes_of(x))))

    def resize(self, x: Value, bits: int, signed: bool = False) -> Value:
        grow = "sext" if signed else "zext"
        return self._convert("trunc" if bits < _element(x).width else grow, x, ir.IntType(bits))

    def to_float(self, x: Value, element: Any, signed: bool = False) -> Value:
        """The nearest float to a word or to another float."""
        if self._is_float(x):
            return self._convert("fpext" if element == F64 else "fptrunc", x, element)
        return self._convert("sitofp" if signed else "uitofp", x, element)

    def to_float32(self, x: Value) -> Value:
        return self.to_float(x, F32)

    def to_float64(self, x: Value) -> Value:
        return self.to_float(x, F64)

    def bits_of(self, x: Value) -> Value:
        return self._convert("bitcast", x, ir.IntType(_width(_element(x))))

    def from_bits(self, x: Value) -> Value:
        return self._convert("bitcast", x, F32 if _element(x).width == 32 else F64)

    def regroup(self, x: Value, bits: int) -> Value:
        """The same bits, as a vector of words of another width."""
        lanes = lanes_of(x) * _width(_element(x)) // bits
        return Value(self, self.builder.bitcast(x.raw, ir.VectorType(ir.IntType(bits), lanes)))

    def swap_bytes(self, x: Value) -> Value:
        return self._call("bswap", x)

    # Across lanes

    def iota(self, element: Any, lanes: int) -> Value:
        return self.constant(list(range(lanes)), element)

    def shuffle(self, x: Value, order: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from `x` followed by `other`."""
        indices = self.constant(list(order), U32).raw
        return Value(self, self.builder.shuffle_vector(x.raw, (x if other is None else other).raw, indices))

    def lane(self, x: Value, index: int) -> Value:
        return Value(self, self.builder.extract_element(x.raw, U32(index)))

    def fold(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes combined into a scalar."""
        while (half := lanes_of(x) // 2) > 0:
            x = combine(self.shuffle(x, range(half)), self.shuffle(x, range(half, 2 * half)))
        return self.lane(x, 0)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square of vectors, whose side is a power of two."""
        side, columns = len(rows), list(rows)
        halves = [[at + lane // 2 + side * (lane % 2) for lane in range(side)] for at in (0, side // 2)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(columns[: side // 2], columns[side // 2 :], strict=True)
            columns = [self.shuffle(a, order, b) for a, b in pairs for order in halves]
        return columns

    def any(self, mask: Value) -> Value:
        return self.mask_bits(mask) != 0 if lanes_of(mask) else mask

    def mask_bits(self, mask: Value) -> Value:
        """A word with a bit for each lane."""
        return Value(self, self.builder.bitcast(mask.raw, ir.IntType(lanes_of(mask))))

    # Memory

    def _pointer(self, address: Value, type_: Any) -> Any:
        return self.builder.inttoptr(address.raw, type_.as_pointer())

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes on the stack."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.ArrayType(U8, size))
            slot.align = 64
        return Value(self, self.builder.ptrtoint(slot, U64))

    def load(self, address: Value, element: Any, lanes: int = 0, stride: Any = None, count: Any = None) -> Value:
        """Read a scalar, or lanes that are adjacent or `stride` bytes apart. Lanes from `count` on are not read,
        and repeat the last one that is."""
        type_, size = _vector_type(element, lanes), _width(element) // 8

        def gather(offset: Callable[[int], Any]) -> Value:
            raw = type_(ir.Undefined)
            for index in range(lanes):
                raw = self.builder.insert_element(raw, self.load(address + offset(index), element).raw, U32(index))
            return Value(self, raw)

        if count is not None:
            step = size if stride is None else stride
            return self.branch(
                count < lanes,
                lambda: [gather(lambda index: self.minimum(count - 1, index) * step)],
                lambda: [self.load(address, element, lanes, stride)],
            )[0]
        if stride is not None:
            return gather(lambda index: stride * index)
        return Value(self, self.builder.load(self._pointer(address, type_), align=1))

    def store(self, address: Value, x: Value, stride: Any = None, count: Any = None) -> None:
        """The reverse of `load`."""
        size = _width(_element(x)) // 8

        def some() -> None:
            step = size if stride is None else stride

            def one(index: Value) -> None:
                self.store(address + index * step, Value(self, self.builder.extract_element(x.raw, index.raw)))

            self.loop(0, count, 1, one)

        if count is not None:
            self.branch(count < lanes_of(x), some, lambda: self.store(address, x, stride))
        elif stride is not None:
            for index in range(lanes_of(x)):
                self.store(address + stride * index, self.lane(x, index))
        else:
            self.builder.store(x.raw, self._pointer(address, x.raw.type), align=1)

    def load_each(self, addresses: Sequence[Value], element: Any) -> Value:
        """A lane from each address."""
        raw = _vector_type(element, len(addresses))(ir.Undefined)
        for index, address in enumerate(addresses):
            raw = self.builder.insert_element(raw, self.load(address, element).raw, U32(index))
        return Value(self, raw)

    def gather(self, addresses: Value, element: Any) -> Value:
        """Read from each lane's address."""
        return self.load_each([self.lane(addresses, index) for index in range(lanes_of(addresses))], element)

    def load_padded(self, address: Value, element: Any, lanes: int, count: Value, padding: int = 0) -> Value:
        """Read adjacent lanes, and pad from `count` on. It beats `load` where a short vector is no rarity."""

        def some() -> list[Value]:
            filler, wanted = self.constant(padding, element, lanes).raw, self._first_lanes(count, lanes)
            operands = self._pointer(address, filler.type), U32(1), wanted, filler
            return [Value(self, self.call(f"llvm.masked.load.{_suffix(filler.type)}.p0", filler.type, *operands))]

        return self.branch(count < lanes, some, lambda: [self.load(address, element, lanes)])[0]

    def store_some(self, address: Value, x: Value, count: Value) -> None:
        """The reverse of `load_padded`."""

        def some() -> None:
            # If it knows that the count is 1, LLVM 22 may store a word as wide as it was before `resize` narrowed it.
            wanted = self._first_lanes(self.opaque(count), lanes_of(x))
            operands = x.raw, self._pointer(address, x.raw.type), U32(1), wanted
            self.call(f"llvm.masked.store.{_suffix(x.raw.type)}.p0", ir.VoidType(), *operands)

        self.branch(count < lanes_of(x), some, lambda: self.store(address, x))

    def _first_lanes(self, count: Value, lanes: int) -> Any:
        return (self.iota(U32, lanes) < self.resize(count, 32)).raw

    def prefetch(self, address: Value) -> None:
        """Hint that memory will be read soon. Any address is safe."""
        self.call("llvm.prefetch.p0", ir.VoidType(), self._pointer(address, U8), U32(0), U32(3), U32(1))

    # Control flow. A body takes and returns the values that it carries, or returns None.

    def branch(self, condition: Value, rare: Callable[[], Any], usual: Callable[[], Any]) -> list[Value]:
        """The results of `rare()` if a scalar condition holds, else those of `usual()`."""
        builder, ends = self.builder, []
        with builder.if_else(condition.raw, likely=False) as arms:
            for arm, body in zip(arms, (rare, usual), strict=True):
                with arm:
                    ends.append((list(body() or ()), builder.block))
        merged = [Value(self, builder.phi(x.raw.type)) for x in ends[0][0]]
        for results, block in ends:
            for phi, x in zip(merged, results, strict=True):
                phi.raw.add_incoming(x.raw, block)
        return merged

    def _while(self, test: Callable[..., Value], body: Callable[..., Any], *state: Value, rare: bool) -> list[Value]:
        builder, entry = self.builder, self.builder.block
        head, inside, after = (builder.append_basic_block(name) for name in ("head", "inside", "after"))
        builder.branch(head)
        builder.position_at_end(head)
        carried = [Value(self, builder.phi(x.raw.type)) for x in state]
        jump = builder.cbranch(test(*carried).raw, inside, after)
        if rare:
            jump.set_weights([1, 1000])
        builder.position_at_end(inside)
        for phi, before, again in zip(carried, state, body(*carried), strict=True):
            phi.raw.add_incoming(before.raw, entry)
            phi.raw.add_incoming(again.raw, builder.block)
        back = builder.branch(head)
        # The loops are written as they should run, and unrolling them would only slow compilation.
        module = builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        identity = module.add_metadata([ir.MetaDataString(module, f"{builder.function.name}.{head.name}"), hint])
        identity.operands = (identity, hint)
        back.set_metadata("llvm.loop", identity)
        builder.position_at_end(after)
        return carried

    def loop(self, start: Any, stop: Value, step: Any, body: Callable[..., Any], *state: Value) -> list[Value]:
        """Do `state = body(i, *state)` for each `i` in `range(start, stop, step)`."""
        first = start if isinstance(start, Value) else self.constant(start, U64)

        def advance(index: Value, *carried: Value) -> list[Value]:
            results = body(index, *carried) or ()
            return [index + step, *results]

        return self._while(lambda index, *_: index < stop, advance, first, *state, rare=False)[1:]

    def count(self, start: Any, stop: Any, body: Callable[..., Any], *state: Value) -> list[Value]:
        return self.loop(start, stop, 1, body, *state)

    def all_of(self, stop: Value, step: int, body: Callable[[Value], Value]) -> Value:
        """As `all(body(i) for i in range(0, stop, step))`."""
        start, going = self.constant(0, U64), self.constant(1, word_type(1))
        return self._while(
            lambda i, going: going & (i < stop), lambda i, _: [i + step, body(i)], start, going, rare=False
        )[1]

    def repeat(self, step: Callable[..., tuple[Any, ...]], first: int, *state: Value) -> tuple[Any, ...]:
        def advance(k: Value, *carried: Value) -> list[Value]:
            return [k + 1, *step(self.splat(k, lanes_of(state[0])), *carried)]

        start = self.constant(first, U32)
        return tuple(self._while(lambda _, mask, *rest: self.any(mask), advance, start, *state, rare=True)[1:])
