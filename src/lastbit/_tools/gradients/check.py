"""`check_gradients`: runs the searches at the precisions that the function accepts, and gives the verdict."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._frameworks import framework_of
from ..._frameworks.autodiff import NoSecondOrder
from ..._tree import map_leaves
from ..checks.arguments import check_seed
from ..checks.arrays import is_differentiable
from ..checks.blanks import Arrays
from ..checks.layouts import RANDOM_KERNEL
from ..checks.verdicts import MOST_LEFT_OUT, worst
from ..checks.wording import UNCHECKED
from ..outputs.precision import precision_name
from ..wording import first_few
from .by_reference import Standard, compare_with_reference
from .flat_function import FlatFunction
from .linearity import Departure, forward_nonlinearities, nonlinearities
from .other_inputs import confirm_trivial_gradients, hidden_by_blanks, responds_to_inputs
from .reconcile import reconcile
from .report import Failure, GradientReport, InputReport, Mode
from .search import Search, SearchResult
from .shared_gradients import SharedGradients, random_weights
from .side_effects import (
    MOST_VARIATION,
    input_layout_failure,
    layout_failure,
    make_repeatable,
    overwritten_by_backward,
    overwritten_inputs,
)
from .user_function import Backward, MalformedGradient, UserFunction

_MISSHAPEN = re.compile("invalid gradient at index|bwd rule.*shape|could not be broadcast|non-broadcastable output")
"""How torch, JAX and autograd refuse a gradient of the wrong shape."""

_NO_EFFECT = (
    "No input has any effect here. Does fn use its arguments, and not arrays it closes over? "
    "Does it return a constant, such as the sum of a softmax?"
)


class CheckResult(NamedTuple):
    """A report, the function as it was called, and whether something besides the report's rows rules out a pass."""

    report: GradientReport
    user_fn: UserFunction
    has_doubts: bool


def check_gradients(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    grad: Callable[..., Any] | None = None,
    compile: bool = False,
    seed: int = 0,
    forward: bool = False,
    order: int = 1,
    reference: Callable[..., Any] | None = None,
    precision: object = None,
    strided: bool = True,
) -> GradientReport:
    """Compare the derivatives of `fn(*inputs)` with numerical ones. There are no tolerances to choose.

    Args:
        fn: A function of torch, JAX, TensorFlow or NumPy (by `autograd.numpy`) arrays, or a torch module, whose
            parameters are then checked too. It returns an array, or a nested collection of them.
        inputs: A tuple of arguments, or one array. They may be nested in mappings, sequences, dataclasses and the
            frameworks' registered trees, which keep their types. All but floating-point arrays pass through.
            If only some torch tensors require a gradient, the others are held constant.
        grad: A hand-written `grad(cotangent, *inputs)` to check in place of the framework's. The cotangent is
            arranged as the output is. It returns the gradient, or a tuple with a gradient or None for each input.
        compile: Check under `torch.compile`, `jax.jit` or `tf.function`.
        seed: Chooses the directions that are probed.
        forward: Check forward mode too.
        order: With 2, check the derivatives of the gradient too.
        reference: A plain implementation of `fn`, in any framework. Its gradients replace the numerical ones of
            reverse mode, with an allowance for each element as in `check_outputs`. That sees far more in 16 bits.
        precision: With a reference, as for `check_outputs`.
        strided: Take the gradient again, with each torch or NumPy input in other memory layouts. `fn` may refuse them.

    Returns:
        A report whose `verdict` is "pass", "fail", "imprecise" or "inconclusive". Print it for the details, and for
        what was left unchecked. The inputs, their `.grad` and the global random generators are left as they were.

    **With a reference**, the outputs must agree too. A NumPy reference must use `autograd.numpy`. A torch module's
    parameters pair with those of a reference module by name, or else by order, and may have another dtype there. The
    reference decides what is right: a straight-through gradient passes if it has one, and at an exact tie the kernel
    must share out the gradient as it does. A failure gives one element of the gradient, for a random cotangent.
    `forward=True` and `order=2` still use differences.

    **What is left out** is named in the report's `notes`. These rule out a pass:

    - Arrays inside an object that is no collection, such as a `Distribution`; sparse and float8 arrays; and parameters
      that a reference lacks. If such an input needs no gradient, let `fn` close over it.
    - An output that is all, or nearly all, NaN or infinite; NaN gradients that finite outputs depend on; and
      everything, as when no input has any effect.

    These do not:

    - Other output elements that are NaN or infinite, and outputs marked by `ctx.mark_non_differentiable` or the like.
      An output that is merely detached is checked, and fails if it depends on an input.
    - Arrays that `fn` holds as attributes; torch or TensorFlow weights that it closes over, such as a Keras layer's;
      Python floats; buffers; and frozen tensors.

    **Calls.** Complex arrays are checked too, and so are the trainable parameters of a torch module among the inputs.
    Activation checkpoints work, but a reentrant one has no second order. The global random generators are replayed, and
    TensorFlow's ops that have a `seed=` of their own start their sequence again. A function that is non-deterministic,
    or works in place on an input, is "inconclusive". One that overwrites its input without autograd's knowledge fails,
    as does a backward pass that overwrites an input, an output or a cotangent. `compile=True` is far faster for JAX
    code that would otherwise compile at each call, such as `lax.scan`. Memory is about 40 float64 values for each
    output element. Progress shows on standard error after two seconds, if that is a terminal.

    **Functions that round** are staircases, with two slopes: zero on each stair, and their average over many. So a
    straight-through gradient can pass. A zero gradient of fine stairs, as of `round(decimals=3)` or of rounding to 16
    bits, can be "inconclusive". It fails if the stairs are narrower than a few millionths of the input, since float32's
    own rounding makes such stairs. In bfloat16 alone, a sum of many terms that jump, such as `(x.round() * x).sum()`,
    is often "inconclusive". With a reference, a right 16-bit gradient that sums many near ties, as through max pooling,
    is now and then "imprecise".

    >>> import numpy as np
    >>> x = np.linspace(-2, 2, 9, dtype=np.float32)
    >>> check_gradients(np.sin, (x,), grad=lambda u, x: u * np.cos(x)).verdict
    'pass'
    >>> check_gradients(np.sin, (x,), grad=lambda u, x: -u * np.cos(x)).failures[0].pattern
    'sign'
    """
    return run_check(
        fn,
        inputs,
        grad=grad,
        compile=compile,
        seed=seed,
        forward=forward,
        order=order,
        reference=reference,
        precision=precision,
        strided=strided,
    ).report


def run_check(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    exhaustive: bool = False,
    quiet: bool = False,
    grad: Callable[..., Any] | None = None,
    compile: bool = False,
    seed: int = 0,
    forward: bool = False,
    order: int = 1,
    reference: Callable[..., Any] | None = None,
    precision: object = None,
    strided: bool = True,
) -> CheckResult:
    """`check_gradients`, with what an assertion needs besides.

    `exhaustive` goes on to the other checks after reverse mode's values have failed. `quiet` shows no progress.
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    check_seed(seed)
    if forward and grad is not None:
        raise ValueError("grad= supplies reverse mode only; leave out forward=True, or leave out grad=")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference must be a function, not {type(reference).__name__}")
    if reference is None and precision is not None:
        raise ValueError("precision= sets the allowances for reference=; pass a reference, or leave out precision=")
    standard = None if reference is None else Standard(reference, precision_name(precision))
    user_fn = UserFunction(fn, inputs, grad, compile)
    user_fn.progress.enabled &= not quiet
    with user_fn.replay_randomness(int(seed)):
        function = FlatFunction(user_fn)
        home = framework_of(function.results[0])
        if user_fn.framework.name != "numpy" or home.name == "numpy" or grad is not None:
            return _Check(function, int(seed), standard).run(forward, order, exhaustive, strided)
    # JAX and TensorFlow functions take NumPy arrays, but it is their own that they can differentiate.
    converted = map_leaves(lambda x: home.from_numpy(np.asarray(x)) if is_differentiable(x) else x, user_fn.inputs)
    return run_check(
        fn,
        converted,
        exhaustive=exhaustive,
        quiet=quiet,
        compile=compile,
        seed=seed,
        forward=forward,
        order=order,
        reference=reference,
        precision=precision,
        strided=strided,
    )


class _Check:
    def __init__(self, function: FlatFunction, seed: int, standard: Standard | None) -> None:
        self._function = function
        self._seed = seed
        self._rng = np.random.default_rng(seed)
        self._standard = standard
        self._reference_calls = 0
        self._functions = [function]
        self._rows: list[InputReport] = []
        self._notes = list(function.user_fn.notes)
        self._has_doubts = False

    def run(self, forward: bool, order: int, exhaustive: bool, strided: bool) -> CheckResult:
        try:
            shared = self._check_side_effects()
        except MalformedGradient as error:
            self._fail(Failure(error.name, "shape", f"{error}. A sum over a broadcast axis may be missing"))
        else:
            if shared:
                self._compare_reverse(shared)
                self._try_other_inputs(shared)
                self._run_further_checks(shared, forward, order, exhaustive, strided)
        function = self._function
        is_flat = self._rows and all(row.verdict == "pass" and row.resolution == np.inf for row in self._rows)
        if is_flat and (function.user_fn.closes_over_input or not responds_to_inputs(function, self._rng)):
            self._doubt(_NO_EFFECT)
        self._has_doubts |= any(note.startswith(UNCHECKED) for note in self._notes)
        verdict = worst(["inconclusive" if self._has_doubts else "pass", *(row.verdict for row in self._rows)])
        if detached := [f.output for row in self._rows if (f := row.failure) and f.output in function.user_fn.off_tape]:
            self._notes.append(
                f"{detached[0]} is off the tape. If it isn't meant to have a gradient, leave it out of what fn returns."
            )
        dtypes = ", ".join(dict.fromkeys(slot.dtype.name for slot in function.inputs))
        calls = 1 + self._reference_calls + sum(s.calls for s in self._functions)
        user_fn = function.user_fn
        report = GradientReport(verdict, tuple(self._rows), tuple(self._notes), user_fn.framework.name, dtypes, calls)
        return CheckResult(report, user_fn, self._has_doubts)

    def _fail(self, failure: Failure) -> None:
        self._rows = [row for row in self._rows if row.name != failure.input]
        self._rows.append(InputReport(failure.input, "reverse", "fail", np.inf, np.inf, failure, ()))

    def _doubt(self, note: str) -> None:
        self._has_doubts = True
        self._notes.append(note)

    def _has_failed(self) -> bool:
        return any(row.failure for row in self._rows)

    def _check_side_effects(self) -> SharedGradients | None:
        """The first gradients, or None if the function behaves so that differences would mean nothing."""
        function, user_fn = self._function, self._function.user_fn
        written = dict(overwritten_inputs(user_fn))
        function, variation = make_repeatable(function)
        self._function = self._functions[0] = function
        if variation > MOST_VARIATION * function.eps:
            self._doubt(
                f"The function is non-deterministic: its outputs vary by {variation:.1g} of their size, with the "
                "global random state replayed. Seed any generator of its own inside it."
            )
            return None
        if variation:
            self._notes.append("The function is non-deterministic in its last bits.")
        if not np.isfinite(function.y).any():
            problem = "No output is finite" if function.y.size else "The output is empty"
            self._doubt(f"{problem} at these inputs, so there is nothing to check; choose others.")
            return None
        self._note_lost_outputs()
        shared = self._shared_gradients(function)
        for name, recorded in (dict(overwritten_inputs(user_fn)) | written).items():
            if recorded:
                self._doubt(f"The function overwrites its input {name}, with the tape's knowledge. Pass it a clone.")
            else:
                writer = "function" if name in written else "backward pass"
                self._fail(Failure(name, "overwrites", f"The {writer} overwrites its input {name}"))
        if not self._has_failed() and (failure := overwritten_by_backward(function, shared)):
            self._fail(failure)
        return None if self._has_failed() else shared

    def _note_lost_outputs(self) -> None:
        function = self._function
        counts = []
        for out in function.outputs:
            values = out.array(function.y[out.span])
            lost = ~np.isfinite(values)
            if lost.any() and (lost.all() or np.isnan(values).mean() > MOST_LEFT_OUT):
                extent = "all" if lost.all() else "nearly all"
                self._doubt(f"{out.name} is {extent} NaN or infinite, so it was not checked; choose other inputs.")
            elif lost.any():
                counts.append(f"{lost.sum()} of {lost.size} in {out.name}")
        if counts:
            self._notes.append(f"Output elements that are NaN or infinite are left out: {first_few(counts, 4)}.")

    def _shared_gradients(self, function: FlatFunction) -> SharedGradients:
        try:
            return SharedGradients(function, random_weights(self._rng, function.y.size), self._rng)
        except MalformedGradient:
            raise
        except Exception as error:
            if not function.user_fn.by_hand and _MISSHAPEN.search(str(error)):
                raise MalformedGradient(
                    function.inputs[0].name if len(function.inputs) == 1 else "inputs", str(error)
                ) from error
            if function.user_fn.framework.name == "numpy" and not function.user_fn.by_hand:
                error.add_note("lastbit differentiates NumPy code with autograd: use `autograd.numpy`, or pass grad=.")
            raise

    def _run_further_checks(
        self, shared: SharedGradients, forward: bool, order: int, exhaustive: bool, strided: bool
    ) -> None:
        function = self._function
        known_failures = list(self._rows) if exhaustive else []

        def sound() -> bool:
            return all(row in known_failures for row in self._rows if row.failure)

        # These draw from a generator of their own, so that each search's draws depend on the searches alone.
        rng = self._rng.spawn(1)[0]
        function.user_fn.begin_stage("other cotangents", len(function.inputs), len(function.inputs) + 1)
        if sound():
            self._record(nonlinearities(function, shared, rng), "reverse")
        if sound() and (failure := layout_failure(function, shared, self._rng)):
            self._fail(failure)
        if sound() and strided:
            self._try_input_layouts(shared)
        if forward and sound():
            self._compare(shared, "forward")
        if forward and sound():
            self._record(forward_nonlinearities(shared, rng), "forward")
        if order == 2 and sound():
            cotangents = [slot.array(shared.u[slot.span]) for slot in function.outputs]
            try:
                second = FlatFunction(Backward(function.user_fn, cotangents, function.cotangents(shared.u)))
            except NoSecondOrder as error:
                self._doubt(f"The second order was not checked: {error}.")
            else:
                self._functions.append(second)
                self._compare(self._shared_gradients(second), "second order")

    def _try_input_layouts(self, shared: SharedGradients) -> None:
        if self._function.user_fn.draws_by_layout():
            self._notes.append(RANDOM_KERNEL)
        elif failure := input_layout_failure(self._function, shared):
            self._fail(failure)

    def _record(self, departures: Iterator[Departure], mode: Mode) -> None:
        """Each input's row takes its first departure from linearity, if that is worse than what it holds."""
        for departure in departures:
            failure = departure.failure
            for i, row in enumerate(self._rows):
                if (row.name, row.mode) != (failure.input, mode):
                    continue
                if not departure.rounding and not (row.failure and row.failure.pattern == "nonlinear"):
                    self._rows[i] = InputReport(row.name, mode, "fail", np.inf, np.inf, failure, ())
                elif row.verdict in ("pass", "inconclusive"):
                    note = failure.detail[0].lower() + failure.detail[1:]
                    self._rows[i] = InputReport(row.name, mode, "imprecise", np.inf, np.inf, None, (note,))

    def _compare_reverse(self, shared: SharedGradients) -> None:
        if self._standard is None:
            return self._compare(shared, "reverse")
        rows, notes, self._reference_calls = compare_with_reference(shared, self._standard, self._seed)
        self._rows += rows
        self._notes += notes
        if not rows:
            self._doubt("The reference has none of the arrays that are checked, so nothing was compared.")

    def _try_other_inputs(self, shared: SharedGradients) -> None:
        if worst(row.verdict for row in self._rows) != "pass":
            return
        rng = np.random.default_rng(self._seed)
        if self._standard is None:  # with a reference, a trivial gradient has been judged already
            self._rows = confirm_trivial_gradients(self._rows, shared, self._rows_at, rng)
            self._has_doubts |= any(row.verdict != "pass" for row in self._rows)
        if not self._has_doubts and (note := hidden_by_blanks(self._function.user_fn, self._rows_at, rng)):
            self._doubt(note)

    def _rows_at(self, values: Arrays) -> list[InputReport]:
        user_fn = self._function.user_fn
        try:
            with user_fn.at(values):
                function = FlatFunction(user_fn)
                other = _Check(function, self._seed, self._standard)
                other._compare_reverse(other._shared_gradients(function))
        except Exception:  # the function refuses these values
            return []
        self._functions += other._functions
        self._reference_calls += other._reference_calls
        return other._rows

    def _compare(self, shared: SharedGradients, mode: Mode) -> None:
        own = shared.function
        own.forward = mode == "forward"
        slots = [i for i, slot in enumerate(own.inputs) if slot.size]
        formal: dict[int, SearchResult] = {}
        stage = self._function.user_fn.begin_stage
        if own.eps > np.finfo(np.float64).eps:
            with own.user_fn.autodiff.allow_float64():
                if wide := self._widen(shared):
                    for i in slots:
                        slot = wide.function.inputs[i]
                        stage(f"{slot.name} in {slot.dtype.name} ({mode})", i, len(own.inputs) + 1)
                        formal[i] = Search(wide, slot, self._rng).run()
        for i in slots:
            slot = own.inputs[i]
            stage(f"{slot.name} ({mode})", i, len(own.inputs) + 1)
            if formal and wide:
                result = reconcile(shared, wide, slot, formal[i], self._rng)
            else:
                result = Search(shared, slot, self._rng).run()
            if result.unused and result.verdict == "pass":
                result = replace(result, resolution=np.inf, element_resolution=np.inf)
                result.notes.append("the gradient is zero, and no slope shows above the outputs' rounding")
            fields = result.verdict, result.resolution, result.element_resolution, result.failure
            self._rows.append(InputReport(slot.name, mode, *fields, tuple(result.notes)))

    def _widen(self, shared: SharedGradients) -> SharedGradients | None:
        """The same function in the widest dtype that it accepts and returns, where differences see far more."""
        for wide in shared.function.in_wider_dtypes():
            self._functions.append(wide)
            with suppress(Exception):
                return SharedGradients(wide, shared.u, self._rng)
        return None
