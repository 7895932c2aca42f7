"""Runs a function of one matrix, compiled, on each matrix of a stack.

It sees bare pointers, with which Numba compiles far sooner than with arrays, and which cost nothing to pass on.
"""

import struct
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..compiler import kernel
from ..llvm_ops import F64, U64
from ..memory import address
from ..numba_compat import intrinsic, numba, register_jitable, types
from ..threads import split, thread_count

F = TypeVar("F", bound=Callable[..., Any])
Pointer = Any
"""Indexed as a list is, with no check and no negative indices."""
Number = Any
"""A float or a complex number, as the stack's dtype says."""

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}  # so a division by zero gives IEEE's result
# By the letters of this system's dtypes: that of int32 is "i" on Linux, and either "i" or "l" on Windows.
_ELEMENTS = {"d": types.float64, "D": types.complex128}
_ELEMENTS |= {letter: types.int32 for letter in "il" if np.dtype(letter) == np.int32}
_SHAPE_WORDS = 3


class Lines(NamedTuple):
    """One matrix of a stack."""

    start: Pointer
    number: int
    length: int
    step: int


def step(function: F) -> F:
    """Let routines call a function."""
    return register_jitable(**_OPTIONS)(function)


def for_complex(variant: Callable[..., Any]) -> Callable[[F], F]:
    """As `step`, but with another function where the first argument is complex. Only their annotations may differ."""

    def register(real: F) -> F:
        @wraps(real)
        def choose(*arguments: Any) -> Callable[..., Any]:
            return variant if isinstance(arguments[0], types.Complex) else real

        numba.extending.overload(real, jit_options=_OPTIONS, strict=False)(choose)
        return real

    return register


@intrinsic
def after(typing_context: Any, pointer: Any, count: Any) -> Any:
    """A pointer, moved on by some elements."""
    return pointer(pointer, types.int64), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@intrinsic
def place(typing_context: Any, pointer: Any) -> Any:
    """A pointer as an integer, for traced code."""
    return types.int64(pointer), lambda context, builder, signature, values: builder.ptrtoint(values[0], U64)


@step
def line(lines: Lines, index: int) -> Pointer:
    return after(lines.start, index * lines.step)


def _type_of(kind: str) -> Any:
    """A kind is "int", "float", or a dtype's letter followed by the array's rank."""
    if kind in ("int", "float"):
        return types.int64 if kind == "int" else types.float64
    element = _ELEMENTS[kind[0]]
    if kind[1] != "3":
        return types.CPointer(element)
    return types.NamedTuple([types.CPointer(element), *[types.int64] * _SHAPE_WORDS], Lines)


def _reader(kinds: tuple[str, ...]) -> Any:
    """A kernel function that gives one matrix's arguments, from the words that `_describe` lists."""
    every = types.Tuple([_type_of(kind) for kind in kinds])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, index = builder.inttoptr(values[0], U64.as_pointer()), values[1]
        words = (builder.load(builder.gep(table, [U64(n)])) for n in range((2 + _SHAPE_WORDS) * len(kinds)))

        def read(wanted: Any) -> Any:
            if isinstance(wanted, types.NamedTuple):
                return context.make_tuple(builder, wanted, [read(field) for field in wanted])
            if isinstance(wanted, types.CPointer):
                start = builder.add(next(words), builder.mul(next(words), index))
                return builder.inttoptr(start, context.get_value_type(wanted))
            return builder.bitcast(next(words), F64) if wanted == types.float64 else next(words)

        return context.make_tuple(builder, every, [read(wanted) for wanted in every])

    return intrinsic(lambda typing_context, table, index: (every(types.int64, types.int64), generate))


def _describe(arguments: tuple[Any, ...]) -> tuple[tuple[str, ...], list[int]]:
    kinds = []
    words: list[int] = []
    for x in arguments:
        if isinstance(x, np.ndarray):
            kinds.append(f"{x.dtype.char}{max(x.ndim, 2)}")
            words += address(x), x.strides[0]
            if x.ndim == 3:
                words += x.shape[1], x.shape[2], x.strides[1] // x.itemsize
            scattered = x.ndim > 1 and x.size and x.shape[-1] > 1 and x.strides[-1] != x.itemsize
            if scattered or len(x) != len(arguments[0]):
                raise ValueError(f"an array of {x.shape} and {x.strides} does not fit a stack of {len(arguments[0])}")
        elif isinstance(x, float):
            kinds.append("float")
            words += struct.unpack("q", struct.pack("d", x))
        else:
            kinds.append("int")
            words.append(x)
    return tuple(kinds), words


@kernel
def _for_each(routine: "Routine", kinds: tuple[str, ...]) -> Callable[..., None]:
    function = routine.function
    arguments = _reader(kinds)

    def run(table: int, start: int, stop: int) -> None:
        for index in range(start, stop):
            function(*arguments(table, index))

    return run


def _work(stack: np.ndarray) -> int:
    """About how many products a factorisation takes. Finishing a sum costs as much as some dozens."""
    return stack.size * (stack.shape[-1] + 64) // 8


class Routine:
    """A decorator. The function is called with arrays whose first axis is the stack's, and with numbers. Of an array
    with three axes it gets `Lines`, and of any other a pointer. The first argument is the one that sets the cost."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = step(function)

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    def __call__(self, *arguments: Any) -> None:
        kinds, words = _describe(arguments)
        table = np.array(words, np.int64)
        run = _for_each(self, kinds)
        stack = arguments[0]
        split(lambda start, stop: run(address(table), start, stop), len(stack), thread_count(_work(stack)))


def in_shares(task: Callable[[slice], None], stack: np.ndarray, count: int) -> None:
    """Share `count` independent lines or places of a stack among threads, unless they can have a matrix each."""
    threads = thread_count(_work(stack))
    split(lambda start, stop: task(slice(start, stop)), count, threads if len(stack) < threads else 1)
