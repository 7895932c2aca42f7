"""`assert_outputs`."""

import warnings
from collections.abc import Callable
from typing import Any

from ..gradients.report import UNCHECKED
from .check import check_outputs


def assert_outputs(
    fn: Callable[..., Any], inputs: Any, *, reference: Callable[..., Any], strict: bool = False, seed: int = 0
) -> None:
    """Raise AssertionError if `check_outputs(fn, inputs, reference=reference, seed=seed)` fails.

    A pass gives a RuntimeWarning if some arrays were out of reach.

    Args:
        strict: Raise on "imprecise" and "inconclusive" too. Otherwise they give a RuntimeWarning.

    >>> import numpy as np
    >>> assert_outputs(lambda x: x * x, np.float32([0.1, 0.2, 0.3]), reference=np.square)
    """
    __tracebackhide__ = True
    report = check_outputs(fn, inputs, reference=reference, seed=seed)
    if report.verdict == "fail" or (strict and not report):
        raise AssertionError(str(report))
    if not report or any(note.startswith(UNCHECKED) for note in report.notes):
        warnings.warn(str(report), RuntimeWarning, stacklevel=2)
