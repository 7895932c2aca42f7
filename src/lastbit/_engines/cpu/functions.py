"""Correctly rounded element-wise functions: a pass in float64, one in two words, and then the last resort."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..._arithmetic.formats import FLOATS, Format
from ..._arithmetic.functions import last_resort
from ..._arithmetic.functions.estimates import FAST_FORMATS, round_fast
from ..._arithmetic.functions.multiword import Multiword
from ..._arithmetic.functions.rules import RULES
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .doubts import MOST_UNREAD, UNREAD, list_doubts, new_list, round_intervals
from .elements import reals_of
from .llvm_ops import LlvmOps, traced, word_type
from .memory import address, new_array
from .multiword import BLOCK, as_float64, evaluate, round_planes
from .threads import split, thread_count

# Several of the CPU's vectors, so that one's polynomial runs while another's waits.
_LANES = 32
_CHUNK = 1 << 18
# In the time of one element of a sum: an element in one word, and in two.
_FAST_COST, _SLOW_COST = 4, 32

Argument = np.ndarray | float
"""A contiguous vector, or one number for all the elements."""


@kernel
def _fast_pass(name: str, format: Format, constants: tuple[bool, ...]) -> Callable[..., int]:
    """An argument is the address of elements in the format, or if it is constant, the bits of a float64."""
    width, codes = format.bits // 8, word_type(format.bits)

    @traced
    def run(ops: LlvmOps, x: Value, y: Value, out: Value, start: Value, stop: Value, doubts: Value) -> Value:
        def step(i: Value, end: Value) -> list[Value]:
            count, offset = stop - i, i * width

            def read(at: Value) -> Value:
                ops.prefetch(at + 1024)
                ops.prefetch(at + 1088)
                return reals_of(ops, format, ops.load_padded(at, codes, _LANES, count))

            pairs = zip((x, y), constants, strict=False)
            arguments = (ops.splat(ops.from_bits(a), _LANES) if fixed else read(a + offset) for a, fixed in pairs)
            code, doubt = round_fast(ops, format, RULES[name](Multiword(ops, 1), *arguments))
            ops.store_some(out + offset, code, count)
            return [list_doubts(ops, end, doubt, i, count)]

        return (ops.loop(start, stop, _LANES, step, doubts)[0] - doubts) >> 3

    return lambda x, y, out, start, stop, doubts: run(x, y, out, start, stop, doubts)


@kernel
def _looker(bits: int) -> Callable[..., int]:
    @traced
    def run(ops: LlvmOps, x: Value, table: Value, out: Value, start: Value, stop: Value) -> None:
        def one(i: Value) -> None:
            code = ops.resize(ops.load(x + i * (bits // 8), word_type(bits)), 64)
            ops.store(out + i * (bits // 8), ops.load(table + code * (bits // 8), word_type(bits)))

        def eight(i: Value) -> None:
            for k in range(8):
                one(i + k)

        end = stop - ((stop - start) & 7)
        ops.loop(start, end, 8, eight)
        ops.count(end, stop, one)

    return lambda x, table, out, start, stop: run(x, table, out, start, stop)


def last_resort_of(name: str, arguments: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The results for float64 vectors of arguments. Hard cases tend to repeat, as the neighbours of 1 do."""
    distinct, places = np.unique(np.stack(arguments, 1), return_inverse=True, axis=0)
    function = last_resort.FUNCTIONS[name]
    found = round_intervals(
        lambda on, asked: [function(on, *x) for x in distinct[asked].tolist()], len(distinct), dtype
    )
    return found[places.reshape(-1)]


def _pick(arguments: Sequence[Argument], places: np.ndarray | slice) -> list[Argument]:
    return [x if isinstance(x, float) else x[places] for x in arguments]


def in_two_words(name: str, arguments: Sequence[Argument], out: np.ndarray) -> np.ndarray:
    """Fill a vector with correctly rounded results, from the second pass on."""
    doubts = np.concatenate(
        [
            start + round_planes(evaluate(name, part.shape, _pick(arguments, slice(start, start + BLOCK))), part)
            for start in range(0, out.size, BLOCK)
            for part in [out[start : start + BLOCK]]
        ]
    )
    if doubts.size:
        hard = [as_float64(np.broadcast_to(x, doubts.shape)) for x in _pick(arguments, doubts)]
        out[doubts] = last_resort_of(name, hard, out.dtype)
    return out


@cache
def _table(name: str, dtype: np.dtype) -> np.ndarray:
    """The result for each code. A format of under a byte ignores the bits above its own."""
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}") & ((1 << FLOATS[dtype.name].bits) - 1)
    return in_two_words(name, [codes.view(dtype)], np.empty(codes.size, dtype))


@cache
def _route(name: str, dtype: np.dtype, sources: tuple[np.dtype | None, ...]) -> Callable[..., int] | np.ndarray | None:
    """A fast kernel or a table, if there is one for arrays of these dtypes. None stands for a constant."""
    if any(source is not None and source != dtype for source in sources):
        return None
    if len(sources) == 1 and dtype.itemsize <= 2:
        return _table(name, dtype)
    format = FLOATS[dtype.name]
    return _fast_pass(name, format, tuple(x is None for x in sources)) if format in FAST_FORMATS else None


def planned(name: str, like: np.ndarray) -> Callable[[int, int], int] | None:
    """For small contiguous arrays of one dtype: a function of their addresses, which returns the count of doubts."""
    size = like.size
    if size > MOST_UNREAD or not like.flags.c_contiguous:
        return None
    route = _route(name, like.dtype, (like.dtype,))
    if isinstance(route, np.ndarray):
        look_up, table = _looker(8 * like.itemsize), address(route)
        return lambda x, out: look_up(x, table, out, 0, size)
    return route and (lambda x, out: route(x, x, out, 0, size, UNREAD))


def _as_argument(x: np.ndarray | float) -> Argument:
    if isinstance(x, float):
        return x
    if x.size > 1 and not any(x.strides):
        return as_float64(x.flat[:1]).item()
    return np.ascontiguousarray(x, None if x.dtype.isnative else x.dtype.newbyteorder("=")).reshape(-1)


def apply_function(
    name: str, given: Sequence[np.ndarray | float], shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """One of `RULES`, of numbers and of arrays of the shape. Integers must be exact in float64."""
    result = new_array(shape, dtype)
    if not result.size:
        return result
    out, arguments = result.reshape(-1), [_as_argument(x) for x in given]
    if all(isinstance(x, float) for x in arguments):
        out[:] = in_two_words(name, arguments, np.empty(1, dtype))
        return result
    route = _route(name, dtype, tuple(None if isinstance(x, float) else x.dtype for x in arguments))
    places = [np.float64(x).view(np.int64).item() if isinstance(x, float) else address(x) for x in arguments]

    def piece(start: int, stop: int) -> None:
        if isinstance(route, np.ndarray):
            _looker(8 * dtype.itemsize)(places[0], address(route), address(out), start, stop)
            return
        listed = new_list(min(stop - start, _CHUNK))
        for first in range(start, stop, _CHUNK):
            last = min(first + _CHUNK, stop)
            if route is None:
                in_two_words(name, _pick(arguments, slice(first, last)), out[first:last])
            elif count := route(places[0], places[-1], address(out), first, last, address(listed)):
                out[listed[:count]] = in_two_words(name, _pick(arguments, listed[:count]), np.empty(count, dtype))

    split(piece, out.size, thread_count(out.size * (_SLOW_COST if route is None else _FAST_COST)))
    return result
