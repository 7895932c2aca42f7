"""Decides which of a kernel's results to compare with which of the reference's, and which writes are faults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._frameworks import to_numpy
from ..._frameworks.interception import Operation, Value, holds_floats, widen
from ..checks.wording import UNCHECKED
from ..wording import first_few
from .calling import FlatCall, Kernel, same_bits, storage_of
from .reference import Reference
from .report import OutputResult
from .roundings import RandomRoundings, root_mean_square

_STEP_ROUNDINGS = 8
"""How far a kernel's value for a step of the formula may be from the reference's."""


class Pair(NamedTuple):
    """An array to compare, and its place among the kernel's results and among the reference's."""

    name: str
    ours: int
    theirs: int


@dataclass
class Pairing:
    """What to compare, and what is known without comparing.

    Attributes:
        omitted: The inputs that the reference writes, and the kernel does not.
        faults: A row for each input that the kernel has no reason to write.
        doubts: Notes on what can't be compared.
    """

    pairs: list[Pair] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    faults: list[OutputResult] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def overwritten(flat: FlatCall, before: Mapping[str, Any], results: Sequence[np.ndarray]) -> list[str]:
    """The names of the arrays that a call changed. NumPy's scalars can't be, though their stand-ins can."""
    return [
        name
        for name, place in flat.targets.items()
        if name in before
        and not isinstance(before[name], np.generic)
        and not same_bits(widen(np.asarray(to_numpy(before[name]))), widen(results[place]))
    ]


def pair_results(kernel: Kernel, model: FlatCall, reference: Reference, expected: list[str]) -> Pairing:
    """`expected` names the inputs that the reference writes."""
    ours = kernel.flat
    truths = [y.data for y in reference.attempt.truth]
    written = overwritten(ours, kernel.inputs, kernel.results)
    pairing = Pairing()
    if ours.outputs and model.outputs:
        pairing.pairs = _pair_outputs(ours, model)
    elif model.outputs:
        places = _written_for_outputs(kernel, written, expected, len(model.outputs))
        pairing.pairs = [Pair(name, ours.targets[name], k) for k, name in enumerate(places)]
    elif not written and len(ours.outputs) == len(expected):  # the kernel returns what the reference writes
        pairs = zip(ours.outputs.items(), expected, strict=True)
        pairing.pairs = [Pair(name, place, model.targets[target]) for (name, place), target in pairs]
        expected = []

    buffers = [name for name in overwritten(model, model.state, truths) if name in ours.targets]
    returned = [truths[pair.theirs] for pair in pairing.pairs]
    for name in (*expected, *buffers):
        if name in buffers or name in written or storage_of(kernel.inputs[name]).is_writable(kernel.inputs[name]):
            if name not in (pair.name for pair in pairing.pairs):
                pairing.pairs.append(Pair(name, ours.targets[name], model.targets[name]))
        elif not any(same_bits(truths[model.targets[name]], y) for y in returned):
            pairing.doubts.append(f"{UNCHECKED}the reference overwrites {name}, and fn cannot. Return it from both.")
    if not pairing.pairs:
        raise ValueError(_why_no_pairs(ours, model, written))
    compared = [pair.name for pair in pairing.pairs]
    pairing.omitted = [name for name in expected if name not in written and name in compared]
    if unreached := ours.unreached or model.unreached:
        pairing.doubts.append(f"{UNCHECKED}{first_few(unreached, 4)}, out of reach. Return plain arrays.")
    _account_for_outputs(pairing, "fn", ours, kernel.results, [pair.ours for pair in pairing.pairs])
    _account_for_outputs(pairing, "the reference", model, truths, [pair.theirs for pair in pairing.pairs])
    _account_for_writes(pairing, kernel, reference, [name for name in written if name not in compared])
    return pairing


def _pair_outputs(ours: FlatCall, theirs: FlatCall) -> list[Pair]:
    if len(ours.outputs) != len(theirs.outputs):
        raise ValueError(_other_outputs(ours, theirs))
    others = iter(place for name, place in theirs.outputs.items() if name not in ours.outputs)
    return [
        Pair(name, place, theirs.outputs[name] if name in theirs.outputs else next(others))
        for name, place in ours.outputs.items()
    ]


def _written_for_outputs(kernel: Kernel, written: list[str], expected: list[str], count: int) -> list[str]:
    """The inputs in which a kernel that returns nothing leaves the reference's `count` outputs, if that is clear."""
    its_own = [name for name in written if name not in expected]
    if len(its_own) >= count:
        return its_own[-count:]
    if len(written) == count and not set(expected) - set(written):
        return written
    if count == 1 == len(kernel.inputs):
        return [name for name in kernel.inputs if name in kernel.flat.targets]
    return []


def _why_no_pairs(ours: FlatCall, theirs: FlatCall, written: list[str]) -> str:
    if ours.outputs or written:
        return _other_outputs(ours, theirs)
    if theirs.outputs:
        return "fn returns no array and changes none, but the reference returns some; return the results"
    return "fn and the reference return no array, and change none, so there is nothing to compare"


def _other_outputs(ours: FlatCall, theirs: FlatCall) -> str:
    return (
        f"fn gives {first_few(ours.outputs, 4) or 'no output'}, but the reference gives "
        f"{first_few(theirs.outputs, 4) or 'none'}; "
        "make them return the same arrays, as with `lambda *inputs: fn(*inputs)[0]`"
    )


def _account_for_outputs(
    pairing: Pairing, owner: str, flat: FlatCall, results: Sequence[np.ndarray], compared: list[int]
) -> None:
    """An output that has no partner must repeat an array that has one."""
    alone = [
        name
        for name, place in flat.outputs.items()
        if place not in compared and not any(same_bits(results[place], results[other]) for other in compared)
    ]
    if alone:
        pairing.doubts.append(f"{UNCHECKED}{first_few(alone, 4)}, which only {owner} gives. Return it from both.")


def spill_row(name: str) -> OutputResult:
    detail = f"fn writes outside {name}, to other parts of its memory. Look for a store without a mask"
    return OutputResult(f"memory around {name}", "fail", "overwrites", detail)


def _account_for_writes(pairing: Pairing, kernel: Kernel, reference: Reference, extra: list[str]) -> None:
    """A kernel that returns its result in an input works in place. It may leave steps of the formula in others."""
    works_in_place = any(name in kernel.in_place for name in extra)
    for name in kernel.spills:
        pairing.faults.append(spill_row(name))
    for name in extra:
        after = kernel.results[kernel.flat.targets[name]]
        if name in kernel.in_place or (works_in_place and _is_a_step(after, reference)):
            pairing.notes.append(f"fn overwrites {name}, as it works in place.")
        else:
            detail = f"fn overwrites {name}, and the reference does not. If that is meant, let fn pass on a copy"
            pairing.faults.append(OutputResult(name, "fail", "overwrites", detail, size=after.size))


class _StepFinder(RandomRoundings):
    """Runs the reference exactly, and looks for an array among the results of its operations."""

    def __init__(self, wanted: np.ndarray, reference: Reference) -> None:
        super().__init__(reference.working, reference.precision.finest_output)
        self._wanted = widen(wanted)
        self.found = False

    def apply(self, operation: Operation, operands: Sequence[Value], call: Callable[[list[Any]], Any]) -> list[Value]:
        results = super().apply(operation, operands, call)
        for y in (y.data for y in results if holds_floats(y.data) and y.data.shape == self._wanted.shape):
            limit = _STEP_ROUNDINGS * self.working * root_mean_square(y)
            self.found |= bool(root_mean_square(y - self._wanted) < limit)
        return results


def _is_a_step(x: np.ndarray, reference: Reference) -> bool:
    if not holds_floats(x) or not x.any() or not np.isfinite(x).all():
        return False
    finder = _StepFinder(x, reference)
    reference.run(finder, reference.values)
    return finder.found
