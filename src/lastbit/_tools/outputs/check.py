"""`check_outputs`: calls the kernel, pairs its outputs with the reference's, and gives the verdict."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._frameworks import framework_of, part, to_numpy
from ..._frameworks.base import Framework
from ..._frameworks.interception import holds_floats, widen
from ..._tree import format_path, leaves, replace_leaves
from ..gradients.report import SEVERITY, UNCHECKED, Verdict
from ..gradients.unchecked import arrays_within, is_array
from ..gradients.user_function import argument_names, as_arguments, check_seed, framework_among
from ..progress import Progress
from ..wording import first_few
from .allowance import is_repeatable, measure
from .judge import judge
from .reference import NOT_REPEATABLE, Randomness, Reference, is_data
from .report import OutputReport


def check_outputs(fn: Callable[..., Any], inputs: Any, *, reference: Callable[..., Any], seed: int = 0) -> OutputReport:
    """Tell whether `fn(*inputs)` differs from `reference(*inputs)` by more than rounding. There are no tolerances.

    The reference runs in float64 for the true result, and again with each of its operations moved by random roundings
    of the kernel's dtype. How far each element moves is its allowance.

    Args:
        fn: A function or module of torch, JAX, TensorFlow or NumPy. It is called once, on copies of the inputs, so it
            may accept only their dtypes. It returns an array or a nested collection of them, or works in place.
        inputs: A tuple of arguments, or one array. They may be nested, and all but arrays pass through.
        reference: A plain implementation with the same arguments and outputs, in any of the four frameworks.
        seed: Chooses the random roundings.

    Returns:
        A report whose `verdict` is "pass", "fail", "imprecise" or "inconclusive". Print it for the worst element, the
        pattern of the errors, and the smallest error that would have been seen. The inputs, a torch module's buffers
        and the global random generators are left as they were.

    >>> import numpy as np
    >>> a, b = np.random.default_rng(0).standard_normal((2, 100, 100), np.float32)
    >>> check_outputs(lambda a, b: a[:, :50] @ b[:50] + a[:, 50:] @ b[50:], (a, b), reference=np.matmul).verdict
    'pass'
    >>> check_outputs(lambda a, b: a[:, :96] @ b[:96], (a, b), reference=np.matmul).verdict
    'fail'
    """
    for name, value in (("fn", fn), ("reference", reference)):
        if not callable(value):
            hint = "; pass the function that computes it, or use lastbit.compare" if is_array(value) else ""
            raise TypeError(f"{name} must be a function, not {type(value).__name__}{hint}")
    check_seed(seed)
    arguments = as_arguments(inputs, keep_integers=True)
    found = [(path, x) for path, x in leaves(arguments) if is_data(x)]
    roots = argument_names(fn, len(arguments))
    names, arrays = [roots[path[0]] + format_path(path[1:]) for path, _ in found], [x for _, x in found]
    home = framework_among(arrays)
    given = [np.asarray(to_numpy(x)) for x in arrays]
    kernel, model = _Flat(fn, arguments, home), _Flat(reference, arguments, home)
    with Randomness(int(seed)) as randomness, Progress(delay=2.0) as progress:
        randomness.replay(home)
        results = [np.array(to_numpy(y)) for y in kernel(_copies(arrays))]
        written = _changed(given, results[len(kernel.names) :])
        dtypes = [y.dtype for y in results[: len(kernel.names)]] or [given[i].dtype for i in written]
        ready = Reference(model.in_framework, arrays, dtypes, home, randomness)
        truths = [y.data for y in ready.attempt.truth[len(model.names) :]]
        pairs, notes = _pair(kernel.names, model.names, names, written, _changed([*map(widen, given)], truths))
        if kernel.unreached:
            notes.append(f"{UNCHECKED}{first_few(kernel.unreached, 4)}, out of reach. Return plain arrays.")
        rows = []
        if repeatable := is_repeatable(ready):
            spreads = measure(ready, [theirs for _, _, theirs in pairs], np.random.default_rng(seed), progress)
            rows = [judge(name, results[ours], s)[0] for (name, ours, _), s in zip(pairs, spreads, strict=True)]
        else:
            notes.append(NOT_REPEATABLE)
    verdict: Verdict = max((row.verdict for row in rows), key=SEVERITY.index) if rows else "inconclusive"
    if repeatable and verdict == "pass" and not any(row.size for row in rows):
        verdict = "inconclusive"
        notes.append("Every output is empty, so nothing was compared; choose other inputs.")
    notes += ready.notes(home, passed=verdict == "pass")
    shown = [x.dtype.name for x in (*given, *results) if holds_floats(x)] or [y.dtype.name for y in results]
    return OutputReport(verdict, tuple(rows), tuple(notes), home.name, ", ".join(dict.fromkeys(shown)), ready.calls)


def _copies(arrays: Sequence[Any]) -> list[Any]:
    """Each in its own framework, since NumPy arrays may come along with another's."""
    result = list(arrays)
    for framework in dict.fromkeys(map(framework_of, arrays)):
        places = [i for i, x in enumerate(arrays) if framework_of(x) is framework]
        for i, copy in zip(
            places, part(framework.name, "interception").copies([arrays[i] for i in places]), strict=True
        ):
            result[i] = copy
    return result


class _Flat:
    """A user's function, from the arrays among its arguments to its outputs, and then any that can be written.

    Attributes:
        names: Those of the outputs, at the latest call.
        unreached: The names of arrays among the results that are no leaves.
    """

    def __init__(self, fn: Callable[..., Any], arguments: tuple[Any, ...], framework: Framework) -> None:
        self._fn, self._arguments = fn, arguments
        self.names: list[str] = []
        self.unreached: list[str] = []
        self.in_framework(framework)

    def in_framework(self, framework: Framework) -> "_Flat":
        self._storage = part(framework.name, "autodiff").STORAGE
        holders = [getattr(self._fn, "__self__", self._fn), *(x for _, x in leaves(self._arguments))]
        self._state, self._with_state = self._storage.modules({str(i): x for i, x in enumerate(holders)})
        return self

    def __call__(self, arrays: list[Any]) -> list[Any]:
        arguments, storage = replace_leaves(self._arguments, is_data, arrays), self._storage
        state = {name: x if storage.is_trainable(x) else storage.copy(x, x) for name, x in self._state.items()}
        result = self._with_state(state, lambda: self._fn(*arguments))
        found = [(path, y) for path, y in leaves(result) if is_data(y) or isinstance(y, int | float | complex)]
        self.names = ["output" + format_path(path) for path, _ in found]
        self.unreached = list(arrays_within([("output", result)], [y for _, y in found], storage.is_module))
        return [y for _, y in found] + arrays * storage.assignable


def _changed(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> list[int]:
    return [i for i, (x, y) in enumerate(zip(before, after, strict=False)) if x.tobytes() != y.tobytes()]


def _pair(
    ours: list[str], theirs: list[str], inputs: list[str], written: list[int], expected: list[int]
) -> tuple[list[tuple[str, int, int]], list[str]]:
    """The name of each array to compare, and its place among each function's results; and notes on the rest.

    `written` and `expected` are the inputs that the kernel and the reference overwrite.
    """
    mine, other = dict(zip(ours, range(len(ours)), strict=True)), dict(zip(theirs, range(len(theirs)), strict=True))
    in_place = [i for i in expected if i in written or not theirs]
    pairs = [(inputs[i], len(ours) + i, len(theirs) + i) for i in in_place]
    rest = [i for i in written if i not in in_place]
    if not ours and len(rest) == len(theirs):  # the kernel writes what the reference returns
        pairs, rest = [(inputs[i], i, k) for k, i in enumerate(rest)] + pairs, []
    elif not ours and len(written) == len(theirs):
        pairs, rest = [(inputs[i], i, k) for k, i in enumerate(written)], []
    elif not ours and theirs and not written and len(theirs) == 1 == len(inputs):
        pairs = [(inputs[0], 0, 0)]
    elif not theirs and not written and len(ours) == len(expected):  # the other way about
        pairs = [(name, k, i) for k, (name, i) in enumerate(zip(ours, expected, strict=True))]
    elif len(ours) == len(theirs):
        order = [other[name] for name in ours] if mine.keys() == other.keys() else range(len(ours))
        pairs = [(name, mine[name], k) for name, k in zip(ours, order, strict=True)] + pairs
    elif not ours and not written and not pairs:
        raise ValueError("fn returns no array and changes none, but the reference returns some; return the results")
    elif (ours and theirs) or not pairs:
        raise ValueError(
            f"fn gives {first_few(ours, 4) or 'no output'}, but the reference gives {first_few(theirs, 4) or 'none'}; "
            "make them return the same arrays, as with `lambda *inputs: fn(*inputs)[0]`"
        )
    if not pairs:
        raise ValueError("fn and the reference return no array, and change none, so there is nothing to compare")
    notes = []
    if rest:
        notes.append(f"fn overwrites {first_few(inputs[i] for i in rest)}, and the reference does not.")
    if unmatched := [inputs[i] for i in expected if theirs and i not in written]:
        notes.append(f"{UNCHECKED}the reference overwrites {first_few(unmatched)}, and fn does not.")
    return pairs, notes
