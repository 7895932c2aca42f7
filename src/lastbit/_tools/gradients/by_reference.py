"""Holds a function's gradients to a reference's, by the method of `check_outputs`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._frameworks import part, to_numpy
from ..._frameworks.autodiff import Flat
from ..._frameworks.base import Framework
from ..._tree import format_path, leaves, replace_leaves
from ..outputs.allowance import is_repeatable, measure
from ..outputs.judge import judge
from ..outputs.reference import NOT_REPEATABLE, Randomness, Reference, is_data
from ..outputs.report import OutputResult
from ..wording import first_few
from .flat_function import FlatFunction, Slot
from .report import UNCHECKED, Failure, InputReport, element_name
from .shared_gradients import SharedGradients
from .unchecked import is_differentiable


def compare_with_reference(
    shared: SharedGradients, reference: Callable[..., Any], seed: int
) -> tuple[list[InputReport], list[str], int]:
    """A row for each input, and for any output that differs; notes; and how many times the reference was run."""
    function, user_fn = shared.function, shared.function.user_fn
    pullback = _Pullback(function, reference)
    cotangents = [user_fn.framework.from_numpy(slot.array(shared.u[slot.span])) for slot in function.outputs]
    gradients = [slot.array(shared.g[slot.span]) for slot in pullback.slots]
    outputs = [slot.array(function.y[slot.span]) for slot in function.outputs]
    notes = [f"{UNCHECKED}{first_few(names, 4)}, which the reference lacks." for names in [pullback.unpaired] if names]
    user_fn.rewind()
    with Randomness(seed) as randomness:
        dtypes = [y.dtype for y in (*gradients, *outputs)]
        try:
            ready = Reference(pullback.build, [*pullback.arrays, *cotangents], dtypes, user_fn.framework, randomness)
        except Exception as error:
            error.add_note("Its framework must be able to differentiate it. For NumPy, use `autograd.numpy`.")
            raise
        if not is_repeatable(ready):
            rows = [InputReport(s.name, "reverse", "inconclusive", np.inf, np.inf, None, ()) for s in pullback.slots]
            return rows, [*notes, NOT_REPEATABLE], ready.calls
        spreads = measure(ready, range(len(dtypes)), np.random.default_rng(seed), user_fn.progress)
    rows = []
    for slot, actual, spread in zip(pullback.slots, gradients, spreads, strict=False):
        if slot.name in pullback.unused and slot.name in pullback.closed_over:
            notes.append(f"{UNCHECKED}{slot.name}, which the reference does not use.")
        elif slot.size:
            result, allowance = judge(slot.name, actual, spread)
            rows.append(_row(function, slot, result, allowance, spread.flat))
    for slot, actual, spread in zip(function.outputs, outputs, spreads[len(gradients) :], strict=True):
        if (result := judge(slot.name, actual, spread)[0]).verdict == "fail":
            place = element_name(slot.name, result.index)
            values = f": {place} is {result.actual:.6g}, not {result.expected:.6g}" * (result.index is not None)
            detail = f"The function's own output differs from the reference's{values}. See check_outputs"
            failure = Failure(slot.name, "outputs", detail, output=slot.name, output_index=result.index)
            rows.append(InputReport(slot.name, "reverse", "fail", np.inf, np.inf, failure, ()))
    return rows, notes + ready.notes(user_fn.framework, passed=False), ready.calls


def _row(
    function: FlatFunction, slot: Slot, result: OutputResult, allowance: np.ndarray, truth: np.ndarray
) -> InputReport:
    remark = (result.detail[:1].lower() + result.detail[1:],) * bool(result.detail)
    if result.verdict != "fail":
        largest = np.abs(truth[np.isfinite(truth)]).max(initial=0.0)
        element = float(allowance[np.isfinite(allowance)].max(initial=0.0) / largest) if largest else np.inf
        resolutions = (result.resolution, element) if result.verdict == "pass" else (np.inf, np.inf)
        return InputReport(slot.name, "reverse", result.verdict, *resolutions, None, remark + result.notes)
    pattern, detail = result.pattern, result.detail
    if slot.name in function.missing:
        pattern, detail = "missing", "There is no gradient for this input, but the output depends on it"
    failure = Failure(
        slot.name,
        "zero" if pattern == "zeros" else pattern,
        detail,
        index=result.index,
        at=None if result.index is None else slot.array(function.x[slot.span])[result.index].item(),
        analytic=None if result.actual is None else _real(result.actual, result),
        numerical=None if result.expected is None else _real(result.expected, result),
        error=result.allowance,
        part=_part(result),
    )
    return InputReport(slot.name, "reverse", "fail", np.inf, np.inf, failure, result.notes)


def _part(result: OutputResult) -> str:
    """The part of a complex element that is further off."""
    if not isinstance(result.actual, complex) or result.expected is None:
        return ""
    error = result.actual - result.expected
    return ".imag" if abs(error.imag) > abs(error.real) else ".real"


def _real(value: float | complex, result: OutputResult) -> float:
    return value.imag if _part(result) == ".imag" else value.real


class _Pullback:
    """The reference's gradients and outputs, as a function of the inputs, its parameters and the cotangents.

    Attributes:
        arrays: The arrays among the inputs, and then the parameters.
        slots: The checked arrays of the function under test that have a partner among them.
        unpaired: The names of those that have none.
        closed_over: The names of parameters that the reference can use only by reaching into the function's module.
        unused: The names of the slots for which the reference gave no gradient.
    """

    def __init__(self, function: FlatFunction, reference: Callable[..., Any]) -> None:
        user_fn, self._reference = function.user_fn, reference
        self._inputs, self._output_names = user_fn.inputs, user_fn.output_names
        given = {name: x for name, x in user_fn.named_leaves.items() if is_data(x)}
        owner = getattr(reference, "__self__", reference)
        own = user_fn.storage.is_module(owner)
        self._state, self._with_state = user_fn.storage.modules(user_fn.holders | ({"fn": owner} if own else {}))
        self.closed_over = set() if own else {name for name in self._state if name.startswith("fn.")}
        partners = _partners(function.inputs, given | self._state, user_fn.storage.is_trainable)
        self.slots = [slot for slot in function.inputs if slot.name in partners]
        self.unpaired = [slot.name for slot in function.inputs if slot.name not in partners]
        self._parameters = [name for name in partners.values() if name not in given]
        names = [*given, *self._parameters]
        self.arrays = [(given | self._state)[name] for name in names]
        self._checked = [names.index(partners[slot.name]) for slot in self.slots]
        self._storage = user_fn.storage
        self.unused: set[str] = set()

    def build(self, framework: Framework) -> Flat:
        autodiff = part(framework.name, "autodiff")
        storage, count = autodiff.STORAGE, len(self.arrays)

        def conjugate(x: Any) -> Any:
            return x.conj() if autodiff.CONJUGATES and framework.dtype(x).kind == "c" else x

        def flat(arrays: list[Any]) -> list[Any]:
            values = list(arrays[:count])
            state = {name: self._storage.copy(x, x) for name, x in self._state.items() if name not in self._parameters}

            def forward(primals: list[Any]) -> list[Any]:
                for place, x in zip(self._checked, primals, strict=True):
                    values[place] = storage.copy(x, storage.contents(x))
                state.update(zip(self._parameters, values[count - len(self._parameters) :], strict=True))
                result = with_state(lambda: self._reference(*replace_leaves(self._inputs, is_data, values)))
                return self._outputs(result, storage.contents)

            def with_state(call: Callable[[], Any]) -> Any:
                return self._with_state({name: state[name] for name in self._state}, call)

            outputs, pull = autodiff.vjp(forward, [storage.alias(values[place]) for place in self._checked])
            cotangents = [conjugate(storage.cast(u, y)) for u, y in zip(arrays[count:], outputs, strict=True)]
            found = list(zip(self.slots, with_state(lambda: pull(cotangents)), strict=True))
            self.unused = {slot.name for slot, g in found if g is None}
            return [np.zeros(slot.shape, slot.dtype) if g is None else conjugate(g) for slot, g in found] + outputs

        return flat

    def _outputs(self, result: Any, contents: Callable[[Any], Any]) -> list[Any]:
        found = {"output" + format_path(path): y for path, y in leaves(result) if is_differentiable(contents(y))}
        if found.keys() >= set(self._output_names):
            return [found[name] for name in self._output_names]
        if len(found) != len(self._output_names):
            raise ValueError(
                f"fn gives {first_few(self._output_names, 4)}, but the reference gives "
                f"{first_few(found, 4) or 'no floating-point array'}; make them return the same arrays"
            )
        return list(found.values())


def _partners(slots: Sequence[Slot], arrays: dict[str, Any], trainable: Callable[[Any], bool]) -> dict[str, str]:
    """Each slot's name among the reference's arrays. Parameters with other names pair by order, if all shapes agree."""
    shapes = {name: to_numpy(x).shape for name, x in arrays.items()}
    partners = {slot.name: slot.name for slot in slots if shapes.get(slot.name) == slot.shape}
    ours = [slot for slot in slots if slot.name not in partners]
    theirs = [name for name, x in arrays.items() if name not in partners and name.startswith("fn.") and trainable(x)]
    if [slot.shape for slot in ours] == [shapes[name] for name in theirs]:
        partners |= {slot.name: name for slot, name in zip(ours, theirs, strict=True)}
    return partners
