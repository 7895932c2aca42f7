"""Holds a function's gradients to a reference's, by the method of `check_outputs`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._frameworks import part, to_numpy
from ..._frameworks.autodiff import Flat
from ..._frameworks.base import Framework
from ..._tree import format_path, leaves, replace_leaves
from ..caches import with_caches_opened
from ..checks.arrays import is_data, is_differentiable
from ..checks.wording import UNCHECKED, element_name
from ..outputs.allowance import is_repeatable, measure
from ..outputs.calling import like
from ..outputs.judge import judge
from ..outputs.precision import kernel_precision
from ..outputs.reference import NOT_REPEATABLE, Randomness, Reference
from ..outputs.report import OutputResult
from ..outputs.unmeasured import judge_and_confirm
from ..outputs.variations import Variations
from ..wording import first_few
from .flat_function import FlatFunction, Slot
from .patterns import MISSING
from .report import Failure, InputReport
from .shared_gradients import SharedGradients

_PASS_A_MODULE = "Pass a module with the same parameters as the reference."


class Standard(NamedTuple):
    """A reference, and what the function may round to."""

    reference: Callable[..., Any]
    precision: str | None


def compare_with_reference(
    shared: SharedGradients, standard: Standard, seed: int
) -> tuple[list[InputReport], list[str], int]:
    """A row for each input, and for any output that differs; notes; and how many times the reference was run."""
    function, user_fn = shared.function, shared.function.user_fn
    pullback = _Pullback(function, standard.reference)
    cotangents = [user_fn.framework.from_numpy(slot.array(shared.u[slot.span])) for slot in function.outputs]
    gradients = [slot.array(shared.g[slot.span]) for slot in pullback.slots]
    outputs = [slot.array(function.y[slot.span]) for slot in function.outputs]
    notes = []
    if pullback.unpaired:
        notes.append(f"{UNCHECKED}{first_few(pullback.unpaired, 4)}, which the reference lacks. {_PASS_A_MODULE}")
    given = [to_numpy(x).dtype for x in user_fn.named_leaves.values() if is_data(x)]
    given += [slot.dtype for slot in function.inputs]
    dtypes = [y.dtype for y in (*gradients, *outputs)]
    precision = kernel_precision(standard.precision, given, dtypes, weights=list)
    names = [*pullback.names, *(f"the incoming gradient of {slot.name}" for slot in function.outputs)]
    arrays = [*pullback.arrays, *cotangents]
    rng = np.random.default_rng(seed)
    user_fn.rewind()
    with Randomness(seed) as randomness:
        try:
            ready = Reference(pullback.build, arrays, precision, user_fn.framework, randomness)
        except Exception as error:
            error.add_note("Its framework must be able to differentiate it. For NumPy, use `autograd.numpy`.")
            raise
        if not is_repeatable(ready):
            rows = [InputReport(s.name, "reverse", "inconclusive", np.inf, np.inf, None, ()) for s in pullback.slots]
            return rows, [*notes, NOT_REPEATABLE], ready.calls
        spreads = measure(ready, range(len(dtypes)), rng, user_fn.progress)
        unused = pullback.unused & pullback.closed_over
        values = {name: np.asarray(to_numpy(x)) for name, x in zip(names, arrays, strict=True)}
        variations = Variations(ready, values, rng)
        rows = []
        for place, slot in enumerate(pullback.slots):
            if slot.name in unused:
                notes.append(f"{UNCHECKED}{slot.name}, which the reference does not use. {_PASS_A_MODULE}")
            elif slot.size:
                result, allowance = judge_and_confirm(slot.name, gradients[place], spreads[place], place, variations)
                rows.append(_row(function, slot, result, allowance, spreads[place].flat))
    for slot, actual, spread in zip(function.outputs, outputs, spreads[len(gradients) :], strict=True):
        result = judge(slot.name, actual, spread).row
        is_shared = result.pattern is None  # an imprecision that the reference has too
        if result.verdict == "fail" or (result.verdict == "imprecise" and not is_shared):
            rows.append(_output_row(result))
    return rows, notes + ready.notes(user_fn.framework), ready.calls


def _output_row(result: OutputResult) -> InputReport:
    if result.verdict == "imprecise":
        return InputReport(result.name, "reverse", "imprecise", np.inf, np.inf, None, _remark(result))
    place = element_name(result.name, result.index)
    values = "" if result.index is None else f": {place} is {result.actual:.6g}, not {result.expected:.6g}"
    advice = result.detail or "See check_outputs"
    detail = f"The function's own output differs from the reference's{values}. {advice}"
    failure = Failure(result.name, "outputs", detail, output=result.name, output_index=result.index)
    return InputReport(result.name, "reverse", "fail", np.inf, np.inf, failure, ())


def _remark(result: OutputResult) -> tuple[str, ...]:
    return (result.detail[0].lower() + result.detail[1:],) if result.detail else ()


def _row(
    function: FlatFunction, slot: Slot, result: OutputResult, allowance: np.ndarray, truth: np.ndarray
) -> InputReport:
    if result.verdict != "fail":
        largest = np.abs(truth[np.isfinite(truth)]).max(initial=0.0)
        element = float(allowance[np.isfinite(allowance)].max(initial=0.0) / largest) if largest else np.inf
        resolutions = (result.resolution, element) if result.verdict == "pass" else (np.inf, np.inf)
        return InputReport(slot.name, "reverse", result.verdict, *resolutions, None, _remark(result) + result.notes)
    pattern, detail = result.pattern, result.detail
    if slot.name in function.missing:
        pattern, detail = MISSING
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
        names, arrays: The arrays among the inputs, and then the parameters.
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
        self.names = [*given, *self._parameters]
        arrays = given | self._state
        replaced = {partners.get(name, name): values for name, values in user_fn.replaced.items()}
        self.arrays = [like(replaced[name], arrays[name]) if name in replaced else arrays[name] for name in self.names]
        self._checked = [self.names.index(partners[slot.name]) for slot in self.slots]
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
                return self._outputs(with_caches_opened(result), storage.contents)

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
