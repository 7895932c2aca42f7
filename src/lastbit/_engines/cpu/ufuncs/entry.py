"""What every loop does around its own work, and how a kernel gives out the loop as a C function."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from ...._arithmetic.symbolic import Value
from ..llvm_ops import U32, U64, LlvmOps, traced

_VOID = ir.VoidType()


class Hosts(NamedTuple):
    """The addresses of what a loop calls. It is given these as an array of words.

    Attributes:
        stock: NumPy's own loop.
        in_python: The loop for a thread that flushes subnormals, and for any call that this one declines.
        read_key: Reads one of the thread's keys.
        key: The key that is not null while the thread has stepped out.
        take_errors: Returns the floating-point errors so far, and clears them.
        give_errors: Sets some of them.
        settle: Takes a list of doubts and their count, and writes their results.
    """

    stock: int
    in_python: int
    read_key: int
    key: int
    take_errors: int
    give_errors: int
    settle: int


class Outcome(NamedTuple):
    """The floating-point errors of a loop's results, and whether it has declined the call after all."""

    errors: Value
    declined: Value | bool = False


class Entry:
    """A loop's arguments: the addresses of its operands' pointers, of their lengths and of their steps."""

    def __init__(self, ops: LlvmOps, hosts: Value, arguments: Sequence[Value]) -> None:
        self.ops = ops
        self.arguments = arguments
        self._hosts = hosts

    def pointer(self, k: int) -> Value:
        return self.ops.load(self.arguments[0] + 8 * k, U64)

    def length(self, k: int) -> Value:
        return self.ops.load(self.arguments[1] + 8 * k, U64)

    def step(self, k: int) -> Value:
        return self.ops.load(self.arguments[2] + 8 * k, U64)

    def host(self, name: str) -> Value:
        return self.ops.load(self._hosts + 8 * Hosts._fields.index(name), U64)

    def call(self, name: str, *arguments: Value, result: ir.Type = _VOID) -> Value:
        builder, signature = self.ops.builder, ir.FunctionType(result, [x.raw.type for x in arguments])
        function = builder.inttoptr(self.host(name).raw, signature.as_pointer())
        return Value(self.ops, builder.call(function, [x.raw for x in arguments]))

    def take_errors(self) -> Value:
        return self.call("take_errors", result=U32)


def _keeps_subnormals(ops: LlvmOps) -> Value:
    """And rounds to nearest, as `ieee_mode` asks."""
    tiny = ops.from_bits(ops.opaque(ops.constant(1, U64)))
    return (ops.opaque(ops.bits_of(tiny + tiny)) != 0) & (1 + tiny == 1 - tiny)


def _write_loop(entry: Entry, work: Callable[[Entry], Outcome]) -> None:
    ops = entry.ops

    def call_if(condition: Value, name: str, *arguments: Value) -> None:
        def call() -> None:
            entry.call(name, *arguments)

        ops.branch(condition, call, lambda: None)

    def inside() -> None:
        earlier = entry.take_errors()  # NumPy may call a loop many times, and casts between, before it looks
        flushes = ~_keeps_subnormals(ops)

        def attempt() -> list[Value]:
            outcome = work(entry)
            return [earlier | outcome.errors, flushes | outcome.declined]

        def decline() -> list[Value]:
            entry.take_errors()  # the test itself underflowed
            return [earlier, flushes]

        errors, declined = ops.branch(flushes, decline, attempt)
        call_if(errors != 0, "give_errors", errors)
        call_if(declined, "in_python", *entry.arguments)

    def stock() -> None:
        entry.call("stock", *entry.arguments)

    stepped_out = entry.call("read_key", entry.host("key"), result=U64) != 0
    ops.branch(stepped_out | (entry.length(0) == 0), stock, inside)


def linker(work: Callable[[Entry], Outcome]) -> Callable[[int], int]:
    """A kernel that takes the address of some `Hosts`, which must stay there, and returns that of the loop."""

    @traced
    def link(ops: LlvmOps, hosts: Value) -> Value:
        module, name = ops.builder.module, ops.builder.function.name
        slot = ir.GlobalVariable(module, U64, f"{name}.hosts")
        slot.initializer = U64(0)
        slot.linkage = "internal"
        ops.builder.store(hosts.raw, slot)
        function = ir.Function(module, ir.FunctionType(_VOID, [U64] * 4), f"{name}.loop")
        function.linkage = "internal"
        inner = LlvmOps(ir.IRBuilder(function.append_basic_block()))
        arguments = [Value(inner, x) for x in function.args]
        _write_loop(Entry(inner, Value(inner, inner.builder.load(slot)), arguments), work)
        inner.builder.ret_void()
        return Value(ops, ops.builder.ptrtoint(function, U64))

    return lambda hosts: link(hosts)
