"""From two captures to a report."""

from collections.abc import Iterator, Mapping
from statistics import median

import numpy as np

from ..checkpoints.selection import FILTERED, Filter
from ..checks.verdicts import Verdict
from ..wording import first_few
from .blame import Blame, with_onset
from .capture import Capture
from .layer import Layer, coarser, is_16_bit
from .measure import Measurement, measure
from .padding import without_padding
from .pairing import Pair, Pairing, pair_layers
from .report import LayerReport, ModelReport, Status, figure

_FEW = 0.1  # the share of discrete choices that near ties may explain


def judge(actual: Capture, expected: Capture, given: Mapping[str, str], selection: Filter | None = None) -> ModelReport:
    pairing = pair_layers(actual._layers, expected._layers, given)
    pairs, found, unpadded = pairing.pairs, [measure(pair) for pair in pairing.pairs], []
    if padded := expected._run.padded or actual._run.padded:
        for k, pair in enumerate(pairs):
            if found[k].differs and (rest := without_padding(pair, np.array(padded))):
                if not (again := measure(rest)).differs:
                    unpadded.append(pair.expected.label)
                pairs[k], found[k] = rest, again
    found = with_onset(found)
    wanted = [k for k, p in enumerate(pairs) if not selection or selection.passes(p.expected.label, p.actual.label)]
    blame = Blame(pairs, found, wanted)
    first = blame.first
    hint = None if first is None else blame.hint(first)
    outputs = [one for pair, one in zip(pairs, found, strict=True) if pair.expected.is_output or pair.actual.is_output]
    resolution = max((one.resolution for one in outputs), default=float("inf"))
    precision = coarser(*(layer.precision for side in (actual, expected) for layer in side._layers))

    verdict: Verdict = "pass"
    doubts = list(_doubts(actual, expected, pairing, outputs, resolution))
    if first is not None:
        verdict = "imprecise" if hint and hint.pattern in ("precision", "unstable") else "fail"
        if _may_be_a_tie(pairs[first], found[:first]):
            verdict = "inconclusive"
            doubts.append("A few discrete choices differ, as they may where rounding decides a near tie.")
        elif not (actual._run.repeatable and expected._run.repeatable) and found[first].unstable:
            verdict = "inconclusive"
    elif doubts:
        verdict = "inconclusive"

    def status(k: int) -> Status:
        return "agrees" if not found[k].differs else "undone" if k in blame.undone else "differs"

    rows = [
        LayerReport(
            pair.expected.label,
            pair.actual.label,
            one.difference,
            one.rounding,
            float(one.excess),
            status(k),
            pair.basis,
            bool(pair.layout and pair.layout.transposes),
        )
        for k, (pair, one) in enumerate(zip(pairs, found, strict=True))
    ]
    notes = [*([] if first is None else _around(first, pairing, found, bool(hint))), *doubts]
    if verdict == "pass":
        notes += _coverage(found, resolution, precision)
    if unpadded:
        notes.append(
            f"Not counted: differences at the positions that attention_mask leaves out, in {first_few(unpadded)}."
        )
    notes += _remarks(actual, expected, pairs, rows)
    if left_out := [rows[k].expected for k in sorted(set(range(len(rows))) - set(wanted))]:
        notes.append(f"Not compared: {first_few(left_out)} ({FILTERED}).")
    return ModelReport(
        verdict,
        None if first is None else pairs[first].expected.name,
        hint and hint.text,
        hint and hint.pattern,
        tuple(rows[k] for k in wanted),
        tuple(layer.label for layer in pairing.actual),
        tuple(layer.label for layer in pairing.expected),
        resolution,
        precision,
        tuple(notes),
    )


def _may_be_a_tie(pair: Pair, before: list[Measurement]) -> bool:
    if pair.layout is None or pair.actual.is_float or pair.expected.is_float:
        return False
    unequal = pair.layout.arrange(pair.actual.values, pair.expected.values.shape) != pair.expected.values
    return bool(unequal.mean() <= _FEW) and any(one.difference for one in before)


def _doubts(
    actual: Capture, expected: Capture, pairing: Pairing, outputs: list[Measurement], resolution: float
) -> Iterator[str]:
    """Reasons why finding no difference would not be a pass."""
    if not outputs:
        shapes = [first_few(str(x.values.shape) for x in side._layers if x.is_output) for side in (actual, expected)]
        yield "No outputs could be paired: actual has {}, and expected {}.".format(*shapes)
    elif resolution >= 1 and any(one.difference for one in outputs):
        yield "Rounding alone changes the outputs so much that anything would agree. Compare in a wider dtype."
    if not (actual._run.repeatable and expected._run.repeatable):
        yield "A model does not repeat its own outputs, so rounding cannot be measured. Switch off its randomness."
    if nans := sum(one.nans for one in outputs):
        yield f"{nans:,} elements of the outputs are NaN in both models."


def _around(first: int, pairing: Pairing, found: list[Measurement], has_form: bool) -> Iterator[str]:
    """Where the fault may lie."""
    layer = pairing.pairs[first].expected

    def feeds(other: Layer) -> bool:
        return other.index < layer.index and (layer.ancestors is None or bool(layer.ancestors >> other.index & 1))

    before = [pair.expected for pair in pairing.pairs[:first] if feeds(pair.expected)]
    start = before[-1].index if before else -1
    between = [other.label for other in pairing.expected if other.index > start and feeds(other)]
    if before or between:
        after = f"after layer {before[-1].label}" if before else "before it"
        unpaired = f", which includes the unpaired {first_few(between)}" if between else ""
        yield f"The cause is in that layer, or in the code {after}{unpaired}."
    if not any(one.differs for one in found[first + 1 :]) and not layer.is_output:
        yield "The later layers and the outputs are within rounding."
    elif not (has_form or is_16_bit(found[first].precision)) and 2**-13 < found[first].difference < 2**-7:
        yield "If a model multiplies in TF32 or 16 bits on purpose, as GPUs may, say so with precision=."


def _coverage(found: list[Measurement], resolution: float, precision: str) -> Iterator[str]:
    layers = median([one.resolution for one in found if one.resolution] or [0])
    if resolution:
        seen = f"{figure(layers)} in a typical layer, or {figure(resolution)} in the outputs"
        yield f"It would have seen an error of {seen}."
    if is_16_bit(precision):
        yield f"{precision} hides smaller faults, such as GELU's tanh form or most epsilons. Compare in float32 too."


def _remarks(actual: Capture, expected: Capture, pairs: list[Pair], rows: list[LayerReport]) -> Iterator[str]:
    bare = [name for name, side in (("actual", actual), ("expected", expected)) if side._layers[0].is_output]
    if bare:
        yield f"Only the outputs were compared: no layers were seen in {' or '.join(bare)}. Mark some with lb.tap."
    if undone := [row.expected for row in rows if row.status == "undone"]:
        yield f"Taken for other forms of the same layers, since what follows them agrees: {first_few(undone)}."
    if moved := [
        row.expected for row, pair in zip(rows, pairs, strict=True) if row.transposed and pair.expected.is_output
    ]:
        yield f"These outputs have their axes in another order: {first_few(moved)}."
    for size in actual._run.inputs.keys() & expected._run.inputs.keys():
        if abs(actual._run.inputs[size] - expected._run.inputs[size]) > 0.01 * expected._run.inputs[size]:
            yield "The two captures were taken on different inputs."
            break
    for name, side in (("actual", actual), ("expected", expected)):
        yield from (f"In {name}, {note}." for note in side._run.notes)
