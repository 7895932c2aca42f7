"""`assert_gradients`, which may judge each entry of the Jacobian by an absolute tolerance."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks.verdicts import Verdict, require_pass, worst
from .check import run_check
from .flat_function import entry
from .numerical import jacobian_column, repeatable_function, widest
from .report import Failure
from .user_function import UserFunction

_MOST_ENTRIES = 10_000_000
"""More would take many minutes."""
_BLOCK = 256
"""The columns of the Jacobian that are held at once."""
_MARGIN = 2
"""How many error estimates a numerical entry may be off by."""
_SIZELESS = ("layout", "nonlinear", "overwrites", "shape")


def assert_gradients(
    fn: Callable[..., Any], inputs: Any, *, strict: bool = True, atol: float | None = None, **options: Any
) -> None:
    """Raise AssertionError, with the report, unless `check_gradients(fn, inputs, **options)` gives "pass".

    Args:
        options: Those of `check_gradients`, such as `reference`.
        strict: With False, "imprecise" and "inconclusive" give a RuntimeWarning instead.
        atol: Judge by each entry of the Jacobian instead, and raise if one is further than this from the numerical
            one's margin of error. That takes dozens of calls for each input element, and more for each output.

    `atol` takes up to 10**7 entries, and cannot be used with `reference`.
    """
    __tracebackhide__ = True
    if atol is not None and not atol >= 0:
        raise ValueError(f"atol must be zero or more, not {atol!r}")
    if atol is not None and options.get("reference") is not None:
        raise ValueError("atol= judges by numerical derivatives, and reference= by its own; leave out one of them")
    report, user_fn, has_doubts = run_check(fn, inputs, exhaustive=atol is not None, **options)
    verdict = report.verdict
    message = str(report)
    # `atol` replaces the verdict on reverse mode's values. Faults of other kinds have no size to compare with it.
    other = [r for r in report.inputs if r.failure and (r.mode != "reverse" or r.failure.pattern in _SIZELESS)]
    if atol is not None and report.inputs and not other:
        failure, blind = _largest_difference(user_fn, options.get("seed", 0), atol)
        if failure:
            raise AssertionError(f"Gradient check: fail\n{failure}")
        floor: Verdict = "inconclusive" if has_doubts or blind else "pass"
        verdict = worst([floor, *(row.verdict for row in report.inputs if row.mode != "reverse")])
        if blind:
            message = f"atol= could not judge {blind:,} entries, which have no numerical value.\n{message}"
    require_pass(verdict, message, strict=strict)


def _largest_difference(user_fn: UserFunction, seed: int, atol: float) -> tuple[Failure | None, int]:
    """The Jacobian's worst entry, if it is beyond `atol`, and how many entries have no numerical value.

    It is held a block of columns at a time.
    """
    largest = atol
    failure = None
    blind = 0
    with user_fn.replay_randomness(seed):
        own = repeatable_function(user_fn)
        if own.x.size * own.y.size > _MOST_ENTRIES:
            raise ValueError(
                f"atol= compares {own.x.size:,} × {own.y.size:,} entries one by one, and the limit is "
                f"{_MOST_ENTRIES:,}; use smaller inputs, or leave out atol="
            )
        rows = np.flatnonzero(np.isfinite(own.y))
        for slot in own.inputs:
            for start in range(slot.span.start, slot.span.stop, _BLOCK):
                places = range(start, min(start + _BLOCK, slot.span.stop))
                with widest(own) as wide:
                    columns = [jacobian_column(wide, slot, place) for place in places]
                block = np.array([c.value for c in columns])
                margin = _MARGIN * np.array([c.error for c in columns])
                blind += int(np.isinf(margin[np.isfinite(own.x[places])][:, rows]).sum())
                for row in map(int, rows):
                    g = own.gradient(np.eye(1, own.y.size, row)[0])[places]
                    differences = np.nan_to_num(np.abs(g - block[:, row]), nan=np.inf, posinf=np.inf)
                    differences[differences <= atol + margin[:, row]] = 0
                    k = int(differences.argmax())
                    if differences[k] > largest:
                        largest = differences[k]
                        detail = f"They differ by {differences[k]:.3g}, and atol is {atol:g}"
                        where = entry(own, places[k], row)
                        failure = Failure(
                            slot.name, None, detail, **where, analytic=float(g[k]), numerical=float(block[k, row])
                        )
    return failure, blind
