"""The reductions' "array" kernels: from arrays to codes for the engine, and back."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._arithmetic.formats import FLOATS, FORMATS
from .._arithmetic.summation.statistics import STATISTICS
from .._arithmetic.symbolic import Value
from .._engines.array.reduction_ops import ReductionOps
from .._engines.array.reductions import Summand, exact_statistic, takes_correction
from .._engines.array.terms import Operand
from .rounding import codes_of, from_codes

SLICED_FROM, JOINED_UP_TO = 1 << 18, 1 << 20  # elements


def takes(result: str, sources: Sequence[str], correction: float = 0) -> bool:
    """An integer result is left to the host, which can say that it overflows."""
    narrow = all(name in FORMATS and FORMATS[name].bits <= 32 for name in (result, *sources))
    return narrow and result in FLOATS and takes_correction(correction)


def _operand(ops: ReductionOps, x: Any, mask: Any = None) -> Operand:
    source = ops.carrier(ops.dtype(x))
    return Operand(ops.astype(x, source), FORMATS[source], None if mask is None else Value(ops, mask))


def _by_slices(
    ops: ReductionOps, function: Callable[..., Value], arrays: Sequence[Any], kept: Sequence[int], terms: int
) -> Value:
    """A result takes up to 256 bytes while it is computed, so results of few `terms` are computed in slices."""
    lengths = {axis: ops.known_length(arrays[0], axis) or 0 for axis in range(-len(arrays[0].shape), 0)}
    if not (ops.sliced and kept and terms <= 32 and math.prod(lengths.values()) >= SLICED_FROM):
        return ops.as_one_step(function, arrays)
    axis = max(kept, key=lambda axis: min(lengths[axis], 64))
    size = math.ceil(lengths[axis] * terms / 64)
    return ops.as_one_step(lambda *arrays: ops.in_slices(function, arrays, axis, size), arrays)


def reduce(
    ops: ReductionOps,
    name: str,
    arrays: Sequence[Any],
    axes: Sequence[int],
    dtype: str,
    keepdims: bool,
    correction: float,
    mask: Any = None,
) -> Any:
    def of_slice(*pieces: Any) -> Value:
        operands = [_operand(ops, x, *pieces[len(arrays) :]) for x in pieces[: len(arrays)]]
        summands = [Summand.over_axes(ops, operands, axes)]
        codes = exact_statistic(ops, STATISTICS[name], summands, FLOATS[dtype], correction)
        for axis in reversed(axes):
            codes = ops.expand(codes, axis)
        return codes

    kept = [axis for axis in range(-len(arrays[0].shape), 0) if axis not in axes]
    terms = math.prod(ops.known_length(arrays[0], axis) or 0 for axis in axes)
    codes = _by_slices(ops, of_slice, arrays if mask is None else [*arrays, mask], kept, terms)
    return from_codes(ops, codes if keepdims or not axes else ops.squeeze(codes, axes), dtype)


def _with_small_ones_joined(ops: ReductionOps, arrays: Sequence[Any]) -> list[Any]:
    """Each array of a joint norm is compiled apart, which for a small one costs far more than a copy."""
    large, small = [], defaultdict(list)
    for x in arrays:
        lengths = [ops.known_length(x, axis) for axis in range(len(x.shape))]
        if None in lengths or math.prod(x.shape) > JOINED_UP_TO:
            large.append(x)
        else:
            source = ops.carrier(ops.dtype(x))
            small[source].append(codes_of(ops, x, source).raw)
    return large + [ops.bitcast(ops.joined(codes), source) for source, codes in small.items()]


def joint_norm(ops: ReductionOps, arrays: Sequence[Any], ranks: Sequence[int], dtype: str) -> Any:
    def of_all(*arrays: Any) -> Value:
        batch = len(arrays[0].shape) - ranks[0]
        joined = _with_small_ones_joined(ops, arrays) if ops.sliced and not batch else arrays
        summands = [Summand.over_axes(ops, [_operand(ops, x)], range(batch - len(x.shape), 0)) for x in joined]
        return exact_statistic(ops, STATISTICS["norm"], summands, FLOATS[dtype])

    return from_codes(ops, ops.as_one_step(of_all, arrays), dtype)


def _checked_ids(ops: ReductionOps, ids: Any, segments: int, axis: int) -> tuple[Any, Value]:
    """Ids that are all in range; and whether any was not, for each item of the batch, with the axes of the rest."""
    wide = Value(ops, ops.astype(ops.astype(ids, "int64"), "uint64"))
    wrong = ops.largest(ops.resize(wide >= segments, 32), [-1])
    message = f"segment_ids must be at least 0 and less than num_segments={segments}; raise it, or drop those rows"
    spoiled = ops.resize(ops.require(wrong == 0, message), 32)
    for _ in range(-axis):
        spoiled = ops.expand(spoiled, -1)
    return ops.astype(ops.select(wide < segments, wide, 0).raw, "int64"), spoiled == 0


def segment_sum(ops: ReductionOps, x: Any, ids: Any, segments: int, axis: int, dtype: str) -> Any:
    ids, spoiled = _checked_ids(ops, ids, segments, axis)
    joins = [partial(join, ids=ids, segments=segments) for join in (ops.sum_segments, ops.largest_of_segments)]

    def of_slice(piece: Any) -> Value:
        summands = [Summand([_operand(ops, piece)], [axis], *joins)]
        return exact_statistic(ops, STATISTICS["sum"], summands, FLOATS[dtype], spoiled=spoiled)

    # A scatter reads its terms from memory, however many a result has.
    return from_codes(ops, _by_slices(ops, of_slice, [x], range(axis + 1, 0), 8), dtype)


def gather(ops: ReductionOps, x: Any, ids: Any, segments: int, axis: int, dtype: str) -> Any:
    ids, spoiled = _checked_ids(ops, ids, segments, axis)
    carrier = ops.carrier(dtype)
    codes = ops.select(spoiled, FLOATS[carrier]._nan_code, ops.gather(codes_of(ops, x, carrier), ids))
    return ops.astype(from_codes(ops, codes, carrier), dtype)
