"""Each element-wise function, by name."""

from collections.abc import Callable

from ..ops import Real
from . import exponentials, logarithms, powers, sines
from .coefficients import ERF
from .estimates import Estimate, estimate
from .multiword import Multiword

Rule = Callable[..., Estimate]
"""Takes a `Multiword`, and then each argument as a float64."""


def _erf(wide: Multiword, x: Real) -> Estimate:
    """x P(x**2). P is within 2**-47.9 or 2**-92 (coefficients.py), and beyond its range the result rounds to 1."""
    limit = 4.0 if wide.words == 1 else 6.0
    near = wide.clamp((x,), -limit, limit)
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
}
