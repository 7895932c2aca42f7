"""`compare`, `ulp_distance` and `ulp_error`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..._engines.cpu.float_mode import ieee_mode
from ..._frameworks import framework_of
from ..._frameworks.tracing import eager
from ..._tree import Path
from .alignment import Alignment
from .matching import NEAR
from .norms import Norms
from .pairs import PairWalker
from .report import BINS, Comparison, Element, Leaf, places
from .statistics import UlpStatistics
from .tolerance import Tolerance
from .ulps import FAR, as_floats, chunks, fractional_error, narrower, steps_between


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"{message}; both sides must have exactly the same form")


def _measure_pairs(a: Any, b: Any, measure: Callable[[np.ndarray, np.ndarray, str], np.ndarray]) -> Any:
    def visit(path: Path, leaf: Any, x: np.ndarray, y: np.ndarray) -> Any:
        framework = framework_of(leaf)
        out = np.empty(x.size, np.float64 if framework.has_dtype(np.dtype(np.float64)) else np.float32)
        for start, first, second in chunks(x, y):
            out[start : start + first.size] = measure(first, second, out.dtype.name)
        result = framework.from_numpy(out.reshape(x.shape), leaf)
        return result[()] if isinstance(result, np.ndarray) else result

    with ieee_mode(), np.errstate(all="ignore"):
        return PairWalker(visit, _refuse, collect=True).walk(a, b)


@eager
def ulp_distance(a: Any, b: Any) -> Any:
    """How many steps of the format's grid lie between each pair of elements.

    +0 and −0 are 0 apart, as are two NaNs. A NaN or an infinity is infinitely far from anything else. Mixed dtypes are
    measured in the narrower one, to which the other is first rounded. The result is of a's kind and form, in the
    widest float that it has; a count too large for that float is rounded up.

    The narrower dtype is the one with fewer digits. An overflow is a difference, so float32's 1e5 is infinitely far
    from float16's infinity. Integers step by one, and a complex number is as far off as the worse of its parts.

    >>> ulp_distance(np.float32([1, 0, np.inf]), np.float32([1.0000002, -0.0, 3e38])).tolist()
    [2.0, 0.0, inf]
    """
    return _measure_pairs(a, b, lambda x, y, dtype: as_floats(steps_between(x, y), dtype))


@eager
def ulp_error(actual: Any, exact: Any) -> Any:
    """The size of each element's error, in units of the spacing of its format at the exact value.

    A correctly rounded result has an error of at most 0.5. `exact` holds wider floats, integers, Fractions or
    Decimals. A NaN or an infinity has error 0 where it is the right result, and an infinite error elsewhere.

    >>> float(ulp_error(np.float32(1), 1 + 2**-25))
    0.25
    """
    return _measure_pairs(actual, exact, lambda x, y, _: fractional_error(x, y))


@eager
def compare(
    actual: Any,
    expected: Any,
    *,
    max_ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    strip_prefix: str | Sequence[str] = (),
    transpose: str | Sequence[str] = (),
) -> Comparison:
    """Compare arrays, or nested collections of them, from any frameworks.

    Shapes must match exactly. NaN equals NaN, and an infinity only itself. An element passes if it is within
    `max_ulps` (see `ulp_distance`), or if `|actual - expected| <= atol + rtol * |expected|`. Of `rtol` and `atol`, one
    that is left out is 0. With no tolerance at all, the looser dtype sets both: 1e-6 for float64 and float32, 1e-3 for
    float16 and 1e-2 for bfloat16. Where an array's expected values are typically under 0.25, its `atol` shrinks with
    them. Narrower floats get one ULP, and integers must be equal.

    `strip_prefix` is taken off the keys of both sides before they are paired. `transpose` has patterns, such as
    `"*.weight"`, for leaves' keys joined with dots. Such a leaf of `actual` has its last two axes swapped, if it then
    has the expected shape. The report suggests either where it would help.

    Returns:
        A report that is true if all passed, with `ok`, `count`, `size`, `max_ulps`, `relative_l2`, `cosine`,
        `histogram`, `worst`, `leaves`, `first`, `mismatches`, `suggestions` and `notes`.

    A collection is any mapping or sequence, a dataclass, an `attrs` class, a `SimpleNamespace`, a
    `tf.experimental.ExtensionType`, a cache of transformers', or a type registered with `jax.tree_util` or
    `torch.utils._pytree`. A field matches a dict's entry of the same name. What holds no numbers, such as a name, a
    dtype or a static field, must be equal.

    The default `atol` shrinks to between 2 and 4 times `rtol` times the median size of the expected values. That median
    leaves out zeros, and values so far below the largest that they may be a rounded zero: 2⁻²¹ of it, or 2⁻⁴⁰ in
    float64.

    Each of the report's `leaves` has `path`, `dtypes`, `shapes`, `ok`, `count`, `max_ulps`, `relative_l2` and `cosine`.
    Past 40 leaves it prints the first that differs and those with the largest errors; `to_string()` has them all.

    `relative_l2` and `cosine` are computed in float64, without overflow or underflow, and with neither side rounded
    first. Equal values have error 0 and cosine 1. Otherwise, if a side is all zeros the cosine is None, and if that
    side is `expected` the error is infinite. A NaN or an infinity is left out if both sides have it. One that a side
    lacks makes the error infinite and the cosine None.

    >>> print(compare(np.float32([1, 2]), np.float32([1, 2.5])))
    1 of 2 elements differ by more than rtol=1e-06, atol=1e-06
    worst: index (1,): actual 2.0, expected 2.5, 2097152 ULPs of float32
    spread in ULPs: 1 at 0, 1 at 65537+
    relative L2 error 1.86e-01, cosine 0.996546
    """
    given = Tolerance(max_ulps, rtol, atol)
    for name, value in given._asdict().items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value}; leave it out for the default")
    report, statistics, worst = Comparison(), UlpStatistics(), 0.0
    alignment = Alignment(strip_prefix, transpose)
    absent: list[Path] = []
    undefined: list[Path] = []

    def visit(path: Path, _: Any, x: np.ndarray, y: np.ndarray) -> None:
        nonlocal worst
        dtype = narrower(x.dtype, y.dtype)
        tolerance: Tolerance | None = None  # the default takes a pass over the values, which equal arrays don't need
        if x.size > 1 and _all_nan(x) and _all_nan(y):
            undefined.append(path)
        norms, same, count, farthest = Norms(), [], 0, 0.0
        for start, a, e in chunks(x, y):
            if a.dtype == e.dtype and a.tobytes() == e.tobytes():
                statistics.add(a.size)
                same.append(e)
                continue
            norms.add(a, e)
            steps = steps_between(a, e)
            farthest = max(farthest, _count(steps.max()))
            statistics.add(a.size, ulps := as_floats(steps))
            tolerance = tolerance or given.or_default(dtype, y)
            excess = tolerance.excess(a, e, steps, ulps)
            count += int(np.count_nonzero(excess))
            if excess[i := int(excess.argmax())] > worst:
                worst, index = excess[i], tuple(map(int, np.unravel_index(start + i, x.shape)))
                report.worst = Element(path, index, a[i].item(), e[i].item(), _count(steps[i]), dtype, str(tolerance))
        if norms.differ:  # The equal pieces matter only now.
            for e in same:
                norms.add(e, e)
        report.count, report.max_ulps = report.count + count, max(report.max_ulps, farthest)
        report.leaves.append(Leaf(path, *_forms(x, y), count, farthest or 0, error := norms.relative_l2, norms.cosine))
        if count and error > NEAR:
            alignment.note_values(path, x, y)

    def other_shape(path: Path, x: np.ndarray, y: np.ndarray) -> None:
        report.leaves.append(Leaf(path, *_forms(x, y)))
        alignment.note_values(path, x, y)

    with ieee_mode(), np.errstate(all="ignore"):
        walker = PairWalker(visit, report.mismatches.append, absent.append, False, alignment, other_shape)
        walker.walk(actual, expected)
    report.size, report.suggestions = statistics.size, alignment.suggestions()
    report.histogram = dict(zip(BINS.values(), statistics.histogram(list(BINS)), strict=True))
    if undefined:
        report._doubts.append(f"both sides are all NaN{places(undefined)}")
    if not report.leaves and not report.mismatches:
        report._doubts.append("neither side holds an array or a number")
    report.notes += [*report._doubts, *[f"both sides are None{places(absent)}"] * bool(absent)]
    if alignment.transposed:
        report.notes.append(f"actual was transposed{places(alignment.transposed)}")
    return report


def _forms(x: np.ndarray, y: np.ndarray) -> tuple[tuple[str, str], tuple[tuple[int, ...], tuple[int, ...]]]:
    return (x.dtype.name, y.dtype.name), (x.shape, y.shape)


def _all_nan(x: np.ndarray) -> bool:
    return bool(x.flat[0] != x.flat[0] and np.all(x != x))


def _count(steps: np.uint64) -> float:
    return np.inf if steps == FAR else int(steps)
