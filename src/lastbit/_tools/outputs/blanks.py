"""Inputs that are all zeros or all ones, as a fresh layer's are, can hide a whole term of a kernel's formula."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..._frameworks.interception import holds_floats
from ..wording import first_few
from .allowance import as_real
from .calling import Kernel, like, same_bits
from .pairing import Pair
from .variations import Variations, is_blank

_MOST_PROBED = 32
"""Each input that is probed costs a run of the reference."""


def hidden_by_blanks(
    kernel: Kernel, variations: Variations, pairs: Sequence[Pair], allowances: Mapping[int, np.ndarray]
) -> Iterator[str]:
    """Notes on what such inputs hide. `allowances` has those of the reference's results that are compared, by place."""
    for name, x in variations.arrays.items():
        if holds_floats(x) and is_blank(x) and _is_ignored(name, kernel, variations, pairs, allowances):
            yield (
                f"fn seems to ignore {name}, which the reference uses. That is hidden while {name} is all "
                f"{'ones' if x.any() else 'zeros'}; give it other values."
            )
    if silenced := list(_silenced(variations, allowances)):
        yield (
            f"The results do not depend on {first_few(silenced)}, because of the zeros in "
            f"{first_few(variations.zero_arrays())}; put other values there."
        )


def _is_ignored(
    name: str, kernel: Kernel, variations: Variations, pairs: Sequence[Pair], allowances: Mapping[int, np.ndarray]
) -> bool:
    """Whether other values change a result of the reference, and leave every bit of the kernel's as it was."""
    values = variations.assorted(variations.arrays[name])
    if name in kernel.inputs:
        results = kernel.again({name: like(values, kernel.inputs[name])})
    elif name in kernel.flat.state and tuple(kernel.flat.state[name].shape) == values.shape:
        with kernel.flat.holding({name: values}):
            results = kernel.again({})
    else:
        return False
    unmoved = [pair.theirs for pair in pairs if results and same_bits(results[pair.ours], kernel.results[pair.ours])]
    after = variations.run({name: values}) if unmoved else None
    truth = variations.reference.attempt.truth
    return after is not None and any(_differs(truth[k].data, after[k], allowances[k]) for k in unmoved)


def _differs(before: np.ndarray, after: np.ndarray, allowance: np.ndarray) -> bool:
    """Whether a result has moved by more than the widest of its allowances."""
    if before.shape != after.shape:
        return True
    x = as_real(before)
    y = as_real(after)
    widest = allowance[np.isfinite(allowance)].max(initial=0.0)
    with np.errstate(all="ignore"):
        return bool((np.isfinite(x) & ~(np.abs(y - x) <= widest)).any())


def _silenced(variations: Variations, allowances: Mapping[int, np.ndarray]) -> Iterator[str]:
    """The inputs that have no effect only because others are zeros."""
    zeros = variations.zero_arrays()
    if not zeros:
        return
    truth = [y.data for y in variations.reference.attempt.truth]
    other = variations.random_inputs()
    filled = {name: other[name] for name in zeros}

    def matters_once_filled(name: str) -> bool:
        before = variations.run(filled)
        after = variations.run(filled | {name: other[name]})
        if before is None or after is None:
            return False
        return any(_differs(before[place], after[place], allowance) for place, allowance in allowances.items())

    def is_idle(name: str) -> bool:
        after = variations.run({name: other[name]})
        return after is not None and all(np.array_equal(truth[k], after[k], equal_nan=True) for k in allowances)

    names = [name for name, x in variations.arrays.items() if holds_floats(x) and name not in zeros]
    for name in names[:_MOST_PROBED]:
        if is_idle(name) and matters_once_filled(name):
            yield name
