"""The verdicts of a check, and what an assertion does about each."""

import warnings
from collections.abc import Iterable
from typing import Literal

Verdict = Literal["pass", "fail", "imprecise", "inconclusive"]
SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "imprecise", "fail")

MOST_LEFT_OUT = 0.9
"""An output of which a larger part is NaN, or at a tie, has not been measured."""

_USERS_FRAME = 3
"""The stack level of the test, seen from `require_pass` inside an assertion."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The most severe of the verdicts. With none, nothing was checked, and that is no pass."""
    return max(verdicts, key=SEVERITY.index, default="inconclusive")


def require_pass(verdict: Verdict, message: str, *, strict: bool) -> None:
    """Raise AssertionError unless the verdict is "pass". Call it straight from the public assertion.

    With `strict=False`, "imprecise" and "inconclusive" give a RuntimeWarning instead.
    """
    __tracebackhide__ = True
    if verdict == "pass":
        return
    if strict or verdict == "fail":
        raise AssertionError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=_USERS_FRAME)
