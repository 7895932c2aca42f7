"""Puts what is known of one or two traces into a verdict."""

import os
from typing import Any

import numpy as np

from ..._optimizers.host_step import ieee
from .causes import (
    PROBABLY,
    about_trace,
    arithmetic_of,
    exact_dialects,
    formula_differences,
    input_differences,
    order_of_decay,
    part_difference,
    rounding_differences,
    stated_differences,
    step_alike,
)
from .diagnosis import diagnose, differences
from .divergence import common_rows, compare_values
from .replay import Candidate
from .report import Explanation, Verdict
from .trace import Trace

TraceOrPath = Trace | str | os.PathLike[str]


def explain(a: TraceOrPath, b: TraceOrPath | None = None) -> Explanation:
    """Say why two runs differ, or which dialects reproduce one. A path is loaded with `Trace.load`.

    It replays each dialect's rule, and then single changes to them, on each trace's own gradients. Nothing depends on
    where a trace came from. If no rule fits, the causes say so.

    If no dialect gives a trace's bits, it tries formulas in float64, and accepts one whose distance from the trace is
    no more than rounding could cause. It starts from the dialects' formulas, and makes up to three of these changes:

    - Epsilon is inside or outside the root, before or after the correction, or inside Adamax's maximum.
    - Bias correction is missing from either moment or both, a step late, frozen, or outside the root. Or the second
      moment's uses beta1, or the betas are swapped.
    - The first moment is stale: taken from before the step's own gradient.
    - Weight decay is added to the gradient. Or it is decoupled, before or after the step, and scaled by the learning
      rate or not.
    - Momentum has the rate inside its buffer, or an averaging buffer, or is Nesterov's, or has Nadam's schedule.
    - AMSGrad takes its maximum before or after the correction.

    If a trace leaves out a hyper-parameter, it tries the common values. It can also estimate the learning rate, and one
    other hyper-parameter that has an uncommon value, to three digits. For an algorithm that has no rule here, such as
    RAdam, it still compares two runs' inputs and values. NaNs count as equal, and so do +0 and −0. It imports an
    installed library only if that library's square root may explain the bits.

    Decay after the step shortens each step by the learning rate times `weight_decay`. At AdamW's defaults that is 1e-5,
    as much as rounding beta2 to float32 can do. The verdict is then "rounding", and a cause says that late decay is
    probable, or not ruled out.

    >>> from lastbit.optim import Adam, record
    >>> runs = [record(Adam(1e-3, dialect=d, epsilon=1e-5), [0], [[1e-5]]) for d in ("torch", "keras3")]
    >>> explain(*runs).verdict
    'formula'
    """
    with ieee():
        return _explain_one(_trace(a)) if b is None else _explain_pair(_trace(a), _trace(b))


def assert_same_optimizer(a: TraceOrPath, b: TraceOrPath, *, exact: bool = False) -> None:
    """Raise `AssertionError`, with the explanation, unless two traces differ in rounding at most.

    With `exact`, they must be identical. It also raises if the traces show too little: if no weight moved to a finite
    value, or if one of them probably decays its weights after the step. `lastbit.optim.record` makes traces.
    """
    __tracebackhide__ = True
    first = _trace(a)
    explanation = explain(first, _trace(b))
    in_doubt = sum(cause.startswith(PROBABLY) for cause in explanation.causes) == 1
    if in_doubt or explanation.verdict not in (("identical",) if exact else ("identical", "rounding")):
        raise AssertionError(str(explanation))
    rows = first._value_rows
    if not (np.isfinite(rows) & (rows != first.start.reshape(-1))).any():
        raise AssertionError(
            "no weight moved to a finite value, so any two optimizers would agree; "
            "record them with finite gradients that are not zero, and steps that the dtype can hold"
        )


def _trace(given: Any) -> Trace:
    if not isinstance(given, Trace | str | os.PathLike):
        raise TypeError(f"expected a Trace or the path of one, not a {type(given).__name__}; `record` makes a Trace")
    return given if isinstance(given, Trace) else Trace.load(given)


def _explain_one(trace: Trace) -> Explanation:
    found = diagnose(trace)
    nearest = found.nearest
    name, causes = nearest.rule.dialect, about_trace("the run", trace, found)
    verdict: Verdict = "identical"
    if not found.fitting:
        verdict = "formula"
    elif changed := differences(found, found.fitting[0], nearest.formula):
        verdict = "formula"
        causes += [part_difference(part, found.fitting[0], nearest.formula, "the run", name) for part in changed]
    elif not nearest.complete:
        verdict = "formula"
        causes.append(f"hyper-parameters: the run is {name}'s algorithm with a hyper-parameter that {name} lacks")
    elif not found.exact:
        verdict = "rounding"
        causes += [*order_of_decay("the run", found), f"order of operations: {arithmetic_of('the run', found)}"]
    if found.trace.steps != trace.steps:
        verdict = "inputs"
    replayed = trace._value_rows
    if verdict != "identical":
        stated = Candidate(nearest.rule, nearest.settings, [*nearest.rates, *[nearest.rates[-1]] * trace.steps], True)
        replayed = np.array(list(stated.run(trace)))[-len(replayed) :]
    matches = exact_dialects(found) if verdict == "identical" else []
    return Explanation(
        verdict, causes, matches=matches, nearest=name, **compare_values(trace._value_rows, replayed, trace.steps)
    )


def _explain_pair(a: Trace, b: Trace) -> Explanation:
    gap, causes = compare_values(*common_rows(a, b)), input_differences(a, b)
    first = diagnose(a, like=b.optimizer)
    same = not causes and gap["step"] is None
    twins = same and (a.optimizer, a.hyperparameters) == (b.optimizer, b.hyperparameters)
    second = first if twins else diagnose(b, like=first.trace.optimizer)
    matches = [name for name in exact_dialects(first) if name in exact_dialects(second)]
    if same:
        return Explanation("identical", [], matches=matches, nearest=None, **gap)
    inputs = bool(causes) or first.trace.steps != second.trace.steps
    causes += about_trace("A", a, first) + about_trace("B", b, second)
    stated = stated_differences(first, second)
    causes += stated.values()
    formula = formula_differences(first, second, set(stated), (a.optimizer, b.optimizer))
    verdict: Verdict = "inputs" if inputs or stated else "formula" if formula else "rounding"
    if not (first.fitting and second.fitting) and verdict != "inputs" and not step_alike(first, second):
        verdict = "formula"
    elif not formula and (verdict == "rounding" or (first.fitting and second.fitting)):
        formula = rounding_differences(first, second, hypothetical=verdict == "inputs")
        formula = [*order_of_decay("A", first), *order_of_decay("B", second), *formula]
    return Explanation(verdict, causes + formula, matches=matches, nearest=None, **gap)
