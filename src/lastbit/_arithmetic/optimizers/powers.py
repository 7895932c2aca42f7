"""Powers of a base from 0 to 1, without the host's maths library, which varies with the system and the CPU."""

import math
from decimal import Context, Decimal
from functools import cache, lru_cache

_CONTEXT = Context(prec=40, traps=[])

# The float32 power of glibc and musl misses correct rounding about once in a thousand calls, and one miss changes a
# whole run. So `pow_single` uses their approximation: these are its interval reciprocals and polynomial coefficients,
# by Szabolcs Nagy, from Arm Optimized Routines (MIT licence).
_RECIPROCALS = """1.661ec79f8f3be 1.571ed4aaf883d 1.49539f0f010b0 1.3c995b0b80385 1.30d190c8864a5 1.25e227b0b8ea0
    1.1bb4a4a1a343f 1.12358f08ae5ba 1.0953f419900a7 1 1.e608cfd9a47acp-1 1.ca4b31f026aa0p-1 1.b2036576afce6p-1
    1.9c2d163a1aa2dp-1 1.886e6037841edp-1 1.767dcf5534862p-1"""
_LOG2 = "1.27616c9496e0bp-2 -1.71969a075c67ap-2 1.ec70a6ca7baddp-2 -1.7154748bef6c8p-1 1.71547652ab82b"
_EXP2 = "1.c6af84b912394p-5 1.ebfce50fac4f3p-3 1.62e42ff0c52d6p-1"
_FIRST_INTERVAL = 0x1_66 / 0x2_00


@lru_cache(maxsize=4096)
def pow_double(x: float, y: float) -> float:
    """xʸ, computed to 40 digits and rounded to float64."""
    if y == 0.5 and x > 0:  # no root lies within 40 digits of a tie
        return math.sqrt(x)
    return float(_CONTEXT.power(Decimal.from_float(x), Decimal.from_float(y))) if y else 1.0


def pow_single(x: float, y: float) -> float:
    """xʸ for float32 operands, as a float64 that rounds to what `powf` gives on Linux."""
    if x in (0, 1) or y in (0, math.inf):
        return x**y
    exponent = max(y * _log2(x), -200.0)
    steps = round(exponent * 32)
    whole, part = divmod(steps, 32)
    return math.ldexp((1 + _polynomial(_EXP2, exponent - steps / 32)) * pow_double(2.0, part / 32), whole)


@lru_cache(maxsize=256)
def _log2(x: float) -> float:
    z, exponent = math.frexp(x)
    if z < _FIRST_INTERVAL:
        z, exponent = 2 * z, exponent - 1
    # The intervals are equally long in float32 codes, whose spacing doubles at 1.
    position = z if z < 1 else (z + 1) / 2
    reciprocal = _numbers(_RECIPROCALS)[int((position - _FIRST_INTERVAL) * 32)]
    centre = -float(_CONTEXT.divide(_CONTEXT.ln(Decimal.from_float(reciprocal)), _CONTEXT.ln(2)))
    return _polynomial(_LOG2, z * reciprocal - 1) + (centre + exponent)


def _polynomial(coefficients: str, x: float) -> float:
    """A polynomial with no constant term, highest power first."""
    total = 0.0
    for coefficient in _numbers(coefficients):
        total = (total + coefficient) * x
    return total


@cache
def _numbers(text: str) -> list[float]:
    return [float.fromhex(word) for word in text.split()]
