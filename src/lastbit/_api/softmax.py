"""The softmax family. Each result is the real-number result, rounded once to nearest even."""

from typing import Any

from .._frameworks import framework_of
from .._operations.softmax import LogSumExp, Softmax
from .arguments import axes_from_end, float_result
from .types import Array, ArrayLike, Axes, array_function


def _softmax(x: Any, axis: Axes, log: bool) -> Any:
    framework = framework_of(x)
    x = framework.accept(x)
    dtype = float_result(framework, "log_softmax" if log else "softmax", framework.dtype(x))
    return framework.apply(Softmax(dtype, axes_from_end(axis, len(framework.shape(x))), log), x)


@array_function
def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x) / sum(exp(x))` along an axis, or over several, with each element correctly rounded.

    Nothing overflows on the way, and an element of −∞ gives 0 and changes no other, so padding never changes a bit. A
    row that holds NaN or +∞, or only −∞, gives NaN. The result has x's dtype, or float64 for integers.

    >>> softmax([1000, 1000, -float("inf")]).tolist()
    [0.5, 0.5, 0.0]
    """
    return _softmax(x, axis, False)


@array_function
def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """The logarithm of the exact softmax, rounded once. An element of −∞ gives −∞; the rest is as for `softmax`.

    >>> float(log_softmax([0.0, -50.0])[0])  # subtracting the logsumexp gives 0
    -1.9287498479639178e-22
    """
    return _softmax(x, axis, True)


@array_function
def logsumexp(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, correctly rounded, over all elements or over some axes.

    Nothing overflows on the way. NaN gives NaN, and otherwise +∞ gives +∞. No elements, or only −∞, give −∞. The
    result has x's dtype, or float64 for integers.

    >>> float(logsumexp([1000.0, 1000.0]))
    1000.6931471805599
    """
    framework = framework_of(x)
    x = framework.accept(x)
    dtype = float_result(framework, "logsumexp", framework.dtype(x))
    return framework.apply(LogSumExp(dtype, axes_from_end(axis, len(framework.shape(x))), bool(keepdims)), x)
