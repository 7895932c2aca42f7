"""Operations on an array that lies in pieces, such as chunks or shards, with the bits of the whole."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arithmetic.formats import INTEGERS
from .._arithmetic.summation.statistics import STATISTICS, UNIT
from .._engines.cpu.float_mode import ieee_mode
from .reductions import MaskedReduce, Reduce, fitted
from .rounding import check_indices

if TYPE_CHECKING:
    from .._engines.cpu.partial_sums import Sums

# Where a piece lies along one axis of the whole: consecutive indices, or any others.
Span = range | np.ndarray


def run_starts(spans: Sequence[Span], whole: Sequence[int]) -> np.ndarray:
    """The position in the whole at which each run of a piece starts, as an array over the piece's leading axes.

    A run takes in all the other axes, and its positions are consecutive.
    """
    split = [axis for axis, span in enumerate(spans) if len(span) != whole[axis]]
    leading = split[-1] + (not isinstance(spans[split[-1]], range)) if split else 0
    starts = np.zeros((), np.int64)
    for axis, span in enumerate(spans[:leading]):
        indices = np.arange(span.start, span.stop) if isinstance(span, range) else span
        starts = np.add.outer(starts * whole[axis], indices)
    first = spans[leading][0] if leading < len(spans) and len(spans[leading]) else 0
    return np.asarray(starts * math.prod(whole[leading:]) + first * math.prod(whole[leading + 1 :]))


def piece_keys(key: np.ndarray, spans: Sequence[Span], whole: Sequence[int]) -> np.ndarray:
    """A batch of keys that gives a piece the noise which `key` gives it in the whole."""
    key0, key1, low, high = key.tolist()
    check_indices(low + (high << 32), math.prod(whole))
    offsets = run_starts(spans, whole) + (low + (high << 32))
    keys = np.empty((*offsets.shape, 4), np.uint32)
    keys[..., 0], keys[..., 1], keys[..., 2], keys[..., 3] = key0, key1, offsets & 0xFFFFFFFF, offsets >> 32
    return keys


@dataclass(frozen=True)
class Partial:
    """A reduction of some pieces, not yet rounded."""

    shape: tuple[int, ...]  # of the kept axes
    length: int | np.ndarray  # how many elements each row has had
    sums: "tuple[Sums, ...]"

    def __sizeof__(self) -> int:
        """About right, so that a scheduler can budget memory."""
        return sum(one.planes.nbytes + 500 * len(one.spilled) for one in self.sums)


def partial_of(operation: Reduce, *pieces: np.ndarray, rough: bool = False) -> Partial:
    """Reduce one piece of each input. A `rough` result is quicker, but `finished` may find it too coarse."""
    from .._engines.cpu.partial_sums import partial_sums

    x, axes, dtype = pieces[0], operation.axes, np.dtype(operation.dtype)
    shape = tuple(n for axis, n in enumerate(x.shape, -x.ndim) if axis not in axes)
    length: int | np.ndarray = math.prod(x.shape[axis] for axis in axes)
    if isinstance(operation, MaskedReduce):
        x, lengths = operation.padded(x, pieces[1])
        pieces, length = (x,), np.repeat(lengths, 1 + (dtype.kind == "c"))
    if dtype.kind == "c":
        pieces, axes = (x[..., None].view(x.real.dtype),), tuple(axis - 1 for axis in axes)
    rough_for = _real(dtype).name if rough and dtype.name not in INTEGERS else None
    with ieee_mode():
        terms = STATISTICS[operation.name].exact_terms
        return Partial(shape, length, tuple(partial_sums(term, pieces, axes, rough_for) for term in terms))


def partial_of_norm(norm: float, length: int) -> Partial:
    """A rough sum of squares, from their correctly rounded float64 root, as another device has found it.

    The root errs by a factor of up to 2**-53, so its rounded square by three times that, unless it underflows.
    """
    from .._engines.cpu.partial_sums import Sums

    square = norm * norm
    radius = square * 2.0**-51 + 2.0**-1000 if norm else 0.0
    return Partial((), length, (Sums(np.array([[square], [0.0], [radius]]), {}, False),))


def merged(partials: Iterable[Partial]) -> Partial:
    def merge(a: Partial, b: Partial) -> Partial:
        return Partial(a.shape, a.length + b.length, tuple(x.merge(y) for x, y in zip(a.sums, b.sums, strict=True)))

    with ieee_mode():
        return reduce(merge, partials)


def finished(operation: Reduce, partial: Partial) -> Any:
    """The result, from the merger of all the pieces; or None if that is rough, and leaves a doubt."""
    from .._engines.cpu.partial_sums import round_sums

    dtype = np.dtype(operation.dtype)
    with ieee_mode():
        if operation.dtype in INTEGERS:
            result: Any = fitted(_whole_numbers(partial.sums[0]), operation.dtype)
        else:
            statistic = STATISTICS[operation.name]
            result = round_sums(statistic, partial.sums, partial.length, _real(dtype), operation.correction)
    if result is None:
        return None
    result = result.view(dtype).reshape(partial.shape)
    return np.expand_dims(result, operation.axes) if operation.keepdims else result


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _whole_numbers(sums: "Sums") -> np.ndarray:
    parts = sums.planes[:2]
    if not sums.spilled and (np.abs(parts) < 2.0**62).all():
        return parts.astype(np.int64).sum(0)
    return np.array([total.units >> UNIT for total in sums.totals(np.arange(parts.shape[1]))], object)
