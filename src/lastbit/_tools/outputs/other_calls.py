"""Calls a kernel again on the same values, as they are and in other layouts, and holds it to the same results."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..checks.layouts import other_layouts
from .allowance import Spread
from .calling import Kernel, same_bits
from .judge import judge
from .pairing import Pair, spill_row
from .report import OutputResult

_KEEPS_STATE = (
    "It is right at the first call, and wrong at the second. Look for a buffer that is not reset. "
    "If fn is meant to keep state, pass strided=False"
)


def failures_at_other_calls(kernel: Kernel, pairs: Sequence[Pair], spreads: Sequence[Spread]) -> list[OutputResult]:
    """The rows that fail at the first call at which any does."""

    def failures(results: list[np.ndarray] | None, pattern: str, detail: str) -> list[OutputResult]:
        if results is None:
            return []
        rows = [
            judge(pair.name, results[pair.ours], spread).row
            for pair, spread in zip(pairs, spreads, strict=True)
            if not same_bits(results[pair.ours], kernel.results[pair.ours])
        ]
        wrong = [replace(row, pattern=pattern, detail=detail) for row in rows if row.verdict == "fail"]
        return [*wrong, *map(spill_row, kernel.spills)]

    if rows := failures(kernel.again({}), "state", _KEEPS_STATE):
        return rows
    # One input at a time, since a kernel may refuse one's layout and ignore another's.
    for name, x in kernel.inputs.items() if not kernel.is_random else ():
        for layout in other_layouts(x):
            detail = f"It is wrong when {name} is {layout.words}"
            if rows := failures(kernel.again({name: layout.array}), "layout", detail):
                return rows
    return []
