"""Discrete choices, such as a router's, that rounding may decide either way."""

import re
from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from .layer import is_16_bit
from .measure import Measurement
from .pairing import Pair
from .sums import finite_parts

_FEW = 0.1  # the share of choices that may be near ties, if no layer shows their scores
_SOME = 0.25  # the same, if moving the values by a rounding changes them too
_BY_CHANCE = 4  # times the squared change of that run
_MOST_OPTIONS = 512  # experts, among which a router chooses
_MOST_CHOSEN = 16
_NEARLY_ALL = 0.9  # of a layer's squared error
_LOOK_BACK = 6  # pairs, among which the scores of a choice are sought
_GROSS = 0.25  # the size of a difference in an output that an earlier one cannot explain
_JUMP = 4  # the same for its growth in one layer
_FEWEST = 32  # elements in an output, for its difference to say anything


def arranged(pair: Pair) -> np.ndarray:
    """The actual values, in the expected layer's layout."""
    assert pair.layout is not None
    return pair.layout.arrange(pair.actual.values, pair.expected.values.shape)


def is_choice(pair: Pair) -> bool:
    return pair.layout is not None and not (pair.actual.is_float or pair.expected.is_float)


def is_tie(pairs: Sequence[Pair], k: int) -> bool:
    """Whether these are indices that differ only where an earlier layer gives both nearly the same score."""
    pair = pairs[k]
    if not is_choice(pair) or not all(x.values.dtype.kind in "iu" for x in (pair.actual, pair.expected)):
        return False
    return any(_are_tied(arranged(pair), pair.expected.values, scores) for scores in pairs[max(0, k - _LOOK_BACK) : k])


def _are_tied(actual: np.ndarray, expected: np.ndarray, scores: Pair) -> bool:
    """If each model ranks its own scores, two that change places are within twice the largest change in their row."""
    if scores.layout is None or not scores.expected.is_float or not scores.expected.values.ndim:
        return False
    options = scores.expected.values.shape[-1]
    rows = scores.expected.values.size // options
    in_range = all(indices.min() >= 0 and indices.max() < options for indices in (actual, expected))
    if not in_range or rows not in (expected.size, prod(expected.shape[:-1])):
        return False
    x, y, _ = finite_parts(scores.expected.values.reshape(rows, -1), arranged(scores).reshape(rows, -1), masks=True)
    one, other = (np.take_along_axis(x, k.reshape(rows, -1).astype(np.intp), 1) for k in (actual, expected))
    return bool((abs(one - other) <= 2 * abs(x - y).max(1, keepdims=True)).all())


def is_within_noise(pair: Pair) -> bool:
    """Whether these are 16-bit choices that the run with moved values changed about as much."""
    if not (is_choice(pair) and pair.actual.noise and is_16_bit(pair.actual.precision)):
        return False
    change = arranged(pair).astype(np.float64) - pair.expected.values
    return bool((change != 0).mean() <= _SOME and (change**2).mean() <= _BY_CHANCE * pair.actual.noise.square)


def may_be_a_tie(pairs: Sequence[Pair], found: Sequence[Measurement], k: int) -> bool:
    if not is_choice(pairs[k]):
        return False
    few = (arranged(pairs[k]) != pairs[k].expected.values).mean() <= _FEW
    return is_tie(pairs, k) or (bool(few) and any(one.difference for one in found[:k]))


def may_be_scores(pair: Pair) -> bool:
    """Whether a layer has a router's name and shape."""
    shape = pair.actual.values.shape
    is_named = any(re.search("(?i)gat(e|ing)|rout|score|logit", x.label) for x in (pair.actual, pair.expected))
    return is_named and pair.actual.is_float and len(shape) > 1 and shape[-1] <= _MOST_OPTIONS


def with_ranks_kept(exact: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounded scores that give the same choice. If two of a row's highest became equal, the lower is a step down."""
    rounded = exact.astype(dtype)
    order = np.argsort(-exact, -1)[..., :_MOST_CHOSEN]
    scores, best = np.take_along_axis(exact, order, -1), np.take_along_axis(rounded, order, -1)
    for k in range(1, order.shape[-1]):
        tied = (best[..., k] >= best[..., k - 1]) & (scores[..., k] < scores[..., k - 1])
        best[..., k][tied] = np.nextafter(best[..., k - 1][tied], np.array(-np.inf, best.dtype))
    np.put_along_axis(rounded, order, best, -1)
    return rounded


def follows_a_choice(pairs: Sequence[Pair], k: int) -> bool:
    """Whether a layer after a router differs for only some tokens, as after a changed choice that no layer returns."""
    pair = pairs[k]
    if pair.layout is None or pair.expected.values.ndim < 2 or not any(map(may_be_scores, pairs[:k])):
        return False
    x, y, unmatched = finite_parts(pair.expected.values, arranged(pair), masks=True)
    squares = np.sort(((y - x) ** 2).sum(-1), None)
    return not unmatched.any() and bool(squares[-ceil(_SOME * len(squares)) :].sum() > _NEARLY_ALL * squares.sum())


def fault_beyond(pairs: Sequence[Pair], found: Sequence[Measurement], first: int, wanted: Sequence[int]) -> int | None:
    """The layer of an output that is too wrong for a tie, or a loss of digits, at `first` to explain."""
    for k in wanted:
        output = pairs[k].expected
        if k <= first or not (output.is_output and output.is_float and found[k].differs):
            continue
        own = next(n for n, pair in enumerate(pairs) if pair.expected.values is output.values)
        own = own if own > first and found[own].differs else k
        lost = found[k].test == "finite" or not pairs[k].actual.values.any()
        grew = is_choice(pairs[first]) or found[own].difference > _JUMP * found[first].difference
        if output.values.size >= _FEWEST and (lost or (grew and _jumps(pairs, found, own))):
            return own
    return None


def _jumps(pairs: Sequence[Pair], found: Sequence[Measurement], k: int) -> bool:
    """Whether a layer is far more wrong than the last that it is computed from, with no changed choice between."""
    layer = pairs[k].expected
    sources = [
        n
        for n, pair in enumerate(pairs[:k])
        if not pair.expected.is_output and (layer.ancestors is None or layer.ancestors >> pair.expected.index & 1)
    ]
    if not sources or pairs[k].layout is None or not pairs[sources[-1]].expected.is_float:
        return False
    before = found[sources[-1]]
    gain = max(1, found[k].rounding / (before.rounding or 1))
    return found[k].difference > max(_GROSS, _JUMP * gain * before.difference)
