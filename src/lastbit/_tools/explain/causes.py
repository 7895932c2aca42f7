"""Finds and words each cause that an explanation lists."""

from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import DIALECTS
from ..._frameworks.recording import OTHER
from .decay import late_decay
from .diagnosis import Diagnosis, alike, differences
from .divergence import compare_values
from .formulas import SWITCHES, Formula, predictions
from .replay import VARIANTS, Candidate, unequal
from .rule_text import expressions
from .trace import Trace

# A dialect that misses fewer values than this may be the true one, and another's match luck.
_DECISIVE = 5
PROBABLY = "kind of decay, probably"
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


def exact_dialects(found: Diagnosis) -> list[str]:
    return [name for name in DIALECTS if any(candidate.rule.dialect == name for candidate in found.exact)]


def input_differences(a: Trace, b: Trace) -> list[str]:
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
        if (gap := compare_values(x, y, len(x)))["step"]:
            place = f"step {gap['step']}, " * (topic == "gradients") + f"element {gap['element']}"
            causes.append(
                f"{topic}: A and B had {words}, first at {place}: {gap['values'][0]} against {gap['values'][1]}"
            )
    return causes


def about_trace(who: str, stated: Trace, found: Diagnosis) -> list[str]:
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


def order_of_decay(who: str, found: Diagnosis) -> list[str]:
    """Decay after the step, where its effect is too small to change the verdict."""
    if found.exact or found.variant or found.as_printed or not found.fitting:
        return []
    formula, rates = found.fitting[0], found.nearest.rates
    if not (evidence := late_decay(found.trace, formula, rates)):
        return []
    size = f"{max(rates) * formula['weight_decay']:.2g}"
    words = {
        "likely": f"{PROBABLY}: in {who}, {SWITCHES['decay']['after']}. Its steps are shorter by the "
        f"{size} that this gives, but rounded constants can do as much",
        "possible": f"not ruled out: in {who}, weight decay may come before or after the step, which changes the step "
        f"by only {size} of its size",
    }
    return [f"{words[evidence]}; to be sure, record it with a larger learning rate and weight_decay"]


def stated_differences(first: Diagnosis, second: Diagnosis) -> dict[str, str]:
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
    if name == "learning_rate" and set(exact_dialects(first)) & set(exact_dialects(second)):
        return False
    defaults = [
        {c.rule.dialect for c in likely(found) if default(c) is not None and alike(default(c), value)}
        for found, value in sides
    ]
    return all(defaults) and not (exact_dialects(first) == exact_dialects(second) and len(exact_dialects(first)) == 1)


def formula_differences(first: Diagnosis, second: Diagnosis, stated: set[str], called: tuple[str, str]) -> list[str]:
    """`called` has the traces' own names for their optimizers, which stand where no rule fits."""
    names = [
        found.trace.optimizer if found.fitting else name.removeprefix(OTHER)
        for found, name in zip((first, second), called, strict=True)
    ]
    # Two optimizers that lastbit does not know may be one under two names.
    unknown = not (first.fitting or second.fitting) and all(name.startswith(OTHER) for name in called)
    if names[0] != names[1] and set(names) != {"adam", "adamw"} and not (unknown and step_alike(first, second)):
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
            causes.append("defaults, " * default + part_difference(part, x, y, "A", "B"))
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
    theirs = [count for candidate, count in found.misses.items() if candidate.rule.dialect in exact_dialects(other)]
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


def part_difference(part: str, x: Formula, y: Formula, first: str, second: str) -> str:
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


def step_alike(first: Diagnosis, second: Diagnosis) -> bool:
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


def arithmetic_of(who: str, found: Diagnosis) -> str:
    nearest = found.nearest
    name = nearest.rule.dialect
    if found.exact:
        root = ", with this CPU's square root" if nearest.native else ""
        return f"{who} has the bits of {', '.join(exact_dialects(found))}{root}"
    if found.variant is not None:
        return f"{who} has the bits of {name}, except that {VARIANTS[found.variant.engine]}"
    if found.as_printed:
        return f"{who} has the values of {', '.join(c.rule.dialect for c in found.as_printed)}, printed to 8 decimals"
    size = found.trace.values.size
    if not found.fitting or found.misses[nearest] > size:
        return f"{who} has the bits of no dialect"
    return f"{who} is nearest to {name}, which gives all but {found.misses[nearest]} of its {size} values"


def rounding_differences(first: Diagnosis, second: Diagnosis, hypothetical: bool) -> list[str]:
    shared = [name for name in exact_dialects(first) if name in exact_dialects(second)]
    lead = "on equal inputs only rounding is left, from the " * hypothetical + "order of operations"
    if shared and hypothetical:
        return [f"on equal inputs only rounding is left, if that: both have the bits of {', '.join(shared)}"]
    causes = [f"{lead}: {arithmetic_of('A', first)}; {arithmetic_of('B', second)}"]
    if first.exact and second.exact and not shared:
        x, y = expressions(first.nearest), expressions(second.nearest)
        differing = [name for name in x if name in y and x[name] != y[name]]
        causes += [f"order of operations: {name} = {x[name]} in A, but {y[name]} in B" for name in differing]
        if not differing:
            causes.append("order of operations: A and B round their constants, such as 1-beta and beta^t, differently")
    return causes
