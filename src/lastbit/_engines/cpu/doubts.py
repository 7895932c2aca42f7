"""How a kernel lists the results that it could not certify, and how the last resort settles them."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._arithmetic.functions import last_resort
from ..._arithmetic.functions.intervals import Interval, Intervals
from ..._arithmetic.symbolic import Value
from .llvm_ops import LlvmOps, lanes_of
from .long_accumulator import round_exact
from .memory import address, words


def list_doubts(ops: LlvmOps, end: Value, doubt: Value, first: Value, count: Value) -> Value:
    """Append to a list the positions of those of the first `count` lanes that are in doubt. Returns its new end."""

    def rare() -> list[Value]:
        flags = ops.resize(ops.mask_bits(doubt), 64)

        def append(lane: Value, at: Value) -> list[Value]:
            ops.store(at, first + lane)
            return [at + ((flags >> lane) & 1) * 8]

        return ops.count(0, ops.minimum(count, lanes_of(doubt)), append, end)

    return ops.branch(ops.any(doubt), rare, lambda: [end])[0]


def new_list(capacity: int) -> np.ndarray:
    """Room for positions. Its pages cost nothing until they are written."""
    return np.empty(capacity + 1, np.int64)


# A list for small calls that want only the count. Threads may all write it at once, since none reads it.
MOST_UNREAD = 1 << 14
_UNREAD = new_list(MOST_UNREAD)
UNREAD = address(_UNREAD)


def round_intervals(
    enclose: Callable[[Intervals, np.ndarray], Sequence[Interval]], count: int, dtype: np.dtype
) -> np.ndarray:
    """Round some numbers, given what encloses those that it is asked for, at any precision."""
    out, waiting, digits = np.empty(count, dtype), np.arange(count), last_resort.FIRST_DIGITS
    while waiting.size:
        if digits > last_resort.MOST_DIGITS:
            raise ArithmeticError(f"a result is within {digits // 2} digits of a tie; please report the input")
        ends = [end for interval in enclose(Intervals(digits), waiting) for end in last_resort.ends(interval)]
        rounded = round_exact(ends, dtype)
        out[waiting] = rounded[::2]
        waiting, digits = waiting[words(rounded[::2]) != words(rounded[1::2])], 2 * digits
    return out
