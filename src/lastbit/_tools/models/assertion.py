"""`assert_same_model`."""

import warnings
from collections.abc import Mapping
from typing import Any

from .compare import run


def assert_same_model(
    actual: Any,
    expected: Any,
    inputs: Any = None,
    *,
    strict: bool = False,
    pairs: Mapping[str, str] | None = None,
    precision: str | None = None,
) -> None:
    """Raise AssertionError, with the report, if `compare_models` finds a layer that differs by more than rounding.

    It also raises if no outputs could be paired.

    Args:
        strict: Raise on "inconclusive" too. Otherwise that gives a RuntimeWarning.

    >>> assert_same_model(lambda x: x + x + x, lambda x: 3 * x, (np.linspace(0, 1, 50),))
    """
    __tracebackhide__ = True
    report = run(actual, expected, inputs, pairs, precision)
    if report:
        return
    if strict or report.verdict != "inconclusive" or report.resolution == float("inf"):
        raise AssertionError(str(report))
    warnings.warn(str(report), RuntimeWarning, stacklevel=2)
