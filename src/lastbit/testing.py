"""Assertions for test suites."""

import warnings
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

    A pass that shows little gives a RuntimeWarning: if the default tolerance would also pass zeros, if an array is
    all NaN on both sides, or if there is no array at all.

    >>> assert_close([0.1 + 0.2], [0.3], max_ulps=1)
    """
    __tracebackhide__ = True
    report = compare(
        actual, expected, max_ulps=max_ulps, rtol=rtol, atol=atol, strip_prefix=strip_prefix, transpose=transpose
    )
    if not report:
        raise AssertionError(str(report))
    for doubt in report._doubts:
        warnings.warn(f"assert_close passed, but {doubt}", RuntimeWarning, stacklevel=2)
