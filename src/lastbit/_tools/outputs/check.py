"""`check_outputs`: calls the kernel, pairs its outputs with the reference's, and gives the verdict."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from ..._frameworks import to_numpy
from ..._frameworks.interception import holds_floats
from ..checks.arguments import argument_names, as_arguments, check_seed, framework_among
from ..checks.arrays import arrays_within, dtype_of, is_array, is_data
from ..checks.layouts import RANDOM_KERNEL
from ..checks.verdicts import worst
from ..progress import Progress
from .allowance import is_repeatable, measure
from .blanks import hidden_by_blanks
from .calling import FlatCall, Kernel, named_leaves
from .judge import judge
from .other_calls import failures_at_other_calls
from .pairing import Pairing, overwritten, pair_results
from .precision import kernel_precision, precision_name
from .reference import NOT_REPEATABLE, Randomness, Reference
from .report import OutputReport, OutputResult
from .unmeasured import judge_and_confirm
from .variations import Variations

_PROGRESS_DELAY = 2.0  # seconds


def check_outputs(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    reference: Callable[..., Any],
    seed: int = 0,
    precision: object = None,
    strided: bool = True,
) -> OutputReport:
    """Tell whether `fn(*inputs)` differs from `reference(*inputs)` by more than rounding. There are no tolerances.

    The reference runs in float64 for the true result, and again with each of its operations moved by random roundings
    of the inputs' dtype. How far each element moves is its allowance.

    Args:
        fn: A function or module of torch, JAX, TensorFlow or NumPy. It is called on copies of the inputs, so it may
            accept only their dtypes. It returns an array or a nested collection of them, or works in place.
        inputs: A tuple of arguments, or one array. They may be nested, and all but arrays pass through.
        reference: A plain implementation with the same arguments and outputs, in any of the four frameworks.
        seed: Chooses the random roundings.
        precision: What the kernel may round to, if that is not the inputs' dtype, as under autocast: "bfloat16",
            "float16", "tf32", "float32", "float64", a float8 name, or any framework's dtype.
        strided: Call `fn` again, with each torch or NumPy input in other memory layouts. It may refuse them.

    Returns:
        A report whose `verdict` is "pass", "fail", "imprecise" or "inconclusive". Print it for the worst element, the
        pattern of the errors, and the smallest error that would have been seen. The inputs, a torch module's buffers
        and the global random generators are left as they were.

    **The kernel.** Outputs pair by name, or else by order.

    - An input or a module's buffer that the reference overwrites is compared too. The kernel may also leave its result
      in an input, and return that or nothing. If it returns it, other inputs may hold steps of the formula, as after
      `b.mul_(a.exp_())`. Any other write fails.
    - `fn` is called a second time, and then with each torch or NumPy input transposed in memory. A torch input is also
      put in the middle of a larger buffer, which shows an ignored offset or a store without a mask. Other layouts are
      not tried for a kernel that draws torch's random numbers.
    - Integers and booleans must be equal, except where a rounding could tip a comparison or a `round`. At a tie or near
      tie, an index from `topk` may be any of the tied ones, each once.

    **Precision.** A sum must always use float32 at least.

    - With an E4M3 or E5M2 `precision`, the kernel may round its inputs and outputs to that, and to bfloat16 between
      them. It may round to any other `precision` at any step.
    - If an input is float8, it may round to the dtype of its widest output, down to 16 bits.
    - If no input is floating-point, it may round to float32, or to its output's dtype if that is wider or its weights
      have it.

    **The reference** may be compiled, or be a module with weights of any dtype. The inputs are converted for each
    framework that has been imported, until one serves. Its weights and casts such as `.float()` are raised to float64.
    A cast to a dtype narrower than the inputs', such as float8, is really made. Its operations are reached in these
    ways:

    - PyTorch's by a dispatch mode, which also splits fused operators such as `layer_norm`. `.numpy()`, `.tolist()` and
      raw pointers hide them.
    - JAX's by its jaxpr, with loops and branches. An `if` on a value, a callback and Pallas hide them.
    - TensorFlow's by its graph, with loops and branches. An `if` on a value, `.numpy()` and a variable that it assigns
      to hide them.
    - NumPy's by a subclass of array, which `np.asarray`, `np.zeros` and seven like them return during each run.
      Compiled code and Python's floats hide them.

    A reference whose operations are hidden, or that refuses float64, as on a device that lacks it, is opaque. Its
    allowances come from moving only its inputs and results, and are looser for small elements. Rounding that doesn't
    come from the inputs, as in RoPE's angles, is then unknown, and can fail a right float32 kernel. A bfloat16
    quantizer can fail against it too.

    The global random generators are replayed, so torch's dropout can be checked if both functions draw alike.
    TensorFlow's stateful dropout gives "imprecise".

    **"inconclusive"** means one of these:

    - Zeros, ones or a copy of an input would pass too. A function that gives those at any inputs, such as a copy,
      passes.
    - An input or a weight is all zeros or all ones, and the kernel fails with other values there. It may still take
      such an input for a mask, or rely on zeros in a buffer that the reference overwrites.
    - Rounding in the reference's formula could explain an error of over 10%, or any value in some element.
    - An output is nearly all NaN, all overflows, or has too many ties.
    - An array is inside an object that is no collection, or only one side gives it.
    - The reference is non-deterministic.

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
    stated = precision_name(precision)
    with Randomness(int(seed)) as randomness, Progress(delay=_PROGRESS_DELAY) as progress:
        check = _Check(fn, reference, as_arguments(inputs, keep_integers=True), stated, int(seed), randomness)
        return check.run(strided, progress)


class _Check:
    def __init__(
        self,
        fn: Callable[..., Any],
        reference: Callable[..., Any],
        arguments: tuple[Any, ...],
        stated: str | None,
        seed: int,
        randomness: Randomness,
    ) -> None:
        """Calls the kernel once, and finds the true results."""
        self._functions = {"fn": fn, "reference": reference}
        self._rng = np.random.default_rng(seed)
        roots = argument_names(fn, len(arguments))
        inputs = {name: x for name, x in named_leaves(arguments, roots).items() if is_data(x)}
        self._given = {name: np.asarray(to_numpy(x)) for name, x in inputs.items()}
        self._home = framework_among(list(inputs.values()))
        self._kernel = Kernel(FlatCall(fn, arguments, roots, self._home), inputs, self._home, randomness)
        input_dtypes = [x.dtype for x in self._given.values()]
        precision = kernel_precision(stated, input_dtypes, self._output_dtypes(), self._weight_dtypes)
        build = partial(FlatCall, reference, arguments, roots)
        self._reference = Reference(build, list(inputs.values()), precision, self._home, randomness)
        self._model = cast(FlatCall, self._reference.attempt.flat)
        weights = {name: to_numpy(x) for name, x in self._model.state.items() if "float" in dtype_of(x)}
        self._variations = Variations(self._reference, self._given, self._rng.spawn(1)[0], weights, self._model.holding)

    def run(self, strided: bool, progress: Progress) -> OutputReport:
        pairing = pair_results(self._kernel, self._model, self._reference, self._expected_writes())
        if is_repeatable(self._reference):
            rows = self._compare(pairing, strided, progress) + pairing.faults
        else:
            rows = pairing.faults
            pairing.doubts.append(NOT_REPEATABLE)
        if rows and all(row.verdict == "pass" and not row.size for row in rows):
            pairing.doubts.append("Every output is empty, so nothing was compared; choose other inputs.")
        verdict = worst(row.verdict for row in rows)
        if verdict == "pass" and pairing.doubts:
            verdict = "inconclusive"
        notes = (*pairing.doubts, *pairing.notes, *self._reference.notes(self._home, verdict))
        results = self._kernel.results
        shown = [x.dtype.name for x in (*self._given.values(), *results) if holds_floats(x)]
        dtypes = ", ".join(dict.fromkeys(shown or [y.dtype.name for y in results]))
        return OutputReport(verdict, tuple(rows), notes, self._home.name, dtypes, self._reference.calls)

    def _compare(self, pairing: Pairing, strided: bool, progress: Progress) -> list[OutputResult]:
        """A row for each pair. Whatever else turns up is added to the pairing's doubts and notes."""
        kernel = self._kernel
        pairs = pairing.pairs
        spreads = measure(self._reference, [pair.theirs for pair in pairs], self._rng, progress)
        held_zeros = list(self._held_zeros())
        rows = []
        for pair, spread in zip(pairs, spreads, strict=True):
            actual = kernel.results[pair.ours]
            if pair.name in self._model.state:  # a buffer only has to agree, as the user can't choose its values
                row = judge(pair.name, actual, spread).row
            else:
                row = judge_and_confirm(pair.name, actual, spread, pair.theirs, self._variations, held_zeros).row
            if pair.name in pairing.omitted and row.verdict in ("fail", "imprecise"):
                detail = f"The reference writes to {pair.name}, and fn does not"
                row = replace(row, verdict="fail", pattern="unwritten", detail=detail)
            rows.append(row)
        if worst(row.verdict for row in rows) == "fail":
            return rows
        if strided and not pairing.faults and (failures := failures_at_other_calls(kernel, pairs, spreads)):
            return list({row.name: row for row in (*rows, *failures)}.values())
        if strided and kernel.is_random:
            pairing.notes.append(RANDOM_KERNEL)
        if worst(row.verdict for row in rows) == "pass":
            note = hidden_by_blanks(kernel, self._variations, pairs, self._rng, progress)
            pairing.doubts += [note] if note else []
        return rows

    def _output_dtypes(self) -> list[np.dtype]:
        flat = self._kernel.flat
        results = self._kernel.results
        places = flat.outputs.values() or [flat.targets[name] for name in overwritten(flat, self._given, results)]
        return [results[place].dtype for place in places]

    def _weight_dtypes(self) -> list[str]:
        held = arrays_within([*self._functions.items(), *self._kernel.flat.state.items()])
        return [dtype_of(x) for x in held.values()]

    def _held_zeros(self) -> Iterator[str]:
        """Weights that the reference closes over."""
        known = [*self._model.state.values(), *self._kernel.inputs.values()]
        for name, x in arrays_within([("reference", self._functions["reference"])], known).items():
            if _is_zeros(x):
                yield name

    def _expected_writes(self) -> list[str]:
        """The inputs that the reference writes. At the user's values, such as zeros, a write may change nothing."""
        model = self._model
        variations = self._variations
        written = overwritten(model, self._kernel.inputs, [y.data for y in self._reference.attempt.truth])
        may_be_hidden = variations.zero_arrays() or not (written or model.outputs)
        if may_be_hidden and (results := variations.random_results()):
            arrays = {name: x for name, x in self._kernel.inputs.items() if not isinstance(x, np.generic)}
            drawn = variations.random_inputs()
            written += overwritten(model, {name: drawn.get(name, x) for name, x in arrays.items()}, results)
        return [name for name in self._given if name in written]


def _is_zeros(x: Any) -> bool:
    try:
        values = to_numpy(x)
    except (TypeError, ValueError, RuntimeError):  # it is sparse, or has no values here
        return False
    return bool(values.size and not values.any())
