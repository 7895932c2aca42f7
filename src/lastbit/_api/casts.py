"""Casts: one rounding, from any dtype to any other."""

from typing import Any

import numpy as np

from .._arithmetic.casts.rounding import MODES, Rounding
from .._frameworks import Framework, framework_of
from .._operations.rounding import Cast
from .arguments import algorithm, choice, dtype_name, packed_key, source_name
from .types import Algorithm, Array, ArrayLike, DType, Seed, array_function


def _accept(x: Any, dtype: Any, function: str) -> tuple[Framework, Any, str, str]:
    framework = framework_of(x)
    x, target = framework.accept(x), dtype_name(dtype)
    framework.require_dtype(np.dtype(target))
    return framework, x, target, source_name(framework.dtype(x), function)


@array_function
def cast(x: ArrayLike, dtype: DType, *, rounding: Rounding = "nearest_even", saturate: bool = False) -> Array:
    """Convert `x` to `dtype` with a single rounding.

    Subnormals, signed zeros and NaN survive where the target has them. Overflow follows IEEE 754 for the mode; where
    that gives infinity and the target has none, the result is NaN. Integers, and floats with neither infinity nor
    NaN, always saturate and take NaN to zero. The gradient is the identity.

    Args:
        x: An array of floats or integers.
        dtype: A name, or any framework's dtype.
        rounding: "nearest_even", "nearest_away", "toward_zero", "up", "down" or "to_odd".
        saturate: Give the largest finite value for overflow and infinities.

    The dtypes are float64, float32, float16, bfloat16, each fp8, fp6 and fp4 type of ml_dtypes, and integers of 2 to 64
    bits. Booleans can be a source.

    - A value that is too large stops at the largest finite value under "to_odd", and where the mode rounds it toward
      zero.
    - A NaN's spare bits, its payload, do not survive.
    - Unsigned floats take negative values to NaN, unless they round to zero or saturate. e8m0, which holds only powers
      of two, has no zero: +0 and tiny values give 2**-127.
    - In PyTorch a cast keeps the layout of a dense tensor, such as channels-last.

    >>> float(cast(1 + 2**-8 + 2**-40, "bfloat16"))
    1.0078125
    >>> float(cast(465.0, "float8_e4m3fn")), float(cast(465.0, "float8_e4m3fn", saturate=True))
    (nan, 448.0)
    """
    if rounding == "stochastic":
        raise ValueError("stochastic rounding needs a seed; call lastbit.stochastic_cast(x, dtype, seed)")
    framework, x, target, source = _accept(x, dtype, "cast")
    return framework.apply(Cast(target, source, choice("rounding", rounding, MODES), bool(saturate)), x)


@array_function
def stochastic_cast(
    x: ArrayLike,
    dtype: DType,
    seed: Seed,
    *,
    alg: Algorithm = "auto_select",
    offset: int | Array = 0,
    saturate: bool = False,
) -> Array:
    """Convert `x` to `dtype`, rounding each element up or down at random so that its expected value is exactly `x`.

    The result depends only on the values, the seed and each element's index, never on the framework, device, layout
    or thread count. Special values and overflow are as for `cast` to nearest. The gradient is the identity.

    Warning:
        A seed that is used again gives each position the same noise again, which biases that position: a small
        update that is lost once is lost every time. Pass a new seed for each call, or use `Generator`.

    Args:
        x: An array of floats or integers.
        dtype: A name, or any framework's dtype.
        seed: An integer from 0 to 2**64 - 1, a pair of integers, or a JAX key. It may be traced.
        alg: "philox", "threefry", or "auto_select", which is Philox.
        offset: The index of the first element, so that a slice rounds as it would in the whole. Indices stay
            below 2**56.
        saturate: Give the largest finite value for overflow and infinities.

    **The random stream.** These bits are a promise: a seed gives the same result in every release.

    Let `lo ≤ |x| < hi` be neighbours on the target's grid, so that `|x|` is the fraction `f = (|x| − lo) / (hi − lo)`
    of the way up. Each element has a random number `U` from 0 to 1. The magnitude becomes `hi` if `U < f`, and else
    `lo`. The grid runs on past the largest finite value, and landing there is overflow.

    `U` has as many digits as it takes to tell it from `f`, which is why no bias is left. It is `0.d₀d₁d₂…` in base
    65536, and a digit is drawn only if all before it equal those of `f`, so an element costs about 16 bits.

    The generators are Random123's, and give its known answers. They have no state: they turn a key and a counter into a
    few 32-bit words. The counter comes from the element's index `i`, which is `offset` plus its position in C order.
    Each digit is half a word, counted from the low half of word 0.

    | `alg` | Generator | Counter | Digit `k` of element `i` |
    |---|---|---|---|
    | "philox" | Philox4x32-10 | `(j mod 2³², j div 2³², k, 0)`, `j = i div 8` | half-word `i mod 8` |
    | "threefry" | Threefry2x32-20 | `(j mod 2³², j div 2³² + k·2²⁴)`, `j = i div 4` | half-word `i mod 4` |

    An integer seed `s` gives the key `(s mod 2³², s div 2³²)`. A pair of integers is the key itself, each mod 2³², and
    so is a JAX key's data: the first two words of a longer key such as `rbg`'s, or a single word and 0.

    >>> x = np.full(100_000, 100.25, np.float32)
    >>> round(float(stochastic_cast(x, "int32", seed=0).mean()), 2)
    100.25
    """
    framework, x, target, source = _accept(x, dtype, "stochastic_cast")
    operation = Cast(target, source, "stochastic", bool(saturate), algorithm(alg))
    return framework.apply(operation, x, packed_key(framework, x, seed, offset))
