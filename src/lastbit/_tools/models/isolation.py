"""Judges each of the actual model's layers on the expected model's values.

The actual model runs again. After each paired layer it goes on with the partner's values, so a layer's difference is
that of its own code, and of the code since the paired layers that feed it. Its noise is measured in the same way.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from . import widened
from .blame import COINCIDENCE, WINDOW
from .calling import Caller
from .capture import COMPILED, Capture, RerunError, Taken, retake
from .judge import judge
from .judged import Judged, with_noise
from .layer import coarser, is_16_bit
from .pairing import Pair, Pairing, pair_layers
from .quantising import Simulation
from .report import ModelReport, figure
from .resemblance import role
from .standins import StandIns, in_usual_layouts, past_folded_norms
from .ties import follows_a_choice, is_choice

_ROUNDS = 4  # of pairing. One is enough unless a fault left the later layers unlike their partners.


@dataclass(frozen=True)
class Isolation:
    """`call` runs the actual model, and `given` has the user's pairs."""

    call: Caller
    precision: str
    expected: Taken
    given: Mapping[str, str]
    quantised: Simulation | None

    def report(self, ordinary: Judged) -> ModelReport:
        """What the ordinary run shows stands, unless isolation names the cause, or shows that a near tie was.

        It frees the ordinary run's activations.
        """
        before, tie = ordinary.report, _tie(ordinary)
        try:
            alone = self._in_its_own_forms(ordinary).report
        except RerunError as error:
            return _noted(before, f"The layers were not isolated: actual failed on the expected values ({error}).")
        if alone.differing or (before and not alone):
            return alone
        if self.quantised and alone:
            return _with_total(alone, ordinary)
        if tie:
            alone = _noted(alone, f"In an ordinary run, rounding decided a near tie at {tie}, and so what follows it.")
        elif before.differing:
            return _noted(before, "No layer differs on the expected values, so this arises only in an ordinary run.")
        if not before and COMPILED in ordinary.actual._run.notes:
            return _noted(replace(alone, verdict="inconclusive"), "So only its uncompiled code could be compared.")
        return alone

    def _in_its_own_forms(self, ordinary: Judged) -> Judged:
        """A layer that the port holds in another form keeps its own values, since the next layer needs that form."""
        kept = {row.actual for row in ordinary.report.layers if row.status == "undone"}
        if self.quantised:
            kept.clear()  # a fault too may fade in that much noise
        pairing = replace(ordinary.pairing, pairs=in_usual_layouts(ordinary.pairing.pairs))
        found = self._judged(ordinary._replace(pairing=pairing), kept)
        if not (suspects := _suspects(found)):
            return found
        trial = self._judged(found, kept | suspects)
        forms = _other_forms(found, trial.report, suspects)
        return trial if forms == suspects else self._judged(trial, kept | forms) if forms else found

    def _judged(self, last: Judged, kept: Container[str]) -> Judged:
        """Runs until the pairs that the run shows are those that it was made with."""
        actual, pairing = last.actual, last.pairing
        for _ in range(_ROUNDS):
            used = _replaceable(pairing, kept)
            keys = set(map(_key, used))
            _free(actual, pairing)
            taken = retake(self.call, self.precision, actual._run, StandIns(past_folded_norms(used, pairing)))
            actual, before = taken.capture, pairing
            pairing = self._paired(actual, self.expected.capture, before)
            if set(map(_key, _replaceable(pairing, kept))) == keys:
                break
        expected = self.expected.capture
        if self.quantised:
            expected = replace(expected, _layers=self.quantised.layers(frozenset(pair.expected.index for pair in used)))
        judge_it = partial(self._on_stand_ins, actual, expected, before, used)
        return with_noise(judge_it, taken, self.expected, is_quantised=bool(self.quantised))

    def _on_stand_ins(self, actual: Capture, expected: Capture, before: Pairing, used: list[Pair]) -> Judged:
        """`actual` ran with the stand-ins of `used`, which are among the pairs of the run before."""
        pairing, keys = self._paired(actual, expected, before), set(map(_key, used))
        pairing = replace(pairing, pairs=list(map(_with_own_noise, pairing.pairs)))
        replaced = {k for k, pair in enumerate(pairing.pairs) if _key(pair) in keys}
        report = judge(actual, expected, pairing, replaced=replaced, finer=widened.findings(self.call, used))
        if report and len(replaced) < len(keys):
            doubt = "Some layers could not be paired again on the expected values. Name their partners with pairs=."
            report = replace(report, verdict="inconclusive", notes=(doubt,))
        return Judged(actual, pairing, report)

    def _paired(self, actual: Capture, expected: Capture, before: Pairing) -> Pairing:
        """The sure pairs stay. Else a layer that is computed from a stand-in would take the wrong layer's place."""
        own, theirs = (side.activations.keys() for side in (actual, expected))
        old = [x for x in before.pairs if _is_inner(x) and x.actual.label in own and x.expected.label in theirs]
        sure = [pair for pair in old if pair.basis != "order"]
        found = self._pinned(actual, expected, sure)
        if proved := list(_proved(old, found)):
            found = self._pinned(actual, expected, sure + proved)
        return replace(found, pairs=in_usual_layouts(found.pairs))

    def _pinned(self, actual: Capture, expected: Capture, sure: list[Pair]) -> Pairing:
        by_label = {pair.expected.label: pair for pair in sure}
        pins = {label: pair.actual.label for label, pair in by_label.items()}
        found = pair_layers(actual._layers, expected._layers, {**pins, **self.given})

        def as_before(pair: Pair) -> Pair:
            if (old := by_label.get(pair.expected.label)) is None:
                return pair
            if pair.expected.name != old.expected.name:  # it repeats an earlier layer's values
                pair = replace(pair, expected=replace(pair.expected, name=old.expected.name, part=old.expected.part))
            return replace(pair, basis=old.basis)

        return replace(found, pairs=list(map(as_before, found.pairs)))


def _proved(old: list[Pair], found: Pairing) -> Iterator[Pair]:
    """The guessed pairs that `found` has lost, though the next layer came right on their stand-ins."""
    bases = {(pair.actual.label, pair.expected.label): pair.basis for pair in found.pairs}
    for pair, after in pairwise(sorted(old, key=lambda pair: pair.actual.index)):
        is_lost = pair.basis == "order" and (pair.actual.label, pair.expected.label) not in bases
        if is_lost and bases.get((after.actual.label, after.expected.label)) == "values":
            yield pair


def _noted(report: ModelReport, note: str) -> ModelReport:
    return replace(report, notes=(*report.notes, note))


def _with_total(alone: ModelReport, ordinary: Judged) -> ModelReport:
    """Quantised layers' errors add up by chance, so the ordinary run judges only code that no other run shows."""
    rows = zip(ordinary.pairing.pairs, ordinary.report.layers, strict=True)
    outputs = [row for pair, row in rows if pair.expected.is_output]
    if not outputs:
        return alone
    if COMPILED in ordinary.actual._run.notes and any(row.status == "differs" for row in outputs):
        return ordinary.report
    size = figure(max(row.difference for row in outputs))
    note = f"Together the layers move the outputs by {size}. Only a test of your task can tell if that is too much."
    return _noted(replace(alone, resolution=ordinary.report.resolution), note)


def _tie(ordinary: Judged) -> str | None:
    """The first layer to differ, if a changed choice may be why."""
    pairs = ordinary.pairing.pairs
    k = next((k for k, row in enumerate(ordinary.report.layers) if row.status == "differs"), None)
    return pairs[k].expected.name if k is not None and (is_choice(pairs[k]) or follows_a_choice(pairs, k)) else None


def _free(actual: Capture, pairing: Pairing) -> None:
    """Only the shapes and dtypes of a run are needed once the next begins."""
    for layer in (*actual._layers, *pairing.actual, *(pair.actual for pair in pairing.pairs)):
        layer.values = np.broadcast_to(np.zeros((), layer.values.dtype), layer.values.shape)


def _is_inner(pair: Pair) -> bool:
    return not (pair.actual.is_output or pair.expected.is_output)


def _key(pair: Pair) -> object:
    return pair.expected.label, pair.actual.label, pair.layout, pair.actual.values.shape


def _replaceable(pairing: Pairing, kept: Container[str]) -> list[Pair]:
    alike = (pair for pair in pairing.pairs if pair.layout and pair.actual.is_float == pair.expected.is_float)
    return [pair for pair in alike if _is_inner(pair) and pair.actual.label not in kept]


def _with_own_noise(pair: Pair) -> Pair:
    """The expected side's noise is that of all the layers before it, which in 16 bits hides faults.

    In 32 bits it is small, and it stays: it covers the error of a long sum that the two models take in other orders.
    It also stays if no stand-in reached the actual layer, as when a model drops the results of its taps.
    """
    in_16_bits = is_16_bit(coarser(pair.actual.precision, pair.expected.precision))
    if pair.actual.noise and in_16_bits and not pair.expected.quantised:
        return replace(pair, expected=replace(pair.expected, noise=None))
    return pair


def _roles(found: Judged) -> dict[str, str]:
    return {pair.actual.label: role(pair.actual) for pair in found.pairing.pairs}


def _suspects(found: Judged) -> set[str]:
    """The layers that differ as much as another form would, and whose stand-ins may be why a next one differs.

    Their like in each block count too, since a wide limit may hide that effect in one.
    """
    rows, roles = found.rows(), _roles(found)
    far = [k for k, row in enumerate(rows) if row.status == "differs" and row.difference > COINCIDENCE]
    upsetting = [k for k in far if any(x.status == "differs" for x in rows[k + 1 : k + 1 + WINDOW])]
    suspected = {roles[rows[k].actual] for k in upsetting}
    return {rows[k].actual for k in far if roles[rows[k].actual] in suspected}


def _other_forms(found: Judged, trial: ModelReport, suspects: set[str]) -> set[str]:
    """The suspects whose own values put a later layer right in the trial, and their like in each block."""
    rows, status = found.rows(), {row.actual: row.status for row in trial.layers}
    roles, forms = _roles(found), set()
    for k, row in enumerate(rows):
        later = rows[k + 1 : k + 1 + WINDOW] if row.actual in suspects else ()
        changed = [x for x in later if {x.status, status.get(x.actual)} == {"agrees", "differs"}]
        if changed and changed[0].status == "differs":
            forms.add(roles[row.actual])
    return {label for label in suspects if roles[label] in forms}
