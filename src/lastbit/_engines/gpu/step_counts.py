"""Advances step counts that live on the GPU, and derives each update's key and coefficients from them there."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ..._arithmetic.casts.sixteen_bits import widen_code
from ..._arithmetic.formats import FLOATS
from ..._arithmetic.optimizers.step_tables import RATE, Formulas, evaluate
from ..._arithmetic.symbolic import Value
from .compiler import Device, Tensor, ceiling, kernel, with_words
from .triton_ops import F64, U64, TritonOps

_UPDATES = 128


def column_words(columns: Sequence[np.ndarray]) -> np.ndarray:
    """The position of each column's first element and that of its last, and then the columns."""
    starts = accumulate(map(len, columns), initial=2 * len(columns))
    ends = [(start, start + len(column) - 1) for start, column in zip(starts, columns, strict=False)]
    return np.concatenate([np.array(ends, np.uint64), *(column.view(np.uint64) for column in columns)], axis=None)


@kernel
def _advance(formulas: Formulas, working: str, rate_dtype: str | None) -> Callable[..., None]:
    def body(ops: TritonOps, *arguments: Value) -> None:
        columns, updates, count, key0, key1, rate, mask, out = arguments
        update = ops.program() * _UPDATES + ops.iota(_UPDATES, 1)[0]
        inside, tables, zero = update < count, ops.array(columns, U64), update & 0
        fields = (
            ops.load(ops.array(updates, U64), count * i + update, inside) for i in range(2 + len(formulas.carried))
        )
        number, *addresses = fields
        places = [ops.array(address, F64) for address in addresses]
        done, *carried = (ops.load(place, zero, inside) for place in places)
        step = ops.resize(done, 64)

        def column(index: int) -> Value:
            start, last = ops.load(tables, 2 * index), ops.load(tables, 2 * index + 1)
            return ops.from_bits(ops.load(tables, start + ops.minimum(step & mask, last - start)))

        if rate_dtype is not None:
            bits = FLOATS[rate_dtype].bits
            code = ops.load(ops.array(rate, f"uint{bits}"), 0)
            rate = code if bits == 64 else widen_code(ops, rate_dtype, ops.resize(code, 32))
        inputs = {name: x for (name, _), x in zip(formulas.carried, carried, strict=True)}
        inputs[RATE] = ops.to_float64(ops.from_bits(rate))
        values = [ops.to_float(evaluate(ops, each, inputs, column), working) for each in formulas.coefficients]
        after = [done + 1.0, *(evaluate(ops, each, inputs, column) for _, each in formulas.carried)]
        words = [(key0 + number) & 0xFFFFFFFF, (key1 + step + 1) & 0xFFFFFFFF, *map(ops.bits_of, values)]
        ops.barrier()  # the compiler may have had several threads read one count
        for index, word in enumerate(words):
            ops.store(ops.array(out, U64), update * len(words) + index, word, inside)
        for place, x in zip(places, after, strict=True):
            ops.store(place, zero, x, inside)

    return with_words(body, 8)


def advance(
    device: Device,
    formulas: Formulas,
    columns: int,
    working: str,
    updates: np.ndarray,
    key: tuple[int, int],
    rate: Tensor | float,
    first: bool,
    out: int,
) -> None:
    """Count a step, and write a row of `pack_scalars` for each update at `out`.

    `updates` has a column for each: its parameter's number, and the addresses of its count and its other scalars,
    which are float64. `key` is that of parameter 0 at step 0. With `first`, the coefficients are those of step 1.
    """
    if isinstance(rate, float):
        dtype, word = None, int(np.float64(rate).view(np.uint64))
    else:
        word, dtype = device.hold(rate), device.dtype(rate)
    count, mask = updates.shape[1], 0 if first else 2**63 - 1
    words = columns, device.upload(updates.ravel()), count, *key, word, mask, out
    device.launch(_advance(formulas, working, dtype), ceiling(count, _UPDATES), *words)
