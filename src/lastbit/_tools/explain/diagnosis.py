"""Works out which rule made a trace, from its numbers alone."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import all_rules, optimizer_names
from ..compare import ulp_distance
from .decay import estimates, with_other_scaling
from .fitting import fit_values, starting_points
from .formulas import SWITCHES, Formula, misfits, predictions, printing_error
from .replay import VARIANTS, Candidate, candidates, unequal
from .trace import Trace

_MOST_CHANGES = 3
_SAMPLE = 16
_MOST_FAMILIES = 3
# The switches that can matter to an optimizer that has a setting.
_SWITCHES_OF = {
    "epsilon": ("epsilon_place",),
    "momentum": ("nesterov", "buffer"),
    "beta1": ("bias", "moment"),
    "amsgrad": ("peak",),
    "momentum_decay": ("schedule",),
}
_FRACTIONS = (0.0, 0.1, 0.5, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999)
# The values to try for each part of a formula. Switches come first, and so win ties.
_TRIED: dict[str, tuple[Any, ...]] = {
    **{name: tuple(values) for name, values in SWITCHES.items()},
    **dict.fromkeys(("nesterov", "centered", "amsgrad", "maximize"), (False, True)),
    **dict.fromkeys(("momentum", "rho", "beta1", "beta2"), _FRACTIONS),
    "epsilon": (*(float(f"1e-{n}") for n in (8, 7, 6, 5, 4, 3, 2, 1, 9, 10, 12)), 0.0),
    "initial_accumulator": (0.0, 0.1, 1.0, 0.01, 1e-6),
    "weight_decay": (0.0, 1e-4, 5e-4, 1e-3, 0.004, 0.01, 0.05, 0.1),
    "rate_factor": (1.0, 0.1, 10.0, 0.5, 2.0),
}


@dataclass
class Diagnosis:
    """What is known of one trace.

    Attributes:
        trace: The trace, with the number of steps that its values really took. If its optimizer is none that lastbit
            knows, this has the name of the nearest.
        misses: For each candidate, nearest first, how many of the values it doesn't give.
        fitting: Formulas that explain the trace up to rounding, likeliest first.
        variant: A candidate that gives the trace's bits after one change to its arithmetic.
        as_printed: Candidates that give the final values to the 8 decimals that NumPy prints.
    """

    trace: Trace
    misses: dict[Candidate, int]
    fitting: list[Formula] = field(default_factory=list)
    variant: Candidate | None = None
    as_printed: list[Candidate] = field(default_factory=list)

    @property
    def nearest(self) -> Candidate:
        return next(iter(self.misses))

    @property
    def exact(self) -> list[Candidate]:
        return [candidate for candidate, count in self.misses.items() if not count and candidate.complete]

    def fits(self, formulas: list[Formula]) -> list[bool]:
        return (misfits(self.trace, formulas, self.nearest.rates).sum(axis=1) == 0).tolist()

    def promote(self, candidate: Candidate) -> None:
        self.misses = {candidate: self.misses[candidate], **self.misses}


def diagnose(trace: Trace, like: str = "") -> Diagnosis:
    """An optimizer of another name is tried as each known one, with `like` first where that is as good."""
    if trace.optimizer not in optimizer_names():
        return _diagnose_other(trace, like)
    counts = {c: c.misses(trace) if c.complete else trace.values.size + 1 for c in candidates(trace)}
    found = Diagnosis(trace, dict(sorted(counts.items(), key=lambda item: item[1])))
    if found.exact:
        found.fitting = [candidate.formula for candidate in found.exact]
        return found
    if not trace._stepwise and (stopped := _with_other_step_count(found)) is not None:
        return diagnose(stopped)
    scores = _scores(trace, list(found.misses))
    near = [candidate for candidate in found.misses if not scores[candidate].any()]
    if near:
        found.promote(near[0])
        found.fitting = [candidate.formula for candidate in near]
        _find_arithmetic(found, [candidate for candidate in near if candidate.complete])
    else:
        _find_changes(found, scores)
        default = found.nearest.formula["weight_decay"]
        found.fitting = with_other_scaling(trace, found.fitting, found.nearest.rates, default)
    return found


def _diagnose_other(trace: Trace, like: str) -> Diagnosis:
    ranks: dict[Trace, tuple[bool, int, float, bool]] = {}
    for name in optimizer_names():
        renamed = copy.copy(trace)
        renamed.optimizer = name
        if among := candidates(renamed):
            complete = [candidate for candidate in among if candidate.complete]
            score = min(float(x.sum()) for x in _scores(renamed, complete or among).values())
            unused = trace.hyperparameters.keys() - {key for candidate in among for key in candidate.rule.all_defaults}
            ranks[renamed] = score > 0, len(unused), score, name != like
    tried = []
    for renamed in sorted(ranks, key=ranks.__getitem__)[:_MOST_FAMILIES]:
        tried.append(diagnose(renamed))
        if tried[-1].fitting:
            return tried[-1]
    return tried[0]


def _scores(trace: Trace, among: list[Candidate]) -> dict[Candidate, np.ndarray]:
    scores: dict[Candidate, np.ndarray] = {}
    for rate in {candidate.rates[0] for candidate in among}:
        group = [candidate for candidate in among if candidate.rates[0] == rate]
        scores.update(zip(group, misfits(trace, [c.formula for c in group], group[0].rates), strict=True))
    return {candidate: scores[candidate] for candidate in among}


def _find_arithmetic(found: Diagnosis, near: list[Candidate]) -> None:
    """The formula is a dialect's. See whether its library's own root, or one change of arithmetic, gives the bits."""
    trace = found.trace
    if not trace._stepwise and not unequal(_round_as_printed(trace.values), trace.values).any():
        found.as_printed = [
            c for c in near if not unequal(_round_as_printed([*c.run(trace)][-1]), trace.values.ravel()).any()
        ]
        if found.as_printed:
            found.promote(found.as_printed[0])
            return
    for variant in (replace(candidate, engine=engine) for candidate in near for engine in VARIANTS):
        if not variant.misses(trace, enough=1):
            found.promote(next(candidate for candidate in near if candidate.rule is variant.rule))
            found.variant, found.fitting = variant, [variant.formula]
            return
    natives: dict[Candidate, Candidate] = {}
    for candidate in near:
        close = found.misses[candidate] <= 2 * found.misses[near[0]] + 3
        # Once one library gives the bits, no other is imported.
        at_hand = all(other.rule.framework == candidate.rule.framework for other in natives)
        native = candidate.with_own_root(trace) if close and at_hand else None
        if native is not None and not native.misses(trace, enough=1):
            natives[candidate] = native
    if natives:
        others = {c: count for c, count in found.misses.items() if c not in natives}
        found.misses = dict.fromkeys(natives.values(), 0) | others
        found.fitting = [native.formula for native in natives.values()]


def _round_as_printed(values: np.ndarray) -> np.ndarray:
    return np.round(values.astype(np.float64), 8).astype(values.dtype)


def _with_other_step_count(found: Diagnosis) -> Trace | None:
    """The trace with another step count, if its final values are plainly those of another step."""
    trace = found.trace
    if trace.gradients.ndim > trace.start.ndim or isinstance(trace.hyperparameters.get("learning_rate"), list):
        return None
    final = trace._value_rows[0]
    longer = copy.copy(trace)
    longer.steps = trace.steps + 1
    # NumPy prints 8 decimals, and such text is often all that a report has.
    allowed, gaps = printing_error(final.astype(np.float64), 8), []
    for candidate in candidates(longer):
        rows = np.array(list(candidate.run(longer)))
        ulps = ulp_distance(rows, np.broadcast_to(final, rows.shape))
        gaps.append(
            np.where(abs(rows.astype(np.float64) - final.astype(np.float64)) <= allowed, np.minimum(ulps, 1), ulps).max(
                axis=1
            )
        )
    gap = np.min(gaps, axis=0)
    if gap.min() > 2 or gap[trace.steps - 1] <= 16 * (gap.min() + 1):
        return None
    longer.steps = int(gap.argmin()) + 1
    return longer


def _find_changes(found: Diagnosis, scores: dict[Candidate, np.ndarray]) -> None:
    """No dialect's formula fits. Change one thing at a time, keeping the change that helps most."""
    trace = found.trace
    best = min(scores, key=lambda candidate: scores[candidate].sum())
    found.promote(best)
    seeds = [best, *(c for c in scores if c is not best and c.rates == best.rates)]
    bases, score = _distinct([candidate.formula for candidate in seeds]), scores[best]
    tried, starts, spread = list(bases), [], _sample(score)

    def pick_best(trials: list[Formula], totals: np.ndarray) -> tuple[Formula, np.ndarray]:
        """The best trial and its scores over the whole trace. Those that fit it are noted."""
        order = np.lexsort((np.array([_contradictions(trace, trial) for trial in trials]), totals))
        finalists = [trials[i] for i in order[: np.clip(np.sum(totals == 0), 1, 6)]]
        full = misfits(trace, finalists, best.rates)
        found.fitting = [formula for formula, misses in zip(finalists, full, strict=True) if not misses.any()]
        if found.fitting:
            found.promote(min(seeds, key=lambda c: len(differences(found, c.formula, found.fitting[0], sift=False))))
        winner = int(full.sum(axis=1).argmin())
        return finalists[winner], full[winner]

    for _ in range(_MOST_CHANGES):
        trials = _distinct([trial for base in bases for trial in _single_changes(trace, base, best.rates)])
        trials = [*({**base, "printed": printed} for base in bases for printed in _printed_forms(trace)), *trials]
        totals = misfits(trace, trials, best.rates, _sample(score)).sum(axis=1)
        winner, left = pick_best(trials, totals)
        if found.fitting:
            return
        starts += starting_points(bases, trials, totals)
        if not left.sum() < 0.98 * score.sum():
            break
        bases, score = [winner], left
        tried.append(winner)
    if trials := _distinct(
        fit_values(starts, tried, lambda batch: misfits(trace, batch, best.rates, spread).sum(axis=1))
    ):
        pick_best(trials, misfits(trace, trials, best.rates, spread).sum(axis=1))


def _contradictions(trace: Trace, formula: Formula) -> int:
    """How many of the trace's stated hyper-parameters a formula departs from."""
    return sum(formula.get(name, value) != value for name, value in trace.hyperparameters.items())


def _sample(score: np.ndarray) -> np.ndarray:
    """Where trials run: the elements that are missed worst, and a spread of the others."""
    order = np.argsort(-score, kind="stable")
    return np.union1d(order[: _SAMPLE // 4], order[:: max(1, order.size * 4 // (3 * _SAMPLE))])


def _single_changes(trace: Trace, base: Formula, rates: Any) -> Iterator[Formula]:
    settings = {name for rule in all_rules() if rule.optimizer == trace.optimizer for name in rule.all_defaults}
    relevant = settings.union(*(_SWITCHES_OF.get(name, ()) for name in settings), ("rate_factor", "decay"))
    for name, values in _TRIED.items():
        if name in relevant:
            yield from ({**base, name: value} for value in values if value != base[name])
    # These two often go unstated together, and either alone can fit worse than some wrong change does.
    decay = next((name for name in ("beta2", "rho") if name in settings), None)
    if decay and not {decay, "epsilon"} & set(trace.hyperparameters):
        yield from (
            {**base, decay: x, "epsilon": y} for x in (0.9, 0.95, 0.98, 0.99, 0.999) for y in _TRIED["epsilon"][:6]
        )
    if not base["weight_decay"]:
        yield from (
            {**base, "decay": kind, "weight_decay": x}
            for kind in ("coupled", "before")
            for x in _TRIED["weight_decay"][1:]
        )
    if "weight_decay" not in trace.hyperparameters:
        yield from estimates(trace, base, rates)
    row, value, _ = next(predictions(trace, [base], rates))
    start = trace.start.ravel().astype(np.float64)
    taken, predicted = row - start, value[0] - start
    factor = base["rate_factor"] * np.nansum(taken * predicted) / np.nansum(predicted * predicted)
    if 0 < factor < np.inf:
        yield from ({**base, "rate_factor": float(f"{factor:.{digits}g}")} for digits in (3, 7))


def _printed_forms(trace: Trace) -> list[int]:
    """The fewest decimals, and the fewest significant digits, that would hold all of the trace's values."""
    values = np.sort(abs(trace.values), axis=None)[:: max(1, trace.values.size // 200)]

    def keeps(form: str, some: np.ndarray) -> bool:
        return not unequal(np.array([float(format(float(x), form)) for x in some]).astype(trace.dtype), some).any()

    def holds(form: str) -> bool:
        # A form that would keep the values' neighbours too has lost nothing.
        return keeps(form, values) and not keeps(form, np.nextafter(values, values + 1))

    if trace.dtype.itemsize == 2:
        return []
    decimals = [n for n in range(4, 11) if holds(f".{n}f")]
    digits = [-n for n in range(4, 8 if trace.dtype == np.float32 else 11) if holds(f".{n}g")]
    return decimals[:1] + digits[:1]


def _distinct(formulas: list[Formula]) -> list[Formula]:
    return list({tuple(formula.items()): formula for formula in formulas}.values())


def differences(found: Diagnosis, first: Formula, second: Formula, sift: bool = True) -> list[str]:
    """The parts in which two formulas differ. `sift` drops those that change nothing here, even in exact arithmetic."""
    names = [name for name in first if name != "printed" and not alike(first[name], second[name])]
    if not (names and sift):
        return names
    trials = [
        first,
        second,
        *({**one, name: other[name]} for name in names for one, other in ((first, second), (second, first))),
    ]
    matters = np.zeros((len(names), 2), bool)
    sample = slice(None, None, max(1, found.trace.start.size // _SAMPLE))
    for _, value, _ in predictions(found.trace, trials, found.nearest.rates, sample):
        bases, changed = value[:2], value[2:].reshape(len(names), 2, -1)
        matters |= ((abs(changed - bases) > 1e-13 * abs(bases)) | (np.isnan(changed) != np.isnan(bases))).any(axis=2)
        if matters.all():
            break
    # A switch counts only if it is live on both sides: the kind of decay, say, means nothing where there is none.
    return [name for name, live in zip(names, matters, strict=True) if (live.all() if name in SWITCHES else live.any())]


def alike(a: Any, b: Any) -> bool:
    """Whether two settings are equal, or equal in float32, as a port may have written them."""
    return a == b if isinstance(a, str) else bool(np.all(np.float32(a) == np.float32(b)))
