"""Kernels that take their many arguments in one tuple."""

from collections.abc import Callable
from typing import Any

from ..._arithmetic.symbolic import Value
from .llvm_ops import LlvmOps, traced
from .numba_compat import types

Body = Callable[..., Value | None]


def taking_words(count: int) -> Callable[[Body], Callable[..., int]]:
    """Make `body(ops, *words)` the source of a `kernel`, which takes a tuple of this many integers."""

    def source(body: Body) -> Callable[..., int]:
        call = traced(body)

        def run(words: tuple[int, ...]) -> int:
            return call(*words)

        vars(run)["argument_types"] = (types.UniTuple(types.int64, count),)
        return run

    return source


def taking(*records: Any) -> Callable[[Body], Callable[..., int]]:
    """As `taking_words`, for `body(ops, *records)`. Each record is a NamedTuple of integers, which the body sees as
    words. The kernel takes them joined, as in `run(first + second)`."""

    def source(body: Body) -> Callable[..., int]:
        @taking_words(sum(len(record._fields) for record in records))
        def with_names(ops: LlvmOps, *words: Value) -> Value | None:
            rest = iter(words)
            return body(ops, *(record._make(next(rest) for _ in record._fields) for record in records))

        return with_names

    return source
