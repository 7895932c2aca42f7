"""From two captures to a report."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from ..checkpoints.selection import FILTERED, Filter
from ..checks.verdicts import Verdict
from ..wording import first_few
from . import constants, scope
from .blame import Blame, with_onset
from .capture import COMPILED, Capture
from .hints import Hint
from .layer import Layer, coarser, is_16_bit
from .measure import Measurement, measure
from .padding import without_padding
from .pairing import Pair, Pairing
from .precision import advice_on, unallowed
from .report import LayerReport, ModelReport, Status, figure
from .ties import fault_beyond, is_choice, may_be_a_tie, past_ties
from .widened import Finding

_LOST_DIGITS = ("precision", "unstable")
_BEYOND_LOST = 10  # times the first loss of digits, for a later difference to be a fault of its own

# Differences between these sizes are typical of products in TF32 or 16 bits, or of quantised ones.
_LEAST_NARROW_ERROR = 2**-13
_MOST_NARROW_ERROR = 2**-2

_INPUT_DRIFT = 0.01  # the same inputs in another dtype differ in size by less than this


def judge(
    actual: Capture,
    expected: Capture,
    pairing: Pairing,
    selection: Filter | None = None,
    replaced: Container[int] = (),
    finer: Mapping[str, Finding] | None = None,
) -> ModelReport:
    """In an isolated run, `replaced` has the pairs after which the actual model went on with the expected values.

    `finer` has the faults that a run in float32 showed, by the expected layers' labels.
    """
    pairing = replace(pairing, pairs=list(pairing.pairs))
    pairs = pairing.pairs
    padded = expected._run.padded or actual._run.padded
    found, unpadded = _measure_all(pairs, padded)
    tied = _pass_over_ties(pairs, found, replaced)
    for k, pair in enumerate(pairs):
        if finer and not found[k].differs and (fault := finer.get(pair.expected.label)):
            size, limit, form = fault
            found[k] = replace(found[k], difference=size, rounding=limit, excess=size / limit, form=form)
    found = found if replaced else with_onset(found)
    wanted = [k for k, p in enumerate(pairs) if not selection or selection.passes(p.expected.label, p.actual.label)]
    blame = Blame(pairs, found, wanted, replaced)
    repeatable = actual._run.repeatable and expected._run.repeatable
    verdict, first, hint, excused = _conclusion(blame, wanted, repeatable, bool(replaced))
    if first is None and (costly := _beyond_constants(pairs, found, wanted, padded)):
        found = [costly.get(k, one) for k, one in enumerate(found)]
        verdict, first, hint = "imprecise", min(costly), constants.HINT
    differing = blame.faults if replaced and blame.faults else [] if first is None else [first]

    judged = [k for k in range(len(pairs)) if k not in blame.undone]
    outputs = [found[k] for k in judged if pairs[k].expected.is_output or pairs[k].actual.is_output]
    resolution = max((one.resolution for one in outputs), default=float("inf"))
    precision = coarser(*(layer.precision for side in (actual, expected) for layer in side._layers))
    format = next((x.quantised for side in (expected, actual) for x in side._layers if x.quantised), None)
    doubts = list(_doubts(actual, expected, pairing, outputs, resolution))
    if tied and COMPILED in actual._run.notes:
        doubts.append("A near tie changed the outputs of its compiled code, so only its uncompiled code was compared.")
    if verdict == "inconclusive" and first is not None and is_choice(pairs[first]):
        doubts.append("A few discrete choices differ, as they may where rounding decides a near tie.")
    if verdict == "pass" and doubts:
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
    notes = [] if first is None else list(advice_on(format, actual._run.scales))
    if first is not None and unallowed(format, actual._run.scales) and _looks_narrowed(found[first]):
        hint = None  # the difference is most likely the format's own
    elif first is not None:
        notes += _around(first, pairing, found, bool(hint), bool(replaced))
    notes += doubts
    if verdict == "pass":
        coarse = [found[k] for k in judged if pairs[k].expected.quantised or pairs[k].actual.quantised]
        notes += _coverage(coarse or [found[k] for k in judged], None if coarse else resolution, precision)
    if excused is not None:
        notes.append(
            f"{rows[excused].expected} differs earlier, by a near tie or lost digits, which cannot explain this."
        )
    if tied:
        where = first_few(dict.fromkeys(pairs[k].expected.name for k in tied))
        notes.append(f"Rounding decided near ties in {where}. The later layers were compared on the expected choices.")
    if unpadded:
        notes.append(
            f"Not counted: differences at the positions that attention_mask leaves out, in {first_few(unpadded)}."
        )
    notes += [*scope.lined_up(pairing), *scope.excused(blame), *_remarks(actual, expected, pairing, rows)]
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
        format or precision,
        tuple(notes),
        tuple(dict.fromkeys(pairs[k].expected.name for k in differing if verdict != "inconclusive")),
        bool(replaced),
        scope.scope(pairing, [k for k in wanted if k not in blame.undone], format or precision),
    )


def _measure_all(pairs: list[Pair], padded: list[list[bool]]) -> tuple[list[Measurement], list[str]]:
    """Each pair's measurement, and the layers that differ only where they are padded. Those lose their padding."""
    found, unpadded = [measure(constants.with_wide_side_bounded(pair)) for pair in pairs], []
    for k, pair in enumerate(pairs):
        if padded and found[k].differs and (rest := without_padding(pair, np.array(padded))):
            pairs[k] = rest
            found[k] = measure(constants.with_wide_side_bounded(rest))
            if not found[k].differs:
                unpadded.append(pair.expected.label)
    return found, unpadded


def _pass_over_ties(pairs: list[Pair], found: list[Measurement], replaced: Container[int]) -> list[int]:
    """The routers' results that differ only where a near tie decided. Those lose the rows of the ties."""
    tied = []
    for k in (k for k in range(len(pairs)) if k in replaced and is_choice(pairs[k])):
        for n, rest in past_ties(pairs, found, k).items():
            before, pairs[n], found[n] = found[n], rest, measure(constants.with_wide_side_bounded(rest))
            if before.differs and not found[n].differs:
                tied.append(n)
    return tied


class _Conclusion(NamedTuple):
    """`first` is the pair to name. `excused` is an earlier one, whose difference is no fault and cannot explain it."""

    verdict: Verdict
    first: int | None = None
    hint: Hint | None = None
    excused: int | None = None


def _conclusion(blame: Blame, wanted: list[int], repeatable: bool, isolated: bool) -> _Conclusion:
    if not blame.faults:
        return _Conclusion("pass")

    def verdict_on(k: int) -> Verdict:
        if (blame.found[k].unstable and not repeatable) or may_be_a_tie(blame.pairs, blame.found, k):
            return "inconclusive"
        return "imprecise" if (hint := blame.hint(k)) and hint.pattern in _LOST_DIGITS else "fail"

    first, later = blame.faults[0], None
    verdict = verdict_on(first)
    if verdict != "fail" and isolated:
        # What lost digits in one layer loses them in the others, whether or not their values show it.
        least = _BEYOND_LOST * blame.found[first].difference if verdict == "imprecise" else 0
        layer = blame.pairs[first].expected.name
        others = (k for k in blame.faults if blame.pairs[k].expected.name != layer)
        later = next((k for k in others if verdict_on(k) == "fail" and blame.found[k].difference > least), None)
    elif verdict != "fail" and (repeatable or not blame.found[first].unstable):
        later = fault_beyond(blame.pairs, blame.found, first, wanted)
    if later is not None:
        return _Conclusion("fail", later, blame.hint(later), first)
    return _Conclusion(verdict, first, blame.hint(first))


def _beyond_constants(
    pairs: list[Pair], found: list[Measurement], wanted: list[int], padded: list[list[bool]]
) -> dict[int, Measurement]:
    """The pairs that agree only because a model's constants are in 16 bits, measured without that excuse."""
    bounded = {k: pair for k in wanted if not found[k].differs and (pair := constants.with_both_bounded(pairs[k]))}
    again, _ = _measure_all(list(bounded.values()), padded)
    return {k: one for k, one in zip(bounded, again, strict=True) if one.differs and one.difference > one.rounding}


def _doubts(
    actual: Capture, expected: Capture, pairing: Pairing, outputs: list[Measurement], resolution: float
) -> Iterator[str]:
    """Reasons why finding no difference would not be a pass."""
    if not outputs:
        shapes = [first_few(str(x.values.shape) for x in side._layers if x.is_output) for side in (actual, expected)]
        yield "No outputs could be paired: actual has {}, and expected {}.".format(*shapes)
        if pairing.lineup.overlaps:
            yield "Return the logits: generate does with output_logits=True and return_dict_in_generate=True."
    elif resolution >= 1 and any(one.difference for one in outputs):
        yield "Rounding alone changes the outputs so much that anything would agree. Compare in a wider dtype."
    elif all(_is_blank(layer) for layer in expected._layers if layer.is_output):
        yield "The outputs hold no finite value but zero, as a wrong model's might. Use real weights and inputs."
    actual_main, main = (_main_output(side, bool(pairing.lineup.overlaps)) for side in (actual, expected))
    lone = (actual_main, pairing.actual), (main, pairing.expected)
    if outputs and all(x.index in {y.index for y in left if y.is_output} for x, left in lone):
        yield f"Neither model's first output has a partner: {actual_main.values.shape} and {main.values.shape}."
    yield from scope.too_little(pairing.lineup)
    if not (actual._run.repeatable and expected._run.repeatable):
        yield "A model does not repeat its own outputs, so rounding cannot be measured. Switch off its randomness."
    if nans := sum(one.nans for one in outputs):
        yield f"{nans:,} elements of the outputs are NaN in both models."


def _is_blank(layer: Layer) -> bool:
    return layer.is_float and not (np.isfinite(layer.values) & (layer.values != 0)).any()


def _main_output(capture: Capture, is_lined_up: bool) -> Layer:
    """The first. Generated tokens come before their logits, which say more."""
    return min((x for x in capture._layers if x.is_output), key=lambda x: is_lined_up and not x.is_float)


def _around(first: int, pairing: Pairing, found: list[Measurement], has_form: bool, isolated: bool) -> Iterator[str]:
    """Where the fault may lie."""
    layer = pairing.pairs[first].expected

    def feeds(other: Layer) -> bool:
        return other.index < layer.index and (layer.ancestors is None or bool(layer.ancestors >> other.index & 1))

    before = [pair.expected for pair in pairing.pairs[:first] if feeds(pair.expected)]
    start = before[-1].index if before else -1
    between = [other.label for other in pairing.expected if other.index > start and feeds(other)]
    if before or between:
        after = f"after layer {before[-1].name}" if before else "before it"
        unpaired = f", which includes the unpaired {first_few(between)}" if between else ""
        yield f"The cause is in that layer, or in the code {after}{unpaired}."
    if not (isolated or layer.is_output or any(one.differs for one in found[first + 1 :])):
        yield "The later layers and the outputs are within rounding."
    elif not has_form and not layer.quantised and _looks_narrowed(found[first]):
        yield "If a model multiplies in TF32 or 16 bits, as GPUs may, or is quantised, say so with precision=."


def _coverage(found: list[Measurement], resolution: float | None, precision: str) -> Iterator[str]:
    layers = median([one.resolution for one in found if one.resolution] or [0])
    if resolution:
        seen = f"{figure(layers)} in a typical layer, or {figure(resolution)} in the outputs"
        yield f"It would have seen an error of {seen}."
    elif resolution is None:
        yield f"It would have seen an error of {figure(layers)} in a typical quantised layer."
    if is_16_bit(precision):
        yield f"{precision} can hide a fault that is smaller than its rounding. Compare in float32 too."


def _remarks(actual: Capture, expected: Capture, pairing: Pairing, rows: list[LayerReport]) -> Iterator[str]:
    bare = [name for name, side in (("actual", actual), ("expected", expected)) if side._layers[0].is_output]
    if bare:
        yield f"Only the outputs were compared: no layers were seen in {' or '.join(bare)}. Mark some with lb.tap."
    if moved := [
        row.expected
        for row, pair in zip(rows, pairing.pairs, strict=True)
        if row.transposed and pair.expected.is_output
    ]:
        yield f"These outputs have their axes in another order: {first_few(moved)}."
    for size in () if pairing.lineup.overlaps else actual._run.inputs.keys() & expected._run.inputs.keys():
        if abs(actual._run.inputs[size] - expected._run.inputs[size]) > _INPUT_DRIFT * expected._run.inputs[size]:
            yield "The two captures were taken on different inputs."
            break
    for name, side in (("actual", actual), ("expected", expected)):
        yield from (f"In {name}, {note}." for note in side._run.notes)


def _looks_narrowed(found: Measurement) -> bool:
    return _LEAST_NARROW_ERROR < found.difference < _MOST_NARROW_ERROR
