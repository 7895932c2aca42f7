"""Reads and writes the thread's floating-point control register."""

from collections.abc import Callable

from llvmlite import ir

from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .llvm_ops import U8, U32, U64, LlvmOps, traced


@kernel
def exchange(x86: bool) -> Callable[[int], int]:
    """Set the register, to IEEE's defaults if given -1, and return what it held."""

    def on_x86(ops: LlvmOps, wanted: Value) -> Value:
        slot = ops.scratch(4)
        pointer = ops.builder.inttoptr(slot.raw, U8.as_pointer())
        ops.call("llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
        before = ops.load(slot, U32)
        ops.store(slot, ops.resize(ops.select(wanted == -1, 0x1F80, wanted), 32))
        ops.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
        return before

    def on_arm(ops: LlvmOps, wanted: Value) -> Value:
        before = Value(ops, ops.call("llvm.aarch64.get.fpcr", U64))
        ops.call("llvm.aarch64.set.fpcr", ir.VoidType(), ops.select(wanted == -1, 0, wanted).raw)
        return before

    swap = traced(on_x86 if x86 else on_arm)
    return lambda wanted: swap(wanted)
