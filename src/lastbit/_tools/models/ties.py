"""Discrete choices, such as a router's, that rounding may decide either way."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from .layer import is_16_bit
from .layouts import plain
from .measure import Measurement
from .pairing import Pair
from .sums import finite_parts

_FEW = 0.1  # the share of choices that may be near ties, if no layer shows their scores
_SOME = 0.25  # the same, if moving the values by a rounding changes them too
_BY_CHANCE = 4  # times the squared change of that run
_UNLUCKY = 5  # times the fourth root of the usual count: more ties beyond that come once in thousands of layers
_OUTLIER = 5  # times a typical row's error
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


class _Scores(NamedTuple):
    """What each model chose from, with a row for each token."""

    actual: np.ndarray
    expected: np.ndarray


def _scores_for(pairs: Sequence[Pair], found: Sequence[Measurement], k: int) -> Iterator[_Scores]:
    """The layers just before these indices that agree, and that they could be indices into. The nearest is first."""
    sides = pairs[k].actual.values, pairs[k].expected.values
    if not is_choice(pairs[k]) or any(x.dtype.kind not in "iu" or x.min() < 0 for x in sides):
        return
    for n in reversed(range(max(0, k - _LOOK_BACK), k)):
        scores = pairs[n].expected
        if found[n].differs or not scores.is_float or not scores.values.ndim:
            continue
        options = scores.values.shape[-1]
        rows = scores.values.size // options
        if max(x.max() for x in sides) < options and rows in (sides[1].size, prod(sides[1].shape[:-1])):
            x, y, _ = finite_parts(arranged(pairs[n]), scores.values, masks=True)
            yield _Scores(x.reshape(rows, options), y.reshape(rows, options))


def _unexplained(choice: Pair, scores: _Scores) -> int:
    """The rows whose change is no tie. Two scores that change places are within twice the largest error in the row."""
    indices = (x.reshape(len(scores.actual), -1).astype(np.intp) for x in (arranged(choice), choice.expected.values))
    one, other = (np.take_along_axis(scores.expected, k, 1) for k in indices)
    return int((abs(one - other) > 2 * abs(scores.actual - scores.expected).max(1, keepdims=True)).any(1).sum())


def _unseen_ties(choice: Pair, scores: _Scores) -> int:
    """The most rows that may tie in what a router makes of its scores: their sums by group, or with a bias added.

    Those tie about as often as the scores themselves, whose best lie at a known spacing and have a known error.
    """
    rows = len(scores.expected)
    best = np.sort(scores.expected, 1)[:, -1 - choice.expected.values.size // rows :]
    if not (gaps := np.diff(best)).size or not (spacing := np.median(gaps)):
        return 0
    usual = gaps.size * (scores.actual - scores.expected).std() / spacing
    return int(min(usual + _UNLUCKY * usual**0.25, rows / 2))


def _without_rows(pair: Pair, rows: np.ndarray) -> Pair:
    """The pair, with the expected values on both sides in the marked rows."""
    shape = pair.expected.values.shape
    marked = np.repeat(rows, prod(shape) // len(rows)).reshape(shape)
    values = np.where(marked, pair.expected.values.astype(pair.actual.values.dtype), arranged(pair))
    return replace(pair, actual=replace(pair.actual, values=values), layout=plain(shape, shape))


def past_ties(pairs: Sequence[Pair], found: Sequence[Measurement], k: int) -> dict[int, Pair]:
    """If pair `k` is a choice that only ties changed: it, and the weights returned with it, without those rows."""
    choice = pairs[k]
    for scores in _scores_for(pairs, found, k):
        if (spare := _unseen_ties(choice, scores) - _unexplained(choice, scores)) < 0:
            continue
        rows = len(scores.actual)
        changed = (arranged(choice) != choice.expected.values).reshape(rows, -1).any(1)
        rest = {k: _without_rows(choice, changed)}
        for n, pair in enumerate(pairs):
            if _are_weights_of(pair, choice):  # a threshold on the scores may change these alone
                errors = abs(arranged(pair).astype(np.float64) - pair.expected.values).reshape(rows, -1).max(1)
                errors[changed] = 0
                outliers = errors > _OUTLIER * np.median(errors[~changed]) if not changed.all() else changed
                rest[n] = _without_rows(pair, changed | outliers if outliers.sum() <= spare else changed)
        return rest
    return {k: _without_rows(choice, np.ones(1, bool))} if _is_within_noise(choice) else {}


def _are_weights_of(pair: Pair, choice: Pair) -> bool:
    is_beside = pair.expected.name == choice.expected.name and pair.expected.is_float and pair.layout is not None
    return is_beside and pair.expected.values.shape == choice.expected.values.shape


def _is_within_noise(pair: Pair) -> bool:
    """Whether these are 16-bit choices that the run with moved values changed about as much."""
    if not (is_choice(pair) and pair.actual.noise and is_16_bit(pair.actual.precision)):
        return False
    change = arranged(pair).astype(np.float64) - pair.expected.values
    return bool((change != 0).mean() <= _SOME and (change**2).mean() <= _BY_CHANCE * pair.actual.noise.square)


def may_be_a_tie(pairs: Sequence[Pair], found: Sequence[Measurement], k: int) -> bool:
    if not is_choice(pairs[k]):
        return False
    few = (arranged(pairs[k]) != pairs[k].expected.values).mean() <= _FEW
    return bool(past_ties(pairs, found, k)) or (bool(few) and any(one.difference for one in found[:k]))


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
