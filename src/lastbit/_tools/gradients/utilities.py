"""The smaller public functions: an assertion, numerical gradients, and gradients in any framework."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..._frameworks import framework_of, part
from ..._tree import leaves, refill
from .check import NO_EFFECT, run_check
from .finite_differences import Ladder, Slopes
from .flat_function import Direction, Slot, Subject, entry, norm, product
from .report import UNCHECKED, Failure
from .side_effects import settled
from .unchecked import is_differentiable
from .user_function import Program, as_arguments, framework_among

_MOST_ELEMENTS = 100_000
_MOST_ENTRIES = 10_000_000
_SIZELESS = ("layout", "nonlinear", "overwrites", "shape")


def assert_gradients(
    fn: Callable[..., Any], inputs: Any, *, strict: bool = False, atol: float | None = None, **options: Any
) -> None:
    """Raise AssertionError if `check_gradients(fn, inputs, **options)` fails.

    A pass gives a RuntimeWarning if some arrays were out of reach, or if no input had any effect.

    Args:
        strict: Raise on "imprecise" and "inconclusive" too. Otherwise they give a RuntimeWarning.
        atol: Judge by each entry of the Jacobian instead, and raise if one is further than this from the numerical
            one's margin of error. That takes dozens of calls for each input element, and more for each output.
    """
    __tracebackhide__ = True
    if atol is not None and not atol >= 0:
        raise ValueError(f"atol must be zero or more, not {atol!r}")
    report, program = run_check(fn, inputs, exhaustive=atol is not None, **options)
    # `atol` replaces the verdict on reverse mode's values. Faults of other kinds have no size to compare with it.
    other = [r for r in report.inputs if r.failure and (r.mode != "reverse" or r.failure.pattern in _SIZELESS)]
    failed, doubt = report.verdict == "fail", "" if report else str(report)
    if atol is not None and report.inputs and not other:
        failure, blind = _largest_difference(program, options.get("seed", 0), atol)
        if failure:
            raise AssertionError(f"Gradient check: fail\n{failure}")
        settled_by_atol = [r for r in report.inputs if r.verdict != "pass" and r.mode == "reverse"]
        failed = False
        if settled_by_atol and all(r.verdict == "pass" for r in report.inputs if r.mode != "reverse"):
            doubt = ""
        if blind:
            doubt += f"\natol= could not judge {blind:,} entries of the Jacobian, which have no numerical value."
    if failed or (strict and doubt):
        raise AssertionError(doubt.strip())
    if doubt or any(note.startswith((UNCHECKED, NO_EFFECT)) for note in report.notes):
        warnings.warn(doubt.strip() or str(report), RuntimeWarning, stacklevel=2)


def _largest_difference(program: Program, seed: int, atol: float) -> tuple[Failure | None, int]:
    """The Jacobian's worst entry, if it is beyond `atol`, and how many entries have no numerical value.

    It is held a block of columns at a time.
    """
    worst, failure, blind = atol, None, 0
    with program.replaying(seed):
        own = _repeatable(program)
        if own.x.size * own.y.size > _MOST_ENTRIES:
            raise ValueError(
                f"atol= compares {own.x.size:,} × {own.y.size:,} entries one by one, and the limit is "
                f"{_MOST_ENTRIES:,}; use smaller inputs, or leave out atol="
            )
        rows = np.flatnonzero(np.isfinite(own.y))
        for slot in own.inputs:
            for start in range(slot.span.start, slot.span.stop, 256):
                places = range(start, min(start + 256, slot.span.stop))
                with _widest(own) as wide:
                    columns = [_column(wide, slot, place) for place in places]
                block, margin = np.array([c.value for c in columns]), 2 * np.array([c.error for c in columns])
                blind += int(np.isinf(margin[np.isfinite(own.x[places])][:, rows]).sum())
                for row in map(int, rows):
                    g = own.gradient(np.eye(1, own.y.size, row)[0])[places]
                    differences = np.nan_to_num(np.abs(g - block[:, row]), nan=np.inf, posinf=np.inf)
                    differences[differences <= atol + margin[:, row]] = 0
                    k = int(differences.argmax())
                    if differences[k] > worst:
                        worst, detail = differences[k], f"They differ by {differences[k]:.3g}, and atol is {atol:g}"
                        where = entry(own, places[k], row)
                        failure = Failure(
                            slot.name, None, detail, **where, analytic=float(g[k]), numerical=float(block[k, row])
                        )
    return failure, blind


def _repeatable(program: Program) -> Subject:
    subject, variation = settled(Subject(program))
    if variation > 8 * subject.eps:
        raise ValueError(
            "fn is non-deterministic, so its differences mean nothing; seed any generator of its own inside it"
        )
    return subject


@contextmanager
def _widest(own: Subject) -> Iterator[Subject]:
    with own.program.autodiff.allow_float64():
        wide = next(own.widened(), None)
        if wide:
            yield wide
    if not wide:
        yield own


def _column(subject: Subject, slot: Slot, place: int) -> Slopes:
    """Each output's derivative by one input element."""
    subject.program.progress.stage(slot.name, place, subject.x.size)
    size, scale = abs(subject.x[place]), subject.scales[slot.name]
    best = Slopes(np.zeros(subject.y.size), np.full(subject.y.size, np.inf), np.zeros(subject.y.size))
    # The element's own size is the safest unit. Larger ones are tried if rounding swamps its steps.
    for unit in dict.fromkeys([size or scale, max(size, scale), max(size, scale, 1.0)]) if np.isfinite(size) else ():
        v = np.eye(1, slot.size, place - slot.span.start)[0] * 2 ** np.round(np.log2(unit))
        slopes = Ladder(subject, Direction(slot.span, v)).central()
        value, error = slopes.value / v.max(), slopes.error / v.max()
        better = (error < best.error) & ~(np.abs(value - best.value) > 3 * best.error)
        best = Slopes(np.where(better, value, best.value), np.where(better, error, best.error), slopes.step)
        if norm(best.error) <= np.sqrt(subject.eps) * norm(best.value):
            break
    return best


class NumericalGradient(NamedTuple):
    """A gradient by differences, and an estimate of each element's absolute error."""

    gradient: Any
    error: Any


def numerical_gradient(fn: Callable[..., Any], inputs: Any, *, seed: int = 0) -> NumericalGradient:
    """The gradient of the sum of `fn(*inputs)` by differences alone, with an error estimate. It needs no autodiff.

    Each element gets the step size that suits it, at dozens of calls an element. Differences are taken in float64 if
    the function accepts it. At a kink the result is about the mean of the two slopes. Where there is no derivative to
    find, it is NaN with an infinite error.

    Returns:
        `(gradient, error)`. Each is arranged as `inputs` is, in its framework and dtypes, with None for what isn't
        a floating-point array. The error includes the rounding to that dtype.

    >>> import numpy as np
    >>> gradient, error = numerical_gradient(lambda x: x**3, np.array([1.0, 2.0]))
    >>> gradient.round(6), bool(error.max() < 1e-6)
    (array([ 3., 12.]), True)
    """
    program = Program(fn, inputs, autodiff=False)
    with program.replaying(seed):
        own = _repeatable(program)
        if own.x.size > _MOST_ELEMENTS:
            raise ValueError(
                f"numerical_gradient takes up to {_MOST_ELEMENTS:,} elements, not {own.x.size:,}; "
                "to verify a gradient, use check_gradients, which has no limit"
            )
        used, found = np.isfinite(own.y) * 1.0, np.empty((2, own.x.size))
        with _widest(own) as wide:
            for slot in own.inputs:
                for place in range(slot.span.start, slot.span.stop):
                    column = _column(wide, slot, place)
                    # The rounding of outputs that this element doesn't reach is no error of its own.
                    reached = used * ((column.value != 0) | np.isinf(column.error))
                    weights = reached if reached.any() else used
                    found[:, place] = product(weights, column.value).sum(), product(weights, column.error).sum()
        gradients, errors = [], []
        for slot, argument in zip(own.inputs, (a for a in program.arguments if a.checked), strict=True):
            value, error = found[:, slot.span]
            gradient = slot.array(np.where(np.isfinite(error), value, np.nan))
            gradients.append(program.framework.from_numpy(gradient, argument.original))
            error = slot.array(error + np.abs(value) * float(slot.limits.eps) / 2)
            errors.append(program.framework.from_numpy(error, argument.original))
    results = program.as_inputs(gradients), program.as_inputs(errors)
    return NumericalGradient(*(results if type(inputs) in (tuple, list) else (result[0] for result in results)))


def gradient_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `fn` into a function that returns the gradient of its summed outputs, in the framework of its arguments.

    With one argument the result is arranged as that is; with several it is a tuple. What isn't a floating-point array
    gets None, and an array that the outputs don't depend on gets zeros. Keyword arguments pass through to `fn`.

    >>> import numpy as np
    >>> gradient_of(lambda x, y: x * y)(np.array([1.0, 2.0]), np.array([3.0, 4.0]))
    (array([3., 4.]), array([1., 2.]))
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")

    def gradients(*inputs: Any, **options: Any) -> Any:
        inputs = as_arguments(inputs)
        given = [leaf for _, leaf in leaves(inputs)]
        framework = framework_among(given)
        autodiff = part(framework.name, "autodiff")

        def native(x: Any) -> bool:
            return is_differentiable(autodiff.STORAGE.contents(x)) and framework_of(x) is framework

        def placed(values: list[Any], others: list[Any]) -> Any:
            remaining = iter(values)
            return refill(inputs, [next(remaining) if native(x) else o for x, o in zip(given, others, strict=True)])

        def flat(arrays: list[Any]) -> list[Any]:
            outputs = [y for _, y in leaves(fn(*placed(arrays, given), **options)) if native(y)]
            if not outputs:
                raise ValueError(f"fn returned no floating-point {framework.name} array, so it has no gradient")
            return outputs

        def filled(x: Any, value: int) -> Any:
            x = autodiff.STORAGE.contents(x)
            return framework.from_numpy(np.full(x.shape, value, framework.dtype(x)), x)

        primals = [autodiff.STORAGE.alias(x) for x in given if native(x)]
        if not primals:
            raise ValueError("there is nothing to differentiate: pass a floating-point array, by position")
        # The result stays on a tape only if an input is on one already.
        nested = any(native(x) and autodiff.STORAGE.marked(x) for x in given)
        outputs, pullback = autodiff.vjp(flat, primals, differentiable=nested)
        found = zip(primals, pullback([filled(y, 1) for y in outputs]), strict=True)
        result = placed([filled(x, 0) if g is None else g for x, g in found], [None] * len(given))
        return result[0] if len(inputs) == 1 else result

    return gradients
