"""Correctly rounded functions: each element is the real-number result, rounded once to nearest even.

A result has its argument's float dtype, and integers give float64. Special values are as in IEEE 754: NaN gives NaN, an
infinity gives the function's limit, and a function that passes through zero keeps a zero's sign. Nothing warns.

Integers may be as large as 2**53. A result that a narrow dtype cannot hold becomes what `lastbit.cast` would make of
it.

No bit comes from the platform's mathematics library. Each result is computed with a proven bound on its error, and goes
on to the next step only if the values within that bound do not all round to one float:

1. float64, for float32 and for 16-bit `pow` and softmax.
2. Two float64s, or about 90 bits, for float64 and for about one float32 in several million. This step also fills, at
   first use, the table that serves a function of one argument with 16 bits or fewer.
3. Decimal intervals, whose digits are doubled until they decide, for a float64 that lies extremely near a tie, such as
   `exp(2.0**-53)`. This runs in Python, and takes up to a few milliseconds for each distinct argument. It works out the
   exact ties of `pow`, and raises an error rather than go beyond 30,720 digits, which no known input needs.
"""

from typing import Any

from ._api.arguments import float_result
from ._api.types import Array, ArrayLike, array_function
from ._frameworks import common_framework, framework_of
from ._operations.functions import Function, Power

__all__ = ["cos", "erf", "exp", "expm1", "log", "log1p", "pow", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"]


def _apply(name: str, x: Any) -> Any:
    framework = framework_of(x)
    x = framework.accept(x)
    return framework.apply(Function(float_result(framework, name, framework.dtype(x)), name), x)


@array_function
def exp(x: ArrayLike) -> Array:
    """e to the power x.

    >>> float(exp(np.float32(1)))
    2.7182817459106445
    """
    return _apply("exp", x)


@array_function
def expm1(x: ArrayLike) -> Array:
    """`exp(x) - 1`, without losing a small result.

    >>> float(expm1(1e-20))
    1e-20
    """
    return _apply("expm1", x)


@array_function
def log(x: ArrayLike) -> Array:
    """The natural logarithm. Zero of either sign gives −∞, and a negative number NaN.

    >>> float(log(2))
    0.6931471805599453
    """
    return _apply("log", x)


@array_function
def log1p(x: ArrayLike) -> Array:
    """`log(1 + x)`, without losing a small x. −1 gives −∞, and anything less NaN.

    >>> float(log1p(1e-20))
    1e-20
    """
    return _apply("log1p", x)


@array_function
def sin(x: ArrayLike) -> Array:
    """The sine of an angle in radians, of any size. An infinity gives NaN.

    >>> float(sin(1e22))
    -0.8522008497671888
    """
    return _apply("sin", x)


@array_function
def cos(x: ArrayLike) -> Array:
    """The cosine of an angle in radians, of any size. An infinity gives NaN.

    >>> float(cos(1e22))
    0.523214785395139
    """
    return _apply("cos", x)


@array_function
def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent.

    >>> float(tanh(np.float16(1)))
    0.76171875
    """
    return _apply("tanh", x)


@array_function
def erf(x: ArrayLike) -> Array:
    """The error function.

    >>> float(erf(1.0))
    0.8427007929497149
    """
    return _apply("erf", x)


@array_function
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`.

    >>> float(sigmoid(-740.0))
    4.2e-322
    """
    return _apply("sigmoid", x)


@array_function
def sqrt(x: ArrayLike) -> Array:
    """The square root. −0 gives −0, and a negative number NaN.

    >>> float(sqrt(2))
    1.4142135623730951
    """
    return _apply("sqrt", x)


@array_function
def rsqrt(x: ArrayLike) -> Array:
    """`1 / sqrt(x)`, rounded once. A zero gives the infinity of its sign, and a negative number NaN.

    >>> float(rsqrt(2))
    0.7071067811865476
    """
    return _apply("rsqrt", x)


def _as_text(x: Any) -> str | None:
    """A Python number in the form that an operation holds."""
    if not isinstance(x, int | float):
        return None
    if isinstance(x, int) and abs(x) > 1 << 53:
        raise ValueError("pow takes integers of up to 2**53; pass a larger one as a float")
    return float(x).hex()


@array_function
def pow(x1: ArrayLike, x2: ArrayLike) -> Array:
    """x1 to the power x2. The two broadcast, and two float dtypes give one that holds both.

    A Python number counts at its full precision, and leaves the dtype to the other argument. `pow(x, 0)` and
    `pow(1, x)` are 1 even for NaN, and so is −1 to an infinite power. A finite negative base needs a whole exponent, or
    gives NaN.

    >>> pow(np.float32([4097, -2]), 2).tolist()  # 16785409 is a tie
    [16785408.0, 4.0]
    """
    exponent = _as_text(x2)
    base = None if exponent else _as_text(x1)
    arrays = [x for x, text in ((x1, base), (x2, exponent)) if text is None]
    framework = common_framework(arrays)
    arrays = [framework.accept(x) for x in arrays]
    dtype = float_result(framework, "pow", *map(framework.dtype, arrays))
    shapes = framework.shape(arrays[0]), framework.shape(arrays[-1])
    if any(
        m is not None and n is not None and m != n and m != 1 and n != 1
        for m, n in zip(shapes[0][::-1], shapes[1][::-1], strict=False)
    ):
        raise ValueError(f"pow got shapes {shapes[0]} and {shapes[1]}, which do not broadcast; reshape one")
    if len(arrays) == 2 and (shapes[0] != shapes[1] or any(n is None for n in shapes[0])):
        arrays = list(framework.broadcast_arrays(*arrays))
    return framework.apply(Power(dtype, base, exponent), *arrays)
