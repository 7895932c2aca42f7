"""Checks a kernel again with other values in the inputs and weights that are all zeros or all ones."""

from collections.abc import Sequence

import numpy as np

from ..._frameworks.interception import holds_floats, widen
from ..checks.blanks import Arrays, hidden_fault, is_blank
from ..checks.verdicts import Verdict, worst
from ..progress import Progress
from .allowance import as_real, measure
from .calling import Kernel, like, same_bits
from .judge import judge
from .pairing import Pair
from .roundings import root_mean_square
from .variations import Variations

_SUSPICIOUS = 4
"""A relative error that grows by this factor, and to this many roundings, is worth a full check."""


@np.errstate(all="ignore")
def hidden_by_blanks(
    kernel: Kernel, variations: Variations, pairs: Sequence[Pair], rng: np.random.Generator, progress: Progress
) -> str | None:
    """A note, if the kernel is wrong at those values."""
    reference = variations.reference
    truth = [y.data for y in reference.attempt.truth]

    def is_used(name: str) -> bool:
        """A kernel may need zeros in a buffer that the reference overwrites or ignores."""
        after = variations.run({name: variations.random_inputs()[name]})
        return after is None or not all(same_bits(truth[pair.theirs], after[pair.theirs]) for pair in pairs)

    def is_in_both(name: str, x: np.ndarray) -> bool:
        if name in kernel.inputs:
            return is_used(name)
        return name in kernel.flat.state and tuple(kernel.flat.state[name].shape) == x.shape

    def is_suspicious(pair: Pair, results: list[np.ndarray], exact: list[np.ndarray]) -> bool:
        usual = _relative_error(kernel.results[pair.ours], truth[pair.theirs])
        return _relative_error(results[pair.ours], exact[pair.theirs]) > _SUSPICIOUS * max(usual, reference.working)

    def verdict_at(values: Arrays) -> Verdict:
        with kernel.flat.holding(values):
            results = kernel.again({name: like(values[name], x) for name, x in kernel.inputs.items() if name in values})
        exact = variations.run(values)
        if results is None or exact is None:
            return "inconclusive"
        if not any(is_suspicious(pair, results, exact) for pair in pairs):
            is_lost = any(_finite(exact[pair.theirs]) < _finite(truth[pair.theirs]) for pair in pairs)
            return "inconclusive" if is_lost else "pass"
        with variations.at(values):
            spreads = measure(reference, [pair.theirs for pair in pairs], rng, progress)
            rows = [judge("", results[pair.ours], spread).row for pair, spread in zip(pairs, spreads, strict=True)]
        return worst(row.verdict for row in rows)

    # Other integers might be indices out of a kernel's bounds.
    arrays = {name: x for name, x in variations.arrays.items() if holds_floats(x) or x.dtype == bool}
    return hidden_fault({name: x for name, x in arrays.items() if is_blank(x) and is_in_both(name, x)}, verdict_at, rng)


def _finite(x: np.ndarray) -> int:
    return int(np.isfinite(as_real(x)).sum())


def _relative_error(actual: np.ndarray, truth: np.ndarray) -> float:
    x = as_real(widen(actual))
    y = as_real(truth)
    if x.shape != y.shape or (np.isfinite(x) != np.isfinite(y)).any():
        return np.inf
    return float(root_mean_square(x - y) / max(root_mean_square(y), np.finfo(np.float64).tiny))
