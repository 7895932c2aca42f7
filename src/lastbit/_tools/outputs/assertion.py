"""`assert_outputs`."""

from collections.abc import Callable
from typing import Any

from ..checks.verdicts import require_pass
from .check import check_outputs


def assert_outputs(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    reference: Callable[..., Any],
    strict: bool = True,
    seed: int = 0,
    precision: object = None,
    strided: bool = True,
) -> None:
    """Raise AssertionError, with the report, unless `check_outputs` gives "pass". The other arguments are as for that.

    Args:
        strict: With False, "imprecise" and "inconclusive" give a RuntimeWarning instead.

    >>> import numpy as np
    >>> assert_outputs(lambda x: x * x, np.float32([0.1, 0.2, 0.3]), reference=np.square)
    """
    __tracebackhide__ = True
    report = check_outputs(fn, inputs, reference=reference, seed=seed, precision=precision, strided=strided)
    require_pass(report.verdict, str(report), strict=strict)
