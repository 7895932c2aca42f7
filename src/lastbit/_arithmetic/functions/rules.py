"""Each element-wise function, by name."""

from collections.abc import Callable

from ..ops import KernelOps, Real
from . import angles, exponentials, log_sums, logarithms, powers, sines
from .coefficients import ERF, ERF_ABOVE, ERF_BELOW
from .estimates import Estimate, estimate
from .multiword import Multiword, horner

Rule = Callable[..., Estimate]
"""Takes a `Multiword`, and then each argument as a float64."""


def _erf_as_quotient(ops: KernelOps, x: Real) -> Real:
    """For a float32 up to 4 in size, whose square is exact. Two short polynomials take half the time of one long one.

    The quotient is within 22u (coefficients.py). No term is negative, so each polynomial's 9 steps err by at most 9u,
    and with the last two roundings that makes 42u.
    """
    square = x * x
    above, below = (horner(ops, coefficients, square) for coefficients in (ERF_ABOVE, ERF_BELOW))
    return x * above / below


def _erf(wide: Multiword, x: Real) -> Estimate:
    """In two words it is x P(x**2), and P is within 2**-92 (coefficients.py). Beyond the limit it rounds to 1."""
    limit = 4.0 if wide.words == 1 else 6.0
    near = wide.clamp((x,), -limit, limit)
    if wide.words == 1:
        return estimate(wide, (_erf_as_quotient(wide.ops, near[0]),))
    centred = wide.tidy(wide.multiply(near, near, (-limit * limit / 2,)))
    return estimate(wide, wide.multiply(near, wide.polynomial(ERF, centred)))


def _through_zero(rule: Rule, keeps_sign: bool) -> Rule:
    """For a function that is proportional to a tiny argument: scale that up, so that no word underflows. Unless the
    rule `keeps_sign` of a zero in one word, do that too."""

    def scaled(wide: Multiword, x: Real) -> Estimate:
        ops = wide.ops
        if wide.words == 1:
            found = rule(wide, x)
            return found if keeps_sign else found._replace(value=wide.select(x == 0, (x,), found.value))
        tiny = ops.abs(x) < 2.0**-600
        found = rule(wide, ops.select(tiny, x * 2.0**400, x))
        exponent = (0 if found.exponent is None else found.exponent) - ops.resize(tiny, 64) * 400
        return found._replace(value=wide.select(x == 0, (x,), found.value), exponent=exponent)

    return scaled


RULES: dict[str, Rule] = {
    "exp": exponentials.exp,
    "expm1": _through_zero(exponentials.expm1, False),
    "log": logarithms.log,
    "log1p": _through_zero(logarithms.log1p, False),
    "sin": _through_zero(sines.sin, True),
    "cos": sines.cos,
    "tanh": _through_zero(exponentials.tanh, True),
    "erf": _through_zero(_erf, True),
    "sigmoid": exponentials.sigmoid,
    "sqrt": powers.sqrt,
    "rsqrt": powers.rsqrt,
    "pow": powers.pow,
    "exp2": exponentials.exp2,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "tan": _through_zero(sines.tan, False),
    "asin": _through_zero(angles.asin, True),
    "acos": angles.acos,
    "atan": _through_zero(angles.atan, True),
    "atan2": angles.atan2,
    "sinh": _through_zero(exponentials.sinh, True),
    "cosh": exponentials.cosh,
    "asinh": _through_zero(logarithms.asinh, True),
    "acosh": logarithms.acosh,
    "atanh": _through_zero(logarithms.atanh, True),
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
}

UNCERTIFIED: dict[str, Rule] = {"logaddexp": log_sums.logaddexp, "logaddexp2": log_sums.logaddexp2}
"""Fixed formulas. They claim no error, so nothing is left in doubt, and each of their steps decides the bits."""
