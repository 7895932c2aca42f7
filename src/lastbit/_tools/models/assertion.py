"""`assert_same_model`."""

from collections.abc import Mapping
from typing import Any

from ..checks.verdicts import require_pass
from .compare import run


def assert_same_model(
    actual: Any,
    expected: Any,
    inputs: Any = None,
    *,
    strict: bool = True,
    pairs: Mapping[str, str] | None = None,
    precision: str | None = None,
    isolate: bool | None = None,
) -> None:
    """Raise AssertionError, with the report, unless `compare_models` gives "pass".

    Args:
        strict: With False, "imprecise" and "inconclusive" give a RuntimeWarning instead.

    >>> assert_same_model(lambda x: x + x + x, lambda x: 3 * x, (np.linspace(0, 1, 50),))
    """
    __tracebackhide__ = True
    report = run(actual, expected, inputs, pairs, precision, isolate)
    require_pass(report.verdict, str(report), strict=strict)
