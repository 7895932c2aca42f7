"""The softmax family: a pass in float64, one in two words for the rows left in doubt, and then the last resort."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.formats import FLOATS, Format
from ..._arithmetic.functions import last_resort
from ..._arithmetic.functions.estimates import FAST_FORMATS
from ..._arithmetic.functions.multiword import Multiword
from ..._arithmetic.functions.softmax import LONGEST_FAST, merge_totals
from . import softmax_passes
from .doubts import MOST_UNREAD, UNREAD, new_list, round_intervals
from .memory import address, new_array
from .multiword import BLOCK, as_float64, evaluate, round_planes
from .softmax_passes import LANES, RESULTS, TOP, TOTAL
from .threads import split, thread_count

# Rows shorter than the first go across, since adding up the lanes of each would cost more than transposing them. Rows
# longer than the second go along, and the third is the longest whose terms are worth keeping between passes.
_SHORT, _LONGEST_ACROSS, _LONG = 48, 1 << 12, 1 << 19
_CHUNK = 1 << 20
# In the time of one element of a sum: an element in one word, and in two.
_FAST_COST, _SLOW_COST = 4, 64
_NUMPY: Any = np  # sums of words need only operators


class _Plan(NamedTuple):
    order: tuple[int, ...]  # of the axes, in the array that the kernels read
    shape: tuple[int, int, int]


@lru_cache(maxsize=512)
def _plan(shape: tuple[int, ...], axes: tuple[int, ...], fast: bool) -> _Plan:
    reduced = [axis % len(shape) for axis in axes]
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    before = [axis for axis in kept if axis < max(reduced, default=0)]

    def size(some: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in some)

    length = size(reduced)
    if not fast or length > _LONGEST_ACROSS:
        before = kept
    elif size(kept[len(before) :]) < LANES // 2:
        before = [] if length < _SHORT and size(kept) >= 4 * LANES else kept
    after = kept[len(before) :]
    return _Plan((*before, *reduced, *after), (size(before), length, size(after)))


@cache
def _fast_format(dtype: np.dtype) -> Format | None:
    return FLOATS[dtype.name] if FLOATS[dtype.name] in FAST_FORMATS else None


@cache
def _fast_kernel(name: str, dtype: np.dtype, layout: softmax_passes.Layout) -> Callable[..., int]:
    return softmax_passes.fast(name, _fast_format(dtype), layout)


def apply_softmax(name: str, x: np.ndarray, axes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """softmax, log_softmax or logsumexp over some axes, which the last keeps. Integers must be exact in float64."""
    if not x.size:
        if name != "logsumexp":
            return np.empty(x.shape, dtype)
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape, -x.ndim)]
        return apply_softmax(name, np.full(kept, -np.inf), axes, dtype) if all(kept) else np.empty(kept, dtype)
    fast = x.dtype == dtype and _fast_format(dtype) is not None
    order, shape = _plan(x.shape, axes, fast)
    moved = x.transpose(order)
    rows = np.ascontiguousarray(moved).reshape(shape)
    out = new_array((shape[0], 1 if name == "logsumexp" else shape[1], shape[2]), dtype)
    if not fast or shape[1] > LONGEST_FAST:
        _in_two_words(name, rows[..., 0], out[..., 0])
    elif shape[1] > _LONG:
        for row, result in zip(rows, out, strict=True):
            _long_row(name, row[None], result[None])
    else:
        _in_one_word(name, rows, out)
    lengths = [1 if name == "logsumexp" and axis - x.ndim in axes else x.shape[axis] for axis in order]
    result = out.reshape(lengths)
    return result if list(order) == sorted(order) else np.ascontiguousarray(result.transpose(np.argsort(order)))


def planned(name: str, like: np.ndarray) -> Callable[[int, int], int] | None:
    """For small contiguous rows of one dtype: a function of their addresses, which returns the count of doubts."""
    if like.size > MOST_UNREAD or not like.flags.c_contiguous or _fast_format(like.dtype) is None:
        return None
    _, (rows, length, inner) = _plan(like.shape, (-1,), True)
    if inner > 1:
        return None
    run = _fast_kernel(name, like.dtype, "along")

    def fill(x: int, out: int) -> int:
        terms = np.empty(length + LANES)
        return run(x, out, length, 1, 0, rows, 0, length, address(terms), 0, UNREAD)

    return fill


def _in_one_word(name: str, x: np.ndarray, out: np.ndarray) -> None:
    outer, length, inner = x.shape
    run = _fast_kernel(name, x.dtype, "across" if inner > 1 else "along")
    fixed, width = (address(x), address(out), length, inner), inner if inner > 1 else length
    # Work is dealt out in pieces of one slab, or in several whole ones.
    columns = min(-(-_CHUNK // (length * LANES * 16)) * LANES, inner) if inner > 1 else length
    pieces = -(-width // columns)
    slabs = 1 if pieces > 1 else max(_CHUNK // (length * inner), 1)

    def task(start: int, stop: int) -> None:
        terms = new_array((length * LANES if inner > 1 else length + LANES,), np.dtype(np.float64))
        doubts = new_list(min(slabs, stop - start) * length * min(columns, inner))
        for unit in range(start, stop, slabs):
            first, piece = divmod(unit, pieces)
            bounds = first, first + min(slabs, stop - unit), piece * columns, min((piece + 1) * columns, width)
            if count := run(*fixed, *bounds, address(terms), 0, address(doubts)):
                _settle(name, x, out, doubts[:count])

    split(task, outer * pieces, thread_count(x.size * _FAST_COST))


def _long_row(name: str, x: np.ndarray, out: np.ndarray) -> None:
    length, run = x.shape[1], _fast_kernel(name, x.dtype, "long")
    threads = thread_count(length * _FAST_COST)

    def piece(stage: int, given: Sequence[float], start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        state, doubts = np.resize(np.array(given), 4), new_list(stop - start if stage == RESULTS else 0)
        count = run(address(x), address(out), length, 1, 0, 1, start, stop, address(state), stage, address(doubts))
        return state, doubts[:count]

    top = max(state[0] for state, _ in split(partial(piece, TOP, [0.0]), length, threads))
    total = _merged(2, [state[1:] for state, _ in split(partial(piece, TOTAL, [top]), length, threads)])
    found = split(partial(piece, RESULTS, [top, *total]), out.size, threads)
    if (doubts := np.concatenate([doubts for _, doubts in found])).size:
        _settle(name, x, out, doubts)


def _merged(words: int, totals: Sequence[np.ndarray]) -> tuple[Any, ...]:
    with np.errstate(invalid="ignore"):
        return reduce(partial(merge_totals, Multiword(_NUMPY, words)), map(tuple, totals))


def _batches(rows: int, length: int, size: int) -> Iterator[slice]:
    step = max(size // length, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _totals(x: np.ndarray, words: int) -> list[np.ndarray]:
    """For a batch of rows: the top of each, and then the fields of its total."""
    count, length = x.shape
    run, pieces = softmax_passes.totals(words), list(_batches(length, 1, 8 * BLOCK))
    top = reduce(np.fmax, (np.fmax.reduce(as_float64(x[:, piece]), 1, initial=-np.inf) for piece in pieces))

    def total(piece: slice) -> np.ndarray:
        part, found = as_float64(x[:, piece]), np.empty((1 + words, count))
        run(address(part), count, part.shape[1], address(top), address(found))
        return found

    parts = split(
        lambda start, stop: list(map(total, pieces[start:stop])), len(pieces), thread_count(x.size * _SLOW_COST)
    )
    return [top, *_merged(words, [found for part in parts for found in part])]


def _constants(name: str, x: np.ndarray) -> list[np.ndarray]:
    """What an element's rule needs to know of each row."""
    top, *total = _totals(x, 2)
    return [top, np.full(len(x), float(x.shape[1])), *evaluate(f"{name}_row", top.shape, [top, *total])[:2, : len(x)]]


def _logsumexp(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    out, waiting = np.empty(len(x), dtype), np.arange(len(x))
    for rule, words in (("logsumexp_row", 2), ("logsumexp_near_zero", 3)):
        top, *total = _totals(x if len(waiting) == len(x) else x[waiting], words)
        found = np.empty(len(waiting), dtype)
        doubts = round_planes(evaluate(rule, top.shape, [top, float(x.shape[1]), *total]), found)
        out[waiting] = found
        if not (waiting := waiting[doubts]).size:
            return out
    out[waiting] = last_resort_of("logsumexp", x, waiting, waiting * 0, dtype)
    return out


def last_resort_of(name: str, x: np.ndarray, rows: np.ndarray, columns: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The results at some places of an array of rows."""
    out = np.empty(len(rows), dtype)
    for row in np.unique(rows):
        values, own = as_float64(x[row]), rows == row
        distinct, places = np.unique(values[columns[own]], return_inverse=True)

        def enclose(on: Any, asked: np.ndarray, values: np.ndarray = values, distinct: np.ndarray = distinct) -> Any:
            return last_resort.of_row(name, on, values.tolist(), distinct[asked].tolist())

        out[own] = round_intervals(enclose, len(distinct), dtype)[places]
    return out


def _in_two_words(name: str, x: np.ndarray, out: np.ndarray) -> None:
    """All the results of an array of rows."""
    length, threads = x.shape[1], thread_count(x.size * _SLOW_COST)

    def batch(x: np.ndarray, out: np.ndarray) -> None:
        if name == "logsumexp":
            out[:, 0] = _logsumexp(x, out.dtype)
            return
        constants, pieces = [plane[:, None] for plane in _constants(name, x)], list(_batches(length, 1, BLOCK))

        def some(start: int, stop: int) -> list[np.ndarray]:
            return [
                piece.start + round_planes(evaluate(f"{name}_element", part.shape, [x[:, piece], *constants]), part)
                for piece in pieces[start:stop]
                for part in [out[:, piece]]
            ]

        found = split(some, len(pieces), threads if length > _LONG else 1)
        if (doubts := np.concatenate([doubts for part in found for doubts in part])).size:
            places = np.divmod(doubts, length)
            out[places] = last_resort_of(name, x, *places, out.dtype)

    def task(start: int, stop: int) -> None:
        for rows in _batches(stop - start, length, BLOCK):
            batch(x[start:stop][rows], out[start:stop][rows])

    split(task, len(x), 1 if length > _LONG else threads)


def _settle(name: str, x: np.ndarray, out: np.ndarray, doubts: np.ndarray) -> None:
    """The results at some flat positions, for arrays of shape (outer, length, inner)."""
    outer, column, inner = np.unravel_index(doubts, out.shape)
    distinct, row_of = np.unique(outer * x.shape[2] + inner, return_inverse=True)
    for batch in _batches(len(distinct), x.shape[1], 8 * BLOCK):
        slabs, lanes = np.divmod(distinct[batch], x.shape[2])
        rows = x[slabs, :, lanes] if len(slabs) > 1 else x[slabs[0], :, lanes[0]][None]
        own = np.flatnonzero((row_of >= batch.start) & (row_of < batch.stop))
        places = row_of[own] - batch.start, column[own]
        if name == "logsumexp":
            found = _logsumexp(rows, out.dtype)[places[0]]
        else:
            arguments = [rows[places], *(plane[places[0]] for plane in _constants(name, rows))]
            left = round_planes(
                evaluate(f"{name}_element", own.shape, arguments), found := np.empty(len(own), out.dtype)
            )
            found[left] = last_resort_of(name, rows, places[0][left], places[1][left], out.dtype)
        out.reshape(-1)[doubts[own]] = found
