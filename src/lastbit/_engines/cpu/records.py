"""Kernels whose many arguments have names."""

from collections.abc import Callable
from typing import Any

from numba import types

from ..._arithmetic.symbolic import Value
from .llvm_ops import LlvmOps, traced


def taking(*records: Any) -> Callable[[Callable[..., Value | None]], Callable[..., int]]:
    """Make `body(ops, *records)` the source of a `kernel`. Each record is a NamedTuple of integers, which the body
    sees as words. The kernel takes them joined, as in `run(first + second)`."""

    def source(body: Callable[..., Value | None]) -> Callable[..., int]:
        @traced
        def call(ops: LlvmOps, *words: Value) -> Value | None:
            rest = iter(words)
            return body(ops, *(record._make(next(rest) for _ in record._fields) for record in records))

        def run(fields: tuple[int, ...]) -> int:
            return call(*fields)

        count = sum(len(record._fields) for record in records)
        vars(run)["argument_types"] = (types.UniTuple(types.int64, count),)
        return run

    return source
