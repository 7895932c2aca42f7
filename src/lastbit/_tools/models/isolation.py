"""Judges each of the actual model's layers on the expected model's values.

The actual model runs again. After each paired layer it goes on with the partner's values, so a layer's difference is
that of its own code, and of the code since the paired layers that feed it. Its noise is measured in the same way.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from .blame import COINCIDENCE, WINDOW
from .capture import Capture
from .judge import judge
from .layer import coarser, is_16_bit
from .pairing import Pair, Pairing, pair_layers
from .quantising import Simulation
from .report import ModelReport
from .resemblance import role
from .standins import StandIns

_ROUNDS = 4  # of pairing. One is enough unless a fault left the later layers unlike their partners.

Rerun = Callable[[StandIns], tuple[Capture, Callable[[], Capture]]]
"""Runs the actual model with stand-ins. It gives the capture without noise, and what measures the noise."""


class Judged(NamedTuple):
    """The report has a row for each of the pairs."""

    pairing: Pairing
    report: ModelReport


class Isolation:
    def __init__(self, rerun: Rerun, expected: Capture, given: Mapping[str, str], quantised: Simulation | None) -> None:
        self._rerun, self._expected, self._given, self._quantised = rerun, expected, given, quantised

    def report(self, ordinary: Judged) -> ModelReport:
        """A layer that the port holds in another form keeps its own values, since the next layer needs that form."""
        kept = {row.expected for row in ordinary.report.layers if row.status == "undone"}
        if self._quantised:
            kept.clear()  # a fault too may fade in that much noise
        found = self._judged(ordinary.pairing, kept)
        if not (suspects := set(_suspects(found.report))):
            return found.report
        trial = self._judged(found.pairing, kept | suspects)
        forms = _other_forms(found, trial.report, suspects)
        if forms == suspects:
            return trial.report
        return self._judged(found.pairing, kept | forms).report if forms else found.report

    def _judged(self, pairing: Pairing, kept: Container[str]) -> Judged:
        """Runs until the pairs that the run shows are those that it was made with."""
        for _ in range(_ROUNDS):
            used = _replaceable(pairing, kept)
            actual, with_noise = self._rerun(StandIns(used))
            before, pairing = pairing, self._paired(actual, pairing)
            if set(map(_key, _replaceable(pairing, kept))) == set(map(_key, used)):
                break
        actual = with_noise()
        if self._quantised:
            layers = self._quantised.layers(frozenset(pair.expected.index for pair in used))
            self._expected = replace(self._expected, _layers=layers)
        pairing = self._paired(actual, before)
        pairing = replace(pairing, pairs=list(map(_with_own_noise, pairing.pairs)))
        keys = set(map(_key, used))
        replaced = {k for k, pair in enumerate(pairing.pairs) if _key(pair) in keys}
        report = judge(actual, self._expected, pairing, replaced=replaced)
        if report and len(replaced) < len(keys):
            doubt = "Some layers could not be paired again on the expected values. Name their partners with pairs=."
            report = replace(report, verdict="inconclusive", notes=(doubt,))
        return Judged(pairing, report)

    def _paired(self, actual: Capture, before: Pairing) -> Pairing:
        """The sure pairs stay. Else a mere reshape of a stand-in would take the place of the wrong layer before it."""
        own, theirs = (side.activations.keys() for side in (actual, self._expected))
        sure = {
            pair.expected.label: pair
            for pair in before.pairs
            if pair.basis != "order" and _is_inner(pair) and pair.actual.label in own and pair.expected.label in theirs
        }
        pins = {label: pair.actual.label for label, pair in sure.items()}
        found = pair_layers(actual._layers, self._expected._layers, {**pins, **self._given})
        pairs = [replace(x, basis=sure[x.expected.label].basis) if x.expected.label in sure else x for x in found.pairs]
        return replace(found, pairs=pairs)


def _is_inner(pair: Pair) -> bool:
    return not (pair.actual.is_output or pair.expected.is_output)


def _key(pair: Pair) -> object:
    return pair.expected.label, pair.actual.label, pair.layout, pair.actual.values.shape


def _replaceable(pairing: Pairing, kept: Container[str]) -> list[Pair]:
    alike = (pair for pair in pairing.pairs if pair.layout and pair.actual.is_float == pair.expected.is_float)
    return [pair for pair in alike if _is_inner(pair) and pair.expected.label not in kept]


def _with_own_noise(pair: Pair) -> Pair:
    """The expected side's noise is that of all the layers before it, which in 16 bits hides faults.

    In 32 bits it is small, and it stays: it covers the error of a long sum that the two models take in other orders.
    It also stays if no stand-in reached the actual layer, as when a model drops the results of its taps.
    """
    in_16_bits = is_16_bit(coarser(pair.actual.precision, pair.expected.precision))
    if pair.actual.noise and in_16_bits and not pair.expected.quantised:
        return replace(pair, expected=replace(pair.expected, noise=None))
    return pair


def _suspects(report: ModelReport) -> Iterator[str]:
    """The layers that differ as much as another form would, and whose stand-ins may be why a next one differs."""
    for k, row in enumerate(report.layers):
        later = report.layers[k + 1 : k + 1 + WINDOW]
        if row.status == "differs" and row.difference > COINCIDENCE and any(x.status == "differs" for x in later):
            yield row.expected


def _other_forms(found: Judged, trial: ModelReport, suspects: set[str]) -> set[str]:
    """The suspects whose own values put a later layer right in the trial, and their like in each block."""
    rows, status = found.report.layers, {row.expected: row.status for row in trial.layers}
    roles = {pair.expected.label: role(pair.expected) for pair in found.pairing.pairs}
    forms = set()
    for k, row in enumerate(rows):
        later = rows[k + 1 : k + 1 + WINDOW] if row.expected in suspects else ()
        changed = [x for x in later if {x.status, status.get(x.expected)} == {"agrees", "differs"}]
        if changed and changed[0].status == "differs":
            forms.add(roles[row.expected])
    return {label for label in suspects if roles[label] in forms}
