"""Puts what is known of one or two traces into a verdict and words."""

import os
from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import DIALECTS
from ..._frameworks.recording import OTHER
from ..._optimizers.host_step import ieee
from ..compare import ulp_distance
from .decay import late_decay
from .diagnosis import Diagnosis, alike, diagnose, differences
from .formulas import SWITCHES, Formula, predictions
from .replay import VARIANTS, Candidate, unequal
from .report import Divergence, Explanation, Verdict
from .rule_text import expressions
from .trace import Trace

TraceOrPath = Trace | str | os.PathLike[str]

# A dialect that misses fewer values than this may be the true one, and another's match luck.
_DECISIVE = 5
_PROBABLY = "kind of decay, probably"
_TOPICS = {
    "epsilon_place": "where epsilon sits",
    "bias": "bias correction",
    "moment": "first moment",
    "peak": "AMSGrad's maximum",
    "decay": "kind of decay",
    "buffer": "momentum",
    "schedule": "momentum schedule",
    "initial_accumulator": "initial accumulator",
    "weight_decay": "weight decay",
    "rate_factor": "learning rate",
}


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
    in_doubt = sum(cause.startswith(_PROBABLY) for cause in explanation.causes) == 1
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
    name, causes = nearest.rule.dialect, _about_trace("the run", trace, found)
    verdict: Verdict = "identical"
    if not found.fitting:
        verdict = "formula"
    elif changed := differences(found, found.fitting[0], nearest.formula):
        verdict = "formula"
        causes += [_difference(part, found.fitting[0], nearest.formula, "the run", name) for part in changed]
    elif not nearest.complete:
        verdict = "formula"
        causes.append(f"hyper-parameters: the run is {name}'s algorithm with a hyper-parameter that {name} lacks")
    elif not found.exact:
        verdict = "rounding"
        causes += [*_order_of_decay("the run", found), f"order of operations: {_arithmetic('the run', found)}"]
    if found.trace.steps != trace.steps:
        verdict = "inputs"
    replayed = trace._value_rows
    if verdict != "identical":
        stated = Candidate(nearest.rule, nearest.settings, [*nearest.rates, *[nearest.rates[-1]] * trace.steps], True)
        replayed = np.array(list(stated.run(trace)))[-len(replayed) :]
    matches = _dialects(found) if verdict == "identical" else []
    return Explanation(
        verdict, causes, matches=matches, nearest=name, **_compare_values(trace._value_rows, replayed, trace.steps)
    )


def _explain_pair(a: Trace, b: Trace) -> Explanation:
    gap, causes = _compare_values(*_common_rows(a, b)), _input_differences(a, b)
    first = diagnose(a, like=b.optimizer)
    same = not causes and gap["step"] is None
    twins = same and (a.optimizer, a.hyperparameters) == (b.optimizer, b.hyperparameters)
    second = first if twins else diagnose(b, like=first.trace.optimizer)
    matches = [name for name in _dialects(first) if name in _dialects(second)]
    if same:
        return Explanation("identical", [], matches=matches, nearest=None, **gap)
    inputs = bool(causes) or first.trace.steps != second.trace.steps
    causes += _about_trace("A", a, first) + _about_trace("B", b, second)
    stated = _stated_differences(first, second)
    causes += stated.values()
    formula = _formula_differences(first, second, set(stated), (a.optimizer, b.optimizer))
    verdict: Verdict = "inputs" if inputs or stated else "formula" if formula else "rounding"
    if not (first.fitting and second.fitting) and verdict != "inputs" and not _step_alike(first, second):
        verdict = "formula"
    elif not formula and (verdict == "rounding" or (first.fitting and second.fitting)):
        formula = _rounding(first, second, hypothetical=verdict == "inputs")
        formula = [*_order_of_decay("A", first), *_order_of_decay("B", second), *formula]
    return Explanation(verdict, causes + formula, matches=matches, nearest=None, **gap)


def _dialects(found: Diagnosis) -> list[str]:
    return [name for name in DIALECTS if any(candidate.rule.dialect == name for candidate in found.exact)]


def _shortest_decimal(x: Any) -> float:
    """The shortest decimal that is this value in its dtype."""
    return float(str(x) if x.dtype.name != "bfloat16" else x)


def _common_rows(a: Trace, b: Trace) -> tuple[np.ndarray, np.ndarray, int]:
    """The values of the steps that both traces have, and the number of the last of those."""
    last = min(a.steps, b.steps)
    if a.start.size != b.start.size or any(not t._stepwise and t.steps != last for t in (a, b)):
        return a._value_rows[:0], a._value_rows[:0], 0
    count = last if a._stepwise and b._stepwise else 1
    return a._value_rows[:last][-count:], b._value_rows[:last][-count:], last


def _compare_values(a: np.ndarray, b: np.ndarray, last: int) -> dict[str, Any]:
    ulps, first = ulp_distance(a, b), last - len(a) + 1
    divergence = [Divergence(first + t, float(row.max()), int(np.count_nonzero(row))) for t, row in enumerate(ulps)]
    if not ulps.any():
        return {"step": None, "element": None, "values": None, "divergence": divergence}
    t, element = divmod(int(np.argmax(ulps > 0)), a.shape[1])
    values = _shortest_decimal(a[t, element]), _shortest_decimal(b[t, element])
    return {"step": first + t, "element": element, "values": values, "divergence": divergence}


def _input_differences(a: Trace, b: Trace) -> list[str]:
    causes = []
    if a.dtype != b.dtype:
        causes.append(f"dtype: A ran in {a.dtype}, B in {b.dtype}")
    if a.steps != b.steps:
        causes.append(f"steps: A took {a.steps} steps, B {b.steps}")
    if a.start.size != b.start.size:
        return [*causes, f"start: A has {a.start.size} elements, B {b.start.size}"]
    count = min(a.steps, b.steps)
    for topic, words, x, y in (
        ("start", "different values at the start", a.start.reshape(1, -1), b.start.reshape(1, -1)),
        ("gradients", "different gradients", a._gradient_rows[:count], b._gradient_rows[:count]),
    ):
        if (gap := _compare_values(x, y, len(x)))["step"]:
            place = f"step {gap['step']}, " * (topic == "gradients") + f"element {gap['element']}"
            causes.append(
                f"{topic}: A and B had {words}, first at {place}: {gap['values'][0]} against {gap['values'][1]}"
            )
    return causes


def _about_trace(who: str, stated: Trace, found: Diagnosis) -> list[str]:
    """Findings that concern one trace, whatever it is compared with."""
    causes = []
    if found.trace.steps != stated.steps:
        causes.append(f"steps: the values of {who} are the state after {found.trace.steps} steps, not {stated.steps}")
    other = stated.optimizer.removeprefix(OTHER) if stated.optimizer != found.trace.optimizer else None
    if other and not found.fitting:
        causes.append(
            f"no rule fits {who}: lastbit has none for {other}, and it is not one of the known optimizers with any of "
            "the changes that were tried"
        )
    elif not found.fitting:
        causes.append(
            f"no rule fits {who}: no dialect's {stated.optimizer} explains it, nor do the changes that were tried; "
            "check its gradients and hyper-parameters, and look for clipping or a schedule"
        )
    elif printed := found.fitting[0]["printed"]:
        kept = f"{printed} decimals" if printed > 0 else f"{-printed} significant digits"
        causes.append(
            f"printing: the values of {who} have only {kept}, which hides small differences; write them in full"
        )
    if other and found.fitting:
        causes.append(f"name: {other}, the optimizer of {who}, is a form of {found.trace.optimizer}")
    return causes


def _order_of_decay(who: str, found: Diagnosis) -> list[str]:
    """Decay after the step, where its effect is too small to change the verdict."""
    if found.exact or found.variant or found.as_printed or not found.fitting:
        return []
    formula, rates = found.fitting[0], found.nearest.rates
    if not (evidence := late_decay(found.trace, formula, rates)):
        return []
    size = f"{max(rates) * formula['weight_decay']:.2g}"
    words = {
        "likely": f"{_PROBABLY}: in {who}, {SWITCHES['decay']['after']}. Its steps are shorter by the "
        f"{size} that this gives, but rounded constants can do as much",
        "possible": f"not ruled out: in {who}, weight decay may come before or after the step, which changes the step "
        f"by only {size} of its size",
    }
    return [f"{words[evidence]}; to be sure, record it with a larger learning rate and weight_decay"]


def _stated_differences(first: Diagnosis, second: Diagnosis) -> dict[str, str]:
    """Hyper-parameters that someone set differently, as opposed to two libraries' defaults."""
    causes = {}
    count = min(first.trace.steps, second.trace.steps)
    rates = [np.array(found.nearest.rates[:count]) for found in (first, second)]
    for name in {"learning_rate": None, **first.trace.hyperparameters}:
        if name == "learning_rate":
            t = int(np.argmax(np.float32(rates[0]) != np.float32(rates[1])))
            x, y, when = float(rates[0][t]), float(rates[1][t]), f" at step {t + 1}" * (t > 0)
        elif name == "other":
            ours, theirs = (found.trace.hyperparameters.get(name, {}) for found in (first, second))
            for key in ours:
                if theirs.get(key, ours[key]) != ours[key]:
                    causes[key] = f"hyper-parameters: {key} is {ours[key]} in A, but {theirs[key]} in B"
            continue
        else:
            x, when = first.trace.hyperparameters[name], ""
            y = second.trace.hyperparameters.get(name, x)
        if not alike(x, y) and (when or not _are_defaults(name, (first, x), (second, y))):
            causes[name] = f"hyper-parameters: {name} is {x} in A, but {y} in B{when}"
    return causes


def _are_defaults(name: str, *sides: tuple[Diagnosis, Any]) -> bool:
    """Whether each side's value is the default of a dialect that fits it, and no one dialect reproduces both."""

    def default(candidate: Candidate) -> Any:
        return candidate.rule.learning_rate if name == "learning_rate" else candidate.rule.defaults.get(name)

    def likely(found: Diagnosis) -> list[Candidate]:
        return [c for c in found.misses if c in found.exact or c.formula in found.fitting or c is found.nearest]

    (first, _), (second, _) = sides
    if name == "learning_rate" and set(_dialects(first)) & set(_dialects(second)):
        return False
    defaults = [
        {c.rule.dialect for c in likely(found) if default(c) is not None and alike(default(c), value)}
        for found, value in sides
    ]
    return all(defaults) and not (_dialects(first) == _dialects(second) and len(_dialects(first)) == 1)


def _formula_differences(first: Diagnosis, second: Diagnosis, stated: set[str], called: tuple[str, str]) -> list[str]:
    """`called` has the traces' own names for their optimizers, which stand where no rule fits."""
    names = [
        found.trace.optimizer if found.fitting else name.removeprefix(OTHER)
        for found, name in zip((first, second), called, strict=True)
    ]
    # Two optimizers that lastbit does not know may be one under two names.
    unknown = not (first.fitting or second.fitting) and all(name.startswith(OTHER) for name in called)
    if names[0] != names[1] and set(names) != {"adam", "adamw"} and not (unknown and _step_alike(first, second)):
        return [f"optimizer: A is {names[0]}, B is {names[1]}"]
    causes = []
    rates = first.nearest.rates[0], second.nearest.rates[0]
    if "learning_rate" not in stated and not alike(*rates):
        causes.append(f"defaults: the default learning rate is {rates[0]} in A, but {rates[1]} in B")
    if not (first.fitting and second.fitting):
        return causes
    x, y = _closest_formulas(first, second)
    for part in differences(first, x, y):
        if part not in stated:
            default = part not in SWITCHES and _are_defaults(part, (first, x[part]), (second, y[part]))
            causes.append("defaults, " * default + _difference(part, x, y, "A", "B"))
    return causes


def _closest_formulas(first: Diagnosis, second: Diagnosis) -> tuple[Formula, Formula]:
    """A formula for each side, differing only where the traces show that they must."""
    pairs = [(x, y) for x in first.fitting for y in second.fitting]
    changes = [differences(first, x, y, sift=False) for x, y in pairs]
    # One strength of decay, applied in two ways, is likelier than two strengths whose ratio is the learning rate.
    x, y = min(zip(pairs, changes, strict=True), key=lambda item: (len(item[1]), "weight_decay" in item[1]))[0]
    if _excludes_dialects_of(first, second) and _excludes_dialects_of(second, first):
        return x, y
    x, y = x, _borrow_parts(second, y, x)
    return _borrow_parts(first, x, y), y


def _excludes_dialects_of(found: Diagnosis, other: Diagnosis) -> bool:
    """Whether a dialect gives this trace's bits, and those that give the other trace's plainly do not."""
    theirs = [count for candidate, count in found.misses.items() if candidate.rule.dialect in _dialects(other)]
    return bool(found.exact and other.exact) and min(theirs, default=_DECISIVE) >= _DECISIVE


def _borrow_parts(found: Diagnosis, formula: Formula, target: Formula) -> Formula:
    """`formula` with as many of `target`'s parts as the trace allows. What a trace states and obeys stays."""
    stated = found.trace.hyperparameters
    parts = [part for part in differences(found, formula, target, sift=False) if formula[part] != stated.get(part)]
    if not parts:
        return formula
    trials: list[Formula] = [
        {**formula, **{part: target[part] for part in parts}},
        *({**formula, part: target[part]} for part in parts),
    ]
    whole, *single = found.fits(trials)
    return (
        trials[0]
        if whole
        else {**formula, **{part: target[part] for part, ok in zip(parts, single, strict=True) if ok}}
    )


def _difference(part: str, x: Formula, y: Formula, first: str, second: str) -> str:
    topic = _TOPICS.get(part, part)
    if part in SWITCHES:
        return f"{topic}: in {first}, {SWITCHES[part][x[part]]}; in {second}, {SWITCHES[part][y[part]]}"
    if part == "rate_factor":
        return (
            f"{topic}: {first} steps at {x[part]:g} times the rate that the trace states, {second} at {y[part]:g} times"
        )
    words = f"{topic}: {first} uses {part} = {x[part]}, {second} uses {y[part]}"
    if part == "weight_decay" and not (x[part] and y[part]):
        who, formula = (first, x) if x[part] else (second, y)
        words += f"; in {who}, {SWITCHES['decay'][formula['decay']]}"
    return words


def _step_alike(first: Diagnosis, second: Diagnosis) -> bool:
    """With no rule to go by: whether the two traces' steps agree within the nearest formula's rounding."""
    if first.trace._stepwise != second.trace._stepwise:
        return False
    formulas, rates = [first.nearest.formula], first.nearest.rates
    if first.trace.optimizer != second.trace.optimizer:
        return False
    runs = (predictions(found.trace, formulas, rates) for found in (first, second))
    return all(
        np.all((abs((a - a_value) - (b - b_value)) <= a_slack + b_slack) | ~unequal(a, b))
        for (a, a_value, a_slack), (b, b_value, b_slack) in zip(*runs, strict=True)
    )


def _arithmetic(who: str, found: Diagnosis) -> str:
    nearest = found.nearest
    name = nearest.rule.dialect
    if found.exact:
        return f"{who} has the bits of {', '.join(_dialects(found))}" + ", with this CPU's square root" * nearest.native
    if found.variant is not None:
        return f"{who} has the bits of {name}, except that {VARIANTS[found.variant.engine]}"
    if found.as_printed:
        return f"{who} has the values of {', '.join(c.rule.dialect for c in found.as_printed)}, printed to 8 decimals"
    size = found.trace.values.size
    if not found.fitting or found.misses[nearest] > size:
        return f"{who} has the bits of no dialect"
    return f"{who} is nearest to {name}, which gives all but {found.misses[nearest]} of its {size} values"


def _rounding(first: Diagnosis, second: Diagnosis, hypothetical: bool) -> list[str]:
    shared = [name for name in _dialects(first) if name in _dialects(second)]
    lead = "on equal inputs only rounding is left, from the " * hypothetical + "order of operations"
    if shared and hypothetical:
        return [f"on equal inputs only rounding is left, if that: both have the bits of {', '.join(shared)}"]
    causes = [f"{lead}: {_arithmetic('A', first)}; {_arithmetic('B', second)}"]
    if first.exact and second.exact and not shared:
        x, y = expressions(first.nearest), expressions(second.nearest)
        differing = [name for name in x if name in y and x[name] != y[name]]
        causes += [f"order of operations: {name} = {x[name]} in A, but {y[name]} in B" for name in differing]
        if not differing:
            causes.append("order of operations: A and B round their constants, such as 1-beta and beta^t, differently")
    return causes
