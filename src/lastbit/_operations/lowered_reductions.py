"""The reductions' "array" kernels: from arrays to codes for the engine, and back."""

from collections.abc import Sequence
from typing import Any

from .._arithmetic.formats import FLOATS, FORMATS
from .._arithmetic.summation.statistics import STATISTICS
from .._arithmetic.symbolic import Value
from .._engines.array.reduction_ops import ReductionOps
from .._engines.array.reductions import Summand, exact_statistic, takes_correction
from .._engines.array.terms import Operand
from .rounding import codes_of, from_codes


def takes(result: str, sources: Sequence[str], correction: float = 0) -> bool:
    """An integer result is left to the host, which can say that it overflows."""
    narrow = all(name in FORMATS and FORMATS[name].bits <= 32 for name in (result, *sources))
    return narrow and result in FLOATS and takes_correction(correction)


def _operand(ops: ReductionOps, x: Any, mask: Any = None) -> Operand:
    source = ops.carrier(ops.dtype(x))
    return Operand(codes_of(ops, x, source), FORMATS[source], None if mask is None else Value(ops, mask))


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
    summand = Summand.over_axes(ops, [_operand(ops, x, mask) for x in arrays], axes)
    codes = exact_statistic(ops, STATISTICS[name], [summand], FLOATS[dtype], correction)
    for axis in reversed(axes) if keepdims else ():
        codes = ops.expand(codes, axis)
    return from_codes(ops, codes, dtype)


def joint_norm(ops: ReductionOps, arrays: Sequence[Any], ranks: Sequence[int], dtype: str) -> Any:
    summands = [Summand.over_axes(ops, [_operand(ops, x)], range(-n, 0)) for x, n in zip(arrays, ranks, strict=True)]
    return from_codes(ops, exact_statistic(ops, STATISTICS["norm"], summands, FLOATS[dtype]), dtype)


def _checked_ids(ops: ReductionOps, ids: Any, segments: int, axis: int) -> tuple[Any, Value]:
    """Ids that are all in range; and whether any was not, for each item of the batch, with the axes of the rest."""
    wide = Value(ops, ops.astype(ops.astype(ids, "int64"), "uint64"))
    wrong = ops.largest(ops.resize(wide >= segments, 16), [-1])
    message = f"segment_ids must be at least 0 and less than num_segments={segments}; raise it, or drop those rows"
    spoiled = ops.resize(ops.require(wrong == 0, message), 16)
    for _ in range(-axis):
        spoiled = ops.expand(spoiled, -1)
    return ops.astype(ops.select(wide < segments, wide, 0).raw, "int64"), spoiled == 0


def segment_sum(ops: ReductionOps, x: Any, ids: Any, segments: int, axis: int, dtype: str) -> Any:
    ids, spoiled = _checked_ids(ops, ids, segments, axis)
    summand = Summand(
        [_operand(ops, x)],
        [axis],
        lambda words: ops.sum_segments(words, ids, segments),
        lambda words: ops.largest_of_segments(words, ids, segments),
    )
    return from_codes(ops, exact_statistic(ops, STATISTICS["sum"], [summand], FLOATS[dtype], spoiled=spoiled), dtype)


def gather(ops: ReductionOps, x: Any, ids: Any, segments: int, axis: int, dtype: str) -> Any:
    ids, spoiled = _checked_ids(ops, ids, segments, axis)
    carrier = ops.carrier(dtype)
    codes = ops.select(spoiled, FLOATS[carrier]._nan_code, ops.gather(codes_of(ops, x, carrier), ids))
    return ops.astype(from_codes(ops, codes, carrier), dtype)
