"""Assertions for test suites."""

from collections.abc import Sequence
from typing import Any

from ._tools.compare import compare
from ._tools.explain.verdict import assert_same_optimizer
from ._tools.gradients.assertion import assert_gradients
from ._tools.models.assertion import assert_same_model
from ._tools.outputs.assertion import assert_outputs

__all__ = [
    "assert_close",
    "assert_gradients",
    "assert_outputs",
    "assert_same_model",
    "assert_same_optimizer",
]


def assert_close(
    actual: Any,
    expected: Any,
    *,
    max_ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    strip_prefix: str | Sequence[str] = (),
    transpose: str | Sequence[str] = (),
) -> None:
    """Raise `AssertionError`, with a report, unless `lastbit.compare` finds everything within the tolerance.

    It also raises where there was nothing to measure: if an array is all NaN on both sides, or if there is no array.

    >>> assert_close([0.1 + 0.2], [0.3], max_ulps=1)
    """
    __tracebackhide__ = True
    report = compare(
        actual, expected, max_ulps=max_ulps, rtol=rtol, atol=atol, strip_prefix=strip_prefix, transpose=transpose
    )
    if not report:
        raise AssertionError(str(report))
    if report._doubts:
        doubts = ", and ".join(report._doubts)
        raise AssertionError(f"{doubts}, so nothing was measured there. If that is meant, assert lastbit.compare(...)")
